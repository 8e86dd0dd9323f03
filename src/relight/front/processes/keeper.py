"""The keeper of one rank: it starts the rank's processes, one after another, and keeps their shared memory.

Each process hands over descriptors of the segments that it makes, such as the weights and the KV pool. The keeper holds
them open, so the memory survives a crash and the next process is given it.
"""

import asyncio
import contextlib
import dataclasses
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from relight.front.processes.activity import ActivityProbe
from relight.front.processes.engine_process import EngineProcess, HasDescriptor, OwnDescriptor
from relight.front.processes.output import LineBudget
from relight.front.processes.postmortem import examine
from relight.front.processes.spare import Spare
from relight.front.recovery.incident import Death
from relight.front.recovery.watchdog import Activity
from relight.protocol.messages import (
    KV_KEY,
    PROGRESS_KEY,
    WAITING,
    WEIGHTS_KEYS,
    Launch,
    Ready,
    StartupFailed,
    ToEngine,
    ToFront,
)
from relight.settings.parallel import ParallelRank
from relight.system import machine, nccl_files
from relight.system.blocking import in_thread
from relight.system.logs import MODEL_NAME

_RECENT_SECONDS = 10


class RankKeeper:
    def __init__(self, replica: int, rank: int) -> None:
        model = MODEL_NAME.get()
        self._name = f"model={model}," * bool(model) + f"replica={replica},rank={rank}"
        self._segments: dict[str, int] = {}
        self._budget = LineBudget()
        self._process: EngineProcess | None = None
        self._spare = Spare(self._spawn)
        self.activity: Callable[[], Activity] = lambda: Activity("asleep")
        self._operations: list[str] = []
        self._bystander = self._stopped = self._was_killed = False
        self._kill_counts: deque[int] = deque(maxlen=2)
        self._joined_ranks_at: float | None = None
        self._count_kills()

    def start(
        self,
        launch: Launch,
        files: Sequence[HasDescriptor],
        on_message: Callable[[ToFront], None],
        on_death: Callable[[Death], None],
        *,
        wipe_cache: bool,
    ) -> None:
        """Starts the rank's next process. The previous one must be dead."""
        if wipe_cache and KV_KEY in self._segments:
            self._free(KV_KEY)
        if PROGRESS_KEY in self._segments:
            os.pwrite(self._segments[PROGRESS_KEY], (-1).to_bytes(8, signed=True), 0)
        self._kill_counts.extend([machine.out_of_memory_kills()] * 2)
        self._process, self._operations = None, []
        self._bystander = self._stopped = self._was_killed = False
        if ParallelRank.of(launch.settings).ranks > 1:
            self._joined_ranks_at = self._joined_ranks_at or time.time()
        refusals, is_heard = list[str](), False
        has_peers = bool(files)  # the callbacks must not hold the files, which close with their last reference

        def heard(message: ToFront) -> None:
            nonlocal is_heard
            is_heard = True
            if isinstance(message, Ready):
                self._operations, placement = message.operations, message.startup_plan.placement
                if launch.settings.spare_engine and self._process and self._process.alive:
                    self._spare.start_soon(placement.kernels if placement else "torch", on_message)
            elif isinstance(message, StartupFailed):
                refusals.append(message.reason)
            on_message(message)

        def exited(status: int, output: str) -> None:
            # Whoever kills every engine by name kills the spare too, a moment later. That is no second failure.
            if spare and not (is_heard or has_peers or self._was_killed) and status == -signal.SIGKILL:
                self.start(launch, (), on_message, on_death, wipe_cache=False)
                return
            self._remove_nccl_files()
            killed_something = machine.out_of_memory_kills() > self._kill_counts[0]
            death = examine(status, output, kernel_killed_something=killed_something, operation=self.operation())
            death = dataclasses.replace(death, bystander=death.bystander or self._bystander, stopped=self._stopped)
            on_death(Death(refusals[0], refused=True) if refusals else death)

        try:
            kept = {key: OwnDescriptor(os.dup(each)) for key, each in self._segments.items()}
            self._process = (spare := self._spare.take()) or self._spawn()
        except OSError as error:
            asyncio.get_running_loop().call_soon(on_death, Death(f"its process could not be started ({error})"))
            return
        self._process.on_message, self._process.on_exit = heard, exited
        self.activity = ActivityProbe(self._process.pid)
        self._process.send(replace(launch, segments=list(kept)), *kept.values(), *files)

    def send(self, message: ToEngine, *files: HasDescriptor) -> None:
        if self._process:
            self._process.send(message, *files)

    def kill(self, *, at_once: bool) -> None:
        """`at_once` is for when another rank has failed. Otherwise this one may hang, and gets to print its stack."""
        if self._process and self._process.alive:
            self._stopped |= not at_once and self.activity().state == "stopped"
            self._bystander |= at_once or (self._progress() == WAITING and not self._stopped)
            self._was_killed = True
            self._process.kill(at_once=at_once)

    def weights(self) -> dict[str, int]:
        """The descriptors of the weights, which the same rank of another replica can share."""
        if self._process:
            self._process.take_segments()
        return {key: self._segments[key] for key in WEIGHTS_KEYS if key in self._segments}

    def borrow(self, weights: dict[str, int], open_own: Callable[[int], int]) -> None:
        for key in weights.keys() - self._segments.keys():
            with contextlib.suppress(OSError):  # then it packs a copy of its own
                self._segments[key] = open_own(weights[key])

    def operation(self) -> str | None:
        """The name of the model operation that the rank is running. Safe in any thread."""
        index, names = self._progress(), self._operations
        return "waiting for another rank" if index == WAITING else names[index] if 0 <= index < len(names) else None

    async def free_memory(self, *, weights: bool) -> None:
        """Closes the KV pool, and perhaps the weights. The rank's process must be dead."""
        if weights:
            await self._spare.close()
        keys = {KV_KEY, *WEIGHTS_KEYS} if weights else {KV_KEY}
        await asyncio.gather(*map(self._free, keys & self._segments.keys()))

    async def close(self) -> None:
        self._timer.cancel()
        await asyncio.gather(self._spare.close(), *(each.close() for each in [self._process] if each))
        self._remove_nccl_files()
        await asyncio.gather(*map(self._free, list(self._segments)))

    def _free(self, key: str) -> asyncio.Future[None]:
        """Closes a segment in a thread, because the last close frees all of its pages, which can take seconds."""
        return in_thread(partial(os.close, self._segments.pop(key)))

    def _remove_nccl_files(self) -> None:
        if self._joined_ranks_at:
            nccl_files.remove_abandoned(since=self._joined_ranks_at)

    def _progress(self) -> int:
        if PROGRESS_KEY not in self._segments:
            return -1
        return int.from_bytes(os.pread(self._segments[PROGRESS_KEY], 8, 0), "little", signed=True)

    def _spawn(self, spare_for: str = "") -> EngineProcess:
        return EngineProcess(self._segments, self._name, self._budget, spare_for)

    def _count_kills(self) -> None:
        """Samples the kernel's count of out-of-memory kills regularly, so that an old kill isn't blamed for a new
        death.
        """
        self._kill_counts.append(machine.out_of_memory_kills())
        self._timer = asyncio.get_running_loop().call_later(_RECENT_SECONDS, self._count_kills)

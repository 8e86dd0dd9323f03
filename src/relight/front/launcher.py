"""Starts engines one after another, and keeps the memory that passes from each to the next."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Callable

from relight import machine
from relight.config.settings import EngineSettings
from relight.front.activity import ActivityProbe
from relight.front.engine_process import EngineProcess, HasDescriptor
from relight.front.model_files import ModelFiles
from relight.front.postmortem import examine
from relight.front.recovery.incident import Death
from relight.front.recovery.watchdog import Activity
from relight.messages import KV_KEY, PROGRESS_KEY, Launch, Precedent, Ready, StartupFailed, ToEngine, ToFront

_RECENT_SECONDS = 10


class Launcher:
    def __init__(self, settings: EngineSettings, files: ModelFiles) -> None:
        self._settings, self._files = settings, files
        self._segments: dict[str, int] = {}
        self._process: EngineProcess | None = None
        self._spare: EngineProcess | None = None  # it has done its imports, and has touched no device
        self._probe: Callable[[], Activity] = lambda: Activity("asleep")
        self.precedent: Precedent | None = None
        self._kill_counts: deque[int] = deque(maxlen=2)
        self._count_kills()

    def launch(
        self,
        on_message: Callable[[ToFront], None],
        on_death: Callable[[Death], None],
        *,
        wipe_cache: bool = False,
        shrink: bool = False,
    ) -> None:
        """The engine before must be dead."""
        if wipe_cache and KV_KEY in self._segments:
            os.close(self._segments.pop(KV_KEY))
        self._kill_counts.extend([machine.out_of_memory_kills()] * 2)
        operations: list[str] = []
        refusals: list[str] = []

        def heard(message: ToFront) -> None:
            if isinstance(message, Ready):
                self.precedent = message.precedent
                operations.extend(message.operations)
                if message.on_device:
                    self._start_spare()
            elif isinstance(message, StartupFailed):
                refusals.append(message.reason)
            on_message(message)

        def exited(status: int, output: str) -> None:
            killed_something = machine.out_of_memory_kills() > self._kill_counts[0]
            death = examine(
                status, output, kernel_killed_something=killed_something, operation=self.operation(operations)
            )
            on_death(Death(refusals[0], refused=True) if refusals else death)

        try:
            self._process = self._take_spare() or EngineProcess(self._segments)
        except OSError as error:
            asyncio.get_running_loop().call_soon(on_death, Death(f"its process could not be started ({error})"))
            return
        self._process.on_message, self._process.on_exit = heard, exited
        self._probe = ActivityProbe(self._process.pid)
        path, config = str(self._files.path), self._files.config
        self._process.send(
            Launch(self._settings, path, config, self._segments, self.precedent, shrink, self._files.draft)
        )

    def send(self, message: ToEngine, file: HasDescriptor | None = None) -> None:
        if self._process:
            self._process.send(message, file)

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def activity(self) -> Activity:
        return self._probe()

    def close(self) -> None:
        self._timer.cancel()
        for process in filter(None, (self._process, self._spare)):
            process.close()
        while self._segments:
            os.close(self._segments.popitem()[1])

    def _start_spare(self) -> None:
        if self._process and self.precedent and self.precedent.placement:
            self._process.take_segments()  # they were handed over before it was ready, and the spare must inherit them
            with contextlib.suppress(OSError):  # recovery is only slower without one
                self._spare = EngineProcess(self._segments, self.precedent.placement.kernels)

    def _take_spare(self) -> EngineProcess | None:
        spare, self._spare = self._spare, None
        if spare and not spare.alive:
            spare.close()
            return None
        return spare

    def _count_kills(self) -> None:
        """Only a recent out-of-memory kill can have been the engine's."""
        self._kill_counts.append(machine.out_of_memory_kills())
        self._timer = asyncio.get_running_loop().call_later(_RECENT_SECONDS, self._count_kills)

    def operation(self, names: list[str]) -> str | None:
        """The one that is running, of the names in `Ready`. Safe in any thread."""
        if not names or PROGRESS_KEY not in self._segments:
            return None
        index = int.from_bytes(os.pread(self._segments[PROGRESS_KEY], 8, 0), "little", signed=True)
        return names[index] if 0 <= index < len(names) else None

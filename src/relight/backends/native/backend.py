"""The native back end. Its executor records the model's forward pass once, and replays it in C++ for each step."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relight.backends.interface import Adapter, Bytes, CacheLayout, Floats, Limits, Packed, Piece, Slab
from relight.backends.native import _kernels, layout
from relight.backends.native.links import DistributedLink, Link, SharedMemoryLink
from relight.backends.native.recorder import Recorder
from relight.backends.ops import Cache, Model, Weight
from relight.backends.sampling import LogprobRow, SampleRow
from relight.backends.step import Step
from relight.backends.wiring import Wiring
from relight.encoding import INT16_ROUNDINGS, INTEGER_ROUNDINGS, Arithmetic, Dtype, Encoding, Float
from relight.errors import StartupError
from relight.protocol.messages import TokenLogprobs

# Only x86 multiplies 16-bit integers faster than floats. With VNNI, inputs of 16 bits halve the speed of int8 weights.
_INT16_ROUNDINGS: dict[str, frozenset[Arithmetic]] = {
    "avx2": INT16_ROUNDINGS,
    "avx512": INT16_ROUNDINGS,
    "avx_vnni": frozenset(["int16", "int16_inputs"]),
    "avx512_vnni": frozenset(["int16"]),
    "amx": frozenset(["int16"]),
}


class NativeExecutor:
    port = None

    def __init__(self, cpu: _kernels.Cpu, model: Model, recorder: Recorder, limits: Limits) -> None:
        self._cpu, self._recorder, self._limits = cpu, recorder, limits
        self._logits = model.forward(recorder)
        self._logit_count = 0
        self._samples: list[int] = []
        self._progress = np.zeros(1, np.int64)

    def report_progress(self, into: NDArray[np.int64]) -> list[str]:
        self._progress = into
        return self._recorder.operations

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        self._recorder.adapters.set(slot, adapter)

    def forward(self, step: Step) -> None:
        if len(step.token_ids) > self._limits.tokens or len(step.logit_rows) > self._limits.logit_rows:
            raise ValueError(f"The step is larger than the buffers that were recorded for {self._limits}.")
        self._logit_count = len(step.logit_rows)
        self._recorder.program.replay(
            step.resolved_token_ids(self._samples),
            step.positions,
            step.slots,
            step.adapters,
            step.token_starts,
            step.table_starts,
            step.block_tables,
            step.logit_rows,
            step.token_types,
            step.pool_starts,
            step.coordinates,
            step.horizons,
            self._progress,
        )

    def sample(self, rows: list[SampleRow]) -> list[int]:
        self._samples = self._cpu.sample(self._logits.rows, rows)
        return self._samples

    def score(self, rows: list[LogprobRow]) -> list[TokenLogprobs | None]:
        resolved = [what.resolved(self._samples) for what in rows]
        return [
            TokenLogprobs(logprobs[0], rank, top_ids, logprobs[1:]) if rank else None
            for rank, top_ids, logprobs in self._cpu.score(self._logits.rows, resolved)
        ]

    def give(self, rows: Floats) -> None:
        assert self._recorder.given_rows is not None
        self._recorder.given_rows.buffer[: len(rows), : rows.shape[1]] = rows

    def kept(self, rows: int) -> Floats:
        first, *others = (each.buffer[:rows, : each.width] for each in self._recorder.kept_rows)
        return np.hstack([first, *others]) if others else first

    def interrupt(self) -> None:
        self._recorder.program.interrupt()

    def wait(self) -> None:
        pass

    def logits(self) -> NDArray[np.float32]:
        return self._logits.buffer[: self._logit_count, : self._logits.width].copy()


class NativeBackend:
    batch_invariant, runs_ahead = True, False
    kv_dtype: Float = "float16"

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or _best_instruction_set()
        self.cpu = _kernels.Cpu(instruction_set, threads)
        self.roundings = INTEGER_ROUNDINGS | _INT16_ROUNDINGS.get(instruction_set, frozenset())
        self.description = f"native ({instruction_set}, {threads} thread{'s' * (threads > 1)})"
        self._link: Callable[[Limits], Link] | None = None
        self._copied: list[Bytes] = []

    def connect(self, wiring: Wiring) -> None:
        if wiring.map_shared:
            self._link = partial(SharedMemoryLink, wiring, wiring.map_shared)
        elif find_spec("torch") is None:
            raise StartupError(
                "Ranks on several hosts, or with --disable-custom-all-reduce, reach each other through PyTorch. "
                'In the checkout, run `pip install ".[gpu]"`.'
            )
        else:
            link = DistributedLink(wiring)
            self._link = lambda limits: link

    def report_compiling(self, report: Callable[[bool], None]) -> None:
        pass

    def use_threads(self, threads: int) -> None:
        self.cpu.use_threads(threads)

    def read_nearest(self, weights: Bytes, offsets: list[int]) -> None:
        self.cpu.add_copies(weights, offsets)
        self._copied.append(weights)  # or something else could be mapped at the addresses that the kernels now move

    def packed_bytes(self, weight: Weight, encoding: Encoding) -> int:
        return layout.packed_bytes(weight, encoding)

    def pack(self, into: Piece, part: int, first_output: int, slab: Slab) -> None:
        rows, inputs = len(slab.values), into.weight.inputs or 1
        groups = [(rows, into.encoding.groups(inputs))] * into.encoding.numbers_per_group
        shapes = [each.shape for each in (slab.values, slab.scales, slab.shifts) if each is not None]
        if shapes not in ([(rows, inputs)], [(rows, inputs), *groups]):  # the kernels trust them
            raise ValueError(f"A slab of {shapes} doesn't fit {into.weight.name}.")
        values, scales, shifts = map(_bytes_of, (slab.values, slab.scales, slab.shifts))
        first_row = layout.part_starts(into.weight)[part] + first_output
        self.cpu.pack(layout.matrix(into), first_row, values, _kernels.Dtype[slab.dtype], rows, scales, shifts)
        if slab.order is not None:
            layout.order_of(into)[:] = _bytes_of(slab.order)

    def cache_bytes(self, holds: Cache, block_size: int, dtype: Dtype) -> int:
        return layout.cache_bytes(holds, block_size, dtype)

    def device_memory(self) -> None:
        return None

    def rehearse(self, model: Model, weights: Packed, cache: CacheLayout, limits: Limits) -> None:
        return None

    def load(
        self, model: Model, weights: Packed, cache: CacheLayout, pool: Bytes | None, limits: Limits
    ) -> NativeExecutor:
        if pool is None and cache.layers:
            raise ValueError("The native kernels need a KV pool in the host's memory.")
        pool = layout.NOTHING if pool is None else pool
        return NativeExecutor(self.cpu, model, Recorder(self.cpu, weights, cache, pool, limits, self._link), limits)


def _best_instruction_set() -> str:
    usable = _kernels.instruction_sets()
    if (named := os.environ.get("RELIGHT_INSTRUCTION_SET") or usable[0]) not in usable:
        raise StartupError(f"RELIGHT_INSTRUCTION_SET is {named!r}, but this processor runs only {', '.join(usable)}.")
    return named


def _bytes_of(array: NDArray[Any] | None) -> Bytes:
    return layout.NOTHING if array is None else np.ascontiguousarray(array).reshape(-1).view(np.uint8)

"""The native back end and its executor."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from relight.backends.interface import DTYPE_BYTES, Bytes, Dtype, KvShape, Limits, Packed
from relight.backends.native import _kernels, layout
from relight.backends.native.recorder import Recorder
from relight.backends.ops import Model, Weight
from relight.backends.sampling import SampleRow, ScoreRow
from relight.backends.step import Step
from relight.messages import Score


class NativeExecutor:
    def __init__(self, cpu: _kernels.Cpu, model: Model, recorder: Recorder, limits: Limits) -> None:
        self._cpu, self._recorder, self._limits = cpu, recorder, limits
        self._logits = model.forward(recorder)
        self._logit_count = 0
        self._samples: list[int] = []
        self._progress = np.zeros(1, np.int64)

    def report_progress(self, into: NDArray[np.int64]) -> list[str]:
        self._progress = into
        return self._recorder.operations

    def forward(self, step: Step) -> None:
        if len(step.token_ids) > self._limits.tokens or len(step.logit_rows) > self._limits.logit_rows:
            raise ValueError(f"The step is larger than the buffers that were recorded for {self._limits}.")
        self._logit_count = len(step.logit_rows)
        self._recorder.program.replay(
            step.resolved_token_ids(self._samples),
            step.positions,
            step.slots,
            step.token_starts,
            step.table_starts,
            step.block_tables,
            step.logit_rows,
            self._progress,
        )

    def sample(self, rows: list[SampleRow]) -> list[int]:
        self._samples = self._cpu.sample(self._logits.rows, rows)
        return self._samples

    def score(self, rows: list[ScoreRow]) -> list[Score | None]:
        return [
            Score(logprobs[0], rank, top_ids, logprobs[1:]) if rank else None
            for rank, top_ids, logprobs in self._cpu.score(self._logits.rows, rows)
        ]

    def logits(self) -> NDArray[np.float32]:
        return self._logits.buffer[: self._logit_count, : self._logits.width].copy()


class NativeBackend:
    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or _kernels.instruction_sets()[0]
        self.cpu = _kernels.Cpu(instruction_set, threads)
        self.description = f"native ({instruction_set}, {threads} thread{'s' * (threads > 1)})"

    def packed_bytes(self, weight: Weight, dtype: Dtype) -> int:
        return layout.part_starts(weight)[-1] * (weight.inputs or 1) * DTYPE_BYTES[dtype]

    def pack(self, weight: Weight, parts: Iterable[Bytes], into: Packed) -> None:
        # A vector is float32, and packs like a matrix with one input.
        matrix = layout.matrix(weight, into)
        for (_, outputs), start, part in zip(weight.parts, layout.part_starts(weight)[:-1], parts, strict=True):
            self.cpu.pack(matrix, start, part, outputs)

    def kv_block_bytes(self, kv: KvShape) -> int:
        return kv.layers * layout.kv_layer_bytes(kv)

    def device_memory(self) -> None:
        return None

    def load(
        self, model: Model, weights: Mapping[Weight, Packed], kv: KvShape, pool: Bytes | None, limits: Limits
    ) -> NativeExecutor:
        if pool is None:
            raise ValueError("The native kernels need a KV pool in the host's memory.")
        return NativeExecutor(self.cpu, model, Recorder(self.cpu, weights, kv, pool, limits), limits)

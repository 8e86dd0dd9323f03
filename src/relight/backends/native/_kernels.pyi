"""The compiled kernels. They keep bare addresses, so the caller must keep every array alive."""

import enum

import numpy as np
from numpy.typing import NDArray

from relight.backends.interface import Bytes
from relight.backends.sampling import SampleRow, ScoreRow
from relight.backends.step import Ints

LANES: int

def instruction_sets() -> list[str]:
    """Those that this processor can run, best first."""

class Dtype(enum.Enum):
    float32 = ...
    float16 = ...
    bfloat16 = ...

class Rows:
    def __init__(self, data: NDArray[np.float32], width: int, logit_rows_only: bool, /) -> None: ...

class Matrix:
    def __init__(self, data: Bytes, dtype: Dtype, panels: int, inputs: int, /) -> None: ...

class KvLayer:
    def __init__(
        self, data: Bytes, dtype: Dtype, block_stride: int, block_size: int, kv_heads: int, head_dim: int, /
    ) -> None: ...

class Cpu:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def pack(self, matrix: Matrix, first_row: int, source: Bytes, rows: int, /) -> None: ...
    def sample(self, logits: Rows, rows: list[SampleRow], /) -> list[int]: ...
    def score(self, logits: Rows, rows: list[ScoreRow], /) -> list[tuple[int, list[int], list[float]]]:
        """Each row's rank (0 if not finite), top ids, and the logprobs of its own token and then of those."""

class Program:
    def embed(self, cpu: Cpu, table: Matrix, out: Rows, /) -> None: ...
    def rms_norm(self, cpu: Cpu, x: Rows, weight: Bytes, eps: float, out: Rows, /) -> None: ...
    def add_rms_norm(
        self, cpu: Cpu, x: Rows, residual: Rows, weight: Bytes, eps: float, out: Rows, total: Rows, /
    ) -> None: ...
    def linear(self, cpu: Cpu, x: Rows, matrix: Matrix, bias: Bytes, gated: bool, out: Rows, /) -> None: ...
    def select_logit_rows(self, cpu: Cpu, x: Rows, out: Rows, /) -> None: ...
    def rotary_angles(self, cpu: Cpu, frequencies: NDArray[np.float32], out: Rows, /) -> None: ...
    def rotary_kv_write(self, cpu: Cpu, qkv: Rows, angles: Rows, cache: KvLayer, queries: Rows, /) -> None: ...
    def attention(self, cpu: Cpu, queries: Rows, cache: KvLayer, scale: float, out: Rows, /) -> None: ...
    def replay(
        self,
        token_ids: Ints,
        positions: Ints,
        slots: Ints,
        token_starts: Ints,
        table_starts: Ints,
        block_tables: Ints,
        logit_rows: Ints,
        progress: NDArray[np.int64],
        /,
    ) -> None: ...

"""The compiled kernels. They keep bare addresses, so the caller must keep every array alive.

An empty array stands for none. csrc/kernels.h describes the arguments.
"""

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
    float8 = ...
    int4 = ...
    int5 = ...
    int6 = ...
    int8 = ...

class Shift(enum.Enum):
    midpoint = ...
    zeros = ...
    minimums = ...

class Arithmetic(enum.Enum):
    floats = ...
    integers = ...
    mixed_integers = ...

class Activation(enum.Enum):
    none = ...
    silu = ...
    gelu_tanh = ...

class Rows:
    def __init__(self, data: NDArray[np.float32], width: int, logit_rows_only: bool, copies: int, /) -> None: ...

class Matrix:
    def __init__(
        self,
        data: Bytes,
        dtype: Dtype,
        panels: int,
        inputs: int,
        group: int,
        scales: Dtype,
        shift: Shift,
        arithmetic: Arithmetic,
        order: Bytes,
        /,
    ) -> None: ...

class Band:
    def __init__(
        self, matrix: Matrix, group: int, x_column: int, out_column: int, outputs: int, scale: float, /
    ) -> None: ...

class Bands:
    def __init__(self, bands: list[Band], /) -> None: ...
    def replace(self, bands: list[Band], /) -> None: ...

class Grouping:
    def __init__(self, memory: Ints, groups: int, /) -> None:
        """The memory holds groups + 1 starts, and then the rows."""

class Norm:
    def __init__(self, weight: Bytes, bias: Bytes, eps: float, /) -> None: ...

class KvLayer:
    def __init__(
        self, data: Bytes, dtype: Dtype, block_stride: int, block_size: int, kv_heads: int, head_dim: int, /
    ) -> None: ...

class Cpu:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def pack(
        self, matrix: Matrix, first_row: int, values: Bytes, dtype: Dtype, rows: int, scales: Bytes, shifts: Bytes, /
    ) -> None: ...
    def sample(self, logits: Rows, rows: list[SampleRow], /) -> list[int]: ...
    def score(self, logits: Rows, rows: list[ScoreRow], /) -> list[tuple[int, list[int], list[float]]]:
        """Each row's rank (0 if not finite), top ids, and the logprobs of its own token and then of those."""
    def read(self, memory: Bytes, /) -> float:
        """Reads it as fast as the threads can, and returns the bytes read."""
    def compute(self, integers: bool, /) -> float:
        """Multiplies and adds for a few milliseconds, and returns the operations done."""

class Program:
    def embed(self, cpu: Cpu, table: Matrix, by_position: bool, out: Rows, /) -> None: ...
    def norm(self, cpu: Cpu, x: Rows, norm: Norm, out: Rows, /) -> None: ...
    def add_norm(self, cpu: Cpu, x: Rows, residual: Rows, norm: Norm, out: Rows, total: Rows, /) -> None: ...
    def scale(self, cpu: Cpu, x: Rows, factor: float, out: Rows, /) -> None: ...
    def multiply(
        self,
        cpu: Cpu,
        x: Rows,
        bands: Bands,
        grouping: Grouping,
        bias: Bytes,
        activation: Activation,
        gated: bool,
        adds: bool,
        out: Rows,
        /,
    ) -> None: ...
    def activate(self, cpu: Cpu, x: Rows, activation: Activation, gated: bool, out: Rows, /) -> None: ...
    def route(self, cpu: Cpu, logits: Rows, normalize: bool, shares: Rows, grouping: Grouping, /) -> None: ...
    def mix(self, cpu: Cpu, x: Rows, shares: Rows, out: Rows, /) -> None: ...
    def group_by_adapter(self, cpu: Cpu, logit_rows_only: bool, grouping: Grouping, /) -> None: ...
    def select_logit_rows(self, cpu: Cpu, x: Rows, out: Rows, /) -> None: ...
    def rotary_angles(self, cpu: Cpu, frequencies: NDArray[np.float32], magnitude: float, out: Rows, /) -> None: ...
    def rotary_kv_write(
        self, cpu: Cpu, qkv: Rows, angles: Rows, query_norm: Norm, key_norm: Norm, cache: KvLayer, queries: Rows, /
    ) -> None: ...
    def attention(self, cpu: Cpu, queries: Rows, cache: KvLayer, scale: float, window: int, out: Rows, /) -> None: ...
    def replay(
        self,
        token_ids: Ints,
        positions: Ints,
        slots: Ints,
        adapters: Ints,
        token_starts: Ints,
        table_starts: Ints,
        block_tables: Ints,
        logit_rows: Ints,
        progress: NDArray[np.int64],
        /,
    ) -> None: ...

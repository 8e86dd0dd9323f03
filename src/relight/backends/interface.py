"""What the engine asks of a back end."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from relight.backends.ops import Model, Weight
from relight.backends.sampling import SampleRow, ScoreRow
from relight.backends.step import Step
from relight.messages import Score

Bytes = NDArray[np.uint8]
Dtype = Literal["float32", "float16", "bfloat16"]
DTYPE_BYTES: dict[Dtype, int] = {"float32": 4, "float16": 2, "bfloat16": 2}


class Packed(NamedTuple):
    """A weight in a back end's own layout."""

    data: Bytes
    dtype: Dtype


@dataclass(frozen=True)
class KvShape:
    layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: Dtype


@dataclass(frozen=True)
class Limits:
    """The most that a step will hold, and the blocks that it may name."""

    tokens: int
    logit_rows: int
    blocks: int


class Executor(Protocol):
    """One loaded model. Rows are those of the last forward pass's logits."""

    def report_progress(self, into: NDArray[np.int64]) -> list[str]:
        """Keeps the running operation's index in into[0] from now on, and returns the operations' names.

        A back end whose Python stack already shows the operation returns none.
        """

    def forward(self, step: Step) -> None: ...

    def sample(self, rows: list[SampleRow]) -> list[int]:
        """Gives NOT_FINITE for a row with a NaN or an infinity."""

    def score(self, rows: list[ScoreRow]) -> list[Score | None]:
        """Gives None for a row with a NaN or an infinity."""

    def logits(self) -> NDArray[np.float32]: ...


class Backend(Protocol):
    description: str

    def packed_bytes(self, weight: Weight, dtype: Dtype) -> int: ...

    def pack(self, weight: Weight, parts: Iterable[Bytes], into: Packed) -> None:
        """Parts are row-major, and already in the dtype to store. The target starts out zeroed."""

    def kv_block_bytes(self, kv: KvShape) -> int: ...

    def device_memory(self) -> int | None:
        """Free bytes on the accelerator, or None when the model runs in the host's memory."""

    def load(
        self, model: Model, weights: Mapping[Weight, Packed], kv: KvShape, pool: Bytes | None, limits: Limits
    ) -> Executor:
        """`pool` is [blocks, kv_block_bytes], perhaps with gaps between blocks. An accelerator makes its own."""

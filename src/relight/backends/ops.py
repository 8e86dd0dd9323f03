"""All that a model may use: weights that it declares, and operations on activations that it can't look into."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

Tensor = TypeVar("Tensor")  # one row for each token of the step


@dataclass(frozen=True)
class Weight:
    """Checkpoint tensors stacked along their outputs, so that one product computes them all."""

    parts: tuple[tuple[str, int], ...]  # each tensor's name and outputs
    inputs: int | None = None  # None for a vector
    gated: bool = False  # the two parts are the gate and the up half of a gated activation

    @property
    def name(self) -> str:
        return self.parts[0][0]

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)


class Ops(Protocol[Tensor]):
    """Token ids, positions and block tables come from the step that is running."""

    def embed(self, table: Weight) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor: ...

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Weight, eps: float) -> tuple[Tensor, Tensor]:
        """Returns the norm of x + residual, and that sum."""

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        """A gated weight gives silu(gate) * up."""

    def rotary_angles(self, frequencies: tuple[float, ...]) -> Tensor:
        """The cosines, then the sines, of each token's position times the frequencies."""

    def rotary_kv_write(self, qkv: Tensor, angles: Tensor, layer: int) -> Tensor:
        """Rotates queries and keys, caches keys and values, and returns the queries."""

    def attention(self, queries: Tensor, layer: int, scale: float) -> Tensor:
        """Each token attends to the cached positions of its sequence, up to its own."""

    def select_logit_rows(self, x: Tensor) -> Tensor:
        """Keeps only the tokens whose logits the step asks for."""


class Model(Protocol):
    @property
    def weights(self) -> list[Weight]: ...

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """Returns the logits. It may be called only once and replayed, so it must do nothing but call `ops`."""

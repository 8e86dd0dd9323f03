"""Lays a model's weights out in one block of memory, the same way in every engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from relight.backends.interface import Backend, Bytes, Dtype, Packed
from relight.backends.ops import Model, Weight
from relight.errors import StartupError
from relight.weights.checkpoint import StoredTensor

_ALIGNMENT = 64
# Some checkpoints store these although they follow from the config.
_REDUNDANT = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


class _Place(NamedTuple):
    start: int
    end: int
    dtype: Dtype


def stored_dtypes(model: Model, checkpoint: Mapping[str, StoredTensor]) -> list[Dtype]:
    """Checks the checkpoint against the model, without reading any tensor, and gives the dtype for each weight."""
    dtypes: list[Dtype] = []
    for weight in model.weights:
        found = {_find(checkpoint, name, outputs, weight.inputs).dtype for name, outputs in weight.parts}
        dtypes.append(found.pop() if weight.inputs and len(found) == 1 else "float32")
    used = {name for weight in model.weights for name, _ in weight.parts}
    for name, tensor in checkpoint.items():
        if name not in used and not name.endswith(_REDUNDANT):
            raise StartupError(f"{tensor.path} holds {name}, which the model in config.json has no place for.")
    return dtypes


class WeightLayout:
    def __init__(self, model: Model, dtypes: Sequence[Dtype], backend: Backend) -> None:
        self._backend = backend
        self._places: dict[Weight, _Place] = {}
        self.size = 0
        for weight, dtype in dict(zip(model.weights, dtypes, strict=True)).items():  # a tied weight is listed twice
            end = self.size + backend.packed_bytes(weight, dtype)
            self._places[weight] = _Place(self.size, end, dtype)
            self.size = -(-end // _ALIGNMENT) * _ALIGNMENT

    def fill(self, memory: Bytes, checkpoint: Mapping[str, StoredTensor], make_room: Callable[[int], None]) -> None:
        """Packs every weight. `make_room` first hears how far into the memory it reaches."""
        for weight, place in self._places.items():
            make_room(place.end)
            parts = (checkpoint[name].read(place.dtype) for name, _ in weight.parts)
            self._backend.pack(weight, parts, Packed(memory[place.start : place.end], place.dtype))

    def views(self, memory: Bytes) -> dict[Weight, Packed]:
        return {weight: Packed(memory[at.start : at.end], at.dtype) for weight, at in self._places.items()}


def _find(checkpoint: Mapping[str, StoredTensor], name: str, outputs: int, inputs: int | None) -> StoredTensor:
    if name not in checkpoint:
        raise StartupError(f"The checkpoint has no tensor {name}. Is a file missing, or config.json another model's?")
    tensor, shape = checkpoint[name], (outputs, inputs) if inputs else (outputs,)
    if tensor.shape != shape:
        raise StartupError(f"{name} in {tensor.path} has the shape {tensor.shape}, but config.json implies {shape}.")
    return tensor

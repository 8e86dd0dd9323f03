"""Picks the reader for a model's files, and the encoding for each part of each weight."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from relight.backends.ops import Part, Weight
from relight.checkpoints.gguf.header import is_gguf
from relight.checkpoints.weights.slices import transposed
from relight.checkpoints.weights.source import Checkpoint, Source, constant
from relight.encoding import BITS, BLOCK, INT8_FOR_INT16, INT12, INT16, Arithmetic, Encoding, whole_row
from relight.models.config import ModelConfig

# No CPU multiplies FP8. Rounding it again to this adds little, because int8's error is a fraction of FP8's own.
_FLOAT8_ON_A_CPU = Encoding("int8", 2 * BLOCK, "float16", arithmetic="mixed_integers")
# Fewer weights than this stay in the processor's caches, where 12 bits would be no faster than 16.
_LEAST_NARROWED_WEIGHTS = 16 << 20


def read_sources(
    weights: Iterable[Weight],
    path: Path,
    config: ModelConfig,
    *,
    dummy: bool,
    all_used: bool = True,
    tower: bool = False,
) -> dict[Weight, list[Source]]:
    """Checks every tensor's name, type and shape. A GGUF file is its own config, so it is read even for `dummy`."""
    checkpoint: Checkpoint
    if tower and is_gguf(path):
        from relight.checkpoints.weights.mmproj_checkpoint import MmprojCheckpoint

        checkpoint = MmprojCheckpoint(config)
    elif is_gguf(path):
        from relight.checkpoints.weights.gguf_checkpoint import GgufCheckpoint

        checkpoint = GgufCheckpoint(path, config)
    elif dummy:
        from relight.checkpoints.weights.dummy import DummyCheckpoint

        checkpoint = DummyCheckpoint(config)
    else:
        from relight.checkpoints.weights.safetensors_checkpoint import HubCheckpoint

        checkpoint = HubCheckpoint(path, config, tower=tower)

    def source(weight: Weight, part: Part) -> Source:
        if other := weight.transpose_of:
            return transposed(checkpoint.source(other, other.parts[0]), other.outputs)
        return checkpoint.source(weight, part) if part.constant is None else constant(part.constant)

    sources = {weight: [source(weight, part) for part in weight.parts] for weight in weights}
    if all_used:
        checkpoint.check_all_used()
    return sources


def choose_encodings(
    sources: dict[Weight, list[Source]],
    quantization: str | None,
    roundings: frozenset[Arithmetic],
    *,
    pools: bool = False,
    decodes: bool = False,
) -> list[list[Encoding]]:
    """Most pooling models are published in float32, though 16 bits move their vectors by less than a millionth.

    A model that `decodes` reads all of its weights for a single token, so its speed follows from their size. It gets 12
    bits, unless it has experts. Their routing turns small errors into large ones, and Granite's reached 0.010.
    """
    is_large = sum(weight.outputs * (weight.inputs or 1) for weight in sources) >= _LEAST_NARROWED_WEIGHTS
    narrows = decodes and is_large and not any(weight.role == "router" for weight in sources)

    def choose(weight: Weight, part: Part, stored: Encoding) -> Encoding:
        encoding = _encoding(weight, part, stored, quantization)
        rounding, whole_blocks = encoding, (weight.inputs or 1) % BLOCK == 0
        if encoding.dtype.startswith("int"):
            mixes = not stored.group and whole_blocks  # stored codes can't be mixed any more
            rounding = replace(encoding, arithmetic="mixed_integers" if mixes else "integers")
            # Unmixed inputs of 8 bits would cause more error than weights of 8 bits do.
            if encoding.dtype == "int8" and not mixes and "int16_inputs" in roundings:
                rounding = replace(encoding, arithmetic="int16_inputs")
        elif encoding.dtype == "float8" and whole_blocks and not encoding.reordered:
            rounding = _FLOAT8_ON_A_CPU
        elif BITS[encoding.dtype] == 16 or (pools and weight.is_matrix and weight.role == "layer"):
            rounding = INT12 if narrows else INT16
        if rounding.is_mixed and rounding.dtype == "int8" and INT8_FOR_INT16.arithmetic in roundings:
            rounding = INT8_FOR_INT16
        return rounding if rounding.arithmetic in roundings and weight.role != "router" else encoding

    return [
        [choose(weight, part, each.encoding) for part, each in zip(weight.parts, parts, strict=True)]
        for weight, parts in sources.items()
    ]


def _encoding(weight: Weight, part: Part, stored: Encoding, quantization: str | None) -> Encoding:
    """The encoding for one part. The parts that are most sensitive to quantization keep more bits.

    Errors in a router change which experts run, and those in the vocabulary's matrices reach the logits directly.
    Attention's values take a few percent of the weights and cause a quarter of the error, so they get twice the bits.
    """
    if stored.group or not weight.is_matrix or weight.role == "router":
        return stored
    outermost = weight.role in ("embedding", "head")
    if quantization == "int4":
        return Encoding("int8" if outermost or part.values else "int4", BLOCK, "float16")
    if quantization == "int8" and not part.values:
        return Encoding("int8", BLOCK, "float16")
    if quantization == "fp8" and not outermost:
        return Encoding("float8", whole_row(weight.inputs or 1))
    return stored

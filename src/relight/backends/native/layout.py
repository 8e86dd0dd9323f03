"""Sizes and offsets of the packed layouts that csrc/kernels.h describes."""

from relight.backends.interface import DTYPE_BYTES, Bytes, KvShape, Packed
from relight.backends.native import _kernels
from relight.backends.ops import Weight


def padded(width: int) -> int:
    return -(-width // _kernels.LANES) * _kernels.LANES


def part_starts(weight: Weight) -> list[int]:
    """Each part's first output, and then the padded total. The halves of a gated weight start on whole panels."""
    starts = [0]
    for _, outputs in weight.parts:
        starts.append(starts[-1] + (padded(outputs) if weight.gated else outputs))
    return [*starts[:-1], padded(starts[-1])]


def matrix(weight: Weight, packed: Packed) -> _kernels.Matrix:
    panels = part_starts(weight)[-1] // _kernels.LANES
    return _kernels.Matrix(packed.data, _kernels.Dtype[packed.dtype], panels, weight.inputs or 1)


def kv_layer_bytes(kv: KvShape) -> int:
    """One layer's share of a block."""
    return kv.kv_heads * kv.block_size * (kv.head_dim + padded(kv.head_dim)) * DTYPE_BYTES[kv.dtype]


def kv_layer(kv: KvShape, pool: Bytes, layer: int) -> _kernels.KvLayer:
    start, stride = pool[0, layer * kv_layer_bytes(kv) :], pool.strides[0] // DTYPE_BYTES[kv.dtype]
    return _kernels.KvLayer(start, _kernels.Dtype[kv.dtype], stride, kv.block_size, kv.kv_heads, kv.head_dim)

"""Sizes and offsets of the packed layouts that csrc/kernels.h describes."""

import functools

import numpy as np

from relight.backends.interface import Bytes, CacheLayout, Piece
from relight.backends.native import _kernels
from relight.backends.ops import Cache, Latent, State, Weight
from relight.encoding import BITS, Dtype, Encoding

NOTHING: Bytes = np.empty(0, np.uint8)
_DTYPES, _SHIFTS = dict(_kernels.Dtype.__members__), dict(_kernels.Shift.__members__)
_ARITHMETICS = dict(_kernels.Arithmetic.__members__)


def padded(width: int) -> int:
    return -(-width // _kernels.LANES) * _kernels.LANES


def part_starts(weight: Weight) -> list[int]:
    """Each part's first output, and then the padded total. The halves of a gated weight start on whole panels."""
    starts = [0]
    for part in weight.parts:
        starts.append(starts[-1] + (padded(part.outputs) if weight.gated else part.outputs))
    return [*starts[:-1], padded(starts[-1])]


def packed_bytes(weight: Weight, encoding: Encoding) -> int:
    """The bytes of the panels, plus those of the input permutation if the encoding has one."""
    inputs = weight.inputs or 1
    scale_bits = encoding.groups(inputs) * encoding.numbers_per_group * BITS[encoding.scales]
    row_bits = (padded(inputs) if encoding.group else inputs) * BITS[encoding.dtype] + scale_bits
    return part_starts(weight)[-1] * row_bits // 8 + 4 * inputs * encoding.reordered


def order_of(piece: Piece) -> Bytes:
    return piece.data[-4 * (piece.weight.inputs or 1) :] if piece.encoding.reordered else NOTHING


def matrix(piece: Piece) -> _kernels.Matrix:
    """The kernels' view of a piece. A vector is laid out as a float32 matrix with one input."""
    weight, encoding, data = piece
    order = order_of(piece)
    view = _kernels.Matrix(
        data[: -len(order)] if encoding.reordered else data,
        _DTYPES[encoding.dtype],
        part_starts(weight)[-1] // _kernels.LANES,
        weight.inputs or 1,
        encoding.group,
        _DTYPES[encoding.scales],
        _SHIFTS[encoding.shift],
        _ARITHMETICS[encoding.arithmetic],
        order,
    )
    if encoding.table:
        view.look_up_in(_lookup_table(encoding))
    return view


@functools.cache  # which also keeps it alive for the kernels
def _lookup_table(encoding: Encoding) -> _kernels.LookupTable:
    return _kernels.LookupTable(list(encoding.levels))


def cache_bytes(holds: Cache, block_size: int, dtype: Dtype) -> int:
    if isinstance(holds, State):
        return 4 * sum(rows * padded(width) for rows, width in holds.shapes)
    if isinstance(holds, Latent):
        return block_size * sum(map(padded, holds)) * BITS[dtype] // 8
    key_size = padded(holds.head_dim) + 2 if dtype == "int16" else holds.head_dim  # with its scale and the value's
    return holds.heads * block_size * (key_size + padded(holds.head_dim)) * BITS[dtype] // 8


def kv_layer(cache: CacheLayout, pool: Bytes, layer: int) -> _kernels.KvLayer:
    (kv, at), stride = cache.kv(layer), pool.strides[0] * 8 // BITS[cache.dtype]
    dtype = _DTYPES[cache.dtype]
    return _kernels.KvLayer(pool[0, at.start :], dtype, stride, cache.block_size, kv.heads, kv.head_dim, at.group)


def latent_layer(cache: CacheLayout, pool: Bytes, layer: int) -> _kernels.LatentLayer:
    (latent, at), stride = cache.latent(layer), pool.strides[0] * 8 // BITS[cache.dtype]
    return _kernels.LatentLayer(pool[0, at.start :], _DTYPES[cache.dtype], stride, cache.block_size, *latent, at.group)


def state_layer(
    cache: CacheLayout, pool: Bytes, layer: int, matrix: int, shape: tuple[int, int]
) -> _kernels.StateLayer:
    before, at = cache.state(layer, matrix, shape)
    return _kernels.StateLayer(
        pool[0, at.start + cache_bytes(before, cache.block_size, cache.dtype) :], pool.strides[0] // 4, at.group
    )

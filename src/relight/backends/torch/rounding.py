"""Rounding weights and inputs to codes. The arithmetic is the native kernels' own, so both pick the same codes."""

import torch
from torch import Tensor

from relight.encoding import BITS, BLOCK, Encoding

FLOAT8_LARGEST = 448.0
# Mixing inputs keeps the dot product with mixed weights, and mixing those weights as inputs restores them.
MIX_WEIGHTS, MIX_INPUTS = 0.125, 0.25
_LANES, _SCALE_TRIES = 16, 8


def midpoint(encoding: Encoding) -> int:
    return 0 if encoding.dtype in ("float8", "int12", "int16") else 1 << BITS[encoding.dtype] - 1


def mixed(values: Tensor, factor: float) -> Tensor:
    """A Hadamard transform of each block, which spreads a value that is far larger than the rest over all of them."""
    for level in range(BLOCK.bit_length() - 1):
        first, second = torch.unflatten(values, 1, (-1, 2, 1 << level)).unbind(2)
        values = torch.stack([first + second, first - second], dim=2).flatten(1)
    return values * factor


def rounded_inputs(x: Tensor, encoding: Encoding) -> Tensor:
    """What a product with this encoding makes of its inputs, which are in the stored order."""
    if encoding.arithmetic == "floats":
        return x
    if encoding.is_mixed:
        x = mixed(x, MIX_INPUTS)
    if encoding.arithmetic in ("int16", "mixed_int16"):
        codes, scales = _as_int16(_groups(x, encoding.group), weight_bits=None)
        return (codes * scales[..., None]).flatten(1)[:, : x.shape[1]]
    blocks = _groups(x, BLOCK // 2 if (encoding.group | x.shape[1]) % BLOCK else BLOCK)
    largest = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    highest = 32767 if encoding.arithmetic == "int16_inputs" else 127
    codes = (blocks * (torch.full_like(largest, highest) / largest)).round()
    return (codes * (largest * (1 / highest))).flatten(1)[:, : x.shape[1]]


def quantize(values: Tensor, encoding: Encoding, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The nearest codes, still as floats, and their scales."""
    if encoding.is_mixed:
        values = mixed(values, MIX_WEIGHTS)
    if encoding.arithmetic in ("int16", "mixed_int16"):
        codes, scales = _as_int16(_groups(values, encoding.group), weight_bits=BITS[encoding.dtype])
        return codes.flatten(1)[:, : values.shape[1]] + midpoint(encoding), scales
    groups, middle = _groups(values, encoding.group), midpoint(encoding)
    highest, lowest = groups.amax(-1), groups.amin(-1)
    extremes = torch.where(highest > -lowest, highest, lowest)
    scales = (_best_scales(groups, extremes, middle) if middle else extremes.abs() / FLOAT8_LARGEST).to(scale_dtype)
    ratios = (groups / torch.where(scales == 0, 1, scales)[..., None]).flatten(1)[:, : values.shape[1]]
    return _codes(ratios, middle) if middle else ratios.clamp(-FLOAT8_LARGEST, FLOAT8_LARGEST), scales


def _as_int16(groups: Tensor, *, weight_bits: int | None) -> tuple[Tensor, Tensor]:
    """The codes and the scales of csrc/kernels/int16.h."""
    lengths = _sum(groups * groups).sqrt()
    largest = groups.abs().amax(-1)
    size, dropped_bits = {
        None: (largest.maximum(lengths / 2), 0xFFFFF),
        8: (largest * 256, 0),
        12: (largest * 16, 0x7FFFFF),
        16: (lengths, 0x7FFFFF),
    }[weight_bits]
    rounded_up = ((size * 1.01 + 2.0**-50).view(torch.int32) | dropped_bits) + 1
    scales = rounded_up.view(torch.float32) * 2.0**-15 + lengths * 0
    return (groups * (1 / scales[..., None])).round(), scales


def _best_scales(groups: Tensor, extremes: Tensor, middle: int) -> Tensor:
    """Tries a few codes for each extreme, around the lowest, and keeps the fitted scale that leaves the least error."""
    first, step = (0, 1) if middle == 128 else (0.75, 0.25)
    best, best_scales = torch.zeros_like(extremes), extremes / -middle
    for attempt in range(_SCALE_TRIES):
        factors = torch.full_like(extremes, attempt * step - (middle + first)) / extremes
        codes = _codes(groups * factors[..., None], middle) - middle
        products = _sum(codes * groups)
        scales = products / _sum(codes * codes)
        better = products * scales > best
        best, best_scales = torch.where(better, products * scales, best), torch.where(better, scales, best_scales)
    return best_scales + extremes * 0


def _codes(ratios: Tensor, middle: int) -> Tensor:
    return (ratios + (middle + 0.5)).nan_to_num().clamp(0, 2 * middle - 1).floor()


def _groups(values: Tensor, size: int) -> Tensor:
    return torch.unflatten(torch.nn.functional.pad(values, (0, -values.shape[1] % size)), 1, (-1, size))


def _sum(groups: Tensor) -> Tensor:
    """In the order of the kernels: vector by vector, and then their halves."""
    total, *rest = groups.chunk(groups.shape[-1] // _LANES, -1)
    total = sum(rest, total)
    while total.shape[-1] > 1:
        total = torch.add(*total.chunk(2, -1))
    return total[..., 0]

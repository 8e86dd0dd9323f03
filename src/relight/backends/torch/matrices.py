"""Matrices on the torch back end. They stay at their stored width, and are widened for each use.

Each row is its scales, its shifts, and then its values. Codes of fewer than 8 bits are split into one plane for each
bit. The order of the inputs, if they have their own, follows the last row.
"""

import warnings

import numpy as np
import torch
from torch import Tensor

from relight.backends.interface import Bytes, Piece, Slab
from relight.backends.ops import Weight
from relight.config.encoding import BITS, Dtype, Encoding

FLOAT8_LARGEST = 448.0


def torch_dtype(dtype: Dtype) -> torch.dtype:
    named: torch.dtype = (
        torch.uint8 if "int" in dtype else getattr(torch, {"float8": "float8_e4m3fn"}.get(dtype, dtype))
    )
    return named


def as_tensor(data: Bytes) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # sealed weights are read-only, which torch warns of
        return torch.from_numpy(data)


def packed_bytes(weight: Weight, encoding: Encoding) -> int:
    inputs = weight.inputs or 1
    return weight.outputs * sum(_row_bytes(inputs, encoding)) + 4 * inputs * encoding.reordered


def pack(into: Piece, part: int, first_output: int, slab: Slab) -> None:
    weight, encoding, data = into
    values = _typed(as_tensor(slab.values.view(np.uint8)), torch_dtype(slab.dtype))
    numbers = [torch.tensor(each) for each in (slab.scales, slab.shifts) if each is not None]
    if encoding.group and not numbers:
        values, *numbers = _quantize(values.float(), encoding)
    if (bits := BITS[encoding.dtype]) < 8:
        planes = [np.packbits(values.numpy() >> bit & 1, axis=1, bitorder="little") for bit in range(bits)]
        values = torch.from_numpy(np.concatenate(planes, axis=1))
    columns = [*(each.to(torch_dtype(encoding.scales)) for each in numbers), values]
    rows = torch.cat([_typed(each, torch.uint8) for each in columns], dim=1).numpy()
    start = (sum(each.outputs for each in weight.parts[:part]) + first_output) * rows.shape[1]
    data[start : start + rows.size] = rows.ravel()
    if slab.order is not None:
        data[-slab.order.nbytes :] = slab.order.view(np.uint8)


class Matrix:
    def __init__(self, piece: Piece, device: torch.device) -> None:
        weight, self._encoding, data = piece
        self._inputs, self._sizes = weight.inputs or 1, _row_bytes(weight.inputs or 1, self._encoding)
        size, memory = weight.outputs * sum(self._sizes), as_tensor(data).to(device)
        self._rows = memory[:size].view(weight.outputs, -1)
        self._columns = _typed(memory[size:], torch.int32).argsort() if self._encoding.reordered else slice(None)

    def floats(self, outputs: Tensor | slice = slice(None)) -> Tensor:
        encoding, inputs, bits = self._encoding, self._inputs, BITS[self._encoding.dtype]
        if not encoding.group:
            return self._rows[outputs].view(torch_dtype(encoding.dtype)).float()
        numbers, codes = torch.split(self._rows[outputs], list(self._sizes), dim=1)
        if bits < 8:
            places = torch.arange(8, dtype=torch.uint8, device=codes.device)
            planes = (torch.unflatten(codes, 1, (bits, -1))[..., None] >> places & 1).flatten(2)[..., :inputs]
            codes = (planes << places[:bits, None]).sum(1, dtype=torch.uint8)
        values = _typed(codes, torch_dtype(encoding.dtype)).float()
        scales, *shifts = (
            each.repeat_interleave(encoding.group, dim=1)[:, :inputs]
            for each in _typed(numbers, torch_dtype(encoding.scales)).float().chunk(encoding.numbers_per_group, dim=1)
        )
        if encoding.shift == "minimums":
            return (values * scales + shifts[0])[:, self._columns]
        return ((values - (shifts[0] if shifts else _midpoint(encoding))) * scales)[:, self._columns]


def _row_bytes(inputs: int, encoding: Encoding) -> tuple[int, int]:
    """For its scales and shifts, and for its values."""
    bits = BITS[encoding.dtype]
    numbers = encoding.groups(inputs) * encoding.numbers_per_group * BITS[encoding.scales] // 8
    return numbers, bits * -(-inputs // 8) if bits < 8 else inputs * bits // 8


def _midpoint(encoding: Encoding) -> int:
    return 0 if encoding.dtype == "float8" else 1 << BITS[encoding.dtype] - 1


def _quantize(values: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor]:
    """The nearest codes, and their scales. A group's extreme value takes the code that lies furthest from zero."""
    inputs, midpoint = values.shape[1], _midpoint(encoding)
    groups = torch.unflatten(torch.nn.functional.pad(values, (0, -inputs % encoding.group)), 1, (-1, encoding.group))
    highest, lowest = groups.amax(-1), groups.amin(-1)
    extremes = torch.where(highest > -lowest, highest, lowest)
    scales = (extremes / -midpoint if midpoint else extremes.abs() / FLOAT8_LARGEST).to(torch_dtype(encoding.scales))
    ratios = (groups / torch.where(scales == 0, 1, scales)[..., None]).flatten(1)[:, :inputs]
    codes = (
        (ratios + (midpoint + 0.5)).clamp(0, 2 * midpoint - 1)
        if midpoint
        else ratios.clamp(-FLOAT8_LARGEST, FLOAT8_LARGEST)
    )
    return codes.to(torch_dtype(encoding.dtype)), scales


def _typed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes. The copy aligns them."""
    return tensor.flatten().clone().view(dtype).view(*tensor.shape[:-1], -1)

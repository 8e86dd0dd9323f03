"""Matrices on the torch back end. They stay at their stored width, and are widened for each use.

Each row is its scales, its shifts, and then its values. Codes of fewer than 8 bits are split into one plane for each
bit. The order of the inputs, if they have their own, follows the last row.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from relight.backends.interface import Bytes, Piece, Slab
from relight.backends.ops import Weight
from relight.backends.torch import rounding
from relight.encoding import BITS, Dtype, Encoding


def torch_dtype(dtype: Dtype) -> torch.dtype:
    others = {"float8": "float8_e4m3fn", "int12": "int16"}
    named: torch.dtype = getattr(torch, others.get(dtype, dtype if BITS[dtype] > 8 else "uint8"))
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
        codes, *numbers = rounding.quantize(values.float(), encoding, torch_dtype(encoding.scales))
        values = codes.to(torch_dtype(encoding.dtype))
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
    def __init__(self, piece: Piece, device: torch.device, *, half: bool = False) -> None:
        weight, self._encoding, data = piece
        self._inputs, self._sizes = weight.inputs or 1, _row_bytes(weight.inputs or 1, self._encoding)
        size, memory = weight.outputs * sum(self._sizes), as_tensor(data).to(device)
        self._rows = memory[:size].view(weight.outputs, -1)
        self._order = _typed(memory[size:], torch.int32) if self._encoding.reordered else None
        self._half = half
        if half and self._encoding.dtype == "bfloat16":
            self._rows, self._encoding = self._rows.view(torch.bfloat16).half().view(torch.uint8), Encoding("float16")

    def apply(self, x: Tensor) -> Tensor:
        stored_order = x if self._order is None else x[:, self._order]
        if self._half:
            plain = self._encoding.dtype == "float16"
            values = self._rows.view(torch.float16) if plain else self._stored(slice(None)).half()
            return (stored_order.half() @ values.T).float()
        return rounding.rounded_inputs(stored_order, self._encoding) @ self._stored(slice(None)).T

    def floats(self, outputs: Tensor | slice = slice(None)) -> Tensor:
        weights = self._stored(outputs)
        if self._encoding.is_mixed:
            weights = rounding.mixed(weights, rounding.MIX_INPUTS)
        return weights if self._order is None else weights[:, self._order.argsort()]

    def _stored(self, outputs: Tensor | slice) -> Tensor:
        encoding, inputs, bits = self._encoding, self._inputs, BITS[self._encoding.dtype]
        if not encoding.group:
            return self._rows[outputs].view(torch_dtype(encoding.dtype)).float()
        numbers, codes = torch.split(self._rows[outputs], list(self._sizes), dim=1)
        if bits < 8:
            places = torch.arange(8, dtype=torch.uint8, device=codes.device)
            planes = (torch.unflatten(codes, 1, (bits, -1))[..., None] >> places & 1).flatten(2)[..., :inputs]
            codes = (planes << places[:bits, None]).sum(1, dtype=torch.uint8)
        by_group = _typed(numbers, torch_dtype(encoding.scales)).chunk(encoding.numbers_per_group, dim=1)
        return dequantized(_typed(codes, torch_dtype(encoding.dtype)), by_group, encoding, inputs)


def dequantized(codes: Tensor, numbers: Sequence[Tensor], encoding: Encoding, inputs: int) -> Tensor:
    """`numbers` are the scales and perhaps the shifts, each as [output, group]."""
    values = codes[:, :inputs].float()
    scales, *shifts = (each.float().repeat_interleave(encoding.group, dim=1)[:, :inputs] for each in numbers)
    if encoding.table:
        return values.new_tensor(encoding.levels)[values.long()] * scales
    if encoding.shift == "minimums":
        return values * scales + shifts[0]
    return (values - (shifts[0] if shifts else rounding.midpoint(encoding))) * scales


def _row_bytes(inputs: int, encoding: Encoding) -> tuple[int, int]:
    """A row's bytes of scales and shifts, and its bytes of values."""
    bits = BITS[encoding.dtype]
    numbers = encoding.groups(inputs) * encoding.numbers_per_group * BITS[encoding.scales] // 8
    return numbers, bits * -(-inputs // 8) if bits < 8 else inputs * torch_dtype(encoding.dtype).itemsize


def _typed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Reinterprets the bytes as this type, after a copy that aligns them."""
    return tensor.flatten().clone().view(dtype).view(*tensor.shape[:-1], -1)

"""`Ops` that compute nothing: each call adds a kernel, with its buffers, to a program."""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from relight.backends.interface import Bytes, KvShape, Limits, Packed
from relight.backends.native import _kernels, layout
from relight.backends.ops import Weight

_NO_BIAS = np.empty(0, np.uint8)


class Handle:
    """Stands for activations that will exist at replay. Any use outside `Ops` raises, rather than go unrecorded."""

    __slots__ = ("__weakref__", "buffer", "logit_rows_only", "rows", "width")

    def __init__(self, buffer: NDArray[np.float32], width: int, logit_rows_only: bool) -> None:
        self.buffer, self.width, self.logit_rows_only = buffer, width, logit_rows_only
        self.rows = _kernels.Rows(buffer, width, logit_rows_only)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("Activations can only be passed to Ops; anything else would be missing from the recording.")

    # Arithmetic and indexing raise by themselves. These would not.
    __bool__ = __array__ = _refuse


class Recorder:
    def __init__(
        self, cpu: _kernels.Cpu, weights: Mapping[Weight, Packed], kv: KvShape, pool: Bytes, limits: Limits
    ) -> None:
        self.program = _kernels.Program()
        self.operations: list[str] = []  # their names, for crash reports
        self._cpu, self._weights, self._kv, self._pool, self._limits = cpu, weights, kv, pool, limits
        self._kept: list[NDArray[np.float32]] = []  # the program holds only their addresses
        self._spare: defaultdict[tuple[int, int], list[NDArray[np.float32]]] = defaultdict(list)

    def embed(self, table: Weight) -> Handle:
        out = self._output(table.inputs or 1)
        self.program.embed(self._cpu, layout.matrix(table, self._weights[table]), out.rows)
        self.operations.append("embed")
        return out

    def rms_norm(self, x: Handle, weight: Weight, eps: float) -> Handle:
        _expect(x, weight.outputs)
        out = self._output(x.width, x.logit_rows_only)
        self.program.rms_norm(self._cpu, x.rows, self._weights[weight].data, eps, out.rows)
        self.operations.append(f"norm with {weight.name}")
        return out

    def add_rms_norm(self, x: Handle, residual: Handle, weight: Weight, eps: float) -> tuple[Handle, Handle]:
        _expect(x, weight.outputs)
        _expect(residual, x.width, x.logit_rows_only)
        out, total = self._output(x.width, x.logit_rows_only), self._output(x.width, x.logit_rows_only)
        scale = self._weights[weight].data
        self.program.add_rms_norm(self._cpu, x.rows, residual.rows, scale, eps, out.rows, total.rows)
        self.operations.append(f"norm with {weight.name}")
        return out, total

    def linear(self, x: Handle, weight: Weight, bias: Weight | None = None) -> Handle:
        _expect(x, weight.inputs)
        out = self._output(weight.outputs // 2 if weight.gated else weight.outputs, x.logit_rows_only)
        matrix = layout.matrix(weight, self._weights[weight])
        offsets = self._weights[bias].data if bias else _NO_BIAS
        self.program.linear(self._cpu, x.rows, matrix, offsets, weight.gated, out.rows)
        self.operations.append(f"product with {weight.name}")
        return out

    def rotary_angles(self, frequencies: tuple[float, ...]) -> Handle:
        out = self._output(2 * len(frequencies))
        self._kept.append(np.array(frequencies, np.float32))
        self.program.rotary_angles(self._cpu, self._kept[-1], out.rows)
        self.operations.append("rotary angles")
        return out

    def rotary_kv_write(self, qkv: Handle, angles: Handle, layer: int) -> Handle:
        _expect(angles, self._kv.head_dim)
        _expect(qkv, qkv.width, logit_rows_only=False)
        queries = self._output(qkv.width - 2 * self._kv.kv_heads * self._kv.head_dim)
        cache = layout.kv_layer(self._kv, self._pool, layer)
        self.program.rotary_kv_write(self._cpu, qkv.rows, angles.rows, cache, queries.rows)
        self.operations.append(f"KV write in layer {layer}")
        return queries

    def attention(self, queries: Handle, layer: int, scale: float) -> Handle:
        _expect(queries, queries.width, logit_rows_only=False)
        out = self._output(queries.width)
        self.program.attention(self._cpu, queries.rows, layout.kv_layer(self._kv, self._pool, layer), scale, out.rows)
        self.operations.append(f"attention in layer {layer}")
        return out

    def select_logit_rows(self, x: Handle) -> Handle:
        _expect(x, x.width, logit_rows_only=False)
        out = self._output(x.width, logit_rows_only=True)
        self.program.select_logit_rows(self._cpu, x.rows, out.rows)
        self.operations.append("selecting logit rows")
        return out

    def _output(self, width: int, logit_rows_only: bool = False) -> Handle:
        """Once the model drops a handle, no later operation can read it, so its buffer is free for them to write."""
        shape = (self._limits.logit_rows if logit_rows_only else self._limits.tokens, layout.padded(width))
        spare = self._spare[shape]
        if not spare:
            # Fresh pages are aligned, and cost nothing until a step is large enough to reach them.
            pages = mmap.mmap(-1, shape[0] * shape[1] * 4, flags=mmap.MAP_PRIVATE)
            self._kept.append(np.frombuffer(pages, np.float32).reshape(shape))
            spare.append(self._kept[-1])
        handle = Handle(spare.pop(), width, logit_rows_only)
        weakref.finalize(handle, spare.append, handle.buffer)
        return handle


def _expect(x: Handle, width: int | None, logit_rows_only: bool | None = None) -> None:
    """The kernels trust their shapes, so a model's mistake must stop here."""
    if x.width != width:
        raise ValueError(f"Expected activations of width {width}, not {x.width}.")
    if logit_rows_only not in (None, x.logit_rows_only):
        raise ValueError("Activations for all tokens can't be mixed with those for the logit rows.")

"""The torch back end and its executor. Weights stay row-major, at their stored width."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relight.backends.interface import DTYPE_BYTES, Bytes, Dtype, KvShape, Limits, Packed
from relight.backends.ops import Model, Weight
from relight.backends.sampling import SampleRow, ScoreRow
from relight.backends.step import Step
from relight.backends.torch import sampler
from relight.backends.torch.ops import TorchOps
from relight.errors import StartupError
from relight.messages import Score


class TorchExecutor:
    def __init__(self, model: Model, weights: Mapping[Weight, Tensor], cache: Tensor) -> None:
        self._model, self._weights, self._cache = model, weights, cache
        self._logits = torch.empty(0)
        self._samples: list[int] = []

    def report_progress(self, into: NDArray[np.int64]) -> list[str]:
        return []

    def forward(self, step: Step) -> None:
        step = dataclasses.replace(step, token_ids=step.resolved_token_ids(self._samples))
        self._logits = self._model.forward(TorchOps(self._weights, self._cache, step)).cpu()

    def sample(self, rows: list[SampleRow]) -> list[int]:
        self._samples = [sampler.sample(self._logits[how.row], how) for how in rows]
        return self._samples

    def score(self, rows: list[ScoreRow]) -> list[Score | None]:
        return [sampler.score(self._logits[what.row], what) for what in rows]

    def logits(self) -> NDArray[np.float32]:
        return self._logits.numpy()


class TorchBackend:
    def __init__(self, device: str, threads: int) -> None:
        try:
            self._device = torch.zeros(1, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:  # torch uses each for a missing device
            raise StartupError(f"PyTorch can't use --device {device}: {str(error).splitlines()[0]}") from None
        torch.set_num_threads(threads)
        self.description = f"torch ({self._device})"

    def packed_bytes(self, weight: Weight, dtype: Dtype) -> int:
        return weight.outputs * (weight.inputs or 1) * DTYPE_BYTES[dtype]

    def pack(self, weight: Weight, parts: Iterable[Bytes], into: Packed) -> None:
        np.concatenate(list(parts), out=into.data)

    def kv_block_bytes(self, kv: KvShape) -> int:
        return math.prod(_block_shape(kv)) * DTYPE_BYTES[kv.dtype]

    def device_memory(self) -> int | None:
        return None if self._device.type == "cpu" else torch.accelerator.get_memory_info(self._device)[0]

    def load(
        self, model: Model, weights: Mapping[Weight, Packed], kv: KvShape, pool: Bytes | None, limits: Limits
    ) -> TorchExecutor:
        tensors = {}
        for weight, packed in weights.items():
            shape = (weight.outputs, weight.inputs) if weight.inputs else (weight.outputs,)
            tensors[weight] = _view(packed.data, packed.dtype).view(shape).to(self._device)
        if pool is None:
            cache = torch.zeros(limits.blocks, *_block_shape(kv), dtype=getattr(torch, kv.dtype), device=self._device)
        else:
            cache = torch.unflatten(_view(pool, kv.dtype), 1, _block_shape(kv))
        return TorchExecutor(model, tensors, cache)


def _block_shape(kv: KvShape) -> tuple[int, ...]:
    return kv.layers, 2, kv.block_size, kv.kv_heads, kv.head_dim


def _view(data: Bytes, dtype: Dtype) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # sealed weights are read-only, which torch warns of
        view: Tensor = torch.from_numpy(data).view(getattr(torch, dtype))
    return view

"""`Ops` for one step, in float32."""

from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from relight.backends.ops import Weight
from relight.backends.step import Ints, Step


class TorchOps:
    def __init__(self, weights: Mapping[Weight, Tensor], cache: Tensor, step: Step) -> None:
        """The cache is [block, layer, key or value, position, KV head, dimension]."""
        self._weights, self._cache, self._step = weights, cache, step
        self._block_size, self._kv_heads, self._head_dim = cache.shape[3:]

    def embed(self, table: Weight) -> Tensor:
        return self._weights[table][self._indices(self._step.token_ids)].float()

    def rms_norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * self._weights[weight]

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Weight, eps: float) -> tuple[Tensor, Tensor]:
        total = x + residual
        return self.rms_norm(total, weight, eps), total

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        out = functional.linear(x, self._weights[weight].float(), self._weights[bias] if bias else None)
        if weight.gated:
            gate, up = out.chunk(2, dim=-1)
            return functional.silu(gate) * up
        return out

    def rotary_angles(self, frequencies: tuple[float, ...]) -> Tensor:
        positions = self._indices(self._step.positions).float()
        angles = torch.outer(positions, positions.new_tensor(frequencies))
        return torch.cat([angles.cos(), angles.sin()], dim=-1)

    def rotary_kv_write(self, qkv: Tensor, angles: Tensor, layer: int) -> Tensor:
        heads = torch.unflatten(qkv, -1, (-1, self._head_dim))
        queries, keys, values = heads.tensor_split([-2 * self._kv_heads, -self._kv_heads], dim=1)
        cached = torch.stack([_rotate(keys, angles), values], dim=1)
        if self._cache.dtype == torch.float16:
            largest = torch.finfo(torch.float16).max
            cached = cached.clamp(-largest, largest)
        slots = self._indices(self._step.slots)
        self._cache[:, layer][slots // self._block_size, :, slots % self._block_size] = cached.to(self._cache.dtype)
        return _rotate(queries, angles).flatten(1)

    def attention(self, queries: Tensor, layer: int, scale: float) -> Tensor:
        step, outputs = self._step, []
        queries = torch.unflatten(queries, -1, (self._kv_heads, -1, self._head_dim))
        for (start, end), table_start in zip(pairwise(step.token_starts.tolist()), step.table_starts, strict=False):
            positions = self._indices(step.positions[start:end])
            context = torch.arange(int(step.positions[end - 1]) + 1, device=positions.device)
            blocks = self._indices(step.block_tables[table_start:])[context // self._block_size]
            keys, values = self._cache[:, layer][blocks, :, context % self._block_size].float().unbind(1)
            # Tokens, KV heads, the query heads in a group, dimensions and cached positions.
            scores = torch.einsum("thgd,phd->hgtp", queries[start:end], keys) * scale
            scores = scores.masked_fill(context > positions[:, None], -torch.inf)
            outputs.append(torch.einsum("hgtp,phd->thgd", scores.softmax(-1), values).flatten(1))
        return torch.cat(outputs)

    def select_logit_rows(self, x: Tensor) -> Tensor:
        return x[self._indices(self._step.logit_rows)]

    def _indices(self, values: Ints) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._cache.device)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

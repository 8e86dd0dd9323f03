"""Layers that families share. Each declares its weights by their names in the checkpoint."""

from collections.abc import Mapping

from relight.backends.ops import Ops, Tensor, Weight
from relight.config.model import ModelConfig


class Linear:
    """One or more of the checkpoint's projections that take the same input, as one product."""

    def __init__(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False, gated: bool = False) -> None:
        def parts(suffix: str) -> tuple[tuple[str, int], ...]:
            return tuple((f"{name}.{suffix}", count) for name, count in outputs.items())

        self.weight = Weight(parts("weight"), inputs, gated)
        self.bias = Weight(parts("bias"), gated=gated) if bias else None
        self.weights = [self.weight, self.bias] if self.bias else [self.weight]

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class RmsNorm:
    def __init__(self, name: str, config: ModelConfig) -> None:
        self.weight = Weight(((f"{name}.weight", config.hidden_size),))
        self.eps = config.rms_norm_eps

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds x to the residual stream, and returns the stream's norm and the stream."""
        if residual is None:
            return ops.rms_norm(x, self.weight, self.eps), x
        return ops.add_rms_norm(x, residual, self.weight, self.eps)


class Attention:
    def __init__(self, name: str, config: ModelConfig, layer: int) -> None:
        hidden, bias = config.hidden_size, config.attention_bias
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.qkv = Linear(
            {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}, hidden, bias=bias
        )
        self.out = Linear({f"{name}.o_proj": hidden}, queries, bias=bias)
        self.weights = self.qkv.weights + self.out.weights
        self.layer = layer
        self.scale = config.head_dim**-0.5

    def __call__(self, ops: Ops[Tensor], x: Tensor, angles: Tensor) -> Tensor:
        queries = ops.rotary_kv_write(self.qkv(ops, x), angles, self.layer)
        return self.out(ops, ops.attention(queries, self.layer, self.scale))


class GatedMlp:
    def __init__(self, name: str, config: ModelConfig) -> None:
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_up = Linear({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, bias=bias, gated=True)
        self.down = Linear({f"{name}.down_proj": hidden}, inner, bias=bias)
        self.weights = self.gate_up.weights + self.down.weights

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return self.down(ops, self.gate_up(ops, x))

"""Llama 1 to 3, and the models that share their architecture, such as SmolLM2."""

from relight.backends.ops import Ops, Tensor
from relight.config.model import ModelConfig
from relight.models.layers import Attention, GatedMlp, Linear, RmsNorm
from relight.models.rotary import rotary_frequencies


class Block:
    def __init__(self, config: ModelConfig, layer: int) -> None:
        name = f"model.layers.{layer}"
        self.attention_norm = RmsNorm(f"{name}.input_layernorm", config)
        self.attention = Attention(f"{name}.self_attn", config, layer)
        self.mlp_norm = RmsNorm(f"{name}.post_attention_layernorm", config)
        self.mlp = GatedMlp(f"{name}.mlp", config)
        self.weights = [self.attention_norm.weight, *self.attention.weights, self.mlp_norm.weight, *self.mlp.weights]


class Llama:
    def __init__(self, config: ModelConfig) -> None:
        vocab, hidden = config.vocab_size, config.hidden_size
        self.embedding = Linear({"model.embed_tokens": vocab}, hidden)
        self.blocks = [Block(config, layer) for layer in range(config.num_hidden_layers)]
        self.norm = RmsNorm("model.norm", config)
        self.head = self.embedding if config.tie_word_embeddings else Linear({"lm_head": vocab}, hidden)
        self.frequencies = rotary_frequencies(config)
        inner = [weight for block in self.blocks for weight in block.weights]
        self.weights = [self.embedding.weight, *inner, self.norm.weight, self.head.weight]

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        angles = ops.rotary_angles(self.frequencies)
        x, residual = ops.embed(self.embedding.weight), None
        for block in self.blocks:
            x, residual = block.attention_norm(ops, x, residual)
            x = block.attention(ops, x, angles)
            if block is self.blocks[-1]:  # every key and value is cached, so the other tokens have done their part
                x, residual = ops.select_logit_rows(x), ops.select_logit_rows(residual)
            x, residual = block.mlp_norm(ops, x, residual)
            x = block.mlp(ops, x)
        x, _ = self.norm(ops, x, residual)
        return self.head(ops, x)


build = Llama

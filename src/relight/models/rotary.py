"""The frequencies of rotary position embeddings."""

import math

from relight.config.model import Llama3Rope, ModelConfig


def rotary_frequencies(config: ModelConfig) -> tuple[float, ...]:
    rope = config.rope_parameters
    plain = tuple(rope.rope_theta ** (-pair / config.head_dim) for pair in range(0, config.head_dim, 2))
    return tuple(_llama3(frequency, rope) for frequency in plain) if isinstance(rope, Llama3Rope) else plain


def _llama3(frequency: float, rope: Llama3Rope) -> float:
    """Slows the pairs that turn few times over the original context, keeps the fast ones, and blends in between."""
    turns = rope.original_max_position_embeddings * frequency / math.tau
    if turns <= rope.low_freq_factor:
        return frequency / rope.factor
    if turns >= rope.high_freq_factor:
        return frequency
    kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return frequency * (kept + (1 - kept) / rope.factor)

"""A model's shape and generation defaults, from its config.json and generation_config.json."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from relight.config.files import read_json
from relight.config.sampling import SamplingParams
from relight.errors import InvalidRequestError, StartupError

# Architecture -> its module in relight.models. It stands here so that the front can refuse before downloading.
FAMILIES = {"LlamaForCausalLM": "llama"}

Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Positive = Annotated[float, Meta(gt=0)]


class PlainRope(Struct, frozen=True, tag="default", tag_field="rope_type"):
    rope_theta: Positive


class Llama3Rope(Struct, frozen=True, tag="llama3", tag_field="rope_type"):
    rope_theta: Positive
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Size


class ModelConfig(Struct, frozen=True, kw_only=True):
    """Fields keep their names from config.json, and the defaults that Transformers gives them."""

    family: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[int, Meta(ge=2, multiple_of=2)]
    rope_parameters: PlainRope | Llama3Rope
    max_position_embeddings: Size = 2048
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    raw = {key: value for key, value in read_json(path).items() if value is not None}
    raw["family"] = _family(raw, path)
    if "quantization_config" in raw:
        raise StartupError(f"{path} describes a quantized checkpoint. relight reads bfloat16, float16 and float32.")
    rope = _rope(raw, path)
    choices: list[tuple[str, object, list[object]]] = [
        ("hidden_act", raw.get("hidden_act", "silu"), ["silu", "swish"]),
        ("rope_type", rope["rope_type"], ["default", "llama3"]),
        ("partial_rotary_factor", rope.get("partial_rotary_factor", raw.get("partial_rotary_factor", 1)), [1]),
    ]
    for name, value, built in choices:
        if value not in built:
            raise StartupError(f"{path} sets {name} to {value!r}. relight supports: {', '.join(map(str, built))}.")
    hidden, heads = raw.get("hidden_size"), raw.get("num_attention_heads")
    derived = {}
    if isinstance(hidden, int) and isinstance(heads, int) and heads > 0:
        derived = {"num_key_value_heads": heads, "head_dim": hidden // heads}
    try:
        return msgspec.convert(derived | raw | {"rope_parameters": rope}, ModelConfig, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not a usable model config: {error}.") from None


def _family(raw: dict[str, Any], path: Path) -> str:
    names = raw.get("architectures")
    if not names and raw.get("model_type") in FAMILIES.values():
        return str(raw["model_type"])
    names = [str(name) for name in names] if isinstance(names, list) else [str(names or raw.get("model_type"))]
    for name in names:
        if name in FAMILIES:
            return FAMILIES[name]
    raise StartupError(f"{path} names the architecture {', '.join(names)}. relight knows: {', '.join(FAMILIES)}.")


def _rope(raw: dict[str, Any], path: Path) -> dict[str, Any]:
    """Merges the spellings of Transformers 4 (rope_theta, rope_scaling) and 5 (rope_parameters)."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise StartupError(f"{path}: the rotary settings should be a JSON object, not {given!r}.")
    return {"rope_theta": raw.get("rope_theta", 10000.0), "rope_type": given.get("type", "default")} | given


class GenerationDefaults(Struct, frozen=True):
    eos_token_ids: list[int]
    sampling: dict[str, Any]  # keywords for SamplingParams


def read_generation_defaults(folder: Path) -> GenerationDefaults:
    path = folder / "generation_config.json"
    raw = read_json(path, optional=True)
    names = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
    names["max_new_tokens"] = "max_tokens"
    sampling = {ours: raw[theirs] for theirs, ours in names.items() if raw.get(theirs) is not None}
    try:
        SamplingParams(**sampling)
    except InvalidRequestError as error:
        raise StartupError(f"{path} has a default that can't be used: {error}") from None
    if raw.get("eos_token_id") is None:
        path = folder / "config.json"
        raw = read_json(path)
    try:
        eos = msgspec.convert(raw.get("eos_token_id"), int | list[int] | None, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} has an eos_token_id that can't be used: {error}.") from None
    return GenerationDefaults([eos] if isinstance(eos, int) else eos or [], sampling)

"""A model's defaults for generation, from its generation_config.json."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from relight.config.files import read_json
from relight.config.sampling import SamplingParams
from relight.errors import InvalidRequestError, StartupError

_NAMES = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
_NAMES["max_new_tokens"] = "max_tokens"


class GenerationDefaults(Struct, frozen=True):
    eos_token_ids: list[int]
    sampling: dict[str, Any]  # keywords for SamplingParams
    most_tokens: int | None = None  # that a request may ask for


def as_configured(defaults: GenerationDefaults, source: str, overrides: dict[str, Any]) -> GenerationDefaults:
    """A max_new_tokens from the operator is a limit, where the model's own is only a default."""
    given = {}
    if source not in ("auto", "vllm"):
        path = Path(source, "generation_config.json")
        given = _sampling(read_json(path), str(path))
    if unknown := overrides.keys() - {*_NAMES, "do_sample"}:
        raise StartupError(f"--override-generation-config can't set {min(unknown)}. It takes {', '.join(_NAMES)}.")
    given |= _sampling(overrides, "--override-generation-config")
    sampling = defaults.sampling | given if source == "auto" else given
    return GenerationDefaults(defaults.eos_token_ids, sampling, given.get("max_tokens"))


def _sampling(raw: dict[str, Any], source: str) -> dict[str, Any]:
    sampling = {ours: raw[theirs] for theirs, ours in _NAMES.items() if raw.get(theirs) is not None}
    try:
        SamplingParams(**sampling)
    except InvalidRequestError as error:
        raise StartupError(f"{source} has a default that can't be used: {error}") from None
    return sampling


def read_generation_defaults(folder: Path) -> GenerationDefaults:
    path = folder / "generation_config.json"
    raw = read_json(path, optional=True)
    sampling = _sampling(raw, str(path))
    if raw.get("eos_token_id") is None:
        path = folder / "config.json"
        raw = read_json(path)
    try:
        eos = msgspec.convert(raw.get("eos_token_id"), int | list[int] | None, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} has an eos_token_id that can't be used: {error}.") from None
    return GenerationDefaults([eos] if isinstance(eos, int) else eos or [], sampling)

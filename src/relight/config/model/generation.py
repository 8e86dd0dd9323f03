"""A model's defaults for generation, from its generation_config.json."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from relight.config.files import read_json
from relight.config.sampling import SamplingParams
from relight.errors import InvalidRequestError, StartupError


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

"""How a request wants its tokens chosen."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any

from relight.errors import InvalidRequestError

MAX_CHOICES = 1024
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
_INT64 = 2**63
_COLDEST = 0.01  # lower temperatures, but for 0, are raised to this


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """Sampling settings, with vLLM's names and defaults. A bad value raises `InvalidRequestError`, a `ValueError`."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        self.n = _integer("n", self.n, 1, MAX_CHOICES)
        self.temperature = _number("temperature", self.temperature, 0, 2)
        if 0 < self.temperature < _COLDEST:
            self.temperature = _COLDEST
        self.top_p = _number("top_p", self.top_p, 0, 1, above_lowest=True)
        self.top_k = _integer("top_k", self.top_k, -1, _INT64 - 1)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        self.repetition_penalty = _number(
            "repetition_penalty", self.repetition_penalty, 0, sys.float_info.max, above_lowest=True
        )
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        if self.seed is not None:
            self.seed = None if self.seed == -1 else _integer("seed", self.seed, -_INT64, _INT64 - 1)
        if self.max_tokens is not None:
            self.max_tokens = _integer("max_tokens", self.max_tokens, 0, _INT64 - 1)
        if self.logprobs is not None:
            self.logprobs = _integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = _integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_LOGPROBS)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            if getattr(self, name) not in (True, False):
                raise InvalidRequestError(f"{name} must be True or False, not {brief(getattr(self, name))}.", name)
        self.stop = _list("stop", [self.stop] if isinstance(self.stop, str) else self.stop, MAX_STOP_STRINGS)
        if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stop):
            raise InvalidRequestError(f"stop must hold strings of 1 to {MAX_STOP_LENGTH} characters.", "stop")
        self.stop_token_ids = [
            _integer("stop_token_ids", token_id, 0, _INT64 - 1)
            for token_id in _list("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS)
        ]


def _integer(name: str, value: object, lowest: int, highest: int) -> int:
    if not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        raise InvalidRequestError(f"{name} must be an integer from {lowest} to {highest}, not {brief(value)}.", name)
    return int(value)


def _number(name: str, value: Any, lowest: float, highest: float, *, above_lowest: bool = False) -> float:
    is_number = isinstance(value, Real)
    if not (is_number and lowest <= value <= highest) or (above_lowest and value == lowest):
        allowed = f"{'above' if above_lowest else 'at least'} {lowest:g} and at most {highest:g}"
        raise InvalidRequestError(f"{name} must be a number {allowed}, not {brief(value)}.", name)
    return float(value)


def _list(name: str, value: object, most: int) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, Iterable) or len(items := list(value)) > most:
        raise InvalidRequestError(f"{name} must be a list of at most {most} items.", name)
    return items

"""Tokenizes and checks requests, so that nothing the engine can't run ever reaches it."""

import random
from collections.abc import Mapping, Sequence
from numbers import Integral
from reprlib import repr as brief
from typing import Any

from relight.config.sampling import SamplingParams
from relight.errors import InvalidRequestError
from relight.front.generation import Prompt
from relight.front.hub import ModelFiles
from relight.messages import Decoding
from relight.text.chat_template import ChatTemplate
from relight.text.tokenizer import Tokenizer

_UNREMARKABLE_CHARACTERS = 100_000  # a text this short is tokenized without first asking whether it could fit


class Intake:
    """Making prompts is safe in any thread, and long ones should be made away from the event loop."""

    def __init__(
        self, files: ModelFiles, tokenizer: Tokenizer, template: ChatTemplate | None, max_model_len: int, seed: int
    ) -> None:
        self.tokenizer, self.max_model_len = tokenizer, max_model_len
        self.sampling_defaults = files.defaults.sampling
        self._template, self._vocab_size = template, files.config.vocab_size
        self._eos_ids = frozenset(
            each for each in (*files.defaults.eos_token_ids, tokenizer.eos_token_id) if each is not None
        )
        self._seeds = random.Random(seed)

    def prompts(self, sources: Sequence[str | Sequence[int]], *, add_special_tokens: bool = True) -> list[Prompt]:
        prompts = []
        for index, source in enumerate(sources):
            try:
                prompts.append(self._prompt(source, add_special_tokens, "prompt"))
            except InvalidRequestError as error:
                which = f" That is prompt {index}, counting from 0." if len(sources) > 1 else ""
                raise InvalidRequestError(f"{error}{which}", error.param) from None
        return prompts

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        add_special_tokens: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> Prompt:
        if self._template is None:
            raise InvalidRequestError(
                "This model has no chat template, so it can't take messages. Send a plain prompt, or start relight "
                "with --chat-template.",
                "messages",
            )
        text = self._template.render(messages, add_generation_prompt=add_generation_prompt, variables=variables or {})
        return self._prompt(text, add_special_tokens, "messages")

    def decoding(self, prompt: Prompt, params: SamplingParams) -> Decoding:
        length = len(prompt.token_ids)
        room = self.max_model_len - length
        max_tokens = params.max_tokens
        if max_tokens is None:
            max_tokens = min(room, self.sampling_defaults.get("max_tokens", room))
            if room == 0:
                raise self._too_long(f"the prompt has {length} tokens, which leaves none for the output", "prompt")
        if max_tokens > room:
            raise self._too_long(
                f"the prompt has {length} tokens and max_tokens asks for {max_tokens} more", "max_tokens"
            )
        stop_ids = frozenset(params.stop_token_ids or ())
        self._check_ids(sorted(stop_ids), "stop_token_ids")
        return Decoding(
            max_tokens=max_tokens,
            seed=self._seeds.getrandbits(63) if params.seed is None else params.seed,
            temperature=params.temperature,
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            stop_token_ids=stop_ids if params.ignore_eos else stop_ids | self._eos_ids,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
        )

    def _prompt(self, source: str | Sequence[int], add_special_tokens: bool, param: str) -> Prompt:
        token_ids = self._encode(source, add_special_tokens, param) if isinstance(source, str) else source
        if len(token_ids) == 0:
            raise InvalidRequestError(f"{param} must not be empty.", param)
        if len(token_ids) > self.max_model_len:
            raise self._too_long(f"the prompt has {len(token_ids)} tokens", param)
        self._check_ids(token_ids, param)
        return Prompt([int(token_id) for token_id in token_ids], source if isinstance(source, str) else None)

    def _encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        if len(text) > _UNREMARKABLE_CHARACTERS and len(text) > self.max_model_len * self.tokenizer.longest_token:
            raise self._too_long(f"the prompt has {len(text)} characters, more than that many tokens can hold", param)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"{param} has a lone surrogate at character {error.start}.", param) from None
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _check_ids(self, token_ids: Sequence[int], param: str) -> None:
        for token_id in token_ids:
            if not (type(token_id) is int or isinstance(token_id, Integral)) or not 0 <= token_id < self._vocab_size:
                raise InvalidRequestError(
                    f"{param} has the token id {brief(token_id)}, but ids run from 0 to {self._vocab_size - 1}.", param
                )

    def _too_long(self, problem: str, param: str) -> InvalidRequestError:
        # Clients recognize an overflow by these first words.
        return InvalidRequestError(
            f"This model's maximum context length is {self.max_model_len} tokens, but {problem}.", param
        )

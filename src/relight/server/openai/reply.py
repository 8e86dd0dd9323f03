"""What completions and chat replies share: the envelope, usage, and the choice between a stream and a whole."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, ClassVar, TypeVar

from starlette.responses import Response

from relight.errors import EngineError
from relight.front import results
from relight.front.generation import Delta, Generation, Prompt
from relight.server.admission import prompt_logprob_count
from relight.server.openai.errors import error_body, error_response
from relight.server.openai.requests import GenerationRequest, StreamOptions
from relight.server.responses import EventStream, WholeResponse, encoded, event, json_response

Json = dict[str, Any]
Rendered = TypeVar("Rendered")
_INLINE_LOGPROBS = 2000  # a few milliseconds


class Reply(ABC):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: GenerationRequest, generation: Generation, model_name: str) -> None:
        self._request, self._generation, self._tokenizer = request, generation, generation.tokenizer
        self._options = request.stream_options or StreamOptions()
        self._streamed_tokens = 0
        self._prompt_logprob_count = prompt_logprob_count(generation.prompts, generation.params)
        self._envelope = {
            "id": generation.request_id,
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }

    @abstractmethod
    def chunk_choices(self, delta: Delta) -> Iterator[Json]:
        """Each becomes one event."""

    @abstractmethod
    def whole_choice(self, choice: Delta) -> Json: ...

    def whole_extras(self) -> Json:
        return {}

    def response(self) -> Response:
        if self._request.stream:
            return EventStream(self._generation, self._events())
        return WholeResponse(self._generation, self._whole)

    def _prompt_logprobs(self, prompt: Prompt) -> list[dict[int, results.Logprob] | None] | None:
        top = self._request.prompt_logprobs
        return None if top is None else results.prompt_logprobs(self._tokenizer, prompt, top)

    async def _whole(self) -> Response:
        try:
            choices = await self._generation.collect()
        except EngineError as error:
            return error_response(error)
        return await self._render(self._whole_response, choices)

    def _whole_response(self, choices: list[Delta]) -> Response:
        body = {
            "choices": [encoded(self.whole_choice(choice)) for choice in choices],
            "usage": self._usage(sum(len(choice.token_ids) for choice in choices)),
            "service_tier": None,
            "system_fingerprint": None,
        }
        return json_response(self._envelope | body | self.whole_extras())

    async def _events(self) -> AsyncIterator[bytes]:
        try:
            async for batch in self._generation.batches():
                yield await self._render(self._chunks, batch)
            if self._options.include_usage:
                yield event({**self._envelope, "choices": [], "usage": self._usage(self._streamed_tokens)})
        except EngineError as error:
            yield event(error_body(error))
        yield b"data: [DONE]\n\n"

    def _chunks(self, batch: list[Delta]) -> bytes:
        events = []
        for delta in batch:
            self._streamed_tokens += len(delta.token_ids)
            continuous = self._options.include_usage and self._options.continuous_usage_stats
            usage = {"usage": self._usage(self._streamed_tokens)} if continuous else {}
            events += [event({**self._envelope, "choices": [each], **usage}) for each in self.chunk_choices(delta)]
        return b"".join(events)

    async def _render(self, render: Callable[[list[Delta]], Rendered], deltas: list[Delta]) -> Rendered:
        """Many log-probabilities are rendered in a thread, so that they don't stall the other streams."""
        count = self._prompt_logprob_count + sum(1 + len(score.top_ids) for each in deltas for score in each.scores)
        return render(deltas) if count <= _INLINE_LOGPROBS else await asyncio.to_thread(render, deltas)

    def _usage(self, completion_tokens: int) -> Json:
        prompts = self._generation.prompts
        prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(prompt.cached_tokens for prompt in prompts)},
        }

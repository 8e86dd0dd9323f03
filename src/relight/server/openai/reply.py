"""What completions and chat replies share: the envelope, usage, and the choice between a stream and a whole."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any, ClassVar

from starlette.responses import Response

from relight.errors import EngineError
from relight.front import results
from relight.front.generation import Delta, Generation, Prompt
from relight.server.openai.errors import error_body, error_response
from relight.server.openai.requests import GenerationRequest, StreamOptions
from relight.server.responses import EventStream, WholeResponse, event, json_response

Json = dict[str, Any]


class Reply(ABC):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: GenerationRequest, generation: Generation, model_name: str) -> None:
        self._request, self._generation, self._tokenizer = request, generation, generation.tokenizer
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
        return None if self._request.prompt_logprobs is None else results.prompt_logprobs(self._tokenizer, prompt)

    async def _whole(self) -> Response:
        try:
            choices = await self._generation.collect()
        except EngineError as error:
            return error_response(error)
        body = {
            "choices": [self.whole_choice(choice) for choice in choices],
            "usage": self._usage(sum(len(choice.token_ids) for choice in choices)),
            "service_tier": None,
            "system_fingerprint": None,
        }
        return json_response(self._envelope | body | self.whole_extras())

    async def _events(self) -> AsyncIterator[bytes]:
        options = self._request.stream_options or StreamOptions()
        produced = 0
        try:
            async for batch in self._generation.batches():
                events = []
                for delta in batch:
                    produced += len(delta.token_ids)
                    continuous = options.include_usage and options.continuous_usage_stats
                    usage = {"usage": self._usage(produced)} if continuous else {}
                    events += [
                        event({**self._envelope, "choices": [each], **usage}) for each in self.chunk_choices(delta)
                    ]
                yield b"".join(events)
            if options.include_usage:
                yield event({**self._envelope, "choices": [], "usage": self._usage(produced)})
        except EngineError as error:
            yield event(error_body(error))
        yield b"data: [DONE]\n\n"

    def _usage(self, completion_tokens: int) -> Json:
        prompts = self._generation.prompts
        prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(prompt.cached_tokens for prompt in prompts)},
        }

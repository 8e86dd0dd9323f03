"""The routes under /v1."""

import asyncio
import time
import uuid
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from relight.errors import InvalidRequestError
from relight.front.generation import Prompt
from relight.server.admission import Admission
from relight.server.body import parse, read_json
from relight.server.openai.chat import ChatReply
from relight.server.openai.completions import CompletionReply
from relight.server.openai.errors import UnknownModelError
from relight.server.openai.requests import ChatRequest, CompletionRequest, GenerationRequest, refuse_unsupported
from relight.server.responses import json_response

Body = TypeVar("Body", bound=GenerationRequest)
_INLINE_BODY_BYTES = 4096  # tokenizing this much takes about a millisecond


class OpenAiApi:
    def __init__(self, admission: Admission, model: str, names: list[str]) -> None:
        self._admission, self._intake, self._model, self._names = admission, admission.front.intake, model, names
        self._created = int(time.time())
        self.routes = [
            Route("/v1/models", self.models),
            Route("/v1/completions", self.completions, methods=["POST"]),
            Route("/v1/chat/completions", self.chat, methods=["POST"]),
        ]

    async def models(self, request: Request) -> Response:
        shared = {
            "object": "model",
            "created": self._created,
            "owned_by": "relight",
            "root": self._model,
            "parent": None,
            "max_model_len": self._intake.max_model_len,
            "permission": [],
        }
        return json_response({"object": "list", "data": [{"id": name, **shared} for name in self._names]})

    async def completions(self, request: Request) -> Response:
        body, intake = await self._read(request, CompletionRequest), self._intake
        params = body.sampling_params(intake.sampling_defaults)
        prompts = await _tokenize(
            request,
            lambda: intake.prompts(body.prompts(), add_special_tokens=body.add_special_tokens),
        )
        generation = self._admission.generate(f"cmpl-{uuid.uuid4().hex}", prompts, params)
        return CompletionReply(body, generation, self._names[0]).response()

    async def chat(self, request: Request) -> Response:
        body, intake = await self._read(request, ChatRequest), self._intake
        params = body.sampling_params(intake.sampling_defaults)
        prompts = await _tokenize(
            request,
            lambda: [
                intake.chat_prompt(
                    body.messages,
                    add_generation_prompt=body.add_generation_prompt,
                    add_special_tokens=body.add_special_tokens,
                    variables=body.chat_template_kwargs,
                )
            ],
        )
        try:
            generation = self._admission.generate(f"chatcmpl-{uuid.uuid4().hex}", prompts, params)
        except InvalidRequestError as error:
            raise body.in_own_terms(error) from None
        return ChatReply(body, generation, self._names[0]).response()

    async def _read(self, request: Request, kind: type[Body]) -> Body:
        self._admission.check()
        fields = await read_json(request)
        refuse_unsupported(fields)
        body = parse(fields, kind)
        if body.model and body.model not in self._names:
            served = ", ".join(self._names)
            raise UnknownModelError(f"The model {body.model[:200]!r} does not exist here. Use: {served}.", "model")
        return body


async def _tokenize(request: Request, make: Callable[[], list[Prompt]]) -> list[Prompt]:
    """Long prompts are tokenized in a thread, so that they don't stall the streams."""
    length = request.headers.get("content-length")
    return make() if length and int(length) <= _INLINE_BODY_BYTES else await asyncio.to_thread(make)

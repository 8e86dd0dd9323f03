"""Sends a generation to its client, and cancels it when the client goes away."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from relight.front.generation import CancelledError, Generation

_encode = msgspec.json.Encoder().encode


def json_response(content: object, status: int = 200) -> Response:
    return Response(_encode(content), status, media_type="application/json")


def event(content: object) -> bytes:
    return b"data: " + _encode(content) + b"\n\n"


class _GenerationResponse(Response):
    def __init__(self, generation: Generation) -> None:
        super().__init__()
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            with contextlib.suppress(CancelledError):
                await self._send(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.cancel()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None: ...


class WholeResponse(_GenerationResponse):
    def __init__(self, generation: Generation, render: Callable[[], Awaitable[Response]]) -> None:
        super().__init__(generation)
        self._render = render

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._render()
        await response(scope, receive, send)


class EventStream(_GenerationResponse):
    def __init__(self, generation: Generation, events: AsyncIterator[bytes]) -> None:
        super().__init__(generation)
        self._events = events

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # nginx would hold the events back
        await StreamingResponse(self._events, headers=headers, media_type="text/event-stream").stream_response(send)

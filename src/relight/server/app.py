"""The web application: every dialect's routes, and those about the server itself."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from relight.errors import RelightError
from relight.front.core import Front
from relight.server.openai.errors import error_response
from relight.server.openai.routes import OpenAiApi
from relight.server.responses import json_response
from relight.version import __version__


def build_app(front: Front, model: str, served_names: list[str]) -> Starlette:
    async def health(request: Request) -> Response:
        return Response(status_code=503 if front.failed.is_set() else 200)

    async def version(request: Request) -> Response:
        return json_response({"version": __version__})

    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(error)

    return Starlette(
        routes=[*OpenAiApi(front, model, served_names).routes, Route("/health", health), Route("/version", version)],
        # Only the last kind is also logged, with its traceback.
        exception_handlers=dict.fromkeys((RelightError, HTTPException, ClientDisconnect, Exception), on_error),
    )

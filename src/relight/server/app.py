"""The web application: every dialect's routes and the server's own, behind the guards."""

from functools import cache

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from relight.config.settings import AccessSettings
from relight.errors import RelightError
from relight.server import lora, operations, tokens
from relight.server.anthropic import routes as anthropic
from relight.server.errors import error_response
from relight.server.guards import guarded
from relight.server.openai import routes as openai
from relight.server.openapi import describe
from relight.server.responses import routes as responses
from relight.server.sending import json_response
from relight.server.service import Service


def build_app(service: Service, access: AccessSettings, *, on_loopback: bool) -> ASGIApp:
    groups = [openai, responses, anthropic, tokens, operations, *[lora] * access.allow_runtime_lora_updating]
    endpoints = [each for group in groups for each in group.endpoints(service)]
    document = cache(lambda: describe(endpoints, keyed=bool(access.api_key)))

    async def openapi(request: Request) -> Response:
        return json_response(document())

    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope["path"])

    routes = [Route(each.path, each.handle, methods=[each.method]) for each in endpoints]
    app = Starlette(
        routes=[*routes, Route("/openapi.json", openapi)],
        # Only the last kind is also logged, with its traceback.
        exception_handlers=dict.fromkeys((RelightError, HTTPException, ClientDisconnect, Exception), on_error),
    )
    return guarded(app, access, on_loopback=on_loopback)

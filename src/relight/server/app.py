"""The web application: every dialect's routes, and those about the server itself."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from relight.errors import RelightError, UnavailableError
from relight.server.admission import Admission
from relight.server.openai.errors import error_response
from relight.server.openai.routes import OpenAiApi
from relight.server.responses import json_response
from relight.version import __version__


def build_app(admission: Admission, model: str, served_names: list[str]) -> Starlette:
    supervisor = admission.front.supervisor

    async def health(request: Request) -> Response:
        """Liveness. It holds during a recovery, so that an orchestrator doesn't kill what is about to go on."""
        return error_response(supervisor.failure) if supervisor.failure else Response()

    async def ready(request: Request) -> Response:
        reason = admission.refusal() or (None if supervisor.ready else "The engine is recovering.")
        return error_response(UnavailableError(str(reason))) if reason else Response()

    async def version(request: Request) -> Response:
        return json_response({"version": __version__})

    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(error)

    own = [Route("/health", health), Route("/ready", ready), Route("/version", version)]
    return Starlette(
        routes=[*OpenAiApi(admission, model, served_names).routes, *own],
        # Only the last kind is also logged, with its traceback.
        exception_handlers=dict.fromkeys((RelightError, HTTPException, ClientDisconnect, Exception), on_error),
    )

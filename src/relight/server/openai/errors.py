"""OpenAI's error shape."""

from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import Response

from relight.errors import (
    EngineError,
    InvalidRequestError,
    OverloadedError,
    PoisonError,
    RelightError,
    UnavailableError,
)
from relight.server.responses import json_response


class UnknownModelError(InvalidRequestError):
    pass


class _Kind(NamedTuple):
    status: int
    type: str
    headers: dict[str, str]


_NO_RETRY = {"x-should-retry": "false"}  # OpenAI's and Anthropic's clients obey this
_KINDS: dict[type, _Kind] = {
    InvalidRequestError: _Kind(400, "BadRequestError", {}),
    UnknownModelError: _Kind(404, "NotFoundError", {}),
    PoisonError: _Kind(422, "UnprocessableEntityError", _NO_RETRY),
    OverloadedError: _Kind(429, "RateLimitError", {"retry-after": "1"}),
    EngineError: _Kind(500, "InternalServerError", _NO_RETRY),
    UnavailableError: _Kind(503, "ServiceUnavailableError", {}),
    Exception: _Kind(500, "InternalServerError", {}),
}


def _kind(error: Exception) -> _Kind:
    if isinstance(error, HTTPException):
        name = "NotFoundError" if error.status_code == 404 else "BadRequestError"
        return _Kind(error.status_code, name, dict(error.headers or {}))
    return next(_KINDS[base] for base in type(error).__mro__ if base in _KINDS)


def error_body(error: Exception) -> dict[str, Any]:
    message = "Something unexpected went wrong. The server's log has the details."
    if isinstance(error, RelightError | HTTPException):
        message = error.detail if isinstance(error, HTTPException) else str(error)
    param = error.param if isinstance(error, InvalidRequestError) else None
    kind = _kind(error)
    return {"error": {"message": message, "type": kind.type, "param": param, "code": kind.status}}


def error_response(error: Exception) -> Response:
    kind = _kind(error)
    response = json_response(error_body(error), kind.status)
    response.headers.update(kind.headers)
    return response

"""OpenAI's error shape."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from relight.errors import EngineError, InvalidRequestError
from relight.server.responses import json_response

_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


class UnknownModelError(InvalidRequestError):
    pass


def error_body(error: Exception) -> dict[str, Any]:
    message, param = str(error), None
    if isinstance(error, InvalidRequestError):
        status, param = 404 if isinstance(error, UnknownModelError) else 400, error.param
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, EngineError):
        status = 500
    else:
        status, message = 500, "Something unexpected went wrong. The server's log has the details."
    kind = _TYPES.get(status) or _TYPES[status // 100 * 100]
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(error: Exception) -> Response:
    body = error_body(error)
    response = json_response(body, body["error"]["code"])
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response

"""Reads a request's JSON body, within limits, into a typed struct."""

import contextlib
import json
import re
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from relight.errors import InvalidRequestError

MAX_BODY_BYTES = 32 << 20

Body = TypeVar("Body", bound=msgspec.Struct)


async def read_json(request: Request) -> dict[str, Any]:
    """Leaves out null fields, which clients send to mean the default."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise InvalidRequestError("The body must be JSON, sent with the header Content-Type: application/json.")
    too_large = HTTPException(413, f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    try:
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        if field := _field_with_lone_surrogate(body):
            raise InvalidRequestError(f"{field} holds half of a character (a lone surrogate).", field) from None
        raise InvalidRequestError(f"The body is not a valid JSON object: {error}.") from None
    return {name: value for name, value in fields.items() if value is not None}


def _field_with_lone_surrogate(body: bytearray) -> str | None:
    """JavaScript sends one when it cuts an emoji in two, and the decoder's own words for that mislead."""
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        for name, value in json.loads(body).items():
            if name.isidentifier() and re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
                return str(name[:100])
    return None


def parse(fields: dict[str, Any], kind: type[Body]) -> Body:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise InvalidRequestError(f"{error}.".replace("`$.", "`"), field[1] if field else None) from None

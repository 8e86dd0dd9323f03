"""A small HTTP client. It may share its cores with the server that it measures, so a chunk costs one callback."""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from urllib.parse import quote, urlsplit

import httptools

from relight.bench.report import printable
from relight.errors import RelightError

_CONNECT_SECONDS = 60
_REFUSAL_BYTES = 1 << 16


class RequestError(RelightError):
    """One request failed. The message is safe to print."""


class RefusedError(RequestError):
    """The server answered, but not with a 200."""


class Client:
    def __init__(self, base_url: str, api_key: str) -> None:
        try:
            url = urlsplit(base_url)
            self._host, self._port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
            authority = url.netloc.encode("idna").decode()
            if url.scheme not in ("http", "https") or not self._host or url.username is not None or url.query:
                raise ValueError
        except ValueError:
            raise RelightError("The server's URL must look like http://HOST:PORT or https://HOST/PATH.") from None
        if not (api_key.isascii() and api_key.isprintable()):
            raise RelightError("OPENAI_API_KEY has characters that a header can't hold.")
        self.base_url, self._prefix = base_url, url.path
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._headers = f"Host: {authority}\r\nUser-Agent: relight-bench\r\nConnection: close\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key}\r\n"

    async def request(self, path: str, body: bytes | None, on_data: Callable[[bytes], object]) -> None:
        """A GET, or a POST of JSON. `on_data` gets the response as it comes, and may raise RequestError to end it."""
        target = quote(f"{self._prefix}/{path.lstrip('/')}", safe="/%?=&:@")
        head = f"{'GET' if body is None else 'POST'} {target} HTTP/1.1\r\n{self._headers}"
        if body is not None:
            head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                transport, response = await asyncio.get_running_loop().create_connection(
                    lambda: _Response(on_data), self._host, self._port, ssl=self._tls
                )
        except OSError as error:
            raise RequestError(f"{self.base_url} can't be reached: {_reason(error)}.") from None
        try:
            transport.write(head.encode() + b"\r\n" + (body or b""))
            await response.ended
        finally:
            transport.abort()


class _Response(asyncio.Protocol):
    def __init__(self, on_data: Callable[[bytes], object]) -> None:
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._on_data = on_data
        self._parser = httptools.HttpResponseParser(self)
        self._status = 0
        self._has_length = False  # or else the body ends with the connection
        self._refusal = b""

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._end(RequestError(f"The response is not valid HTTP ({printable(str(error))})."))

    def connection_lost(self, exc: Exception | None) -> None:
        if self._status > 200 or (self._status == 200 and not self._has_length):
            self.on_message_complete()
        self._end(RequestError("The connection was closed before the response ended."))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._has_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        if self._status != 200:
            self._refusal += body
            if len(self._refusal) > _REFUSAL_BYTES:
                self.on_message_complete()
        elif not self.ended.done():
            try:
                self._on_data(body)
            except RequestError as error:
                self._end(error)

    def on_message_complete(self) -> None:
        if self._status == 200:
            self._end(None)
        elif self._status > 200:
            self._end(RefusedError(f"HTTP {self._status}: {printable(self._refusal.decode(errors='replace').strip())}"))

    def _end(self, error: RequestError | None) -> None:
        if self.ended.done():
            return
        if error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)


def _reason(error: OSError) -> str:
    if error.errno and not isinstance(error, ssl.SSLError | socket.gaierror):
        return os.strerror(error.errno)  # asyncio's own text leaves this out
    return printable(str(error)) or "it did not answer"

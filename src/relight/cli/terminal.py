"""What `chat` and `complete` share: the calls to a server, and streaming a reply to the terminal."""

import contextlib
import http.client
import json
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from relight.errors import RelightError

_CONNECT_SECONDS = 10
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class RefusedError(RelightError):
    """The server is there, but this request failed."""


class Terminal:
    """Replies go to standard output, and all else to standard error."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._quick, self._shows_stats = values["quick"], values["stats"]
        self._key = (values["api_key"] or os.environ.get("OPENAI_API_KEY", "")).strip()
        try:
            self._url = urlsplit(values["url"])
            if self._url.scheme not in ("http", "https") or not self._url.hostname or self._url.port == 0:
                raise ValueError
        except ValueError:
            raise RelightError("--url must look like http://HOST:PORT/v1.") from None
        if not self._key.isprintable():
            raise RelightError("The API key has characters that a header can't hold.")
        self.is_interactive = self._quick is None and sys.stdin.isatty()
        self.model: str = values["model_name"] or self._first_model()

    def inputs(self) -> Iterator[str]:
        if self._quick is not None:
            yield self._quick
            return
        if not self.is_interactive:
            yield from (line.rstrip("\r\n") for line in sys.stdin if line.strip())
            return
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives input() its editing keys)
        _note(f"Using {self.model}. Ctrl-C stops a reply, and Ctrl-D leaves.")
        with contextlib.suppress(EOFError):
            while True:
                if (line := input("> ")).strip():
                    yield line
        print()

    def show(self, path: str, body: Mapping[str, Any]) -> str | None:
        """Returns the reply's text. At a keyboard, a refusal gives None, and the session goes on."""
        pieces: list[str] = []
        try:
            for piece in self._stream(path, body):
                pieces.append(piece)
                print(_shown(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        except KeyboardInterrupt:
            if not self.is_interactive:
                raise
            print()
        except RefusedError as error:
            if not self.is_interactive:
                raise
            _note(str(error))
            return None
        return "".join(pieces)

    def _stream(self, path: str, body: Mapping[str, Any]) -> Iterator[str]:
        sent, first, tokens, is_reasoning = time.monotonic(), 0.0, 0, False
        streamed = {**body, "model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        for event in self._events(path, streamed):
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            for choice in event.get("choices") or ():
                first, delta = first or time.monotonic(), choice.get("delta") or {}
                if reasoning := delta.get("reasoning") or delta.get("reasoning_content"):
                    is_reasoning = True
                    _note(reasoning, end="")
                if text := delta.get("content") or choice.get("text"):
                    _note("", end="\n" * is_reasoning)
                    is_reasoning = False
                    yield text
        print(flush=True)
        if self._shows_stats and first:
            rate = max(tokens - 1, 0) / max(time.monotonic() - first, 1e-6)
            _note(f"{tokens} tokens, the first after {first - sent:.2f} s, and then {rate:.1f} tokens/s")

    def _events(self, path: str, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        with self._call(path, body) as response:
            for line in response:
                if line.startswith(b"data:"):
                    if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                        return
                    if "error" in (event := json.loads(data)):
                        raise RefusedError(_message(data))
                    yield event
        raise RelightError("The connection ended before the reply did.")

    def _first_model(self) -> str:
        with self._call("/models", None) as response:
            return str(json.load(response)["data"][0]["id"])

    @contextlib.contextmanager
    def _call(self, path: str, body: Mapping[str, Any] | None) -> Iterator[http.client.HTTPResponse]:
        url = self._url
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": b"application/json"}
        headers |= {"Authorization": os.fsencode(f"Bearer {self._key}")} if self._key else {}
        server = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        try:
            with contextlib.closing(kind(url.hostname or "", url.port, timeout=_CONNECT_SECONDS)) as connection:
                connection.connect()
                connection.sock.settimeout(None)  # the server may still be loading its model
                target = (url.path.rstrip("/") or "/v1") + path
                connection.request("POST" if body else "GET", target, json.dumps(body) if body else None, headers)
                with connection.getresponse() as response:
                    if response.status == 401:
                        raise RelightError("The server refuses the API key. Give it with --api-key or OPENAI_API_KEY.")
                    if response.status != 200:
                        raise RefusedError(f"The server answered {response.status}: {_message(response.read(1 << 16))}")
                    yield response
        except OSError as error:
            raise RelightError(f"{server} can't be reached: {error.strerror or error}. Check --url.") from None
        except (http.client.HTTPException, ValueError, LookupError, TypeError):
            raise RelightError(f"{server} did not finish its answer, or is not an OpenAI-compatible server.") from None


def _message(content: bytes) -> str:
    try:
        text = str(json.loads(content)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = content.decode(errors="replace")
    return _shown(text[:1000])


def _shown(text: str) -> str:
    """A model's output must not steer the terminal."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def _note(text: str, end: str = "\n") -> None:
    dimmed = text and sys.stderr.isatty() and "NO_COLOR" not in os.environ
    print(f"\x1b[2m{_shown(text)}\x1b[0m" if dimmed else _shown(text), end=end, file=sys.stderr, flush=True)

"""Accepts connections and hands them to uvicorn's HTTP protocol.

uvicorn's own server would accept until the descriptors run out, and then no new engine could be started.
"""

import asyncio
import contextlib
import resource
import socket
from collections.abc import Callable
from email.utils import formatdate
from typing import cast

import psutil
import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from relight.server.http.listener import Listener
from relight.server.http.protocol import HEAD_SECONDS, LimitedProtocol

_RESERVED_DESCRIPTORS = 32  # for an engine's sockets and segments, a crash report and late imports
_WANTED_DESCRIPTORS = 65536
# Far more than the turnstile lets through. A probe can pass a crowd there, but not in the listener's backlog.
_ACCEPTS_PER_TURN = 256
_POLL_SECONDS = 0.02
_LEAVING_IDLE_SECONDS = 30  # a server that has been replaced still holds its models


class HttpServer:
    def __init__(self, app: ASGIApp, listener: Listener, keep_alive: int) -> None:
        self._config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_keep_alive=keep_alive
        )
        self._config.load()
        self._state = ServerState()
        self._listener = listener
        listener.socket.setblocking(False)
        self._handshakes: set[asyncio.Task[None]] = set()
        self._most_connections = max(_descriptor_limit() - psutil.Process().num_fds() - _RESERVED_DESCRIPTORS, 1)
        self._loop, self._is_leaving = asyncio.get_running_loop(), False
        self._clock = asyncio.create_task(self._keep_time())
        self._resume_accepting()

    async def leave(self) -> None:
        """Leaves new connections to another server, and returns once its own have ended.

        Closing an idle one could cross its next request. So each is told with a reply, or runs out as it would have.
        """
        self._stop_accepting()
        self._listener.socket.close()  # the port must be free if the other server ends first
        self._config.timeout_keep_alive = min(self._config.timeout_keep_alive, _LEAVING_IDLE_SECONDS)
        for connection in self._state.connections:
            cast(LimitedProtocol, connection).make_last(self._config.timeout_keep_alive)
        await _until(lambda: not (self._handshakes or self._state.connections or self._state.tasks))

    async def requests_finished(self) -> None:
        await _until(lambda: not self._state.tasks)

    async def stop_accepting_and_flush(self) -> None:
        """Returns once the clients have taken all that was written to them."""
        self._stop_accepting()
        for task in (self._clock, *self._handshakes):
            task.cancel()
        for connection in list(self._state.connections):
            connection.shutdown()
        await _until(lambda: not self._state.connections)

    async def close(self) -> None:
        self._stop_accepting()
        for task in (self._clock, *self._handshakes):
            task.cancel()
        for connection in list(self._state.connections):
            connection.transport.abort()
        await self.requests_finished()

    def _resume_accepting(self) -> None:
        if not self._is_leaving:
            self._loop.add_reader(self._listener.socket, self._accept)

    def _stop_accepting(self) -> None:
        if not self._is_leaving:
            self._is_leaving = True
            self._loop.remove_reader(self._listener.socket)

    def _accept(self) -> None:
        """Beyond the limit, connections wait in the listener's backlog.

        It is no task, because cancelling one could drop a connection that it has just accepted.
        """
        try:
            room = self._most_connections - len(self._state.connections) - len(self._handshakes)
            for _ in range(min(room, _ACCEPTS_PER_TURN)):
                self._handshakes.add(task := asyncio.create_task(self._connect(self._listener.socket.accept()[0])))
                task.add_done_callback(self._handshakes.discard)
            if room > 0:
                return
        except BlockingIOError:  # none is left, or the server that shares the socket was quicker
            return
        except OSError:  # the client has already left, or the whole system is short of descriptors
            pass
        self._loop.remove_reader(self._listener.socket)
        self._loop.call_later(_POLL_SECONDS, self._resume_accepting)

    async def _connect(self, connection: socket.socket) -> None:
        """In a task of its own, because a TLS handshake takes as long as the client likes."""
        loop, tls = asyncio.get_running_loop(), self._listener.tls.context() if self._listener.tls else None
        with contextlib.suppress(OSError):
            await loop.connect_accepted_socket(
                self._new_protocol, connection, ssl=tls, ssl_handshake_timeout=HEAD_SECONDS if tls else None
            )

    def _new_protocol(self) -> LimitedProtocol:
        protocol = LimitedProtocol(self._config, self._state, {})
        protocol.takes_last = self._is_leaving
        return protocol

    async def _keep_time(self) -> None:
        while True:
            self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
            self._tick()
            await asyncio.sleep(1)

    def _tick(self) -> None:
        """A method of its own, so that no loop variable keeps a closed connection alive."""
        for connection in list(self._state.connections):
            cast(LimitedProtocol, connection).tick()


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_POLL_SECONDS)


def _descriptor_limit() -> int:
    """Raises the soft limit first, which is often only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return soft if soft >= 0 else wanted

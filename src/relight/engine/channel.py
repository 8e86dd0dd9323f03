"""The engine's end of the socket pair."""

import select
import socket

from relight.messages import FrameReader, ToEngine, ToFront, frame

_READ_BYTES = 1 << 18


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._reader: FrameReader[ToEngine] = FrameReader(ToEngine)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def receive(self, timeout: float | None) -> list[ToEngine]:
        """All that has arrived, waiting for the first bytes up to the timeout."""
        messages: list[ToEngine] = []
        wait = None if timeout is None else timeout * 1000
        while self._poll.poll(wait):
            data = self._socket.recv(_READ_BYTES)
            if not data:
                raise ConnectionResetError("The front has closed the channel.")
            messages.extend(self._reader.feed(data))
            wait = 0
        return messages

    def send(self, message: ToFront) -> None:
        self._socket.sendall(frame(message))

"""One engine process, and the inherited descriptors that lead to it."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

from relight.messages import FrameReader, ToEngine, ToFront, frame

_READ_BYTES = 1 << 16
_KEPT_OUTPUT_BYTES = 16 << 10


@dataclass(frozen=True)
class Exit:
    code: int  # negative for a signal
    output: str  # the end of what the process printed

    @property
    def cause(self) -> str:
        if self.code >= 0:
            last_line = self.output.strip().rpartition("\n")[2]
            return last_line or f"it exited with status {self.code}"
        with contextlib.suppress(ValueError):
            return f"{signal.Signals(-self.code).name} ({signal.strsignal(-self.code)})"
        return f"signal {-self.code}"


class EngineProcess:
    def __init__(
        self, segments: dict[str, int], on_message: Callable[[ToFront], None], on_exit: Callable[[Exit], None]
    ) -> None:
        """The engine inherits the descriptors in `segments`, and any that it hands over are added there."""
        self._loop = asyncio.get_running_loop()
        self._segments, self._on_message, self._on_exit = segments, on_message, on_exit
        self._reader: FrameReader[ToFront] = FrameReader(ToFront)
        self._unsent, self._output = bytearray(), bytearray()
        self._ends = contextlib.ExitStack()
        with contextlib.ExitStack() as theirs, self._ends:
            self._channel, channel = self._socket_pair(theirs, socket.SOCK_STREAM)
            self._keeper, keeper = self._socket_pair(theirs, socket.SOCK_DGRAM)
            self._printed, output = self._socket_pair(theirs, socket.SOCK_STREAM)
            lifeline, our_lifeline = os.pipe()
            theirs.callback(os.close, lifeline)
            self._ends.callback(os.close, our_lifeline)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "relight.engine", str(channel), str(keeper), str(lifeline)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[channel, keeper, lifeline, *segments.values()],
                env=_engine_environment(),
                process_group=0,  # out of reach of the terminal's Ctrl-C
            )
            self._ends = self._ends.pop_all()
        self.pid = self._process.pid
        self._running = True
        self._loop.add_reader(self._channel, self._read_messages)
        self._loop.add_reader(self._keeper, self._take_segments)
        self._loop.add_reader(self._printed, self._read_output)

    def send(self, message: ToEngine) -> None:
        """Never blocks. Messages sent in one turn of the event loop go out together."""
        if self._running:
            if not self._unsent:
                self._loop.add_writer(self._channel, self._write)
            self._unsent += frame(message)

    def kill(self) -> None:
        """`on_exit` follows once it is dead. An engine holds nothing that needs a gentler end."""
        self._process.kill()

    def close(self) -> None:
        """Ends the process and frees its descriptors, without calling `on_exit`."""
        if not self._running:
            return
        self._running = False
        self._process.kill()
        self._process.wait()
        self._take_segments()
        self._loop.remove_writer(self._channel)
        for connection in (self._channel, self._keeper, self._printed):
            self._loop.remove_reader(connection)
        self._ends.close()

    def _socket_pair(self, theirs: contextlib.ExitStack, kind: int) -> tuple[socket.socket, int]:
        ours, other = socket.socketpair(type=kind)
        ours.setblocking(False)
        return self._ends.enter_context(ours), theirs.enter_context(other).fileno()

    def _write(self) -> None:
        try:
            del self._unsent[: self._channel.send(self._unsent)]
        except BlockingIOError:
            return
        except ConnectionError:  # it has died, which _read_output will report
            self._unsent.clear()
        if not self._unsent:
            self._loop.remove_writer(self._channel)

    def _read_messages(self) -> bool:
        """Returns whether there was anything to read."""
        try:
            data = self._channel.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self._loop.remove_reader(self._channel)
        for message in self._reader.feed(data):
            self._on_message(message)
        return bool(data)

    def _take_segments(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while True:
                key, descriptors, _, _ = socket.recv_fds(self._keeper, 1024, 1)
                if not key:
                    return
                # At the descriptor limit none arrives, and the next engine makes that segment anew.
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                    self._segments[key.decode()] = descriptor

    def _read_output(self) -> None:
        """The output closes only when the process ends, after any traceback."""
        if data := self._printed.recv(_READ_BYTES):
            self._output += data
            del self._output[:-_KEPT_OUTPUT_BYTES]
            return
        while self._read_messages():
            pass
        self.close()
        self._on_exit(Exit(self._process.returncode, self._output.decode(errors="replace")))


def _engine_environment() -> dict[str, str]:
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(entry or os.curdir for entry in sys.path),  # it must import this same relight
        "OPENBLAS_NUM_THREADS": "1",  # NumPy's idle threads would spin beside the kernels
    }

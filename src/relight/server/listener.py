"""Opens the listening socket. This comes before anything slow, so that a busy port is reported at once."""

import errno
import socket

from relight.errors import StartupError

_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    """Connections that arrive while the model loads wait in the backlog."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"Port {port} on {host} is in use. Stop what uses it, or choose another --port."
            ) from None
        raise StartupError(f"Can't listen on {host} port {port}: {error}. Check --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; a token must not wait
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"

"""Opens the listening socket. This comes before anything slow, so that a busy port is reported at once."""

import errno
import ipaddress
import socket
import ssl
from typing import NamedTuple, NoReturn

from relight.config.settings import AccessSettings, flag
from relight.errors import StartupError

_BACKLOG = 2048


class Listener(NamedTuple):
    socket: socket.socket
    tls: ssl.SSLContext | None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"{'https' if self.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"

    @property
    def on_loopback(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback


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


def tls_context(access: AccessSettings) -> ssl.SSLContext | None:
    if access.ssl_certfile is None:
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(access, name):
                raise StartupError(f"{flag(name)} needs --ssl-certfile.")
        return None
    if access.ssl_cert_reqs and not access.ssl_ca_certs:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(access.ssl_cert_reqs)
    setting = f"the certificate {access.ssl_certfile} and the key in {access.ssl_keyfile or 'it'}"
    try:
        context.load_cert_chain(access.ssl_certfile, access.ssl_keyfile, _refuse_password)
        if access.ssl_ca_certs:
            setting = f"the authorities in {access.ssl_ca_certs}"
            context.load_verify_locations(access.ssl_ca_certs)
        if access.ssl_ciphers:
            setting = f"--ssl-ciphers {access.ssl_ciphers}"
            context.set_ciphers(access.ssl_ciphers)
    except OSError as error:
        reason = error.strerror or error
        if isinstance(error, ssl.SSLError) and "PEM lib" in str(error):
            reason = "both must be in PEM format"
        raise StartupError(f"Can't use {setting}: {reason}.") from None
    return context


def _refuse_password() -> NoReturn:
    raise StartupError("The TLS key is encrypted. Give --ssl-keyfile a copy without a passphrase.")

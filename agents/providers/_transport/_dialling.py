"""Opening a connection: the address, TCP and TLS.

One call at a time looks an origin up and finds an address that answers. For a while the rest go straight
to that address, so that ten thousand calls make one lookup, and each takes one trip through the scheduler.
"""

import errno
import functools
import os
import socket
import ssl
from typing import Any, NamedTuple

import trio
from msgspec import Struct

from ..._base import ProviderError

CONNECT_TIMEOUT = 15.0
_ADDRESS_LIFE = 10.0
_REMEMBERED = 1024
_NO_FILES = (errno.EMFILE, errno.ENFILE)


class Origin(NamedTuple):
    host: str
    port: int
    tls: bool


class _Known(Struct):
    address: tuple[int, Any] | None = None
    """The family and the address that last answered, if any ever has."""
    expires: float = 0
    finding: trio.Event | None = None


class Dialler:
    def __init__(self) -> None:
        self._known: dict[Origin, _Known] = {}

    async def connect(self, origin: Origin) -> socket.socket:
        """A non-blocking socket. Raises `ProviderError`."""
        if (known := self._known.get(origin)) is None:
            if len(self._known) >= _REMEMBERED:
                del self._known[next(iter(self._known))]
            known = self._known[origin] = _Known()
        try:
            with trio.fail_after(CONNECT_TIMEOUT):
                sock = await _dial(origin, known)
                return await _secure(sock, origin.host) if origin.tls else sock
        except (OSError, trio.TooSlowError) as error:
            known.expires = 0
            raise _connect_error(origin, error, ever_reached=known.address is not None) from error


async def _dial(origin: Origin, known: _Known) -> socket.socket:
    if known.finding is not None:
        await known.finding.wait()
    if known.address and trio.current_time() < known.expires:
        return await _dial_address(*known.address)
    known.finding = finding = trio.Event()
    try:
        stream = await trio.open_tcp_stream(origin.host, origin.port)
    finally:
        known.finding = None
        finding.set()
    sock = socket.socket(fileno=stream.socket.detach())
    try:
        sock.setblocking(False)
        known.address, known.expires = (sock.family, sock.getpeername()), trio.current_time() + _ADDRESS_LIFE
    except OSError:
        sock.close()
        raise
    return sock


async def _dial_address(family: int, address: Any) -> socket.socket:
    sock = socket.socket(family)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if (code := sock.connect_ex(address)) in (errno.EINPROGRESS, errno.EWOULDBLOCK):
            await trio.lowlevel.wait_writable(sock)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


async def _secure(sock: socket.socket, host: str) -> socket.socket:
    try:
        sock = tls_context().wrap_socket(sock, server_hostname=host, do_handshake_on_connect=False)
        await _shake_hands(sock)
    except BaseException:
        sock.close()
        raise
    return sock


async def _shake_hands(sock: ssl.SSLSocket) -> None:
    while True:
        try:
            return sock.do_handshake()
        except ssl.SSLWantReadError:
            await trio.lowlevel.wait_readable(sock)
        except ssl.SSLWantWriteError:
            await trio.lowlevel.wait_writable(sock)


def tls_context() -> ssl.SSLContext:
    """Verified TLS, trusting what httpx trusts: `SSL_CERT_FILE` or `SSL_CERT_DIR` where one is set."""
    return _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.lru_cache(maxsize=4)
def _tls_context(file: str | None, _folder: str | None) -> ssl.SSLContext:
    import httpx

    try:
        return httpx.create_ssl_context()
    except OSError as error:
        if error.errno in _NO_FILES:
            raise
        raise ProviderError(f"cannot read the certificates in SSL_CERT_FILE ({file}): {error}") from error


def _connect_error(origin: Origin, error: BaseException, *, ever_reached: bool) -> ProviderError:
    where = f"{origin.host}:{origin.port}"
    if isinstance(error, OSError) and error.__cause__:  # Trio wraps the failure at each address.
        error = getattr(error.__cause__, "exceptions", [error.__cause__])[0]
    if isinstance(error, ssl.SSLCertVerificationError):
        return ProviderError(
            f"the certificate of {where} is not trusted ({error.verify_message}); "
            "if a private authority signed it, name that authority's file in SSL_CERT_FILE"
        )
    if isinstance(error, OSError) and error.errno in _NO_FILES:
        return ProviderError(
            "this process is out of file descriptors; raise `ulimit -n`, or lower max_sessions",
            retryable=True,
        )
    why = str(error) or f"no answer in {CONNECT_TIMEOUT:g} s"
    return ProviderError(
        f"cannot connect to {where} ({why}); check the address, and that the server is running",
        kind="transient" if ever_reached and not isinstance(error, ssl.SSLError) else "unreachable",
    )

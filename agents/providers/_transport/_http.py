"""Requests over HTTP/1.1, at a cost that does not grow with the number of connections.

httpx's pool scans every connection on every request, so fleets use `LeanRoute`. `HttpxRoute`, in
its own file, offers the same over any httpx transport.
"""

import socket
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol
from urllib.parse import urlsplit

import attrs
import httptools
import trio

from ..._base import ConnectionLost, ProviderError
from ..._core import is_sent
from ._connections import Connections
from ._dialling import Origin, header_lines, login_refused
from ._proxies import Proxy, port_of
from ._sockets import receive, send

MAX_REPLY_BYTES = 128 * 2**20
"""The most that one reply may hold, after decompression."""
_MAX_HEAD_BYTES = 256 * 2**10
_PIECE = 64 * 2**10
_GZIP = b"\x1f\x8b"
_CROSSING = 0.25  # A server's close that crossed a request on the wire is seen within a round trip.

Headers = dict[bytes, bytes]
"""With names in lower case."""

Content = bytes | Iterable[bytes]
"""A request's body, whole or in pieces that can be read again. Pieces let requests share one large file."""


class Unkept:
    """A body that is let go of as it is sent, and is written anew in the rare case that it goes again.

    A session spends its life waiting for replies, and would otherwise hold its conversation twice.
    """

    __slots__ = ("_pieces", "_write")

    def __init__(self, write: Callable[[], Sequence[bytes]]) -> None:
        self._write = write
        self._pieces = write()

    def __iter__(self) -> Iterator[bytes]:
        pieces = self._pieces or self._write()
        self._pieces = ()
        return iter(pieces)


def joined(body: Content) -> bytes:
    return body if isinstance(body, bytes) else b"".join(body)


@attrs.frozen
class Target:
    """What all the requests on one route have in common."""

    url: str = attrs.field(repr=False)
    method: str = "POST"
    headers: Mapping[str, str] = attrs.field(factory=dict[str, str], kw_only=True, repr=False)
    max_reply_bytes: int = attrs.field(default=MAX_REPLY_BYTES, kw_only=True)
    only_once: bool = attrs.field(default=False, kw_only=True)
    """Whether a request must never go twice. It then takes a new connection, which cannot have gone stale."""


class Response(Protocol):
    status: int
    headers: Headers
    has_arrived: bool
    """Whether all of the body is known to be here, so that `read` waits for nothing."""

    async def read(self) -> bytes:
        """The next part of the body, decompressed, or nothing at its end. Raises `ProviderError`."""
        ...

    async def aclose(self) -> None:
        """Give up the connection. This works in a cancelled scope."""
        ...


class Route(Protocol):
    """The way to one `Target`."""

    async def send(self, body: Content, signature: Mapping[str, str] | None = None) -> Response:
        """Send a request, and return once the reply's headers are in. Raises `ProviderError`.

        `signature` holds headers for this request alone. It sets `is_sent` when the request leaves.
        """
        ...


class Body:
    """Decompresses a reply's body a piece at a time, and holds it to a limit."""

    __slots__ = ("_compressed", "_inflater", "_limit", "_room", "pending")

    def __init__(self, headers: Headers, limit: int) -> None:
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if encoding not in (b"identity", b"gzip", b"deflate", b""):
            raise ProviderError(
                f"the reply is encoded as {encoding.decode('latin-1')!r}, which was not offered"
            )
        self.pending = False
        """Whether `decode` may have more to give without more input."""
        self._compressed = b"" if encoding in (b"gzip", b"deflate") else None
        self._inflater = None
        self._limit = self._room = limit

    def decode(self, data: bytes) -> bytes:
        size = len(data)
        if self._compressed is not None:
            data = self._inflate(self._compressed + data)
        self._room -= max(size, len(data))
        if self._room < 0:
            raise _too_large(self._limit)
        return data

    def _inflate(self, data: bytes) -> bytes:
        if self._inflater is None:
            if not data:
                return b""
            # Some servers leave out deflate's zlib header. Its first byte ends in 8, and gzip's is 1f.
            has_header = data[0] == 0x1F or data[0] & 0x0F == 8
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32 if has_header else -zlib.MAX_WBITS)
        if self._inflater.eof:
            if not data.startswith(_GZIP):  # Padding, unless another member of a gzip body follows.
                self._compressed = data if _GZIP.startswith(data) else b""
                self.pending = False
                return b""
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
        try:
            data = self._inflater.decompress(data, _PIECE)
        except zlib.error as error:
            raise ProviderError(f"the reply's compression is broken: {error}", retryable=True) from None
        has_ended = self._inflater.eof
        self._compressed = self._inflater.unused_data if has_ended else self._inflater.unconsumed_tail
        self.pending = len(data) == _PIECE or bool(self._compressed)
        return data


def _too_large(limit: int) -> ProviderError:
    return ProviderError(f"the reply is larger than the limit of {limit // 2**20} MiB")


def is_lean(target: Target, proxy: Proxy | None) -> bool:
    """Whether `LeanRoute` can go this way. It speaks no SOCKS, and a plain socket holds one layer of TLS."""
    if proxy is None or proxy.scheme == "http":
        return True
    return proxy.scheme == "https" and target.url.startswith("http:")


class LeanRoute:
    def __init__(self, target: Target, proxy: Proxy | None) -> None:
        url = urlsplit(target.url)
        self._target = target
        self._origin = Origin(url.hostname or "", port_of(url), url.scheme == "https", proxy)
        path = f"{url.path or '/'}?{url.query}".removesuffix("?")
        fields = {"host": url.netloc, **target.headers}
        if proxy and not self._origin.tls:  # Inside a tunnel, the proxy's password would reach the server.
            path = f"http://{url.netloc}{path}"
            fields |= proxy.headers
        self._head = f"{target.method} {path} HTTP/1.1\r\n{header_lines(fields)}".encode()

    async def send(self, body: Content, signature: Mapping[str, str] | None = None) -> Response:
        await trio.lowlevel.checkpoint_if_cancelled()
        head = self._head + header_lines(signature).encode() if signature else self._head
        connections = Connections.current()
        reuse = not self._target.only_once
        while True:
            sock, reused = await connections.take(self._origin, reuse=reuse)
            exchange = _Exchange(connections, self._origin, sock, self._target.max_reply_bytes)
            try:
                await exchange.begin(head, body)
            except ProviderError:
                if not (reused and exchange.was_closed_unread):
                    raise
                is_sent.set(False)
                reuse = False
            else:
                return exchange


class _Exchange:
    """One request and its reply. The `on_*` methods are the parser's callbacks."""

    __slots__ = (
        *("_body", "_connections", "_origin", "_parser", "_parts", "_reusable", "_sock"),
        *("_failure", "_framing", "_limit", "_received", "_sent_at", "has_arrived", "headers", "status"),
    )

    def __init__(self, connections: Connections, origin: Origin, sock: socket.socket, limit: int) -> None:
        self._connections = connections
        self._origin = origin
        self._sock = sock
        self._limit = limit
        self._parser = httptools.HttpResponseParser(self)  # pyright: ignore[reportArgumentType]
        self._parts: list[bytes] = []
        self.has_arrived = False
        self._reusable = False
        self._failure: ProviderError | None = None
        self._framing = 0  # Bytes since the body last grew: headers, chunk extensions and trailers.
        self._received = 0
        self._sent_at = 0.0
        self.status = 0
        self.headers: Headers = {}

    @property
    def was_closed_unread(self) -> bool:
        """Whether the failure just now looks like an idle connection's close, which crossed the request.

        Any later, the server may have done the work, so sending again is for the retry policy to decide.
        """
        return not self._received and self._connections.now() - self._sent_at <= _CROSSING

    async def begin(self, head: bytes, body: Content) -> None:
        """Send the request and read the reply's headers. If that fails, the connection is given up."""
        try:
            await self._write(head, body)
            self._sent_at = self._connections.now()
            while not self.status:
                await self._receive()
            if self.status == 407 and self._origin.proxy:
                raise login_refused(self._origin.proxy)
            self._body = Body(self.headers, self._limit)
        except BaseException:
            await self.aclose()
            raise

    async def _write(self, head: bytes, body: Content) -> None:
        first, *rest = [body] if isinstance(body, bytes) else body
        length = len(first) + sum(map(len, rest))
        is_sent.set(True)
        try:
            await send(self._sock, b"%bcontent-length: %d\r\n\r\n%b" % (head, length, first))
            for piece in rest:
                await send(self._sock, piece)
        except OSError:
            pass  # A server that refuses a request early still sends its reason, so read on.

    async def read(self) -> bytes:
        while self._body.pending or self._parts or not self.has_arrived:
            if self._body.pending:
                await trio.lowlevel.checkpoint()
            elif not self._parts:
                await self._receive()
            data = self._body.decode(b"".join(self._parts))
            self._parts.clear()
            if data:
                return data
        return b""

    async def aclose(self) -> None:
        del self._parser  # It points back here, and a cycle would wait for the garbage collector.
        if self._reusable:
            self._connections.keep(self._origin, self._sock)
        else:
            self._connections.discard(self._sock)

    async def _receive(self) -> None:
        """Parse more of the reply. What came before a fault is read first, however the bytes were split."""
        if self._failure:
            raise self._failure
        if self._framing > _MAX_HEAD_BYTES:
            raise ProviderError("the reply's headers are larger than the limit of 256 KiB", retryable=True)
        if self._received > 2 * self._limit:
            raise _too_large(self._limit)
        try:
            data = await receive(self._sock)
            self._received += len(data)
            self._framing += len(data)
            self._parser.feed_data(data)
        except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            what = "the connection failed" if isinstance(error, OSError) else "the reply is not valid HTTP"
            self._failure = ConnectionLost(f"{what}: {error}")
            self._reusable = False
            return
        if not data:
            if not self.status or b"content-length" in self.headers or b"transfer-encoding" in self.headers:
                raise ConnectionLost("the server closed the connection before the reply ended")
            self.has_arrived = True

    def on_message_begin(self) -> None:
        if self.has_arrived:
            raise ValueError("a second reply to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Later ones are trailers.
            self.headers[name.lower()] = value.strip()

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
        else:
            self.headers.clear()

    def on_body(self, data: bytes) -> None:
        self._parts.append(data)
        self._framing = 0

    def on_message_complete(self) -> None:
        if self.status:
            self.has_arrived = True
            self._reusable = self._parser.should_keep_alive()

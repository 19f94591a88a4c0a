"""POST over HTTP/1.1, at a cost that does not grow with the number of connections.

httpx's pool scans every connection on every request, so fleets use `LeanRoute`. `HttpxRoute`, in
its own file, offers the same two methods over any httpx transport.
"""

import socket
import zlib
from collections.abc import Mapping
from typing import Protocol
from urllib.parse import urlsplit

import httptools
import trio

from ..._base import ProviderError
from ._connections import Connections, receive, send
from ._dialling import Origin

MAX_REPLY_BYTES = 128 * 2**20
"""The most that one reply may hold, after decompression."""
_MAX_HEAD_BYTES = 256 * 2**10
_PIECE = 64 * 2**10

Headers = dict[bytes, bytes]
"""With names in lower case."""


class Response(Protocol):
    status: int
    headers: Headers

    async def read(self) -> bytes:
        """The next part of the body, decompressed, or nothing at its end. Raises `ProviderError`."""
        ...

    async def aclose(self) -> None:
        """Give up the connection. This works in a cancelled scope."""
        ...


class Route(Protocol):
    """One URL, with the headers that every request to it carries."""

    async def post(self, body: bytes) -> Response:
        """Send a request, and return once the reply's headers are in. Raises `ProviderError`."""
        ...


class Body:
    """Decompresses a reply's body a piece at a time, and holds it to `MAX_REPLY_BYTES`."""

    __slots__ = ("_compressed", "_inflater", "_room", "pending")

    def __init__(self, headers: Headers) -> None:
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if encoding not in (b"identity", b"gzip", b"deflate", b""):
            raise ProviderError(
                f"the reply is encoded as {encoding.decode('latin-1')!r}, which was not offered"
            )
        self.pending = False
        """Whether `decode` may have more to give without more input."""
        self._compressed = b"" if encoding in (b"gzip", b"deflate") else None
        self._inflater = None
        self._room = MAX_REPLY_BYTES

    def decode(self, data: bytes) -> bytes:
        size = len(data)
        if self._compressed is not None:
            data = self._inflate(self._compressed + data)
        self._room -= max(size, len(data))
        if self._room < 0:
            raise _too_large()
        return data

    def _inflate(self, data: bytes) -> bytes:
        if self._inflater is None:
            if not data:
                return b""
            # Some servers leave out deflate's zlib header. Its first byte ends in 8, and gzip's is 1f.
            has_header = data[0] == 0x1F or data[0] & 0x0F == 8
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32 if has_header else -zlib.MAX_WBITS)
        if self._inflater.eof:
            self._compressed, self.pending = b"", False
            return b""
        try:
            data = self._inflater.decompress(data, _PIECE)
        except zlib.error as error:
            raise ProviderError(f"the reply's compression is broken: {error}", retryable=True) from None
        self._compressed, self.pending = self._inflater.unconsumed_tail, len(data) == _PIECE
        return data


def _too_large() -> ProviderError:
    return ProviderError(f"the reply is larger than the limit of {MAX_REPLY_BYTES // 2**20} MiB")


class LeanRoute:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        parts = urlsplit(url)
        tls = parts.scheme == "https"
        self._origin = Origin(parts.hostname or "", parts.port or (443 if tls else 80), tls)
        target = f"{parts.path or '/'}?{parts.query}".removesuffix("?")
        lines = [f"{name}: {value}" for name, value in {"host": parts.netloc, **headers}.items()]
        self._head = "\r\n".join([f"POST {target} HTTP/1.1", *lines, "content-length: "]).encode()

    async def post(self, body: bytes) -> Response:
        await trio.lowlevel.checkpoint_if_cancelled()
        connections = Connections.current()
        sock, reused = await connections.take(self._origin)
        exchange = _Exchange(connections, self._origin, sock)
        try:
            return await exchange.begin(self._head, body)
        except ProviderError:
            # A server may close a kept-alive connection just as it is reused.
            if exchange.received or not reused:
                raise
        sock, _ = await connections.take(self._origin, reuse=False)
        return await _Exchange(connections, self._origin, sock).begin(self._head, body)


class _Exchange:
    """One request and its reply. The `on_*` methods are the parser's callbacks."""

    __slots__ = (
        *("_body", "_complete", "_connections", "_origin", "_parser", "_parts", "_reusable", "_sock"),
        *("_failure", "_framing", "headers", "received", "status"),
    )

    def __init__(self, connections: Connections, origin: Origin, sock: socket.socket) -> None:
        self._connections, self._origin, self._sock = connections, origin, sock
        self._parser = httptools.HttpResponseParser(self)  # pyright: ignore[reportArgumentType]
        self._parts: list[bytes] = []
        self._complete = self._reusable = False
        self._failure: ProviderError | None = None
        self._framing = 0  # Bytes since the body last grew: headers, chunk extensions and trailers.
        self.status = self.received = 0
        self.headers: Headers = {}

    async def begin(self, head: bytes, body: bytes) -> "_Exchange":
        try:
            try:  # noqa: SIM105
                await send(self._sock, b"%b%d\r\n\r\n%b" % (head, len(body), body))
            except OSError:
                pass  # A server that refuses a request early still sends its reason, so read on.
            while not self.status:
                await self._receive()
            self._body = Body(self.headers)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def read(self) -> bytes:
        while self._body.pending or self._parts or not self._complete:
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
        if self.received > 2 * MAX_REPLY_BYTES:
            raise _too_large()
        try:
            data = await receive(self._sock)
            self.received += len(data)
            self._framing += len(data)
            self._parser.feed_data(data)
        except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            what = "the connection failed" if isinstance(error, OSError) else "the reply is not valid HTTP"
            self._failure, self._reusable = ProviderError(f"{what}: {error}", retryable=True), False
            return
        if not data:
            if not self.status or b"content-length" in self.headers or b"transfer-encoding" in self.headers:
                raise ProviderError("the server closed the connection before the reply ended", retryable=True)
            self._complete = True

    def on_message_begin(self) -> None:
        if self._complete:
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
            self._complete, self._reusable = True, self._parser.should_keep_alive()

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

from .._errors import ProviderError
from ._connections import Connections, Origin, receive, send

MAX_REPLY_BYTES = 128 * 2**20
"""The most that one reply may hold, after decompression."""
_MAX_HEAD_BYTES = 256 * 2**10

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
    """Decompresses a reply's body, and holds it to `MAX_REPLY_BYTES`."""

    __slots__ = ("_inflater", "_room")

    def __init__(self, headers: Headers) -> None:
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if encoding not in (b"identity", b"gzip", b"deflate", b""):
            raise ProviderError(
                f"the reply is encoded as {encoding.decode('latin-1')!r}, which was not offered"
            )
        self._inflater = (
            zlib.decompressobj(zlib.MAX_WBITS | 32) if encoding in (b"gzip", b"deflate") else None
        )
        self._room = MAX_REPLY_BYTES

    def decode(self, data: bytes) -> bytes:
        size = len(data)
        if self._inflater:
            try:
                data = self._inflater.decompress(data, self._room + 1)
            except zlib.error as error:
                raise ProviderError(f"the reply's compression is broken: {error}", retryable=True) from None
        self._room -= max(size, len(data))
        if self._room < 0:
            raise ProviderError(f"the reply is larger than the limit of {MAX_REPLY_BYTES // 2**20} MiB")
        return data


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
        request = b"%b%d\r\n\r\n%b" % (self._head, len(body), body)
        connections = Connections.current()
        if sock := connections.reuse(self._origin):
            exchange = _Exchange(connections, self._origin, sock)
            try:
                return await exchange.begin(request)
            except ProviderError:
                # A server may close a kept-alive connection just as it is reused.
                if exchange.received:
                    raise
        return await _Exchange(connections, self._origin, await connections.open(self._origin)).begin(request)


class _Exchange:
    """One request and its reply. The `on_*` methods are the parser's callbacks."""

    __slots__ = (
        *("_body", "_complete", "_connections", "_origin", "_parser", "_parts", "_reusable", "_sock"),
        *("headers", "received", "status"),
    )

    def __init__(self, connections: Connections, origin: Origin, sock: socket.socket) -> None:
        self._connections, self._origin, self._sock = connections, origin, sock
        self._parser = httptools.HttpResponseParser(self)  # pyright: ignore[reportArgumentType]
        self._parts: list[bytes] = []
        self._complete = self._reusable = False
        self.status = self.received = 0
        self.headers: Headers = {}

    async def begin(self, request: bytes) -> "_Exchange":
        try:
            try:  # noqa: SIM105
                await send(self._sock, request)
            except OSError:
                pass  # A server that refuses a request early still sends its reason, so read on.
            while not self.status:
                if self.received > _MAX_HEAD_BYTES:
                    raise ProviderError("the reply's headers are larger than 256 KiB", retryable=True)
                await self._receive()
            self._body = Body(self.headers)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def read(self) -> bytes:
        while self._parts or not self._complete:
            if not self._parts:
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
        try:
            data = await receive(self._sock)
            self.received += len(data)
            self._parser.feed_data(data)
        except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._reusable = False
            if self._complete:
                return
            what = "the connection failed" if isinstance(error, OSError) else "the reply is not valid HTTP"
            raise ProviderError(f"{what}: {error}", retryable=True) from error
        if self.received > 2 * MAX_REPLY_BYTES:
            raise ProviderError(f"the reply is larger than the limit of {MAX_REPLY_BYTES // 2**20} MiB")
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

    def on_message_complete(self) -> None:
        if self.status:
            self._complete, self._reusable = True, self._parser.should_keep_alive()

"""Requests through an httpx transport: the user's own, or httpx's for the rarer kinds of proxy."""

import contextlib
import ssl
from collections.abc import AsyncIterator, Generator, Mapping
from typing import Any, cast

import httpx
import trio

from ..._base import ConfigError, ConnectionLost, ProviderError, describe
from ..._core import is_sent
from ._dialling import CONNECT_TIMEOUT, KEEPALIVE, tls_context
from ._http import Body, Content, Response, Target, joined
from ._proxies import Proxy


def proxy_transport(proxy: Proxy) -> httpx.AsyncBaseTransport:
    """Raises `ConfigError` if httpx cannot use this proxy."""
    try:
        return httpx.AsyncHTTPTransport(
            proxy=httpx.Proxy(proxy.url, ssl_context=tls_context() if proxy.scheme == "https" else None),
            verify=tls_context(),
            socket_options=KEEPALIVE,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
        )
    except (ImportError, ValueError, httpx.InvalidURL) as error:
        remedy = "install httpx[socks]" if isinstance(error, ImportError) else "write it as http://host:port"
        raise ConfigError(f"cannot use {proxy!r}; {remedy}") from None


class HttpxRoute:
    def __init__(self, target: Target, transport: httpx.AsyncBaseTransport) -> None:
        self._target = target
        self._url = httpx.URL(target.url)
        self._transport = transport
        self._timeout = httpx.Timeout(None, connect=CONNECT_TIMEOUT).as_dict()

    async def send(self, body: Content, signature: Mapping[str, str] | None = None) -> Response:
        await trio.lowlevel.checkpoint()
        request = httpx.Request(
            self._target.method,
            self._url,
            headers={**self._target.headers, **(signature or {})},
            content=joined(body),
            extensions={"timeout": self._timeout, "trace": _note_progress},
        )
        is_sent.set(True)  # A transport need not say how far it has got.
        with _translated():
            response = await self._transport.handle_async_request(request)
        return _HttpxResponse(response, self._target.max_reply_bytes)


async def _note_progress(event: str, about: Mapping[str, Any]) -> None:
    """httpx's own transport tells of each stage. The request that opens a proxy's tunnel is not ours."""
    if event.endswith(".connect_tcp.started"):
        is_sent.set(False)
    elif event.endswith(".send_request_headers.started"):
        is_sent.set(about["request"].method != b"CONNECT")


class _HttpxResponse:
    def __init__(self, response: httpx.Response, limit: int) -> None:
        self.status = response.status_code
        self.headers = {name.lower(): value for name, value in response.headers.raw}
        self.has_arrived = False  # httpx does not say.
        self._response = response
        self._parts: AsyncIterator[bytes] = aiter(cast("httpx.AsyncByteStream", response.stream))
        self._limit = limit
        self._body: Body | None = None

    async def read(self) -> bytes:
        if self._body is None:
            self._body = Body(self.headers, self._limit)
        while True:
            with _translated():
                part = b"" if self._body.pending else await anext(self._parts, None)
            if part is None:
                return b""
            await trio.lowlevel.checkpoint()
            if data := self._body.decode(part):
                return data

    async def aclose(self) -> None:
        with trio.move_on_after(1, shield=True), contextlib.suppress(httpx.HTTPError, OSError):
            if close := getattr(self._parts, "aclose", None):
                await close()
            await self._response.aclose()


@contextlib.contextmanager
def _translated() -> Generator[None]:
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        cause: BaseException = error
        # httpx's own error may have no text.
        while not isinstance(cause, OSError) and (deeper := cause.__cause__ or cause.__context__):
            cause = deeper
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise ProviderError(
                "the server's certificate is not trusted; "
                "if a private authority signed it, name that authority's file in SSL_CERT_FILE"
            ) from error
        raise ProviderError(f"cannot connect: {describe(cause)}", kind="unreachable") from error
    except (httpx.HTTPError, OSError) as error:
        raise ConnectionLost(f"the connection failed: {describe(error)}") from error

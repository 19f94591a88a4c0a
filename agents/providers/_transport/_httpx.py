"""POST through an httpx transport: the user's own, or httpx's where a proxy applies."""

import contextlib
import ssl
import urllib.request
from collections.abc import AsyncIterator, Generator, Mapping
from typing import cast
from urllib.parse import urlsplit

import httpx
import trio

from ..._base import ConfigError, ProviderError, describe
from ._dialling import CONNECT_TIMEOUT, tls_context
from ._http import Body, Response


def proxy_transport(url: str) -> httpx.AsyncBaseTransport | None:
    """A transport through the proxy that the environment names for `url`, if it names one."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return None
    try:
        return httpx.AsyncHTTPTransport(
            proxy=proxy if "://" in proxy else f"http://{proxy}",
            verify=tls_context(),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
        )
    except (ImportError, ValueError, httpx.InvalidURL) as error:
        remedy = "install httpx[socks]" if isinstance(error, ImportError) else "write it as http://host:port"
        raise ConfigError(
            f"cannot use the proxy in {parts.scheme.upper()}_PROXY or ALL_PROXY; {remedy}"
        ) from None


class HttpxRoute:
    def __init__(self, url: str, headers: Mapping[str, str], transport: httpx.AsyncBaseTransport) -> None:
        self._url, self._headers, self._transport = httpx.URL(url), httpx.Headers(headers), transport
        self._timeout = httpx.Timeout(None, connect=CONNECT_TIMEOUT).as_dict()

    async def post(self, body: bytes) -> Response:
        await trio.lowlevel.checkpoint()
        request = httpx.Request(
            "POST", self._url, headers=self._headers, content=body, extensions={"timeout": self._timeout}
        )
        with _translated():
            return _HttpxResponse(await self._transport.handle_async_request(request))


class _HttpxResponse:
    def __init__(self, response: httpx.Response) -> None:
        self.status = response.status_code
        self.headers = {name.lower(): value for name, value in response.headers.raw}
        self._response = response
        self._parts: AsyncIterator[bytes] = aiter(cast("httpx.AsyncByteStream", response.stream))
        self._body: Body | None = None

    async def read(self) -> bytes:
        self._body = self._body or Body(self.headers)
        if self._body.pending:
            await trio.lowlevel.checkpoint()
            if data := self._body.decode(b""):
                return data
        with _translated():
            async for part in self._parts:
                await trio.lowlevel.checkpoint()
                if data := self._body.decode(part):
                    return data
        return b""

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
        raise ProviderError(f"the connection failed: {describe(error)}", retryable=True) from error

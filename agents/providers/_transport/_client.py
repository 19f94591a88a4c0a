"""One account's requests: their headers, their signing, and the way that they go."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import attrs

from ..._base import ConfigError
from ..._core import is_sent
from ._credentials import Credential, Grant
from ._http import Content, LeanRoute, Response, Route, Target, is_lean, joined
from ._proxies import proxy_for

if TYPE_CHECKING:
    import httpx

_USUAL_HEADERS = {
    "content-type": "application/json",
    "accept-encoding": "gzip, deflate",
    "user-agent": "creche",
}
_SHORTEST_SECRET = 8  # A shorter one would be found in ordinary words.

Sign = Callable[[Grant, Target, bytes], Mapping[str, str]]
"""The headers that authorise a request with this body."""


@attrs.frozen
class Signer:
    """How requests are authorised, when fixed headers will not do."""

    credential: Credential
    sign: Sign
    refusals: tuple[int, ...] = (401,)
    """The statuses with which the server refuses a grant that has expired."""

    @classmethod
    def of_keys(
        cls,
        credential: Credential,
        headers: Callable[[str], Mapping[str, str]],
        refusals: tuple[int, ...] = (401,),
    ) -> Signer:
        """For a credential that gives plain keys, each of which goes in these `headers`."""
        return cls(credential, lambda grant, target, body: headers(grant.secrets[0]), refusals)


@attrs.frozen(eq=False, repr=False)
class Client:
    headers: Mapping[str, str]
    """With names in lower case."""
    secrets: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    signer: Signer | None = attrs.field(default=None, kw_only=True)
    transport: httpx.AsyncBaseTransport | None = attrs.field(default=None, kw_only=True)
    direct: bool = attrs.field(default=False, kw_only=True)
    """Whether to ignore the environment's proxy."""

    def __attrs_post_init__(self) -> None:
        for name, value in self.headers.items():
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not re.fullmatch(
                r"[\t -~]*", value
            ):
                raise ConfigError(
                    f"the header {name!r} holds a line break or a character outside ASCII; check the key"
                )

    def route(self, target: Target) -> Route:
        """The way to one URL. Raises `ConfigError` if the environment's proxy cannot be used."""
        target = attrs.evolve(target, headers={**_USUAL_HEADERS, **self.headers, **target.headers})
        route = self._unsigned_route(target)
        return _SignedRoute(route, target, self.signer) if self.signer else route

    def _unsigned_route(self, target: Target) -> Route:
        proxy = None if self.direct or self.transport else proxy_for(target.url)
        if not self.transport and is_lean(target, proxy):
            return LeanRoute(target, proxy)
        from . import _httpx  # httpx is slow to import.

        if proxy:
            return _httpx.HttpxRoute(target, _httpx.proxy_transport(proxy))
        assert self.transport
        return _httpx.HttpxRoute(target, self.transport)

    @property
    def account(self) -> tuple[object, ...]:
        """JSON that is equal, within a process, for clients of one account. It holds secrets."""
        return (*self.secrets, _identity(self.signer.credential.source) if self.signer else None)

    def redact(self, text: str) -> str:
        """The text without this account's secrets."""
        fetched: Iterable[str] = list(self.signer.credential.secrets) if self.signer else ()
        for secret in sorted({*self.secrets, *fetched}, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[redacted]")
        return text


def _identity(source: object) -> list[int]:
    """A method is a new object each time that it is looked up, so it is known by its parts."""
    return [id(getattr(source, "__self__", None)), id(getattr(source, "__func__", source))]


@attrs.frozen
class _SignedRoute:
    """Signs each request. One whose grant is refused goes once more, if there is a newer grant."""

    _route: Route
    _target: Target
    _signer: Signer

    async def send(self, body: Content, signature: Mapping[str, str] | None = None) -> Response:
        signer = self._signer
        grant = await signer.credential.current()
        response = await self._send(body, grant)
        if response.status not in signer.refusals:
            return response
        is_sent.set(False)  # What is refused is not billed.
        try:
            newer = await signer.credential.instead_of(grant)
        except BaseException:
            await response.aclose()
            raise
        if newer == grant:
            return response
        await response.aclose()
        return await self._send(body, newer)

    async def _send(self, body: Content, grant: Grant) -> Response:
        body = body if isinstance(body, bytes) else list(body)  # It is read twice.
        signature = self._signer.sign(grant, self._target, joined(body))
        fixed = self._target.headers  # The user's own headers win.
        return await self._route.send(
            body, {name: value for name, value in signature.items() if name not in fixed}
        )

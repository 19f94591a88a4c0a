"""Who may make a request.

The console's own page sends its token in a header, never in a cookie or a URL. So no other site can use
it, no other port of this host is sent it, and no log holds it. A host program's sign-in may well use
cookies, and so a request that acts must also come from this origin.
"""

import hashlib
import hmac
import re
from collections.abc import Iterable
from typing import Any

import attrs
from starlette.requests import Request

from ...agents import ConfigError
from ...agents._base import Hook, call_hook, check_type
from ._refusals import Refusal

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.*-]+))(?::\d*)?")
_TOKEN = re.compile(r"[!-~]+")
_SAFE_METHODS = ("GET", "HEAD")


@attrs.frozen
class User:
    """Someone whom a request comes from."""

    name: str | None
    """It is recorded with their answers. With `None`, a request may say who makes it."""
    read_only: bool = attrs.field(default=False, kw_only=True)


class Guard:
    """Each check raises `Refusal`. The options are `console_app`'s; `read_only` makes both tokens so."""

    def __init__(
        self,
        *,
        token: str | None,
        read_only_token: str | None,
        user: Hook[Request, User | None] | None = None,
        hosts: Iterable[str] = (),
        read_only: bool = False,
    ) -> None:
        if token is None and read_only_token is None and user is None:
            raise ConfigError("the console lets nobody in unchecked; give it a token, or a user hook")
        if token is not None and token == read_only_token:
            raise ConfigError("the read-only token is the same as the other; give it one of its own")
        if user is not None and not callable(user):
            raise ConfigError(f"user must be a function from a request to a User or None, not {user!r}")
        bearers = ((token, User(None, read_only=read_only)), (read_only_token, User(None, read_only=True)))
        self._bearers = [
            (_digest(_checked(secret)), bearer) for secret, bearer in bearers if secret is not None
        ]
        self._hook = user
        self._hosts = {*_LOOPBACK, *map(_allowed_host, [hosts] if isinstance(hosts, str) else hosts)}

    def check_host(self, request: Request) -> None:
        """Another site can point its own name at this server, and would then count as the same origin."""
        host = _name_in(request.headers.get("host", ""))
        own_address, _ = request.scope.get("server") or ("", None)
        if "*" not in self._hosts and host not in self._hosts and host != own_address:
            message = "this server does not go by that Host; name it with --allow-host, or in hosts="
            raise Refusal(400, "foreign_host", message)

    async def admit(self, request: Request) -> User:
        user = await self._identify(request)
        if request.method not in _SAFE_METHODS:
            if _is_cross_site(request):
                raise Refusal(403, "cross_site", "a page of another origin may change nothing here")
            if user.read_only:
                raise Refusal(403, "read_only", "you may look, but not change anything")
        return user

    async def _identify(self, request: Request) -> User:
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            digest = _digest(offered.strip())
            for known, bearer in self._bearers:
                if hmac.compare_digest(digest, known):
                    return bearer
        if self._hook is None:
            raise Refusal(401, "token_needed", "send this server's token as `Authorization: Bearer TOKEN`")
        user: Any = await call_hook(self._hook, request)
        if user is None:
            raise Refusal(401, "sign_in_needed", "sign in to this site first")
        if not isinstance(user, User):
            raise TypeError(f"the user hook must return a User or None, not {type(user).__name__}")
        return user


def _checked(token: str) -> str:
    check_type("a token", token, str)
    if not _TOKEN.fullmatch(token):
        raise ConfigError("a token must be some ASCII letters, digits or punctuation, with no space")
    return token


def _digest(token: str) -> bytes:
    """Digests have one length, so comparing them does not show even that of a token."""
    return hashlib.sha256(token.encode()).digest()


def _name_in(host: str) -> str | None:
    """A Host header's name or address, without its port."""
    found = _HOST.fullmatch(host.lower())
    return (found["address"] or found["name"]) if found else None


def _allowed_host(given: str) -> str:
    name = _name_in(given) or _name_in(f"[{given}]")
    if name is None or ("*" in name and name != "*"):
        raise ConfigError(f"a host is a name such as agents.example.com, or * for any, not {given!r}")
    return name


def _is_cross_site(request: Request) -> bool:
    """A browser sends one of these two headers with any request that acts. Other clients send neither."""
    if site := request.headers.get("sec-fetch-site"):
        return site != "same-origin"
    if origin := request.headers.get("origin"):
        return origin.partition("://")[2].lower() != request.headers.get("host", "").lower()
    return False

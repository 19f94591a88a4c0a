"""The HTTP API and the browser console, as an ASGI app to mount in a program. Needs the `web` extra."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..agents._base import Hook
from ._console import App, Fleet, Guard, Source, User

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.types import ASGIApp

__all__ = ["User", "console_app"]


def console_app(
    source: Source,
    *,
    token: str | None = None,
    read_only_token: str | None = None,
    user: "Hook[Request, User | None] | None" = None,
    hosts: Iterable[str] = (),
) -> "ASGIApp":
    """What `creche serve` serves, over the sessions of `source`.

    Under asyncio, `source` is an `AsyncioPool`, which need not be open until the first request. Under Trio
    it is a `Supervisor`, a `Cluster` or a `Sessions`.

    A request must bear one of the tokens, or else be one for which the hook `user` returns a `User`.
    `hosts` are the names by which the app is reached, besides `localhost` and the server's own address.
    """
    guard = Guard(token=token, read_only_token=read_only_token, user=user, hosts=hosts)
    return App(Fleet.of(source), guard)

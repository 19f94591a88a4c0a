"""`creche serve`: a supervisor, or only a journal, behind the console's app."""

import contextlib
import os
import secrets
import signal
import threading
import webbrowser
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self
from urllib.parse import quote

import attrs
import trio

from ...agents import ConfigError
from ...agents._base import check_number, open_plain_nursery
from .. import Sessions, Statistics, Supervisor, open_sessions, open_supervisor
from ._journals import find_journal, read_status
from ._process import COMPLETED, teller, watch_signals
from ._setup import Setup, shared_options
from ._terminal import out, without_password

try:
    from .._console import App, Fleet, Guard, listen, open_server
except ImportError as error:
    raise ConfigError(str(error)) from None


@attrs.frozen(kw_only=True)
class Serving:
    """The command's own flags."""

    journal: str | None
    host: str
    port: int
    hosts: Sequence[str]
    opens_browser: bool
    read_only: bool
    jobs: int
    grace: float
    log_json: bool

    @classmethod
    def taken_from(cls, flags: dict[str, Any]) -> Self:
        return cls(**{name: flags.pop(name) for name in attrs.fields_dict(cls)})


async def run_server(setups: Sequence[Setup], serving: Serving) -> int:
    """Serve until a signal comes. The first lets runs end within the grace, and the second suspends them."""
    check_number("--grace", serving.grace, zero=True)
    if setups and serving.read_only:
        raise ConfigError("--read-only runs no agent; leave it out, and give people CRECHE_READ_ONLY_TOKEN")
    if setups and serving.journal is None:
        raise ConfigError("say where the sessions are kept, as in --journal runs.db")
    journal = serving.journal if setups and serving.journal else find_journal(serving.journal)
    given_token = _variable("CRECHE_TOKEN")
    token = given_token or secrets.token_urlsafe(24)
    guard = _guard(token, serving)
    tell = teller(log_json=serving.log_json)
    stopping = trio.Event()
    draining = trio.CancelScope()

    def on_signal(_number: signal.Signals) -> None:
        if stopping.is_set():
            draining.cancel()
        stopping.set()

    with listen(serving.host, serving.port) as listener:
        url = _url_of(*listener.getsockname()[:2])
        async with (
            _open_fleet(setups, journal, serving) as (fleet, supervisor),
            open_plain_nursery() as nursery,
        ):
            await nursery.start(watch_signals, on_signal)
            async with open_server(App(fleet, guard), listener):
                doing = f"Running {', '.join(fleet.agents)} on" if fleet.agents else "Showing"
                tell("server.started", f"{doing} {without_password(journal)} at {url}")
                if not given_token:  # To standard output, once, so that no log holds it.
                    out(f"Token: {token}\nConsole: {url}/#token={token}")
                if serving.opens_browser:
                    _open_browser(f"{url}/#token={quote(token, safe='')}")
                await stopping.wait()
                if supervisor:
                    text = (
                        f"Letting runs end, for up to {serving.grace:g} s. Signal again to suspend them now."
                    )
                    tell("server.stopping", text)
                    with draining:
                        await supervisor.drain(serving.grace)
                    await supervisor.drain(0)
            nursery.cancel_scope.cancel()
    return COMPLETED


@contextlib.asynccontextmanager
async def _open_fleet(
    setups: Sequence[Setup], journal: str, serving: Serving
) -> AsyncGenerator[tuple[Fleet, Supervisor | None]]:
    async with contextlib.AsyncExitStack() as stack:
        if not setups:
            opening = open_sessions(journal, create=False, read_only=serving.read_only)
            yield _onlooker(await stack.enter_async_context(opening), journal), None
            return
        options = shared_options(setups, "run a server for each, on the same journal")
        agents = [await stack.enter_async_context(setup.open_agent()) for setup in setups]
        supervisor = await stack.enter_async_context(
            open_supervisor(journal=journal, agents=agents, max_sessions=serving.jobs, **options)
        )
        yield Fleet.of(supervisor, [agent.name for agent in agents]), supervisor


def _onlooker(sessions: Sessions, journal: str) -> Fleet:
    """It shows the gates of a batch that is running on the journal."""

    async def statistics() -> Statistics | None:
        status = read_status(journal)
        return status.statistics if status else None

    return Fleet(lambda: sessions, statistics)


def _variable(name: str) -> str | None:
    """A token that was read from a file often ends with a line break."""
    return os.environ.get(name, "").strip() or None


def _guard(token: str, serving: Serving) -> Guard:
    return Guard(
        token=token,
        read_only_token=_variable("CRECHE_READ_ONLY_TOKEN"),
        hosts=(serving.host or "0.0.0.0", *serving.hosts),
        read_only=serving.read_only,
    )


def _url_of(address: str, port: int) -> str:
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def _open_browser(url: str) -> None:
    """In a thread, since some browsers do not return until they are closed."""
    threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

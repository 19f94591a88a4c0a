"""Awaiting a session in a supervisor: a runner here gives its own result, and the watcher is behind it."""

import contextlib
from collections.abc import Callable, Generator, Mapping

import trio

from ...agents import ConfigError, CrecheError
from ...agents._base import protected
from .._errors import UnknownSession
from .._log import warn
from .._policy import RunConfig
from .._record import Active, Descendants, Record, Result, amended, is_interim, recorded_result
from .._run import Runner, Services, SessionState, answering_agent
from .._sessions import Watcher

_AFTER_AN_ERROR = 5  # Seconds.


class Awaiting:
    """A result that only says to wait, for a turn or for a vendor's batch, is given to nobody here."""

    def __init__(
        self,
        nursery: trio.Nursery,
        services: Services,
        live: Mapping[str, Runner],
        will_run: Callable[[Record], bool],
    ) -> None:
        self._nursery = nursery
        self._services = services
        self._live = live
        self._will_run = will_run
        self._watchers: dict[str, list[Watcher]] = {}
        self._is_over = False

    def __contains__(self, id: str) -> bool:
        return id in self._watchers

    async def result(self, session: SessionState, config: RunConfig) -> Result:
        """That of the run under way, or else the last. Raises `ConfigError` if there has been none."""
        with self.watching(session.id) as watcher:
            while (result := await self._result_so_far(watcher, session, config)) is None:
                await watcher.wait()
            return result

    def follow(
        self, session: SessionState, config: RunConfig, callback: Callable[[Result], None]
    ) -> Callable[[], None]:
        """As `result`, with no task while it waits. Returns the function that stops following."""
        following = contextlib.ExitStack()
        watcher = following.enter_context(self.watching(session.id))

        @protected
        async def check() -> None:
            result = await self._result_in_the_end(watcher, session, config)
            if watcher not in self._watchers.get(session.id, ()):
                return
            if result is None:
                watcher.on_change(lambda: self._nursery.start_soon(check))
            else:
                following.close()
                callback(amended(result, index=session.index))

        self._nursery.start_soon(check)
        return following.close

    @contextlib.contextmanager
    def watching(self, id: str) -> Generator[Watcher]:
        """A watcher that also hears when this supervisor starts, or stops, answering for the session."""
        with Watcher(self._services.journal, id) as watcher:
            self._watchers.setdefault(id, []).append(watcher)
            try:
                yield watcher
            finally:
                self._watchers[id].remove(watcher)
                if not self._watchers[id]:
                    del self._watchers[id]

    def notice(self, id: str) -> None:
        for watcher in self._watchers.get(id, ()):
            watcher.notice()

    def notice_all(self, *, is_over: bool = False) -> None:
        """Once it `is_over`, the journal is not read again."""
        self._is_over |= is_over
        for id in self._watchers:
            self.notice(id)

    async def _result_in_the_end(
        self, watcher: Watcher, session: SessionState, config: RunConfig
    ) -> Result | None:
        """As `_result_so_far`, for a follower, to whom nothing can be raised."""
        while True:
            try:
                return await self._result_so_far(watcher, session, config)
            except UnknownSession:
                return Result(session_id=session.id, status="cancelled", reason="cancelled")
            except CrecheError as error:
                warn("session.not_read", session_id=session.id, error=str(error))
            await trio.sleep(_AFTER_AN_ERROR)

    async def _result_so_far(
        self, watcher: Watcher, session: SessionState, config: RunConfig
    ) -> Result | None:
        """From a runner here if there is one, and else from the record. `None` if it is still to come."""
        while runner := self._live.get(session.id):
            await runner.done.wait()
            if runner.result and not is_interim(runner.result):
                session.record = runner.run.record
                return runner.result
        if session.result and (self._is_over or session.result.reason == "journal"):
            return session.result
        if session.record and self._is_over:
            return self._last_result(session, config, session.record, {})
        snapshot = await watcher.read()
        record = session.record = snapshot.record
        if session.id in self._live:
            return await self._result_so_far(watcher, session, config)
        is_coming = record.run.number > 0 or record.is_woken
        if isinstance(snapshot.state, Active) or (
            is_coming and self._will_run(record) and not snapshot.has_result
        ):
            return None
        return self._last_result(session, config, record, snapshot.descendants)

    def _last_result(
        self, session: SessionState, config: RunConfig, record: Record, descendants: Descendants
    ) -> Result:
        """That of its last run here, with the very output and error, if nothing has happened since."""
        if not record.run.number:
            raise ConfigError(f"session {session.id!r} has not run yet; call run() first")
        if session.result and session.result.status != "waiting" and session.result_mark == record.run.mark:
            return session.result
        return recorded_result(record, descendants, answering_agent(record, config, self._services))

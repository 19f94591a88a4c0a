"""Waiting for sessions that other machines run. One query at a time serves all who wait."""

import contextlib

import trio

from ...agents import ConfigError
from .._errors import JournalError
from .._journal._durable import DurableJournal
from .._record import Record
from ._records import is_due

_POLL = 0.1
_UNDER_WAY = ("idle", "running", "suspended")


class Watcher:
    def __init__(self, journal: DurableJournal) -> None:
        self._journal = journal
        self._waiters: dict[trio.Event, str] = {}

    async def wait(self, id: str) -> Record:
        """The session's record, once its run has ended or is parked. Raises `JournalError`."""
        while record := await self._journal.read(id):
            if not await is_due(self._journal, record):
                return record
            self._waiters[changed := trio.Event()] = id
            try:
                await changed.wait()
            finally:
                del self._waiters[changed]
        raise ConfigError(f"there is no session {id!r}; it may have been forgotten")

    async def watch(self) -> None:
        while True:
            start = trio.current_time()
            if waiters := dict(self._waiters):
                statuses: dict[str, str] = {}
                with contextlib.suppress(JournalError):  # Each waiter then reads, and meets it for itself.
                    statuses = await self._journal.statuses(list(waiters.values()))
                for changed, id in waiters.items():
                    if statuses.get(id) not in _UNDER_WAY:
                        changed.set()
            await trio.sleep(max(_POLL, min(4 * (trio.current_time() - start), 2)))

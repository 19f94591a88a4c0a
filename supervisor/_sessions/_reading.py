"""Reading a session along with the subagents that it waits for."""

import contextlib
from collections.abc import Iterable

from msgspec import Struct

from .._errors import JournalError, SessionBusy, UnknownSession
from .._journal import Journal, Stored
from .._record import (
    Descendants,
    Lifecycle,
    Queued,
    Record,
    Waiting,
    due_at,
    has_moving_children,
    is_under_way,
    lifecycle,
    open_children,
)
from .._time import wall_time


class Snapshot(Struct, frozen=True):
    """How a session stood when it was read."""

    record: Record
    state: Lifecycle
    descendants: Descendants
    version: int

    @property
    def due(self) -> float:
        return due_at(self.record, self.state, self.descendants)

    @property
    def is_under_way(self) -> bool:
        return is_under_way(self.record, self.state, self.descendants, wall_time())

    @property
    def is_new_job(self) -> bool:
        """Whether it is queued, and no worker has ever had it."""
        run = self.record.run
        return self.state == Queued() and run.number == 1 and not run.stops

    @property
    def has_result(self) -> bool:
        """Whether its run has ended, or waits for something that it cannot count on."""
        if self.record.run.ended is None or self.is_under_way or self.state == Waiting("batch"):
            return False
        return not (isinstance(self.state, Waiting) and self._is_moving_below)

    @property
    def _is_moving_below(self) -> bool:
        return self.state == Waiting("children") or has_moving_children(self.record, self.descendants)

    @property
    def is_blocked(self) -> bool:
        """Whether it waits for something that has not happened."""
        return isinstance(self.state, Waiting) and self.due > wall_time()


async def read_record(journal: Journal, id: str) -> Record:
    """Raises `UnknownSession`."""
    stored = await journal.read(id)
    if stored is None:
        raise UnknownSession(id)
    return stored.record


async def read_snapshot(journal: Journal, id: str) -> Snapshot | None:
    stored = await journal.read(id)
    return await snapshot_of(journal, stored) if stored else None


async def read_known(journal: Journal, id: str) -> Snapshot:
    """Raises `UnknownSession`."""
    snapshot = await read_snapshot(journal, id)
    if snapshot is None:
        raise UnknownSession(id)
    return snapshot


async def snapshot_of(journal: Journal, stored: Stored) -> Snapshot:
    state = lifecycle(stored.record, claimed=stored.claimed)
    descendants: Descendants = (
        await read_descendants(journal, stored.record) if isinstance(state, Waiting) else {}
    )
    return Snapshot(stored.record, state, descendants, stored.version)


async def read_descendants(journal: Journal, record: Record) -> Descendants:
    """The records of a session's open subagents, and of theirs."""
    descendants: dict[str, Record] = {}
    level: Iterable[Record] = [record]
    while ids := [id for each in level for id in open_children(each)]:
        level = [stored.record for stored in await journal.read_many(ids) if stored]
        descendants |= {each.id: each for each in level}
    return descendants


async def check_not_awaited(journal: Journal, id: str) -> None:
    """Raises `SessionBusy` for a session whose parent, missing it, would do it again or wait for ever."""
    (info,) = await journal.infos([id])
    if info is None or info.parent is None:
        return
    with contextlib.suppress(JournalError):  # A parent that is damaged never goes on.
        parent = await journal.read(info.parent)
        if parent and (id in open_children(parent.record) or (parent.record.steps and not info.has_ended)):
            kind = "child" if parent.record.steps else "subagent"
            raise SessionBusy(
                f"session {info.parent!r} waits for its {kind} {id!r}; cancel or forget that one"
            )


async def root_of(journal: Journal, record: Record) -> str:
    """The id of the session at the top of a record's tree. Format 1 names only each one's parent."""
    while record.opened and record.opened.parent and record.is_subagent:
        if record.opened.root:
            return record.opened.root
        if (parent := await journal.read(record.opened.parent)) is None:
            break
        record = parent.record
    return record.id

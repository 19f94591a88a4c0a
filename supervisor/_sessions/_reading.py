"""Reading a session along with the subagents that it waits for."""

import contextlib
from collections.abc import Iterable

from msgspec import Struct

from .._errors import JournalError, SessionBusy, UnknownSession
from .._journal import Journal, Stored
from .._record import Below, Lifecycle, Record, Waiting, due_at, is_under_way, lifecycle, open_children
from .._time import wall_time


class Standing(Struct, frozen=True):
    """How a session stood when it was read."""

    record: Record
    state: Lifecycle
    below: Below
    version: int

    @property
    def due(self) -> float:
        return due_at(self.record, self.state, self.below)

    @property
    def is_under_way(self) -> bool:
        return is_under_way(self.record, self.state, self.below, wall_time())

    @property
    def is_blocked(self) -> bool:
        """Whether it waits for something that has not happened."""
        return isinstance(self.state, Waiting) and self.due > wall_time()


async def read_standing(journal: Journal, id: str) -> Standing | None:
    stored = await journal.read(id)
    return await standing_of(journal, stored) if stored else None


async def read_known(journal: Journal, id: str) -> Standing:
    """Raises `UnknownSession`."""
    standing = await read_standing(journal, id)
    if standing is None:
        raise UnknownSession(id)
    return standing


async def standing_of(journal: Journal, stored: Stored) -> Standing:
    state = lifecycle(stored.record, claimed=stored.claimed)
    below: Below = await read_below(journal, stored.record) if isinstance(state, Waiting) else {}
    return Standing(stored.record, state, below, stored.version)


async def read_below(journal: Journal, record: Record) -> Below:
    """The records of a session's open subagents, and of theirs."""
    below: dict[str, Record] = {}
    level: Iterable[Record] = [record]
    while ids := [id for each in level for id in open_children(each)]:
        level = [stored.record for stored in await journal.read_many(ids) if stored]
        below |= {each.id: each for each in level}
    return below


async def check_not_awaited(journal: Journal, id: str) -> None:
    """Raises `SessionBusy` for a subagent whose parent, missing it, would have its task done again."""
    (info,) = await journal.infos([id])
    if info is None or info.parent is None:
        return
    with contextlib.suppress(JournalError):  # A parent that is damaged never goes on.
        parent = await journal.read(info.parent)
        if parent and id in open_children(parent.record):
            raise SessionBusy(
                f"session {info.parent!r} waits for its subagent {id!r}; cancel or forget that one"
            )


async def root_of(journal: Journal, record: Record) -> str:
    """The id of the session at the top of a record's tree. Format 1 names only each one's parent."""
    while record.opened and record.opened.parent:
        if record.opened.root:
            return record.opened.root
        if (parent := await journal.read(record.opened.parent)) is None:
            break
        record = parent.record
    return record.id

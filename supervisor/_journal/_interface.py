"""What the layers above ask of a journal.

Invariants:

- A session has at most one holder, who has its `Claim` and alone adds entries. Everyone else posts to its
  inbox, and the holder takes those entries into the record in the order that they were made.
- A record that is read includes the inbox entries that no holder has taken yet.
- The index of sessions changes in the same commit as the entry that changes it.
- No wake-up is lost. An inbox entry that gives a session something to do makes the root of its tree of
  claims due, and so does the loss of its worker.
- A worker has one lease for all its claims. Nobody else gets them while that may stand.
"""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import attrs
from msgspec import Struct

from ...agents._base import Json
from .._record import Listing, Record, SessionInfo, Spending, Total
from .._record import entries as e
from ._chunks import Chunks

CANCELLING = sys.float_info.max
"""The priority of a session that only has to be ended."""

OutboxMessage = tuple[str, e.InboxEntry]
"""An inbox entry, after the id of the session that it is for."""


class Stored(Struct, frozen=True):
    """A record as it was read."""

    record: Record
    claimed: bool
    """Whether a living worker had it, in this process or in another."""
    version: int
    """It differs after any inbox entry for the session or below it, and after any claim or release."""


class Line(NamedTuple):
    """One entry of a session's history."""

    number: int | None
    """From 0. It is `None` for one that is still in the inbox."""
    at: float | None
    """When it was made. One from the inbox keeps its own time. Format 1 has no times."""
    entry: e.Entry


class Taken(NamedTuple):
    claims: "Sequence[Claim]"
    next_at: float
    """The earliest time at which another of those asked about will be due, or infinity."""


@attrs.frozen(kw_only=True)
class WorkerInfo:
    """A living process that runs sessions from a journal. Times are seconds since 1970."""

    id: str
    host: str
    pid: int
    agents: tuple[str, ...] = ()
    """Those whose jobs it takes. A process that runs only its own has none."""
    queue: str | None = None
    problems: Mapping[str, str] = attrs.field(factory=dict[str, str], hash=False)
    """By agent, why it cannot work for now."""
    started: float
    last_heartbeat: float
    lease_end: float
    sessions: int
    """How many it holds."""


def priority_of(listing: Listing) -> float:
    """The priority by which a session is taken."""
    return CANCELLING if listing.is_cancelling else float(max(-1e300, min(listing.priority, 1e300)))


def held_back_by(holder: str | None) -> str:
    """The `detail` of a session that waits for its `exclusive` value."""
    who = "another session" if holder is None else f"session {holder!r}"
    return f"It waits for {who}, which has the same exclusive value, to end its run."


class Filter(Struct, frozen=True, kw_only=True):
    """Which sessions to list. A field that is `None` lets all pass."""

    status: str | None = None
    agent: str | None = None
    group: str | None = None
    reason: str | None = None
    parent: str | None = None
    prefix: str | None = None
    """The start of the id."""
    text: str | None = None
    """Words that it all has, or the start of its id. `passes` does not look at this."""
    created_before: float | None = None
    created_after: float | None = None
    """A session from format 1 counts as created when it was last updated."""

    def passes(self, info: SessionInfo) -> bool:
        exact = ("status", "agent", "group", "reason", "parent")
        created = info.created or info.updated
        return (
            all(getattr(self, name) in (None, getattr(info, name)) for name in exact)
            and info.id.startswith(self.prefix or "")
            and (self.created_before is None or created < self.created_before)
            and (self.created_after is None or created > self.created_after)
        )


class Claim(Protocol):
    """The sole right to add to one session's record."""

    record: Record
    was_abandoned: bool
    """Whether a holder has died, or lost its lease, and nobody has run the session since."""
    calls_may_run_since: float | None
    """When an earlier holder's lease ran out, unless it is known to be dead. Its calls may still run."""
    on_post: Callable[[], None]
    """The holder sets this. It is called whenever an inbox entry has been taken into the record."""
    write_delay: float
    """The holder may set this. An entry then waits so long for a flush, with which it shares a commit."""

    def add(self, entry: e.Entry) -> None:
        """Apply an entry to the record, and start to write it."""

    async def flush(self) -> None:
        """Wait until all that was added is durable, through any outage.

        Raises `SessionBusy` if the session was lost. The tool results that it has not written, or is given
        later, then go to its inbox. Raises `JournalError` on damage, or after `limit_waits`.
        """

    async def take_inbox(self) -> None:
        """Wait until the record has every inbox entry that is stored by now. Raises as `flush` does."""

    async def confirm(self) -> None:
        """Call it before every model and tool call. It costs nothing while the worker's lease surely stands.

        Otherwise it waits until that is renewed, or raises as `flush` does.
        """

    async def release(
        self,
        ended: e.Ended | None = None,
        *,
        outbox: Sequence[OutboxMessage] = (),
        declined: tuple[str, str] | None = None,
    ) -> bool:
        """Flush, add `ended` and give the session up. It cannot be cancelled, and raises as `flush` does.

        A caller that is cancelled during an outage gets `JournalError`, and the journal goes on trying.

        `outbox` is posted in the same commit, to those of its sessions that exist. `declined` is a reason
        and a detail, which are listed until the session is next run. It stays due, and no scheduler is woken.

        A run may not complete over mail or a cancel that came at the last moment. Then this takes the
        entry, keeps the claim, sends nothing and returns false.
        """
        ...


class Journal(Protocol):
    """Every method may raise `JournalError`."""

    poll_interval: float
    """Seconds between looks for what other processes have done. Infinite if there can be none."""
    on_due: Callable[[], None]
    """A scheduler sets this. It is called when some process has changed when some session is due."""

    @property
    def chunks(self) -> Chunks:
        """A journal that was opened only for reading hears none from other processes."""
        ...

    @property
    def worker(self) -> str:
        """This process's id among `workers`. It changes if its lease is lost."""
        ...

    def limit_waits(self, seconds: float) -> None:
        """Call it on shutting down. From now on, whatever has waited this long for an outage raises."""

    # Workers.

    async def announce(self, agents: Collection[str], queue: str | None) -> None:
        """Make this process known as a worker that takes these agents' jobs."""

    def set_problems(self, problems: Mapping[str, str]) -> None:
        """Say, by agent, why this worker cannot work. Others see it from its next heartbeat."""

    async def workers(self) -> Sequence[WorkerInfo]:
        """The living processes that have announced themselves, claimed anything or changed a shared value."""
        ...

    # Claims.

    async def claim(self, id: str) -> Claim:
        """Become a session's holder, whatever its `exclusive`. Raises `SessionBusy` if another lives."""
        ...

    async def take(
        self, *, agents: Collection[str], queue: str | None, limit: int, skip: Collection[str] = ()
    ) -> Taken:
        """Claim up to `limit` adoptable sessions of `agents` that are due, and on `queue` or on none.

        Higher priorities come first. Within one, groups take turns, and each group's oldest goes first.
        Those that only have to be cancelled come before all, beyond `limit` and whatever their `exclusive`.
        One that is found damaged is due no more, until its next inbox entry.
        """
        ...

    async def take_these(self, ids: Sequence[str]) -> Sequence[Claim | float | None]:
        """Claim each of these, adoptable or not, that is due, free and not held back by `exclusive`.

        For any other it gives the time to ask again, or `None` if there is no such session. The time is
        infinite if only a change can help, and its subscribers are called when one comes.
        """
        ...

    # Records.

    async def post(self, id: str, entry: e.InboxEntry) -> e.InboxEntry:
        """Add an entry to an inbox, durably. Returns it, or the earlier one with its key, which stands.

        Raises `UnknownSession`, unless the entry is an `Opened`.
        """
        ...

    async def post_many(self, entries: Sequence[tuple[str, e.InboxEntry]]) -> Sequence[e.InboxEntry]:
        """Post each entry to its session, in one commit. If one raises, the rest are still recorded."""
        ...

    async def read(self, id: str) -> Stored | None: ...

    async def read_many(self, ids: Sequence[str]) -> Sequence[Stored | None]: ...

    async def history(self, id: str, after: int = -1) -> Sequence[Line] | None:
        """The entries numbered above `after`, then its inbox. `None` if there is no such session."""

    async def forget(self, id: str) -> None:
        """Delete a session and its children, and erase their text. Raises `SessionBusy` while any runs."""

    async def prune(self, before: float, limit: int) -> int:
        """Forget up to `limit` trees whose roots had finished by `before`. Returns how many there were."""
        ...

    def subscribe(
        self, id: str, callback: Callable[[], None], *, entries: bool = False
    ) -> Callable[[], None]:
        """Have `callback` called after an inbox entry for a session or its subagents, and after a release.

        It is also called when the session gets its `exclusive` value, loses its worker or is forgotten.
        With `entries`, each claim and write counts too. Subscribe first and read afterwards, and no change is
        missed. There may be calls with no change. Returns the function that unsubscribes.
        """
        ...

    def is_as_submitted(self, id: str) -> bool:
        """Whether this process queued the session and has heard nothing of it since. It does no I/O.

        Then a subscriber that wants its result need not read it until it is called.
        """
        ...

    # The index.

    async def infos(self, ids: Sequence[str]) -> Sequence[SessionInfo | None]: ...

    async def list(
        self, filter: Filter, *, after: str | None, limit: int, newest_first: bool = False
    ) -> Sequence[SessionInfo]:
        """The page that follows the session `after`, in the order of ids or else of creation."""
        ...

    async def counts(
        self, *, agent: str | None = None, group: str | None = None, parent: str | None = None
    ) -> dict[str, int]:
        """How many sessions there are of each status that has any."""
        ...

    async def totals(self, statuses: Sequence[str], since: float, every: float) -> Sequence[Total]:
        """Of the sessions that have ended with one of `statuses` after `since`, in no order."""
        ...

    async def spending(self) -> Spending:
        """What all its sessions have spent."""
        ...

    async def asking(self, *, after: str | None, limit: int) -> Sequence[str]:
        """A page of the ids of sessions that were left with an approval or a question, oldest first."""
        ...

    async def postpone(self, id: str, until: float, version: int) -> None:
        """Make an unclaimed session due at `until`, which may be infinite, if it still has `version`."""

    # What processes share besides sessions.

    async def read_shared(self, key: str) -> Json:
        """A stored JSON value, or `None`. This writes nothing."""

    async def update_shared(self, key: str, function: Callable[[Json], Json]) -> Json:
        """Replace a stored JSON value by `function` of it, atomically, and return the new value.

        `None` stands for no value. The function must be quick and pure: it may be called more than once,
        and on another thread. If the connection is lost at the commit, it may take effect twice.
        """

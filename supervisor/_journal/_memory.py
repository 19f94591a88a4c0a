"""No journal: sessions are kept in memory, behind the same interface.

A session lives for as long as someone holds its handle or its result, and a subagent's as long as its
parent. Besides those, three sets are held here: submitted sessions until they finish, then until they have
been read, and a bounded number of recent ones that may yet be asked for by their id.
"""

import collections
import functools
import itertools
import os
import socket
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs
import trio
from msgspec import Struct, field

from ...agents._base import Json
from .._errors import SessionBusy, UnknownSession
from .._record import (
    NEVER,
    Descendants,
    Listing,
    Queued,
    Record,
    SessionInfo,
    Spending,
    Suspended,
    Total,
    Waiting,
    due_at,
    info_of,
    is_unfinished,
    lifecycle,
    listing_of,
    open_children,
    spending_of,
    state_after,
    totals_of,
)
from .._record import entries as e
from .._time import wall_clock, wall_time
from ._chunks import Chunks
from ._first_forms import without_first_form
from ._interface import (
    CANCELLING,
    Filter,
    Line,
    OutboxMessage,
    Stored,
    Taken,
    WorkerInfo,
    held_back_by,
    priority_of,
)
from ._queues import DelayQueue, ExclusiveLines, Partition, ReadyQueue
from ._words import search_by_reading

_MOST_UNREAD = 100_000


def _nothing() -> None:
    pass


class _Session(Record):
    """A record, with what a database would keep beside it."""

    entries: list[e.Entry] = field(default_factory=list[e.Entry])
    times: list[float] = field(default_factory=list[float])
    inbox_by_key: dict[str, e.InboxEntry] | None = None
    claim: "_Claim | None" = None
    version: int = 0
    is_submitted: bool = False
    children: "list[_Session] | None" = None
    root_id: str | None = None
    """For a subagent's session, the one at the top of its tree of claims."""
    declined: tuple[str, str] | None = None

    def add(self, entry: e.Entry, at: float) -> None:
        self.apply(entry)
        self.entries.append(entry)
        self.times.append(at)


class MemoryJournal:
    poll_interval = NEVER
    worker = "memory"

    def __init__(self, max_kept: int) -> None:
        self.on_due: Callable[[], None] = _nothing
        self.chunks = Chunks()
        self.now = wall_clock()
        self._sessions = dict[str, weakref.ref[_Session]]()
        self._pinned = dict[str, _Session]()
        self._unread = collections.OrderedDict[str, _Session]()
        self._recent = collections.OrderedDict[str, _Session]()
        self._max_recent = max_kept
        self._last_opened: _Session | None = None  # Held until its creator has read it.
        self._claim_count = 0
        self._delayed = DelayQueue()
        self._ready = ReadyQueue()
        self._lines = ExclusiveLines()
        self._profile = WorkerInfo(
            id=self.worker,
            host=socket.gethostname(),
            pid=os.getpid(),
            started=self.now(),
            last_heartbeat=0,
            lease_end=NEVER,
            sessions=0,
        )
        self._subscribers = dict[str, dict[Callable[[], None], bool]]()
        self._shared = dict[str, Json]()

    def limit_waits(self, seconds: float) -> None:
        """It has no outages."""

    # Workers.

    async def announce(self, agents: Collection[str], queue: str | None) -> None:
        self._profile = attrs.evolve(self._profile, agents=tuple(sorted(agents)), queue=queue)

    def set_problems(self, problems: Mapping[str, str]) -> None:
        self._profile = attrs.evolve(self._profile, problems=dict(problems))

    async def workers(self) -> Sequence[WorkerInfo]:
        return [attrs.evolve(self._profile, last_heartbeat=self.now(), sessions=self._claim_count)]

    # Claims.

    async def claim(self, id: str) -> "_Claim":
        session = self._find(id) or self._create(id)
        self._refuse_if_claimed(session)
        return self._grant(session)

    async def take(
        self, *, agents: Collection[str], queue: str | None, limit: int, skip: Collection[str] = ()
    ) -> Taken:
        self._stage()
        cancelling: list[str] = []
        others: list[str] = []
        for priority, ids in self._ready.levels(agents, skip):
            if priority == CANCELLING:
                cancelling += ids
            else:
                others += itertools.islice(ids, limit - len(others))
        return Taken([self._grant(self._pinned[id]) for id in (*cancelling, *others)], self._delayed.next_at)

    async def take_these(self, ids: Sequence[str]) -> Sequence["_Claim | float | None"]:
        self._stage()
        return [self._take_if_due(session) if session else None for session in map(self._find_opened, ids)]

    # Records.

    async def post_many(self, entries: Sequence[tuple[str, e.InboxEntry]]) -> Sequence[e.InboxEntry]:
        answers: list[e.InboxEntry] = []
        unknown: UnknownSession | None = None
        for id, entry in entries:
            try:
                answers.append(await self.post(id, entry))
            except UnknownSession as error:
                unknown = unknown or error
        if unknown:
            raise unknown
        return answers

    async def post(self, id: str, entry: e.InboxEntry) -> e.InboxEntry:
        session = self._find(id)
        if isinstance(entry, e.Opened):
            return self._open(session or self._create(id), entry)
        if session is None or session.opened is None:
            raise UnknownSession(id)
        return self._post(session, entry)

    async def read(self, id: str) -> Stored | None:
        session = self._find_opened(id)
        self._last_opened = None
        if read := self._unread.pop(id, None):
            self._keep_as_recent(read)
        return Stored(session, session.claim is not None, session.version) if session else None

    async def read_many(self, ids: Sequence[str]) -> Sequence[Stored | None]:
        return [await self.read(id) for id in ids]

    async def history(self, id: str, after: int = -1) -> Sequence[Line] | None:
        if (session := self._find_opened(id)) is None:
            return None
        numbers = range(after + 1, len(session.entries))
        return [Line(number, session.times[number], session.entries[number]) for number in numbers]

    async def forget(self, id: str) -> None:
        if (session := self._find(id)) is None:
            return
        tree = list(self._tree_of(session))
        for each in tree:
            self._refuse_if_claimed(each)
        for each in tree:
            del self._sessions[each.id]
            self._pinned.pop(each.id, None)
            self._unread.pop(each.id, None)
            self._recent.pop(each.id, None)
            self._unschedule(each.id)
        for each in tree:
            self._leave_line(each.id)
            self._notify(each)

    async def prune(self, before: float, limit: int) -> int:
        roots = (each for each in map(self._find_opened, list(self._sessions)) if each and not each.parent)
        ended = (each for each in roots if each.run.ended and not (each.is_woken or is_unfinished(each)))
        old = (
            each
            for each in ended
            if each.times[-1] < before and not any(it.claim for it in self._tree_of(each))
        )
        doomed = list(itertools.islice(old, limit))
        for session in doomed:
            await self.forget(session.id)
        return len(doomed)

    def subscribe(
        self, id: str, callback: Callable[[], None], *, entries: bool = False
    ) -> Callable[[], None]:
        def unsubscribe() -> None:
            del self._subscribers[id][callback]
            if not self._subscribers[id]:
                del self._subscribers[id]

        self._subscribers.setdefault(id, {})[callback] = entries
        return unsubscribe

    def is_as_submitted(self, id: str) -> bool:
        return False  # A read costs no more.

    # The index. It is worked out when it is asked for, so that running a session pays nothing for it.

    async def infos(self, ids: Sequence[str]) -> Sequence[SessionInfo | None]:
        sessions = map(self._find_opened, ids)
        return [self._info(session) if session else None for session in sessions]

    async def list(
        self, filter: Filter, *, after: str | None, limit: int, newest_first: bool = False
    ) -> Sequence[SessionInfo]:
        if filter.text is not None:
            return await search_by_reading(self, filter, after=after, limit=limit, newest_first=newest_first)
        ids = list(reversed(self._sessions)) if newest_first else sorted(self._sessions)
        if after is not None and newest_first:
            ids = ids[ids.index(after) + 1 :] if after in self._sessions else []
        elif after is not None:
            ids = [id for id in ids if id > after]
        passing = (info for info in self._each_info(ids) if filter.passes(info))
        return list(itertools.islice(passing, limit))

    async def counts(
        self, *, agent: str | None = None, group: str | None = None, parent: str | None = None
    ) -> dict[str, int]:
        filter = Filter(agent=agent, group=group, parent=parent)
        infos = self._each_info(list(self._sessions))
        return collections.Counter(info.status for info in infos if filter.passes(info))

    async def totals(self, statuses: Sequence[str], since: float, every: float) -> Sequence[Total]:
        infos = self._each_info(list(self._sessions))
        return totals_of((info for info in infos if info.status in statuses), since, every)

    async def spending(self) -> Spending:
        sessions = filter(None, map(self._find_opened, list(self._sessions)))
        subagents = {session.id for session in sessions if listing_of(session).is_subagent}
        return spending_of(list(self._each_info(list(self._sessions))), subagents)

    async def asking(self, *, after: str | None, limit: int) -> Sequence[str]:
        sessions = filter(None, map(self._find_opened, list(self._sessions)))
        times = ((listing_of(session).asking_since, session.id) for session in sessions if not session.claim)
        ids = [id for _, id in sorted(each for each in times if each[0] is not None)]
        start = ids.index(after) + 1 if after is not None and after in ids else 0
        return ids[start : start + limit]

    async def postpone(self, id: str, until: float, version: int) -> None:
        session = self._find(id)
        if session and session.claim is None and session.version == version:
            self._schedule(session, until=until)

    async def read_shared(self, key: str) -> Json:
        return self._shared.get(key)

    async def update_shared(self, key: str, function: Callable[[Json], Json]) -> Json:
        value = function(self._shared.get(key))
        self._shared[key] = value
        if value is None:
            del self._shared[key]
        return value

    # For its claims.

    def write(self, session: _Session, entry: e.Entry) -> None:
        session.add(entry, self.now())
        session.declined = None
        if type(entry) is e.Opened and entry.parent:
            self._join_parent(session, entry.parent)
        elif type(entry) is e.Reviewed and (found := without_first_form(session.entries, entry)):
            session.entries[found[0]] = found[1]
        if self._subscribers:
            self._notify_followers(session)

    def released(self, session: _Session, outbox: Sequence[OutboxMessage]) -> None:
        session.claim = None
        self._claim_count -= 1
        is_paused = is_unfinished(session)
        if not (is_paused or session.declined):  # Any next run joins the back of the line.
            self._leave_line(session.id)
        if is_paused or session.is_woken:
            self._schedule(session, wake=session.declined is None)
        self._retain(session)
        self._notify(session)
        for id, mail in outbox:
            if recipient := self._find_opened(id):
                self._post(recipient, mail)

    def _grant(self, session: _Session) -> "_Claim":
        session.claim = _Claim(session, self)
        session.version += 1
        self._claim_count += 1
        self._unread.pop(session.id, None)
        self._recent.pop(session.id, None)
        self._unschedule(session.id)
        if self._lines.holder_before(session.id):
            self._leave_line(session.id)
        if self._subscribers:
            self._notify_followers(session)
        return session.claim

    def _take_if_due(self, session: _Session) -> "_Claim | float":
        if session.claim:
            return NEVER
        due = due_at(session, lifecycle(session), self._descendants(session))
        if due > wall_time():
            return due
        return NEVER if self._is_held_back(session, listing_of(session)) else self._grant(session)

    def _join_parent(self, session: _Session, parent_id: str) -> None:
        if parent := self._find(parent_id):
            parent.children = parent.children or []
            parent.children.append(session)
            if session.is_subagent:
                session.root_id = parent.root_id or parent.id

    def _open(self, session: _Session, entry: e.Opened) -> e.InboxEntry:
        if session.opened is None:
            session.add(entry, self.now())
            self._last_opened = session
            if entry.parent:
                self._join_parent(session, entry.parent)
            session.is_submitted = lifecycle(session) == Queued()
            if session.is_submitted:
                self._schedule(session)
            self._retain(session)
            self._notify(session)
        return session.opened or entry

    def _post(self, session: _Session, entry: e.InboxEntry) -> e.InboxEntry:
        if (key := e.inbox_key(entry)) is not None:
            session.inbox_by_key = session.inbox_by_key or {}
            if key in session.inbox_by_key:
                return session.inbox_by_key[key]
            session.inbox_by_key[key] = entry
        session.add(entry, self.now())
        if session.claim:
            session.claim.on_post()
        elif isinstance(entry, e.ChildStopped) and session.steps and session.steps.idled:
            return entry  # Its workflow waits for more children yet.
        root = self._root_of(session)
        is_known_due = isinstance(entry, e.ChildStopped) and root.id in self._ready
        if e.may_wake(entry) and root.claim is None and not is_known_due:
            self._schedule(root)
        self._notify(session)
        return entry

    def _schedule(self, session: _Session, *, until: float | None = None, wake: bool = True) -> None:
        """Put an unclaimed session where its record says that it belongs."""
        is_served = self.on_due is not _nothing
        if not (is_served or self._lines.value_of(session.id)):
            return
        listing = listing_of(session, descendants=self._descendants(session))
        if listing.due is None and not listing.is_unfinished:
            self._leave_line(session.id)
        due = NEVER if listing.due is None or not is_served else max(listing.due, until or 0)
        if due > wall_time():
            self._unschedule(session.id)
        if due == NEVER:
            return
        self._pinned[session.id] = session
        if due > wall_time():
            self._delayed.add(session.id, due)
        else:
            self._delayed.remove(session.id)
            self._stage()  # Those whose time has come were due first.
            self._make_ready(session, listing)
        if wake:
            self.on_due()

    def _unschedule(self, id: str) -> None:
        self._delayed.remove(id)
        self._ready.remove(id)

    def _stage(self) -> None:
        for id in self._delayed.pop_due(wall_time()):
            self._make_ready(self._pinned[id], listing_of(self._pinned[id]))

    def _make_ready(self, session: _Session, listing: Listing) -> None:
        if not self._is_held_back(session, listing):
            self._ready.add(session.id, Partition(listing.agent, priority_of(listing), listing.group))

    def _is_held_back(self, session: _Session, listing: Listing) -> bool:
        """A session that is due joins the line for its `exclusive` value, unless it only has to be ended."""
        if self._lines.value_of(session.id) not in (None, listing.exclusive):
            self._leave_line(session.id)
        if listing.exclusive is None or listing.is_cancelling:
            return False
        self._lines.join(session.id, listing.exclusive)
        self._pinned[session.id] = session
        return self._lines.holder_before(session.id) is not None

    def _leave_line(self, id: str) -> None:
        if (next_id := self._lines.leave(id)) and (holder := self._find(next_id)):
            self._schedule(holder)
            self._notify(holder)

    def _retain(self, session: _Session) -> None:
        """Hold an unclaimed session, if nobody else can be counted on to."""
        is_served = session.is_submitted or (self.on_due is not _nothing and session.root_id is None)
        if (is_served or self._lines.value_of(session.id)) and (session.is_woken or is_unfinished(session)):
            self._pinned[session.id] = session
            return
        self._pinned.pop(session.id, None)
        has_waited = session.run.stops > 1  # So its caller has gone, and may come back with only its id.
        if session.is_submitted and not session.parent:
            self._unread[session.id] = session
            if len(self._unread) > _MOST_UNREAD:
                self._unread.popitem(last=False)
        elif is_served or has_waited or session.decisions or _can_be_resumed(session):
            self._keep_as_recent(session)

    def _keep_as_recent(self, session: _Session) -> None:
        self._recent[session.id] = session
        has_worked = session.run.iterations > 0 or session.run.number > 1
        self._recent.move_to_end(session.id, last=has_worked)  # The first to go did nothing.
        if len(self._recent) > self._max_recent:
            self._recent.popitem(last=False)

    def _notify(self, session: _Session) -> None:
        root = self._root_of(session)
        for each in (session,) if root is session else (session, root):
            each.version += 1
            if self._subscribers:
                for callback in list(self._subscribers.get(each.id, ())):
                    callback()

    def _notify_followers(self, session: _Session) -> None:
        for callback, wants_entries in list(self._subscribers.get(session.id, {}).items()):
            if wants_entries:
                callback()

    def _root_of(self, session: _Session) -> _Session:
        return (self._find(session.root_id) if session.root_id else None) or session

    def _tree_of(self, session: _Session) -> Iterator[_Session]:
        yield session
        for child in session.children or ():
            if self._find(child.id) is child:
                yield from self._tree_of(child)

    def _descendants(self, session: _Session) -> Descendants:
        descendants: dict[str, Record] = {}
        for child in filter(None, map(self._find, open_children(session))):
            descendants |= {child.id: child, **self._descendants(child)}
        return descendants

    def _each_info(self, ids: Sequence[str]) -> Iterator[SessionInfo]:
        return map(self._info, filter(None, map(self._find_opened, ids)))

    def _info(self, session: _Session) -> SessionInfo:
        listing = listing_of(
            session, claimed=session.claim is not None, descendants=self._descendants(session)
        )
        info = info_of(session.id, listing, created=session.times[0], updated=session.times[-1])
        holder = self._lines.holder_before(session.id)
        why = ("exclusive", held_back_by(holder)) if holder else session.declined
        return attrs.evolve(info, reason=why[0], detail=why[1]) if why and not session.claim else info

    def _find(self, id: str) -> _Session | None:
        reference = self._sessions.get(id)
        return reference() if reference else None

    def _find_opened(self, id: str) -> _Session | None:
        session = self._find(id)
        return session if session and session.opened else None

    def _create(self, id: str) -> _Session:
        session = _Session(id)
        # A `WeakValueDictionary` runs Python code as a record is freed, where a Ctrl-C would be lost.
        self._sessions[id] = weakref.ref(session, functools.partial(self._sessions.pop, id))
        return session

    def _refuse_if_claimed(self, session: _Session) -> None:
        if session.claim:
            raise SessionBusy(f"session {session.id!r} is already running; wait for its result")


class _Claim(Struct, eq=False):
    record: Any
    """A `_Session`, which the holder knows as a `Record`."""
    _journal: MemoryJournal
    was_abandoned: bool = False
    calls_may_run_since: float | None = None
    on_post: Callable[[], None] = _nothing
    write_delay: float = 0

    def add(self, entry: e.Entry) -> None:
        self._journal.write(self.record, entry)

    async def flush(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()

    async def take_inbox(self) -> None:
        """Each entry is taken as it is posted."""

    async def confirm(self) -> None:
        """Nobody can take a session over."""

    async def release(
        self,
        ended: e.Ended | None = None,
        *,
        outbox: Sequence[OutboxMessage] = (),
        declined: tuple[str, str] | None = None,
    ) -> bool:
        if ended:
            self.record.add(ended, self._journal.now())
        self.on_post = _nothing
        if declined or ended:
            self.record.declined = declined
        self._journal.released(self.record, outbox)
        return True


def _can_be_resumed(session: _Session) -> bool:
    """Whether running its id again would go on with it. A fork is made for nothing else."""
    ended = session.run.ended
    if ended is None:
        return bool(session.opened and session.opened.forked_from)
    return ended.status == "failed" or state_after(ended) in (Suspended("interrupted"), Waiting("batch"))

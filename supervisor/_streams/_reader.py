"""One reader of a run's events. It has no task: it reads the record when it is asked for the next event."""

import collections
import contextlib
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping
from typing import Protocol, Self

import attrs
import trio

from ...agents import Agent, Chunk, ConfigError
from .._errors import JournalError, UnknownSession
from .._journal import Journal
from .._record import Descendants, Finished, Record, Result, is_unfinished, recorded_result, state_of_run
from .._record import entries as e
from ..events import Event, Lagged, RunEnded, Streamed
from ._cursor import ROOT, Place, cursor_of, label_of, places_in
from ._inbox import Inbox
from ._outlet import Direct, Outlet
from ._packets import Item
from ._track import Track


class Snapshot(Protocol):
    @property
    def record(self) -> Record: ...
    @property
    def descendants(self) -> Descendants: ...
    @property
    def has_result(self) -> bool: ...


class _Reader:
    """What the two kinds of stream share. They differ in where they begin, and in who ends them."""

    def __init__(self, journal: Journal, id: str, places: dict[int, Place]) -> None:
        self._journal = journal
        self._inbox = Inbox(journal)
        self._places = places
        self._root = Track(id, places.pop(ROOT), self._inbox.packets[id], None)
        self._tracks = {id: self._root}
        """With those of the subagents at work, each after its parent's."""
        self._ready = collections.deque[Event]()
        self._is_over = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._ready:
            if self._is_over:
                raise StopAsyncIteration
            await self._inbox.wait()
            await self._take_a_turn()
        return self._ready.popleft()

    async def _take_a_turn(self) -> None:
        """Deal with some of the news. If this is cancelled, nothing is lost."""
        raise NotImplementedError

    async def _fetch(self, track: Track) -> None:
        """Its subagents are read after it, so that none is seen to answer before it has ended."""
        self._inbox.changed.discard(track.id)
        try:
            lines = await self._journal.history(track.id, track.record.length + len(track.lines) - 1)
        except BaseException:
            self._inbox.changed.add(track.id)
            raise
        if lines is None and track is self._root:
            raise UnknownSession(track.id)
        track.lines += [line for line in lines or () if line.number is not None]
        track.skip_to_place()
        self._inbox.changed.update(track.children)

    def _tell(self, track: Track, items: Iterator[Item]) -> None:
        for item in items:
            cursor = cursor_of(self._places | {it.label: it.place for it in self._tracks.values()})
            if isinstance(item, Chunk):
                self._ready.append(Streamed(session_id=track.id, chunk=item, cursor=cursor))
            else:
                self._ready.append(attrs.evolve(item, cursor=cursor))

    def _tell_of_lag(self) -> None:
        missed, self._inbox.missed = self._inbox.missed, 0
        if missed:
            self._tell(self._root, iter([Lagged(session_id=self._root.id, missed=missed)]))

    def _end(self, result: Result | None) -> None:
        self._is_over = True
        self._inbox.close()
        if result:
            ended = RunEnded(session_id=self._root.id, result=self._root.as_shown(result))
            self._tell(self._root, iter([ended]))


class DirectStream(_Reader):
    """From `Session.stream`. It begins at the entry `start`, and its supervisor ends it with a result."""

    def __init__(self, journal: Journal, outlet: Outlet, id: str, start: int) -> None:
        super().__init__(journal, id, {ROOT: Place(start)})
        self._outlet = outlet
        self._ending: list[Result | None] = []

    @contextlib.contextmanager
    def listening(self) -> Generator[None]:
        id, direct = self._root.id, Direct(self._inbox.put, self._hear_of_end)
        self._inbox.subscribe(id)
        self._outlet.direct.setdefault(id, []).append(direct)
        self._root.has_gap = True
        try:
            yield
        finally:
            self._inbox.close()
            self._outlet.direct[id].remove(direct)
            if not self._outlet.direct[id]:
                del self._outlet.direct[id]

    def _hear_of_end(self, result: Result | None) -> None:
        if not self._ending:
            self._ending.append(result)
            self._root.limit = record.length if (record := getattr(result, "_record", None)) else 0
            self._inbox.notice(self._root.id)

    async def _take_a_turn(self) -> None:
        root, inbox = self._root, self._inbox
        if root.id in inbox.changed:
            try:
                return await self._fetch(root)
            except (JournalError, UnknownSession):  # The run's result tells of it.
                inbox.changed.clear()
        self._tell_of_lag()
        while root.has_arrived:
            self._tell(root, root.unpack())
            if root.next_entry is None:
                break
            self._tell(root, root.take_entry())
        if self._ending:
            self._end(self._ending[0])
        elif root.has_gap:
            root.has_gap = False
            for packet in self._outlet.replies_so_far(root.id):
                inbox.put(packet)
        else:
            inbox.has_news = False
        return None


class Stream(_Reader):
    """From `Sessions.stream`. It stops listening at its end, when it is closed, or when it is dropped.

    It can also be the subject of `async with`, as `Session.stream` is.
    """

    def __init__(
        self,
        journal: Journal,
        id: str,
        after: str | None,
        agents: Mapping[str, Agent],
        read: Callable[[Journal, str], Awaitable[Snapshot]],
    ) -> None:
        super().__init__(journal, id, {ROOT: Place()} if after is None else places_in(after))
        self._after = after
        self._agents = agents
        self._read = read
        self._as_opened: Record | None = None
        """Without a journal, this also keeps the session known."""
        self._first_run = 0
        self._may_have_result = True
        self._stop_listening: Callable[[], object] = lambda: None

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop listening, which does not stop the run. Any thread may call it."""
        self._is_over = True
        self._stop_listening()

    async def _open(self) -> None:
        if self._as_opened:
            return
        root, inbox = self._root, self._inbox
        stored = await self._journal.read(root.id)
        if stored is None:
            raise UnknownSession(root.id)
        record = self._as_opened = stored.record
        is_between_runs = record.run.cancelling or not is_unfinished(record)
        if self._after is None:
            self._first_run = max(1, record.run.number + (record.is_woken and is_between_runs))
        elif root.place.number > record.length and not stored.claimed:
            raise ConfigError(f"that cursor is not of session {root.id!r}; stream it without after=")
        inbox.subscribe(root.id)
        inbox.listen(root.id)
        self._stop_listening = weakref.finalize(
            self, _call_soon, trio.lowlevel.current_trio_token(), inbox.close
        )

    async def _take_a_turn(self) -> None:
        if self._as_opened is None:
            await self._open()
        root, inbox = self._root, self._inbox
        if inbox.changed:
            return await self._fetch_one()
        self._tell_of_lag()
        root.skip_to_run(self._first_run)
        if (root.next_entry or root.record.run.number >= self._first_run) and not self._advance(root):
            return None
        for track in self._tracks.values():
            if (
                track.next_entry is None and track.take_hint()
            ):  # The journal would tell only at its next poll.
                inbox.changed.add(track.id)
            if track.has_gap:
                track.has_gap = False
                inbox.listen(root.id)
                return None
        if root.next_entry and self._may_have_result:
            return None if self._ready else await self._end_if_it_has_result()
        if self._after and self._is_past_the_end():
            return self._end(None)
        inbox.has_news = bool(inbox.changed)
        return None

    async def _fetch_one(self) -> None:
        self._may_have_result = True
        self._inbox.changed.intersection_update(self._tracks)
        for track in self._tracks.values():
            if track.id in self._inbox.changed:
                return await self._fetch(track)
        return None

    def _advance(self, track: Track) -> bool:
        """Tell all that has come, up to what may be the run's end. False if more must be read first."""
        while track.has_arrived:
            if (track.record.calls or track.children) and not self._advance_subagents(track):
                return False
            self._tell(track, track.unpack())
            if track.next_entry is None:
                break
            if track is self._root and _may_be_the_end(track):
                self._tell(track, track.take_back())
                break
            self._tell(track, track.take_entry())
        return True

    def _advance_subagents(self, track: Track) -> bool:
        """As `_advance`, for those at work. A new one's record must be read first."""
        record, children = track.record, track.children
        at_work = [record.key_of(call) for call in record.unanswered() if call.is_delegated]
        for id in children.keys() - set(at_work):
            self._drop(children.pop(id))
        new = [id for id in at_work if id not in children]
        for id in new:
            place = self._places.pop(label_of(id), Place())
            children[id] = self._tracks[id] = Track(id, place, self._inbox.packets[id], track)
            self._inbox.subscribe(id)
        return not new and all(map(self._advance, children.values()))

    def _drop(self, track: Track) -> None:
        del self._tracks[track.id]
        self._inbox.unsubscribe(track.id)
        self._inbox.packets.pop(track.id, None)
        for child in track.children.values():
            self._drop(child)

    async def _end_if_it_has_result(self) -> None:
        """The next entry is an `Ended`. A run that has only paused may be about to go on."""
        root = self._root
        record = root.after_next_entry()
        descendants: Descendants = {}
        has_result = isinstance(state_of_run(record), Finished) or _next_turning_point(root) is e.Began
        if not has_result:
            snapshot = await self._read(self._journal, root.id)
            has_result = snapshot.has_result and snapshot.record.run.mark == record.run.mark
            record, descendants = snapshot.record, snapshot.descendants
        self._may_have_result = False
        if has_result:
            self._tell(root, root.take_entry())
            self._end(recorded_result(record, descendants, self._agents.get(record.agent)))

    def _is_past_the_end(self) -> bool:
        """Whether its cursor is that of a finished run's end, and no other run was asked for."""
        opened, record = self._as_opened, self._root.record
        is_finished = isinstance(state_of_run(record), Finished)
        return bool(opened and is_finished and not (opened.is_woken or is_unfinished(opened)))


def _next_turning_point(track: Track) -> type | None:
    """The kind of the first entry, after the next, that starts or stops a run."""
    later = (type(line.entry) for line in track.lines if line is not track.lines[0])
    return next((kind for kind in later if kind in (e.Began, e.Resumed, e.Ended)), None)


def _may_be_the_end(track: Track) -> bool:
    """Whether the next entry is an `Ended`, after which its run is not known to go on."""
    if not isinstance(ended := track.next_entry, e.Ended):
        return False
    later = _next_turning_point(track)
    return later is not e.Resumed and (later is not e.Ended or ended.is_final)


def _call_soon(token: trio.lowlevel.TrioToken, function: Callable[[], None]) -> None:
    with contextlib.suppress(trio.RunFinishedError):
        token.run_sync_soon(function)

"""A journal in a database: the Trio side.

One task serves it in turns. A turn takes all that has been asked since the last one, to one thread, so a
thousand sessions share one commit. There is no timer: the busier it is, the larger its turns.
"""

import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import attrs
import outcome
import trio

from ...agents._base import dumps, protected
from .._errors import JournalError, SessionBusy
from .._record import Record
from .._record import entries as e
from ._interface import Summary, listed_as
from ._store import Loaded, Posted, Store, Write, encode

POLL = 0.4
"""Seconds between looks for posts from other processes."""
_SWEEP = 10  # Polls between looks for parked sessions that another process has dealt with.

_I = TypeVar("_I")
_O = TypeVar("_O")
_Operation = Callable[[list[Any]], list[Any]]


@attrs.define
class _Turn:
    asked: dict[_Operation, list[Any]] = attrs.Factory(dict[_Operation, list[Any]])
    answers: dict[_Operation, outcome.Outcome[list[Any]]] = attrs.Factory(dict[_Operation, Any])
    writers: dict["DurableClaim", None] = attrs.Factory(dict["DurableClaim", None])
    done: trio.Event = attrs.Factory(trio.Event)

    def perform(self, first: Sequence[_Operation]) -> None:
        for operation in dict.fromkeys([*first, *self.asked]):
            if items := self.asked.get(operation):
                self.answers[operation] = outcome.capture(operation, items)

    def answer(self, operation: _Operation, index: int) -> Any:
        """What an item came to: a value, or the exception for its caller alone to raise."""
        answer = self.answers[operation]
        return answer.value[index] if isinstance(answer, outcome.Value) else JournalError(str(answer.error))  # pyright: ignore


class DurableJournal:
    def __init__(self, store: Store) -> None:
        self._on_post: Callable[[str], None] = lambda id: None
        self._parked: Collection[str] = ()
        self.store = store
        self._claims: dict[str, DurableClaim | None] = {}
        self._turn, self._idle, self._closed = _Turn(), trio.CancelScope(), trio.Event()
        self._closing, self._next_poll, self._seen = False, 0.0, set[int]()
        self._polls = 0
        self._thread = trio.CapacityLimiter(1)  # Its own, since tools may be holding all of Trio's.

    def watch(self, on_post: Callable[[str], None], parked: Collection[str]) -> None:
        self._on_post, self._parked = on_post, parked

    async def claim(self, id: str, *, take_over: bool = False) -> "DurableClaim":
        if id in self._claims:
            raise SessionBusy(f"session {id!r} is already running; wait for its result")
        self._claims[id] = None
        try:
            loaded = await self._ask(self.store.claim, (id, take_over), shield=True)
            self._claims[id] = claim = DurableClaim(self, loaded)
        except BaseException:
            del self._claims[id]
            raise
        self._idle.cancel()  # There are now posts to look for.
        return claim

    async def post(self, id: str, entry: e.Post) -> e.Post:
        encode(entry)  # A bad one must fail here, and not with the others of its turn.
        posted = await self._ask(self.store.post, (id, entry), shield=True)
        for each in (*posted.earlier, posted):
            self._deliver(each)
        return posted.entry

    async def read(self, id: str) -> Record | None:
        return _with_posts(await self._ask(self.store.read, id))

    async def read_many(self, ids: Sequence[str]) -> Sequence[Record | None]:
        return list(map(_with_posts, await self._alone(lambda: self.store.read(list(ids)))))

    async def forget(self, id: str) -> None:
        if id in self._claims:
            raise SessionBusy(f"session {id!r} is running; cancel it first")
        await self._ask(self.store.forget, id)

    async def sessions(
        self, status: str | None = None, after: str = "", limit: int = 500
    ) -> Sequence[Summary]:
        return await self._alone(lambda: self.store.sessions(status, after, limit))

    async def counts(self) -> dict[str, int]:
        """How many sessions there are of each status."""
        return await self._alone(self.store.counts)

    async def statuses(self, ids: Sequence[str]) -> dict[str, str]:
        """Those of the sessions that exist. One whose runner died still counts as running."""
        return await self._alone(lambda: self.store.statuses(ids))

    async def unheard(self) -> dict[int, str]:
        """By number, the session of each untaken post to one that is waiting or limited."""
        return await self._alone(self.store.unheard)

    async def serve(self) -> None:
        try:
            while self._turn.asked or self._turn.writers or not self._closing:
                if not (self._turn.asked or self._turn.writers):
                    with trio.CancelScope(deadline=self._poll_at()) as self._idle:
                        await trio.sleep_forever()
                await self._take_turn()
            await trio.to_thread.run_sync(self.store.close, limiter=self._thread)
        finally:
            self._closed.set()

    async def aclose(self) -> None:
        self._closing = True
        self._idle.cancel()
        await self._closed.wait()

    def write_soon(self, claim: "DurableClaim") -> trio.Event:
        self._turn.writers[claim] = None
        self._idle.cancel()
        return self._turn.done

    def released(self, id: str) -> None:
        del self._claims[id]

    @protected
    async def _ask(
        self, operation: Callable[[list[_I]], list[_O | Exception]], item: _I, shield: bool = False
    ) -> _O:
        if self._closing:
            raise JournalError("the journal is closed: use a supervisor only inside its `async with` block")
        turn = self._turn
        items = turn.asked.setdefault(operation, [])
        index = len(items)
        items.append(item)
        self._idle.cancel()
        with trio.CancelScope(shield=shield):
            await turn.done.wait()
        if isinstance(answer := turn.answer(operation, index), Exception):
            raise answer
        return answer

    async def _alone(self, function: Callable[[], _O]) -> _O:
        return await self._ask(lambda _: [function()], None)

    async def _take_turn(self) -> None:
        turn, self._turn = self._turn, _Turn()
        turn.asked[self.store.write] = [claim.take_write() for claim in turn.writers]
        if polling := trio.current_time() >= self._poll_at():
            turn.asked[self.store.untaken] = [bool(self._parked)]
            self._polls += 1
            turn.asked[self.store.still_waiting] = [] if self._polls % _SWEEP else list(self._parked)
        if not any(turn.asked.values()):
            return
        # A run's end must see the posts of its turn, and a claim or a read must see all three.
        changes = self.store.post, self.store.write, self.store.forget
        await trio.to_thread.run_sync(turn.perform, changes, limiter=self._thread)
        for index, claim in enumerate(turn.writers):
            claim.written(turn.answer(self.store.write, index))
        if polling:
            self._next_poll = trio.current_time() + POLL
            if not isinstance(found := turn.answer(self.store.untaken, 0), Exception):
                self._announce(*found)
            for index, id in enumerate(turn.asked[self.store.still_waiting]):
                if turn.answer(self.store.still_waiting, index) is False:
                    self._on_post(id)
        turn.done.set()

    def _poll_at(self) -> float:
        return self._next_poll if self._claims or self._parked else math.inf

    def _announce(self, posts: list[Posted], unheard: dict[int, str]) -> None:
        for posted in posts:
            self._deliver(posted)
        for id in {id for number, id in unheard.items() if number not in self._seen and id in self._parked}:
            self._on_post(id)
        self._seen = set(unheard)

    def _deliver(self, posted: Posted) -> None:
        claim = self._claims.get(posted.id)
        if claim is None or claim.take(posted):
            self._on_post(posted.id)


class DurableClaim:
    """Once a write has failed, all later ones fail too, so that the stored record never has a gap."""

    def __init__(self, journal: DurableJournal, loaded: Loaded) -> None:
        self.record, self._journal, self._length = loaded.record, journal, loaded.length
        self._unwritten: list[bytes] = []
        self._taken: dict[int, bool] = {}  # Each post, and whether a write has said so.
        self._written: trio.Event | None = None
        self._error: Exception | None = None
        self._ended: e.Ended | None = None
        self._releasing = False
        self._sent = self._confirmed = 0.0  # By the wall clock, which runs on while a machine sleeps.
        for posted in loaded.posts:
            self.take(posted)

    def add(self, entry: e.Entry) -> None:
        data = encode(entry)
        self.record.apply(entry)
        self._unwritten.append(data)
        self._written = self._journal.write_soon(self)

    async def flush(self) -> None:
        if self._written is not None and not self._written.is_set():
            await self._written.wait()
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._error:
            raise self._error

    async def confirm(self, within: float) -> None:
        while self._error or abs(time.time() - self._confirmed) >= within:
            self._written = self._journal.write_soon(self)
            await self.flush()

    async def release(self, ended: e.Ended | None = None) -> bool:
        self._releasing, self._ended = True, ended
        with trio.CancelScope(shield=True):
            await self._journal.write_soon(self).wait()
        if not self._releasing:
            return False
        self._journal.released(self.record.id)
        if self._error:
            raise self._error
        if ended:
            self.record.apply(ended)
        return True

    def take(self, posted: Posted) -> bool:
        if self._releasing or posted.taken or posted.number in self._taken:
            return False
        self._taken[posted.number] = False
        self.add(posted.entry)
        return True

    def take_write(self) -> Write:
        id, opened = self.record.id, self.record.opened
        if self._error:
            return Write(id, self._length, [], [], ("suspended", None) if self._releasing else None)
        entries, self._unwritten, self._sent = self._unwritten, [], time.time()
        taken = [number for number, said in self._taken.items() if not said]
        self._taken.update(dict.fromkeys(taken, True))
        write = Write(id, self._length, entries, taken)
        self._length += len(entries)
        if self._releasing:
            write.ended = self._ended and dumps(self._ended)
            write.listing = listed_as(self.record, self._ended)
        write.parent = opened.parent if opened and not write.start else None
        return write

    def written(self, answer: Sequence[Posted] | Exception) -> None:
        """`answer` is the write's error, or else the posts that kept the run from completing."""
        self._confirmed = self._sent
        if isinstance(answer, Exception):
            self._error = self._error or answer
        elif answer:
            self._releasing = False
            for posted in answer:
                self.take(posted)


def _with_posts(loaded: Loaded | Exception) -> Record | None:
    if isinstance(loaded, Exception):
        raise loaded
    for posted in loaded.posts:
        loaded.record.apply(posted.entry)
    return loaded.record if loaded.record.opened else None

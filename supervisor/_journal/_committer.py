"""The task that serves a journal in a database, in commit batches.

A batch takes all that has been asked since the last one to one thread, so a thousand sessions share one
commit. There is no timer: the busier it is, the larger its batches. Claims and subscribers hear what a
batch did before any of its callers goes on.

In an outage, batches are tried at growing intervals. Claims keep their entries for as long as it lasts.
Any other caller waits for a minute.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import trio

from ...agents._base import protected
from .._collector import SESSIONS_IN_A_STEP, Collector
from .._errors import JournalError
from .._log import warn
from .._time import wall_time
from ._batches import Batch, Operation
from ._claim import DurableClaim
from ._heartbeat import Heartbeat
from ._interface import Taken
from ._shared_chunks import SharedChunks
from ._store import (
    RENEW_EVERY,
    Bell,
    Changed,
    Chosen,
    Claimed,
    Database,
    Exchange,
    Heard,
    Lease,
    News,
    Overdue,
    Store,
    Unavailable,
    id_hash,
)
from ._subscribers import Subscribers

POLL = 0.2
"""Seconds between looks for what other processes have done, in case a bell has missed it."""

RETRY_FOR = 60.0
"""Seconds for which any caller but a claim waits out an outage."""

_POLL_WITHOUT_BELL = 0.05
_CLOSE_WITHIN = 5.0  # Seconds for which closing waits out an outage.
_LONGEST_PAUSE = 1.0  # Seconds between two tries in an outage.
_CATCH_UP_TURNS = 8  # Of the event loop, between two batches that follow each other at once.
_CATCH_UP_WITHIN = 0.005  # Seconds. On a busy loop one turn is enough.
_LIST_USAGE_EVERY = 5.0  # Seconds. What running sessions have spent reaches the index no more often.

_CLOSED = "the journal is closed: use a supervisor only inside its `async with` block"

_T = TypeVar("_T")


def _nothing() -> None:
    pass


async def _let_callers_catch_up() -> None:
    """Those whom a batch has answered often ask again at once, and would just miss the next one."""
    until = trio.current_time() + _CATCH_UP_WITHIN
    for _ in range(_CATCH_UP_TURNS):
        await trio.lowlevel.checkpoint()
        if trio.current_time() >= until:
            return


class _NoLimit:
    """In place of Trio's limit on threads, which tools may have reached. Batches take turns anyway."""

    async def acquire_on_behalf_of(self, _: object) -> None:
        pass

    def release_on_behalf_of(self, _: object) -> None:
        pass


class Committer:
    def __init__(self, database: Database, max_kept: int, lease: float) -> None:
        self.poll_interval = POLL
        self.on_due: Callable[[], None] = _nothing
        self._claims: dict[str, DurableClaim] = {}
        self._claims_by_hash: dict[int, list[DurableClaim]] = {}
        self._store = Store(database, max_kept, lease, self._claims)
        self._heartbeat = Heartbeat(self._renew, lease * RENEW_EVERY)
        self._subscribers = Subscribers()
        self.chunks = SharedChunks(self._exchange_chunks, self._start_polling)
        self._collector = Collector()
        self._batch = Batch()
        self._writers: dict[DurableClaim, None] = {}
        """Those of the next batch."""
        self._idle = trio.CancelScope()
        self._sleeper = trio.lowlevel.ParkingLot()
        self._needs_bell = trio.Event()
        self._next_poll = -math.inf
        self._list_usage_at = trio.current_time() + _LIST_USAGE_EVERY
        self._outage_began: float | None = None
        self._give_up_at = math.inf
        self._is_tidy = True
        self._is_closing = False
        self._closed = trio.Event()
        self._thread = cast("trio.CapacityLimiter", _NoLimit())

    @property
    def worker(self) -> str:
        return self._store.workers.me

    def limit_waits(self, seconds: float) -> None:
        self._give_up_at = min(self._give_up_at, trio.current_time() + seconds)

    # For its claims, and for whoever opened it.

    @property
    def lease(self) -> Lease:
        return self._store.workers.lease

    def check_worth_waiting(self, outage: Unavailable | None) -> None:
        if outage and trio.current_time() >= self._give_up_at:
            raise JournalError(str(outage))
        if self._closed.is_set():
            raise JournalError(_CLOSED)

    def write_soon(self, claim: DurableClaim) -> trio.Event:
        self._heartbeat.note_progress()
        if self._sleeper:
            self._sleeper.unpark()
        self._writers[claim] = None
        return self._batch.done

    def write_within(self, claim: DurableClaim, seconds: float) -> None:
        if not self._writers:
            self._idle.deadline = min(self._idle.deadline, trio.current_time() + seconds)
        self._writers[claim] = None

    async def serve(self) -> None:
        """Perform batches until `aclose` has been called and all that was asked is done."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._listen)
                nursery.start_soon(self.chunks.serve)
                await self._perform_batches()
                nursery.cancel_scope.cancel()
            self._heartbeat.stop()
            await trio.to_thread.run_sync(self._store.close, limiter=self._thread)
        finally:
            self._collector.fit(0)
            self._batch.done.set()
            self._closed.set()

    async def aclose(self) -> None:
        self._is_closing = True
        self.limit_waits(_CLOSE_WITHIN)
        self._sleeper.unpark()
        await self._closed.wait()

    # Asking.

    async def _alone(self, function: Callable[[], _T]) -> _T:
        """Have a function called in the next batch's thread."""
        return await self._ask(lambda _: [function()], None)

    async def _ask(self, operation: Operation, item: Any, shield: bool = False) -> Any:
        (answer,) = await self._ask_many(operation, [item], shield)
        return answer

    @protected
    async def _ask_many(
        self, operation: Operation, items: Sequence[Any], shield: bool = False
    ) -> Sequence[Any]:
        """If the caller is cancelled, the operation is still tried. Only an outage ends a shielded wait."""
        deadline = trio.current_time() + RETRY_FOR
        while True:
            if self._is_closing:
                raise JournalError(_CLOSED)
            batch = self._batch
            place = batch.ask(operation, items)
            if place.stop >= SESSIONS_IN_A_STEP:
                self._collector.fit(SESSIONS_IN_A_STEP)
            self._sleeper.unpark()
            with trio.CancelScope(shield=True) if shield else contextlib.nullcontext():
                await batch.done.wait()
            answers = batch.answers[operation][place]
            error = next((answer for answer in answers if isinstance(answer, Exception)), None)
            if error is None:
                return answers
            may_pass = isinstance(error, (Unavailable, Overdue))
            if not may_pass or trio.current_time() >= min(deadline, self._give_up_at):
                raise error
            await trio.sleep(self.poll_interval if isinstance(error, Overdue) else 0)

    # Batches.

    def _has_work(self) -> bool:
        return bool(self._batch.asked or self._writers)

    def _poll_at(self) -> float:
        has_interest = self._claims or self._subscribers or self.chunks.is_listening or self._collector.steps
        return self._next_poll if has_interest or not self._is_tidy else math.inf

    async def _perform_batches(self) -> None:
        while self._has_work() or not self._is_closing:
            if not self._has_work():
                with trio.CancelScope(deadline=self._poll_at()) as self._idle:
                    await self._sleeper.park()
            await self._perform_batch()
            if self._has_work():
                await _let_callers_catch_up()
            if self._outage_began is not None:
                if self._is_closing and trio.current_time() >= self._give_up_at and not self._batch.asked:
                    return
                await trio.sleep(min(0.02 + (trio.current_time() - self._outage_began) / 2, _LONGEST_PAUSE))

    async def _perform_batch(self) -> None:
        is_polling = trio.current_time() >= self._poll_at()
        if not (is_polling or self._has_work()):
            return
        batch, writers = self._seal_batch()
        if is_polling:
            self._collector.fit(min(max(len(self._subscribers), batch.size), SESSIONS_IN_A_STEP))
            batch.ask(self._poll, [None])
        self._store.now = wall_time()
        await trio.to_thread.run_sync(self._perform, batch, limiter=self._thread)

        writes = zip(writers, batch.asked.get("writes", ()), batch.answers.get("writes", ()), strict=True)
        for claim, write, answer in writes:
            claim.written(write, answer)
            if claim.is_released:
                self._drop(claim)
        self._hand_out_claims(batch.answers)
        self._spread(self._store.take_news())
        for changed in batch.answers.get(self._poll, ()):
            self._next_poll = trio.current_time() + self.poll_interval
            if not isinstance(changed, Exception):  # The next poll covers the time of one that failed.
                self._spread_from_others(changed)
        self._note_outage(batch.outage)
        if self._store.workers.has_joined:
            self._heartbeat.start()
        batch.done.set()

    def _seal_batch(self) -> tuple[Batch, Sequence[DurableClaim]]:
        """Add the claims' writes to the batch, and begin the next."""
        if trio.current_time() >= self._list_usage_at:
            self._list_usage_at = trio.current_time() + _LIST_USAGE_EVERY
            for claim in self._claims.values():
                claim.list_usage()
        batch = self._batch
        for post in batch.asked.get("posts", ()):
            if claim := self._claims.get(post.id):
                self._writers[claim] = None  # Its write will bring the entry back.
        writers = [claim for claim in self._writers if not claim.is_released]
        if writers:
            batch.ask("writes", [claim.take_write() for claim in writers])
        self._batch, self._writers = Batch(), {}
        return batch, writers

    def _perform(self, batch: Batch) -> None:
        with self._store.lock:
            batch.perform(self._store)
            self._is_tidy = self._store.tidy()

    def _renew(self) -> None:
        with self._store.lock:
            self._store.renew(is_heartbeat=True)

    def _poll(self, _: Sequence[None]) -> Sequence[Changed | None]:
        return [self._store.poll()]

    def _hand_out_claims(self, answers: dict[Operation, Any]) -> None:
        def held(answer: Any) -> Any:
            if isinstance(answer, Chosen):
                return Taken([held(each) for each in answer.claims], answer.next_at)
            if isinstance(answer, Claimed):
                claim = self._claims[answer.loaded.record.id] = DurableClaim(self, answer)
                self._claims_by_hash.setdefault(claim.id_hash, []).append(claim)
                return claim
            return answer

        for operation in ("claims", "take_these", "takes"):
            if operation in answers:
                answers[operation] = [held(answer) for answer in answers[operation]]

    def _drop(self, claim: DurableClaim) -> None:
        del self._claims[claim.record.id]
        self._claims_by_hash[claim.id_hash].remove(claim)
        if not self._claims_by_hash[claim.id_hash]:
            del self._claims_by_hash[claim.id_hash]

    def _note_outage(self, outage: Unavailable | None) -> None:
        if outage is None:
            self._outage_began = None
        elif self._outage_began is None:
            self._outage_began = trio.current_time()
            warn("journal.unavailable", error=str(outage), effect="work waits until it is back")

    # Hearing of changes.

    def _start_polling(self) -> None:
        self._sleeper.unpark()
        self._needs_bell.set()

    async def _exchange_chunks(self, asked: Exchange) -> Heard | None:
        """It goes between two batches, since in one it would wait for that one's commit too."""

        def exchange() -> Heard:
            with self._store.lock:
                return self._store.exchange(asked)

        if self._outage_began is None:
            with contextlib.suppress(Exception):  # Chunks may be lost, and must never stop the journal.
                return await trio.to_thread.run_sync(exchange, limiter=self._thread)
        return None

    @protected
    async def _listen(self) -> None:
        """Hear at once what other processes do, from the time that anyone here cares."""
        await self._needs_bell.wait()
        while True:
            with contextlib.suppress(JournalError):
                if (bell := await self._ask(lambda _: [self._store.open_bell()], None, shield=True)) is None:
                    self.poll_interval = min(self.poll_interval, _POLL_WITHOUT_BELL)
                    return
                with contextlib.closing(bell):
                    await self._answer(bell)
            await trio.sleep(_LONGEST_PAUSE)

    async def _answer(self, bell: Bell) -> None:
        while True:
            await trio.lowlevel.wait_readable(bell.fileno())
            changed, is_any_due = self._store.changes.hear(bell.read())
            self._spread_from_others(changed)
            if is_any_due:
                self.on_due()

    def _spread(self, news: News) -> None:
        """Tell what this process has done."""
        for id, version in news.versions.items():
            if (claim := self._claims.get(id)) and claim.version != version:
                self.write_soon(claim)
        written = sorted(map(id_hash, news.written)) if self._subscribers else ()
        self._subscribers.call(Changed([id_hash(id) for id in news.versions], written))
        self._subscribers.note_submitted(news.submitted)
        if news.is_any_due:
            self.on_due()

    def _spread_from_others(self, changed: Changed | None) -> None:
        """A claim's next write brings it any inbox entries, or the news that it has been replaced."""
        for key in self._claims_by_hash if changed is None else changed.changed:
            for claim in self._claims_by_hash.get(key, ()):
                self.write_soon(claim)
        self._subscribers.call(changed)
        self.chunks.hear(changed)

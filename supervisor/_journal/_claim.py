"""A claim on a session in a database. Entries are applied at once, and written with the next commit batch.

A write that meets an outage is kept, and repeated until it goes through. Once one has failed for good, all
later ones fail too, so that the stored record never has a gap.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import trio
from msgspec.structs import replace

from .._errors import JournalError
from .._record import Record, listing_of, open_children
from .._record import entries as e
from .._time import wall_time
from ._first_forms import rewrites_input
from ._interface import OutboxMessage
from ._store import (
    Claimed,
    Encoded,
    Lease,
    NewInboxEntry,
    Release,
    Unavailable,
    Untaken,
    Write,
    Written,
    encode,
    id_hash,
)


class Writer(Protocol):
    """What a claim needs of its journal."""

    @property
    def lease(self) -> Lease: ...

    def check_worth_waiting(self, outage: Unavailable | None) -> None:
        """Raises `JournalError` if it has closed, or waits for outages no longer."""

    def write_soon(self, claim: "DurableClaim") -> trio.Event:
        """Have the claim's write in the next batch. The event is set when that is over."""
        ...

    def write_within(self, claim: "DurableClaim", seconds: float) -> None:
        """As `write_soon`, but that batch need not begin for so long."""


def _must_be_listed(entry: e.Entry, record: Record) -> bool:
    """Whether the index must show the entry at once, as it must any change to who may run the session."""
    if isinstance(entry, e.Resumed):
        before, after = record.spec, entry.spec or record.spec
        return before is None or after is None or after != replace(before, fingerprint=after.fingerprint)
    return isinstance(entry, (e.Opened, e.Began, e.HandedOff, e.Placed, e.Relabelled))


def _nothing() -> None:
    pass


class DurableClaim:
    def __init__(self, writer: Writer, claimed: Claimed) -> None:
        self.record = claimed.loaded.record
        self.was_abandoned = claimed.was_abandoned
        self.calls_may_run_since = claimed.lapsed_at
        self.on_post: Callable[[], None] = _nothing
        self.write_delay = 0.0
        self.id_hash = id_hash(self.record.id)
        self.version = claimed.version
        """That of its row when it last had all its inbox."""
        self.is_released = False
        self.is_stored = claimed.loaded.length > 0 or bool(claimed.loaded.inbox)
        """Whether the database knows it as a session."""
        self._writer = writer
        self._worker = claimed.worker
        self._length = claimed.loaded.length
        self._positions = self._sent_positions = self.record.next_position
        """How many entries, and how many calls, are known to be stored."""
        self._unwritten = [Encoded(each.text, each.at, {}) for each in claimed.loaded.inbox]
        self._taken = [each.number for each in claimed.loaded.inbox]
        self._results: list[e.Answered] = []
        self._rewrites: list[e.Reviewed] = []
        """These four keep what has been sent, until it is known to be stored."""
        self._written: trio.Event | None = None
        self._outage: Unavailable | None = None
        self._error: Exception | None = None
        self._release: Release | None = None
        self._last_mail: Sequence[e.Mailed] = ()
        """What was in its inbox when it was released."""
        self._has_holder = True
        self._is_listing_stale = False
        self._is_usage_unlisted = False

    def add(self, entry: e.Entry) -> None:
        encoded = encode(entry, wall_time())
        if isinstance(entry, e.Answered):
            if not (entry.message.is_error or self.record.calls[entry.position].is_delegated):
                self._results.append(entry)
        elif rewrites_input(entry):
            self._rewrites.append(entry)
        self._is_usage_unlisted |= isinstance(entry, (e.Replied, e.Resumed))
        self._add(entry, encoded)

    async def flush(self) -> None:
        length = self._length + len(self._unwritten)
        while self._length < length and self._error is None:
            await self._wait_for_write()
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._error:
            raise self._error

    async def take_inbox(self) -> None:
        self._written = self._writer.write_soon(self)  # Not one that is under way already.
        await self._wait_for_write()
        while self._outage:
            await self._wait_for_write()
        if self._error:
            raise self._error

    async def confirm(self) -> None:
        while self._error is None:
            lease = self._writer.lease
            if lease.worker == self._worker and lease.surely_stands():
                return
            await self._wait_for_write()  # A write renews the lease, or finds that it is lost.
        raise self._error

    async def release(
        self,
        ended: e.Ended | None = None,
        *,
        outbox: Sequence[OutboxMessage] = (),
        declined: tuple[str, str] | None = None,
    ) -> bool:
        now = wall_time()
        can_list = self.record.opened is not None and not open_children(self.record)
        self._release = Release(
            ended=encode(ended, now) if ended else None,
            is_completion=ended is not None and ended.status == "completed",
            listing=listing_of(self.record, ended=ended) if can_list else None,
            outbox=[NewInboxEntry.of(id, mail, now) for id, mail in outbox],
            declined=declined,
        )
        self._written = self._writer.write_soon(self)
        try:
            while self._release and not self.is_released:
                with trio.CancelScope(shield=True):
                    await self._wait_for_write()
                if self._outage and trio.current_effective_deadline() == -math.inf:
                    raise JournalError(str(self._outage))
        except JournalError:
            self._has_holder = False
            raise
        if not self.is_released:
            return False
        self.on_post = _nothing  # It points back at the runner, and a cycle would wait for the collector.
        if self._error:
            raise self._error
        if ended:
            self.record.apply(ended)
        for mail in self._last_mail:  # So that its holder sees whether the session has been woken.
            self.record.apply(mail)
        return True

    # For its journal.

    def list_usage(self) -> None:
        """Have the index show what the session has spent, and with which agent, if that has changed."""
        if self._is_usage_unlisted:
            self._is_listing_stale = True
            self._written = self._writer.write_soon(self)

    def take_write(self) -> Write:
        """All that is not known to be stored. The journal hands its answer to `written`."""
        write = Write(self.record.id, self._worker, self.version, self._length, self.record.is_subagent)
        self._results = [each for each in self._results if each.position < self._positions]
        write.results = self._results.copy()
        if self._error:
            write.release = Release() if self._release else None
            return write
        write.entries = self._unwritten.copy()
        write.taken = self._taken.copy()
        write.rewrites = self._rewrites.copy()
        write.release = self._release
        self._sent_positions = self.record.next_position
        if self._release:
            write.listing = self._release.listing
        elif self._is_listing_stale and (write.entries or self._is_usage_unlisted) and self.record.opened:
            write.listing = listing_of(self.record, claimed=True)
            self._is_listing_stale = self._is_usage_unlisted = False
        return write

    def written(self, write: Write, answer: Written | Exception) -> None:
        self._outage = answer if isinstance(answer, Unavailable) else None
        if self._outage:
            self._is_listing_stale = True
            self._written = self._writer.write_soon(self)
            return
        del self._results[: len(write.results)]
        if isinstance(answer, Exception):
            self._error = self._error or answer
            self.is_released = write.release is not None
            return
        self._length += len(write.entries)
        self._positions = self._sent_positions
        del self._unwritten[: len(write.entries)]
        del self._rewrites[: len(write.rewrites)]
        del self._taken[: len(write.taken)]
        self.is_stored |= write.listing is not None
        self.is_released = answer.is_released
        if answer.is_released:
            self._last_mail = [each.entry for each in answer.inbox if isinstance(each.entry, e.Mailed)]
        if write.release and not answer.is_released:  # Its inbox has held it back.
            self._release = None if self._has_holder else Release()
            self._is_listing_stale = True
            self._written = self._writer.write_soon(self)
        if self._release is None and self._error is None:
            self.version = answer.version
            self._take(answer.inbox)

    async def _wait_for_write(self) -> None:
        if self._written is None or self._written.is_set():
            self._written = self._writer.write_soon(self)
        await self._written.wait()
        self._writer.check_worth_waiting(self._outage)

    def _take(self, inbox: Sequence[Untaken]) -> None:
        for waiting in inbox:
            self._taken.append(waiting.number)
            self._add(waiting.entry, Encoded(waiting.text, waiting.at, {}))
        if inbox:
            self.on_post()

    def _add(self, entry: e.Entry, encoded: Encoded) -> None:
        self._is_listing_stale |= _must_be_listed(entry, self.record)
        self.record.apply(entry)
        self._unwritten.append(encoded)
        if self.write_delay:
            self._writer.write_within(self, self.write_delay)
        else:
            self._written = self._writer.write_soon(self)

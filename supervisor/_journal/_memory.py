"""No journal: a record lives for as long as someone holds its session or its result."""

import collections
import functools
import heapq
import weakref
from collections.abc import Callable, Collection, Sequence

import trio
from msgspec import Struct

from ...agents import ConfigError
from .._errors import SessionBusy
from .._record import Record
from .._record import entries as e
from ._interface import Summary, listed_as


class MemoryJournal:
    def __init__(self, max_kept: int) -> None:
        """It also keeps `max_kept` that may yet be wanted: suspended, failed or approved ones."""
        self._max_kept = max_kept
        self._on_post: Callable[[str], None] = lambda id: None
        self._records = dict[str, weakref.ref[Record]]()
        self._kept = collections.OrderedDict[str, Record]()

    def watch(self, on_post: Callable[[str], None], parked: Collection[str]) -> None:
        self._on_post = on_post

    async def claim(self, id: str, *, take_over: bool = False) -> "_Claim":
        record = self._find(id) or self._add(id)
        self._refuse_if_busy(record)
        record.busy = True
        self._kept.pop(id, None)
        return _Claim(record, self._keep)

    async def post(self, id: str, entry: e.Post) -> e.Post:
        if (record := self._find(id)) is None:
            if not isinstance(entry, e.Opened):
                raise ConfigError(f"there is no session {id!r}; it may have been forgotten")
            self._opened_last = record = self._add(id)  # Held until its creator reads it.
        if isinstance(entry, e.Decided) and entry.position in record.decisions:
            return record.decisions[entry.position]
        record.apply(entry)
        self._on_post(id)
        return entry

    async def read(self, id: str) -> Record | None:
        record, self._opened_last = self._find(id), None
        return record if record and record.opened else None

    async def read_many(self, ids: Sequence[str]) -> Sequence[Record | None]:
        return [self._find(id) for id in ids]

    async def forget(self, id: str) -> None:
        if record := self._find(id):
            self._refuse_if_busy(record)
            del self._records[id]
            self._kept.pop(id, None)
            for call in record.calls.values():
                if call.child:
                    await self.forget(call.child.id)

    async def sessions(
        self, status: str | None = None, after: str = "", limit: int = 500
    ) -> Sequence[Summary]:
        records = [record for id in list(self._records) if id > after and (record := self._find(id))]
        listed = (Summary(r.id, *(("running", None) if r.busy else listed_as(r)), None, 0) for r in records)
        return heapq.nsmallest(limit, (each for each in listed if status in (None, each.status)))

    def _find(self, id: str) -> Record | None:
        return (reference := self._records.get(id)) and reference()

    def _add(self, id: str) -> Record:
        # A `WeakValueDictionary` runs Python code as a record is freed, where a Ctrl-C would be lost.
        self._records[id] = weakref.ref(record := Record(id), functools.partial(self._records.pop, id))
        return record

    def _refuse_if_busy(self, record: Record) -> None:
        if record.busy:
            raise SessionBusy(f"session {record.id!r} is already running; wait for its result")

    def _keep(self, record: Record) -> None:
        self._kept[record.id] = record
        self._kept.move_to_end(record.id, last=bool(record.spent))  # The first to go have done nothing.
        if len(self._kept) > self._max_kept:
            self._kept.popitem(last=False)


class _Claim(Struct):
    record: Record
    _keep: Callable[[Record], None]

    def add(self, entry: e.Entry) -> None:
        self.record.apply(entry)

    async def flush(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()

    async def confirm(self, within: float) -> None:
        """Nobody can take a session over."""

    async def release(self, ended: e.Ended | None = None) -> bool:
        if ended:
            self.record.apply(ended)
            can_resume = ended.status == "failed" or ended.reason == e.SUSPENDED.reason
            if self.record.decisions or can_resume:
                self._keep(self.record)
        self.record.busy = False
        return True

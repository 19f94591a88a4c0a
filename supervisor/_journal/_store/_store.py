"""The store's front: each operation as a transaction.

An operation that takes a list answers each item, in one transaction however long the list. An item's
answer may be an exception, for its caller alone to raise. Every operation is safe to repeat, because a
lost connection leaves it unknown whether a commit went through.
"""

import contextlib
import threading
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, TypeVar

from ....agents._base import Json
from ..._errors import JournalError
from ..._record import SessionInfo
from ..._record import entries as e
from .._interface import Stored, WorkerInfo
from .._words import Sought, has_all
from ._changes import Changed, Changes, Cursor
from ._chunks import Exchange, Heard, hear, say
from ._claims import Chosen, Claimed, ClaimRequest, claim, free_or_refuse, take, take_these
from ._database import Bell, Database
from ._due import Schedule, Wanted
from ._edit import Edit, News
from ._forgetting import forget, prune
from ._format_1 import Format1Reader
from ._inbox import NewInboxEntry, post
from ._reader import Format2Reader, Reader
from ._records import Records
from ._rows import new_generations
from ._schema import VERSION
from ._search import Merging, index_texts, read_unindexed
from ._shared import Update, read_shared, update_shared
from ._workers import Workers
from ._writes import Write, Written, write

_MERGE_PAUSE = 0.15  # Seconds between two steps, which writers have to themselves.

_T = TypeVar("_T")


class Postponement(NamedTuple):
    id: str
    until: float
    version: int


class Commit(NamedTuple):
    """What shares one transaction, in the order that it is done.

    So a run's end sees the inbox entries of its own commit, and a take sees what a release has made due.
    """

    posts: Sequence[NewInboxEntry] = ()
    writes: Sequence[Write] = ()
    claims: Sequence[ClaimRequest] = ()
    take_these: Sequence[str] = ()
    takes: Sequence[Wanted] = ()


class Committed(NamedTuple):
    """The answers to each part of a `Commit`."""

    posts: Sequence[e.InboxEntry | Exception]
    writes: Sequence[Written | Exception]
    claims: Sequence[Claimed | Exception]
    take_these: Sequence[Claimed | float | None]
    takes: Sequence[Chosen]


class Store:
    def __init__(self, db: Database, max_kept: int, lease: float, held: Container[str]) -> None:
        """`held` is the sessions for which this process has a claim in hand."""
        self.now = 0.0
        """The time of the operations that follow. Whoever calls them sets it."""
        self.lock = threading.Lock()
        """Hold it around any use."""
        self.workers = Workers(db, lease, held)
        self._db = db
        self._records = Records(db, max_kept)
        self._schedule = Schedule(db)
        self.changes = Changes(db, self.workers.me)
        self._merging = Merging(db)
        self._next_merge = 0.0
        self._cursor: Cursor | None = None
        self._absent = set[str]()
        self._generations = new_generations()
        self._news = News()
        self._format = 0
        self._is_closed = False

    def take_news(self) -> News:
        """What has been committed since this was last called."""
        news = self._news
        self._news = News()
        return news

    def tidy(self) -> bool:
        """Returns false if it is to be called again soon."""
        if self.now >= self._next_merge and self._merge_search():
            self._next_merge = self.now + _MERGE_PAUSE
        return self._db.tidy(self.now) and self._merging.is_done and not self.workers.stranded

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            with contextlib.suppress(JournalError):
                self.workers.leave()
            while self._merge_search():
                pass
            self._db.close()

    # Writing.

    def renew(self, *, is_heartbeat: bool = False) -> None:
        """Take or extend this worker's lease, if it is time to."""
        if not self._is_closed:
            self._db.begin_writing()
            self.workers.renew(is_heartbeat=is_heartbeat)

    def commit(self, asked: Commit) -> Committed:
        """It first gives up the sessions that failed commits have left marked as this worker's."""
        stranded = [id for id in self.workers.stranded if id not in self.workers.held]
        create = {each.id: each.at for each in asked.posts if isinstance(each.entry, e.Opened)}
        create |= {each.id: each.at for each in asked.claims}
        outbox = [message for each in asked.writes if each.release for message in each.release.outbox]
        ids = [each.id for each in (*asked.posts, *asked.writes, *asked.claims, *outbox)]
        roots = [each.id for each in asked.writes if not each.is_subagent]
        roots += [each.id for each in asked.posts if isinstance(each.entry, e.Opened)]

        def work(edit: Edit) -> Committed:
            edit.lock([*ids, *asked.take_these, *stranded], create=create, roots=roots)
            if stranded:
                free_or_refuse(edit, [edit.rows[id] for id in stranded if id in edit.rows])
            return Committed(
                post(edit, asked.posts) if asked.posts else (),
                write(edit, asked.writes) if asked.writes else (),
                claim(edit, asked.claims) if asked.claims else (),
                take_these(edit, asked.take_these) if asked.take_these else (),
                [take(edit, self._schedule, wanted) for wanted in asked.takes],
            )

        if asked.writes or asked.claims or asked.take_these or asked.takes:
            self.renew()
        try:
            committed = self._edit(work)
        except Exception:
            self.workers.stranded.update(each.id for each in asked.writes if each.release)
            raise
        self.workers.stranded.difference_update(stranded)
        return committed

    def forget(self, ids: Sequence[str]) -> Sequence[Exception | None]:
        self.renew()
        return self._edit(lambda edit: forget(edit, ids))

    def prune(self, before: float, limit: int) -> int:
        return self._edit(lambda edit: prune(edit, before, limit))

    def postpone(self, postponements: Sequence[Postponement]) -> Sequence[None]:
        def work(edit: Edit) -> None:
            edit.lock(each.id for each in postponements)
            for id, until, version in postponements:
                row = edit.rows.get(id)
                if row and not row.claimant and row.version == version:
                    row.due = None
                    row.set_due(until, edit.now)
                    edit.save(row)

        self._edit(work)
        return [None] * len(postponements)

    def update_shared(self, updates: Sequence[Update]) -> Sequence[Json | Exception]:
        self.renew()
        return self._db.transact(lambda: update_shared(self._db, updates), write=True)

    def exchange(self, asked: Exchange) -> Heard:
        if asked.writes:
            self._edit(lambda edit: say(edit, asked), lightly=True)
        wants_any = asked.has_incoming or asked.joins_after is not None
        return self.query(lambda _: hear(self._db, asked)) if wants_any else Heard()

    def search_unindexed(self, sought: Sequence[Sought], after: str) -> tuple[list[str], str | None]:
        """Index the next few sessions that need it, in a journal of this format.

        Returns those that have the words and stay unindexed, and the `after` of the next few, if any.
        """
        sessions = self.query(lambda _: read_unindexed(self._db, self._records, after))
        indexed = set[str]()
        if at_rest := [each for each in sessions if not each.is_claimed]:
            with contextlib.suppress(JournalError):  # One that cannot be written is searched all the same.
                indexed = self._edit(lambda edit: index_texts(edit, at_rest))
        found = [each.id for each in sessions if each.id not in indexed and has_all(each.words, sought)]
        return found, sessions[-1].id if sessions else None

    def _merge_search(self) -> bool:
        """Take a step of any merging that is owed. Returns whether one was taken."""
        if self._merging.is_done:
            return False
        try:
            self._merging.step()
        except JournalError:
            return False
        # The index's pages name no session. Any leftover holds the empty key, so all of them go.
        self._db.erase_deleted([""], self.now)
        return True

    # Reading.

    def is_current(self) -> bool:
        """Whether the journal has this release's format. One that was opened for reading may not."""
        return self.query(lambda _: self._format >= VERSION)

    def read(self, ids: Sequence[str]) -> Sequence[Stored | JournalError | None]:
        return self.query(lambda reader: reader.read(ids))

    def infos(self, ids: Sequence[str]) -> Sequence[SessionInfo | None]:
        return self.query(lambda reader: reader.infos(ids))

    def living(self) -> Sequence[WorkerInfo]:
        return self.query(lambda _: self.workers.living())

    def read_shared(self, key: str) -> Json:
        return self.query(lambda _: None if self._format == 1 else read_shared(self._db, key))

    def query(self, work: Callable[[Reader], _T]) -> _T:
        return self._db.transact(lambda: work(self._reader()), write=False)

    def open_bell(self) -> Bell | None:
        return self._db.open_bell()

    def poll(self) -> Changed | None:
        """What other processes have changed since the last poll. `None` if it could be anything.

        That is so when a worker has just gone, since nobody says which sessions it has left.
        """

        def work(_: Reader) -> tuple[Changed | None, Cursor | None, set[str]]:
            if self._format == 1:
                return None, None, set()
            return *self.changes.since(self._cursor), set(self.workers.absent())

        changed, self._cursor, absent = self.query(work)
        has_any_gone = not absent <= self._absent
        self._absent = absent
        return None if has_any_gone else changed

    def _edit(self, work: Callable[[Edit], _T], *, lightly: bool = False) -> _T:
        def attempt() -> tuple[Edit, _T]:
            edit = Edit(self._db, self._records, self.workers, self._generations, self.now)
            answer = work(edit)
            edit.flush()
            if edit.news.versions or edit.news.written:
                self.changes.publish(edit.news.versions, edit.news.written)
            is_any_due = edit.news.is_any_due or edit.is_any_left
            if edit.news.versions or is_any_due:
                self.changes.ring(edit.news.versions, is_any_due=is_any_due)
            if edit.erased:
                self._db.erase_deleted(edit.erased, self.now)
            # An attempt that seems to fail may have been committed.
            if not lightly:  # That has news only for others, and may come while the loop is reading ours.
                self._news.add(edit.news)
            if edit.has_dropped_texts:
                self._merging.owe()
            self.workers.stranded |= edit.claimed
            return edit, answer

        self._db.begin_writing()
        edit, answer = (
            self._db.transact_lightly(attempt) if lightly else self._db.transact(attempt, write=True)
        )
        self.workers.stranded -= edit.claimed
        return answer

    def _reader(self) -> Reader:
        """Only a reader meets an older format. Another process may migrate the journal at any time."""
        if self._format < VERSION:
            self._format = self._db.format()
            self.workers.has_leases = self._format >= VERSION
        if self._format == 1:
            return Format1Reader(self._db, self.workers)
        return (Format2Reader if self._format == 2 else Reader)(self._db, self._records, self.workers)

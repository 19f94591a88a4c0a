"""One write transaction's view of the table `sessions`: lock rows, change them, save them at once."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import attrs

from ._database import Database, execute_in
from ._records import Records
from ._rows import Row, add_rows, read_rows, save_rows
from ._runners import Runners


@attrs.define
class News:
    """What some transactions did, for those in this process who want to know."""

    versions: dict[str, int | None] = attrs.Factory(dict[str, int | None])
    """The sessions that have a new version. A forgotten one has none."""
    written: set[str] = attrs.Factory(set[str])
    """The sessions that have new entries."""
    is_any_due: bool = False
    """Whether a session was left for a scheduler to take, now or later."""

    def add(self, later: "News") -> None:
        self.versions |= later.versions
        self.written |= later.written
        self.is_any_due |= later.is_any_due


class Edit:
    def __init__(
        self, db: Database, records: Records, runners: Runners, incarnations: Iterator[int], now: float
    ) -> None:
        self.db = db
        self.records = records
        self.runners = runners
        self.now = now
        self.news = News()
        self.rows: dict[str, Row] = {}
        """Those that are locked."""
        self._incarnations = incarnations
        self._unsaved: dict[str, Row] = {}

    def lock(self, ids: Iterable[str], *, create: Mapping[str, float] | None = None) -> None:
        """Lock the rows of sessions and of all their ancestors. Call it once, to lock them in one order.

        Those of `create` that have no row get an unopened one, created at the time that is given.
        """
        wanted = set(ids)
        new = [self._new_row(id, at) for id, at in (create or {}).items()]
        if self.db.for_update:  # Rows are locked one by one, so all must be known and exist beforehand.
            wanted = self._with_ancestors(wanted)
            add_rows(self.db, sorted(new, key=lambda row: row.id))
        self.rows = self._read_upward(wanted)
        missing = [row for row in new if row.id not in self.rows]
        if missing and self.db.for_update:  # They were forgotten between the two statements.
            self.lock(wanted, create=create)
        else:
            self.rows.update((row.id, row) for row in missing)

    def lineage(self, row: Row) -> list[Row]:
        """The row, its parent's, and so on up to the root of its tree."""
        rows = [row]
        while (parent := self.rows.get(rows[-1].parent or "")) and parent not in rows:
            rows.append(parent)
        return rows

    def save(self, row: Row) -> None:
        """Have the row stored as it will be when the transaction ends."""
        self._unsaved[row.id] = row

    def touch(self, row: Row) -> None:
        """Save a session as updated now, and give it and its ancestors a new version."""
        row.updated = self.now
        for each in self.lineage(row):
            each.version += 1
            self.news.versions[each.id] = each.version
            self.save(each)

    def relist(self, rows: Collection[Row]) -> None:
        """Work out listings afresh from what is stored. That of a damaged session stays as it is."""
        claimed = {row.id for row in rows if row.claimant}
        for id, listing in self.records.listings({row.id: row.incarnation for row in rows}, claimed).items():
            row = self.rows[id]
            row.set_listing(listing)
            row.make_due_by(listing.due, self.now)
            self.save(row)

    def delete_rows(self, ids: Collection[str]) -> None:
        execute_in(self.db, "DELETE FROM sessions WHERE id IN ({})", ids)
        for id in ids:
            self.rows.pop(id, None)
            self._unsaved.pop(id, None)
            self.news.versions[id] = None

    def finish(self) -> None:
        save_rows(self.db, self._unsaved.values(), self.now)
        self.news.is_any_due = any(row.ready is not None for row in self._unsaved.values())

    def _new_row(self, id: str, at: float) -> Row:
        incarnation = next(self._incarnations)
        return Row(id, incarnation, version=incarnation, created=at, updated=at)

    def _read_upward(self, ids: set[str]) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        while ids:
            level = read_rows(self.db, ids, lock=True)
            rows |= level
            ids = {row.parent for row in level.values() if row.parent and row.parent not in rows}
        return rows

    def _with_ancestors(self, ids: Iterable[str]) -> set[str]:
        found = set(ids)
        level = found
        while level:
            sql = "SELECT parent FROM sessions WHERE id IN ({}) AND coalesce(parent, '') <> ''"
            level = {parent for (parent,) in execute_in(self.db, sql, level)} - found
            found |= level
        return found

"""Work on a SQLite file that other processes can hold up, and that is tried again until it is done.

Erasing deleted text takes three things. SQLite's `secure_delete` zeroes a row as it is deleted, in a new
copy of its page in the log. Folding the log into the file, and emptying it, removes the old copies. But
SQLite sometimes leaves a stale copy behind when it moves a row between pages, and only writing the file
anew removes those. That takes time in proportion to the file, so it is done for small ones alone.
"""

import sqlite3
from collections.abc import Sequence
from typing import Any

from ._connections import in_use

_PATIENCE = 0.05  # Seconds to wait for other processes, at one try.
_PAUSE = 0.15  # Seconds after a try that failed.
_ERASE_AFTER = 1.0  # Seconds. All that is deleted meanwhile shares the work.
_LARGEST_REWRITTEN = 32_000_000  # Bytes in use.


class Housekeeping:
    def __init__(self, db: sqlite3.Connection, usual_patience: float) -> None:
        self._db = db
        self._usual_patience = usual_patience
        self._must_rewrite = False
        self._next_at: float | None = None

    def fold_log(self) -> None:
        """Move all of the log into the file: now if that can be done, and else soon."""
        if not self._fold() and self._next_at is None:
            self._next_at = 0

    def erase_deleted(self, now: float) -> None:
        self._must_rewrite = True
        if self._next_at is None:
            self._next_at = now + _ERASE_AFTER

    def tidy(self, now: float) -> bool:
        """Do what is due. Returns whether nothing is left to do."""
        if self._next_at is not None and now >= self._next_at:
            self._must_rewrite = self._must_rewrite and not self._rewrite()
            is_done = self._fold() and not self._must_rewrite
            self._next_at = None if is_done else now + _PAUSE
        return self._next_at is None

    def _rewrite(self) -> bool:
        """Returns false if it is worth another try."""
        sql = """SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        try:
            ((size,),) = self._execute(sql)
            if size <= _LARGEST_REWRITTEN:
                self._execute("VACUUM")
        except sqlite3.Error as error:
            return not getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
        return True

    def _fold(self) -> bool:
        try:
            ((is_held_up, _, _),) = self._execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.Error:
            return False
        return not is_held_up

    def _execute(self, sql: str) -> Sequence[Any]:
        with in_use():
            self._db.execute(f"PRAGMA busy_timeout = {_PATIENCE * 1000:.0f}")
            try:
                return self._db.execute(sql).fetchall()
            finally:
                self._db.execute(f"PRAGMA busy_timeout = {self._usual_patience * 1000:.0f}")

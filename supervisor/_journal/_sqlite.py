"""The journal as a SQLite file.

A runner is alive while it holds the lock on an empty file of its own beside the journal. The system drops
that lock when the process dies, so a takeover needs no lease to run out.
"""

import contextlib
import glob
import os
import re
import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from .._errors import JournalError, NoJournal
from ._store import SCHEMA, VERSION, Rows

APPLICATION_ID = 0x43524348  # "CRCH"
_PATIENCE = 60  # Seconds to wait for another process's transaction.
_CHECKED = 32_000_000  # A file up to this size is read whole when it is opened. Reading more would be slow.

_T = TypeVar("_T")


class SQLite:
    for_update = ""  # A write transaction locks the whole file.

    def __init__(self, path: str, *, create: bool) -> None:
        self.name, self._inodes = f"the journal {path}", None
        self._own: tuple[Path, sqlite3.Connection] | None = None
        try:
            self._path = Path(path).expanduser().resolve()
            self._log = Path(f"{self._path}-wal")
            if not self._path.exists():  # Closing a descriptor would drop this process's locks on the file.
                if not create:
                    raise NoJournal(f"there is no journal at {path}; check the path")
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            # Closing a writer folds any log into the file, which must not befall one that is refused.
            self._db = _connect(self._path, _PATIENCE, "ro" if self._log.exists() else "rw")
            with contextlib.closing(self._db):
                is_new = self.transact(self._is_new, write=False)
            self._db = _connect(self._path, _PATIENCE)
        except (OSError, ValueError, RuntimeError, sqlite3.Error) as error:
            raise JournalError(
                f"cannot open {self.name}: {error}; check the path and its permissions"
            ) from None
        try:
            self._use_wal()
            if is_new:
                self.transact(self._create, write=True)
            self._inodes = self.transact(self._open_files, write=False)
        except BaseException:
            self._db.close()
            raise

    def transact(self, work: Callable[[], _T], *, write: bool) -> _T:
        try:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                answer = work()
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from None
        if write and self._inodes and self._inodes != (_inode(self._path), _inode(self._log)):
            raise JournalError(  # SQLite would go on writing to a file that nobody can open.
                f"{self.name}, or its -wal file, was moved or deleted while in use. No tool has run "
                "unrecorded. Let no tool open, move or delete these files, and run again to resume"
            )
        return answer

    def execute(self, sql: str, values: Sequence[Any] = ()) -> Rows:
        return self._db.execute(sql, values).fetchall()

    def announce(self, runner: str) -> None:
        if self._own is None:  # Inside a write transaction, so nobody sweeps a file before it is locked.
            for old in self._path.parent.glob(f"{glob.escape(self._path.name)}-runner-*"):
                if _RUNNER.fullmatch(name := old.name.rpartition("-")[2]) and not self.is_alive(name):
                    old.unlink(missing_ok=True)
            path = self._lock_file(runner)
            path.touch(self._path.stat().st_mode & 0o666)
            lock = _connect(path, 5)
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
            self._own = path, lock

    def is_alive(self, runner: str) -> bool:
        if not _RUNNER.fullmatch(runner):
            return False
        try:
            with contextlib.closing(_connect(self._lock_file(runner), 0)) as lock:
                lock.execute("PRAGMA schema_version")
        except sqlite3.OperationalError as error:
            return error.sqlite_errorname == "SQLITE_BUSY" or self._lock_file(runner).exists()
        return False

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error, OSError):
            self._db.close()
            if self._own:
                self._own[1].close()
                self._own[0].unlink(missing_ok=True)

    def _lock_file(self, runner: str) -> Path:
        return self._path.with_name(f"{self._path.name}-runner-{runner}")

    def _open_files(self) -> tuple[int | None, int | None]:
        self.execute("PRAGMA schema_version")  # The first read opens the log.
        return _inode(self._path), _inode(self._log)

    def _is_new(self) -> bool:
        """Refuses what is not an empty file or a journal of this version, before anything is written."""
        ((owner,),), ((version,),) = (
            self.execute("PRAGMA application_id"),
            self.execute("PRAGMA user_version"),
        )
        tables = {name for (name,) in self.execute("SELECT name FROM sqlite_master")}
        if not (owner or version or tables) and self._path.stat().st_size != 1:  # SQLite ignores a lone byte.
            return True
        if owner != APPLICATION_ID:
            raise JournalError(f"{self.name} is not a creche journal; name another file")
        if version > VERSION:
            raise JournalError(
                f"{self.name} has format {version}, and this creche reads {VERSION}; upgrade it"
            )
        if not tables >= {"sessions", "entries", "posts"}:
            raise JournalError(f"{self.name} is damaged: it lacks a table; restore it from a backup")
        if self._path.stat().st_size <= _CHECKED:
            ((checked,),) = self.execute("PRAGMA quick_check(1)")
            if checked != "ok":
                raise self._damaged(" ".join(checked.split()))
        return False

    def _use_wal(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                self._db.execute("PRAGMA journal_mode = WAL")
                self._db.execute("PRAGMA synchronous = FULL")
                return
            except sqlite3.Error as error:  # This one statement does not wait for a lock by itself.
                if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > deadline:
                    raise self._failure(error) from None
                time.sleep(0.01)

    def _create(self) -> None:
        if self._is_new():  # Another process may have got there first.
            for statement in SCHEMA:
                self.execute(statement.format(serial="INTEGER PRIMARY KEY AUTOINCREMENT"))
            self.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            self.execute(f"PRAGMA user_version = {VERSION}")

    def _failure(self, error: Exception) -> JournalError:
        code = getattr(error, "sqlite_errorname", "")
        if code == "SQLITE_NOTADB":
            return JournalError(f"{self.name} is not a creche journal; name another file")
        if code.startswith("SQLITE_CORRUPT"):
            return self._damaged(str(error))
        return JournalError(
            f"cannot use {self.name} ({error}). No tool has run unrecorded. "
            "Check the disk's free space and the file's permissions, then run again to resume"
        )

    def _damaged(self, how: str) -> JournalError:
        return JournalError(f"{self.name} is damaged ({how}); restore it from a backup, or name another file")


_RUNNER = re.compile("[0-9a-f]{16}")


def _connect(path: Path, timeout: float, mode: str = "rw") -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode={mode}"
    return sqlite3.connect(uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True)


def _inode(path: Path) -> int | None:
    with contextlib.suppress(OSError):
        return path.stat().st_ino
    return None

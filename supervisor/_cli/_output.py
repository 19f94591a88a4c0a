"""A batch's results file: at most one line per row at every moment, and exactly one in the end.

A row's first result is appended with a single write. Every other change (a newer result, a new column,
the final order) goes to a new file that then takes the old one's place. The lines wait in a temporary
database, which starts with those of earlier runs.

The journal holds every result, so trouble with this file never stops a run. It is reported at the end.
"""

import os
import sqlite3
import time
from collections.abc import Generator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ...agents._base import ConfigError
from ._input import Input, Row, temporary_database
from ._layouts import FIELDS, MAX_CELL, JsonLines, Spreadsheet
from ._results_file import ResultsFile

_MAX_APPEND = 1 << 16  # The longer a write takes, the likelier that a kill lands inside it.
_REST = 20  # After a rewrite, wait this many times as long as it took.
_EXCEL_ROWS = 1_048_576
_SCHEMA = "CREATE TABLE lines (id TEXT UNIQUE, position INT, record BLOB)"
_ADD = "INSERT OR IGNORE INTO lines VALUES (?, ?, ?)"
_CONFIRM = "UPDATE lines SET position = ?2 WHERE id = ?1 AND record = ?3"
_CHANGE = "UPDATE lines SET position = ?2, record = ?3 WHERE id = ?1"


@contextmanager
def open_output(
    path: str | os.PathLike[str], rows: Input, *, journal: str | os.PathLike[str] | None = None
) -> Generator["Output"]:
    """Claim the results file for `rows`, and leave it up to date however the block ends.

    Raises `ConfigError` on entry if the file may not be written, and on exit if it could not be.
    """
    check_path(Path(path), rows, journal)
    with closing(temporary_database(_SCHEMA)) as database, closing(ResultsFile(Path(path))) as file:
        output = Output(file, rows, database)
        try:
            yield output
        finally:
            output.finish()
        if output.problem:
            raise ConfigError(output.problem)


class Output:
    """Takes results in any order. Use it from one thread at a time."""

    def __init__(self, file: ResultsFile, rows: Input, database: sqlite3.Connection) -> None:
        self.problem: str | None = None
        """Why the file is behind, while it is."""
        self.notes: list[str] = []
        """Sentences for the user, complete once the block has ended."""
        self._file, self._rows, self._database = file, rows, database
        self._layout = Spreadsheet() if file.name.suffix.lower() == ".csv" else JsonLines()
        self._header = b""  # As it is in the file.
        self._behind = False
        self._rested_at = 0.0
        if file.size:
            self._read_earlier()

    def write(self, row: Row, result: Mapping[str, object]) -> None:
        """Take a row's result. Its `id` and `metadata` are filled in from the row."""
        fields = {name: result.get(name) for name in FIELDS} | {"id": row.id}
        fields |= {} if self._rows.has_ids else {"prompt": row.prompt}
        key, record = self._layout.record(fields | {"metadata": row.metadata})
        if self._keep(_CONFIRM, key, row.index, record):
            return
        if self._keep(_ADD, key, row.index, record):
            self._append(self._layout.line(record))
        else:
            self._behind = self._keep(_CHANGE, key, row.index, record)
        self.refresh()

    def has_lines_of_rows(self) -> bool:
        """Whether any row of the input has a line."""
        keys = (self._layout.record({"id": row.id})[0] for row in self._rows) if self._file.size else ()
        return any(self._database.execute("SELECT 1 FROM lines WHERE id = ?", (k,)).fetchone() for k in keys)

    def refresh(self) -> None:
        """Show the results that could not be appended, unless the file was rewritten only just now."""
        if self._behind and time.monotonic() >= self._rested_at:
            self._rewrite("ORDER BY rowid")

    def finish(self) -> None:
        """Bring the file up to date. If every row has a result, leave just those, in input order."""
        total, written = self._database.execute("SELECT count(*), count(position) FROM lines").fetchone()
        if written == len(self._rows):
            self._layout.forget_earlier()
            self._rewrite("WHERE position >= 0 ORDER BY position")
            if total > written and not self.problem:
                self.notes.append(f"Results of rows that left the input were removed: {total - written:,}.")
        elif self._behind:
            self._rewrite("ORDER BY rowid")
        if cut := self._layout.cut_cells:
            self.notes.append(
                f"Cells cut to Excel's limit of {MAX_CELL:,} characters: {cut:,}. "
                "`creche show ID` has the whole text."
            )
        if self._header and written >= _EXCEL_ROWS:
            self.notes.append(f"Excel shows only the first {_EXCEL_ROWS:,} rows of a file.")

    def _read_earlier(self) -> None:
        name, size = self._file.name, 0
        with self._file.path.open("rb") as file:
            if not self._layout.start.match(file.read(4096).replace(b"\0", b"")):
                raise ConfigError(f"{name} exists and is not creche's output; move it, or choose another -o")
            file.seek(0)
            try:
                for key, record in self._layout.read(file):
                    if self._keep(_ADD, key, None, record):
                        size += len(self._layout.line(record))
                    else:
                        self._keep(_CHANGE, key, None, record)
            except ValueError:
                raise self._file.changed() from None
        self._header = self._layout.header()
        if len(self._header) + size != self._file.size:  # An unfinished line, or a row twice.
            self._rewrite("ORDER BY rowid")
        if self.problem:
            raise ConfigError(self.problem)

    def _keep(self, sql: str, key: str, position: int | None, record: bytes) -> bool:
        """Says whether the statement touched a line."""
        try:
            return self._database.execute(sql, (key, position, record)).rowcount > 0
        except sqlite3.OperationalError as error:
            raise ConfigError(
                f"cannot keep a copy of the results: {error}; make room, or set TMPDIR"
            ) from error

    def _append(self, line: bytes) -> None:
        header = self._layout.header()
        if not self._file.size:
            self._header, line = header, header + line
        fits = header == self._header and len(line) <= _MAX_APPEND
        if not (fits and self._file.append(line)):
            self._behind = True

    def _rewrite(self, selection: str) -> None:
        started = time.monotonic()
        try:
            with self._file.replacement() as write:
                write(self._layout.header())
                for (record,) in self._database.execute(f"SELECT record FROM lines {selection}"):
                    write(self._layout.line(record))
        except ConfigError as error:
            self._behind, self.problem = True, str(error)
        else:
            self._behind, self.problem, self._header = False, None, self._layout.header()
        self._rested_at = time.monotonic() + _REST * (time.monotonic() - started)


def check_path(path: Path, rows: Input, journal: str | os.PathLike[str] | None) -> None:
    """Refuse the names that can never be an output, without touching any file."""
    if str(path) == "-" or path.suffix.lower() in (".xlsx", ".xls", ".ods", ".tsv", ".parquet"):
        raise ConfigError(f"cannot write results to {path}; name a .jsonl file, or a .csv file for Excel")
    with suppress(OSError):
        if os.path.samestat(path.stat(), rows.source):
            raise ConfigError(f"{path} is the input; choose another -o")
    for suffix in ("", "-wal", "-shm", "-journal") if journal else ():
        part = os.path.realpath(journal or "") + suffix
        with suppress(OSError):
            if os.path.realpath(path) == part or path.samefile(part):
                raise ConfigError(f"{path} is the journal; choose another -o")

"""A batch's input: checked whole before anything runs, then handed out row by row.

The checked rows wait in a temporary database. So memory stays flat, a pipe is read only once, and
editing the file during a run changes nothing.
"""

import os
import sqlite3
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

import attrs

from ....agents import ConfigError, Message
from ....agents._base import Object, dumps, loads
from ..._rows import BadRow, Columns, column_name, content_id
from ._folder import ATTACHMENT, TEXT
from ._formats import open_records
from ._header import MAX_COLUMNS
from ._reading import BadLine, Reading, Record, shown
from ._where import Where

MAX_ROWS = 10_000_000

_MAX_PROBLEMS = 10
_SCHEMA = """
    CREATE TABLE rows (position INTEGER PRIMARY KEY, id TEXT UNIQUE, prompt TEXT, cells BLOB, line INT);
    CREATE TABLE copies (content TEXT PRIMARY KEY, count INT) WITHOUT ROWID;
"""


@attrs.frozen
class Row:
    """One job. `index` counts rows from 0, and `line` is where the row starts in the file."""

    index: int
    id: str
    prompt: str
    """The text of its last message."""
    cells: Object = attrs.field(hash=False)
    """The user's own columns, as the file spells them."""
    line: int
    _input: "Input" = attrs.field(eq=False, repr=False, alias="_input")

    @property
    def metadata(self) -> Object:
        """What its session's tools and hooks are given."""
        source = self._input
        cells = source.columns.metadata(self.cells)
        if source.reading.unit == "file":
            return {"name": cells["name"]}
        if source.reading.is_text:
            return {column_name(label): shown(value) for label, value in cells.items()}
        return cells

    def messages(self) -> tuple[Message, ...]:
        """Its whole input, with its files read now. Raises `ConfigError` if one has gone."""
        source = self._input
        try:
            return source.columns.messages(_meant(self.cells, source.reading), self.prompt)
        except BadRow as problem:
            raise ConfigError(source.describe(BadLine(self.line, str(problem)))) from None


class Input:
    """The checked rows: `len` counts them, `[index]` gets one, and iterating yields them lazily."""

    def __init__(self, name: str, database: sqlite3.Connection, columns: Columns, reading: Reading) -> None:
        self.name = name
        self.columns = columns
        self.reading = reading
        self.has_ids = True
        """Whether every row brought its own id."""
        self.matches = bytearray()
        """For each row, whether it meets the conditions of `where`."""
        self.skipped = 0
        """Broken rows that were left out."""
        self._database = database
        self._labels: dict[str, None] = {}

    def __len__(self) -> int:
        return len(self.matches)

    def __getitem__(self, index: int) -> Row:
        found = self._database.execute("SELECT * FROM rows WHERE position = ?", (index,)).fetchone()
        if found is None:
            raise IndexError(f"the input has no row {index}")
        return self._row(*found)

    def __iter__(self) -> Iterator[Row]:
        return (self._row(*found) for found in self._database.execute("SELECT * FROM rows ORDER BY position"))

    def ids(self) -> Iterator[str]:
        """Quicker than whole rows."""
        return (id for (id,) in self._database.execute("SELECT id FROM rows ORDER BY position"))

    def index_of(self, id: str) -> int | None:
        found = self._database.execute("SELECT position FROM rows WHERE id = ?", (id,)).fetchone()
        return None if found is None else found[0]

    @property
    def notes(self) -> list[str]:
        """Sentences for the user about how the file was read."""
        return self.reading.notes

    @property
    def labels(self) -> list[str]:
        """The user's own columns, in their order and spelling."""
        return [label for label in self.reading.header or self._labels if label in self._labels]

    def describe(self, problem: BadLine) -> str:
        if problem.line is None:
            return f"{self.name}: {problem}"
        return f"{self.name}, {self.reading.unit} {problem.line}: {problem}"

    def _row(self, index: int, id: str, prompt: str, cells: bytes, line: int) -> Row:
        return Row(index, id, prompt, loads(cells), line, self)

    def _fill(self, records: Iterable[Record], where: Where, skip_bad: bool) -> None:
        """Keep the rows. Raises `ConfigError` with the first problems."""
        problems: list[str] = []
        try:
            for record in records:
                problem = record if isinstance(record, BadLine) else self._add(*record, where)
                if problem is None:
                    continue
                self.skipped += 1
                if len(problems) < _MAX_PROBLEMS:
                    problems.append(self.describe(problem))
                if len(problems) == _MAX_PROBLEMS and not skip_bad:
                    raise BadLine(problem.line, "checking stopped here; later rows may have problems too")
        except BadLine as fatal:
            raise ConfigError("\n".join([*problems, self.describe(fatal)])) from None
        if problems and not len(self):
            raise ConfigError("\n".join(problems))
        if problems and not skip_bad:
            raise ConfigError("\n".join([*problems, "To run the other rows as they are, add --skip-bad."]))
        if not len(self):
            raise ConfigError(f"{self.name} has no rows; check that the export worked")
        where.check_matched(self.name)
        self.notes.extend(f"Skipped: {problem}" for problem in problems)
        if self.skipped > len(problems):
            self.notes.append(f"Skipped {self.skipped - len(problems):,} more broken rows.")

    def _add(self, line: int, cells: Object, where: Where) -> BadLine | None:
        """Keep a row, or say what is wrong with it. A row that `where` leaves out may be broken."""
        if len(self) == MAX_ROWS:
            raise BadLine(line, f"there are more than {MAX_ROWS:,} rows; split the file")
        meant = _meant(cells, self.reading)
        is_match = where.holds_for(meant)
        try:
            prompt = self.columns.prompt(meant)
            own_id = self.columns.own_id(meant)
            self.columns.attachments(meant)  # To refuse now a file that cannot be sent.
            id = own_id or self._derived_id(meant)
            self._insert(id, prompt, dumps(cells), line)
        except BadRow as problem:
            return BadLine(line, str(problem)) if is_match else None
        self.matches.append(is_match)
        self.has_ids &= own_id is not None
        if not cells.keys() <= self._labels.keys() and len(self._labels) < MAX_COLUMNS:
            self._labels |= dict.fromkeys(cells)
        return None

    def _derived_id(self, cells: Object) -> str:
        name = content_id(cells)
        seen = self._database.execute("SELECT count FROM copies WHERE content = ?", (name,)).fetchone()
        count = seen[0] + 1 if seen else 1
        self._database.execute("REPLACE INTO copies VALUES (?, ?)", (name, count))
        return name if count == 1 else f"{name}-{count}"

    def _insert(self, id: str, prompt: str, cells: bytes, line: int) -> None:
        values = (len(self), id, prompt, cells, line)
        if not self._database.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?, ?)", values).rowcount:
            (first,) = self._database.execute("SELECT line FROM rows WHERE id = ?", (id,)).fetchone()
            remedy = "make the ids unique, or name another --id-column"
            raise BadRow(f"the id {id!r} is also on {self.reading.unit} {first}; {remedy}")


def _meant(cells: Object, reading: Reading) -> Object:
    """A workbook's numbers are kept for the output, but a row means what it would in CSV."""
    if reading.is_text:
        return {label: shown(value) for label, value in cells.items()}
    return cells


def open_input(
    path: str | os.PathLike[str],
    *,
    prompt: str | None = None,
    id_column: str | None = None,
    attach: Sequence[str] = (),
    where: Sequence[str] = (),
    skip_bad: bool = False,
    format: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> AbstractContextManager[Input]:
    """Read and check a file, a folder, or standard input for `-`. Raises `ConfigError` with the lines.

    The options are the flags of `creche batch` with the same names.
    """
    is_piped = os.fspath(path) == "-"
    if Path(path).is_dir() and not is_piped:
        columns = Columns(_with_text(prompt), id_column, [ATTACHMENT], Path(path))
    else:
        columns = Columns(prompt, id_column, attach, Path(path).parent)
    reading = Reading(wanted=columns.wanted, format=format, encoding=encoding, sheet=sheet)
    name = "standard input" if is_piped else os.fspath(path)
    return open_rows(name, open_records(path, reading), columns, reading, where=where, skip_bad=skip_bad)


def _with_text(template: str | None) -> str:
    """A folder's template. A document goes after a prompt that gives it no place."""
    if template is None:
        return f"{{{TEXT}}}"
    if TEXT in Columns(template, None, [ATTACHMENT]).in_prompt:
        return template
    return f"{template}\n\n{{{TEXT}}}"


@contextmanager
def open_rows(
    name: str,
    source: AbstractContextManager[Iterable[Record]],
    columns: Columns,
    reading: Reading,
    *,
    where: Sequence[str] = (),
    skip_bad: bool = False,
) -> Generator[Input]:
    """An `Input` of the records that `source` gives."""
    conditions = Where(where)
    with closing(temporary_database(_SCHEMA)) as database:
        rows = Input(name, database, columns, reading)
        try:
            with source as records:
                rows._fill(records, conditions, skip_bad)  # pyright: ignore[reportPrivateUsage]
        except OSError as error:
            raise ConfigError(f"cannot read {name}: {error.strerror}; check the path") from error
        except sqlite3.OperationalError as error:
            raise ConfigError(f"cannot keep a copy of {name}: {error}; make room, or set TMPDIR") from error
        yield rows


def temporary_database(schema: str) -> sqlite3.Connection:
    """A database that spills to a nameless file, which vanishes however the process ends."""
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript(f"PRAGMA temp_store = FILE; PRAGMA journal_mode = OFF; {schema}")
    return database

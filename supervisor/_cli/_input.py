"""A batch's input: checked whole before anything runs, then handed out row by row.

The checked rows wait in a temporary database. So memory stays flat, a pipe is read only once, and
editing the file during a run changes nothing.
"""

import os
import re
import sqlite3
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import attrs

from ...agents._base import ConfigError, Object, dumps, loads, suggest
from ._columns import Columns, fingerprint
from ._json_rows import read_json
from ._tables import find_header, looks_like_table, read_table, tidy
from ._text import BadLine, read_text, whole_lines

MAX_ROWS = 10_000_000

_MAX_PROBLEMS = 10
_EXTENSIONS = {"json": "json", "jsonl": "json", "ndjson": "json", "csv": "csv", "tsv": "csv"}
_FORMATS = _EXTENSIONS | {"lines": "lines", "txt": "lines", "text": "lines"}
_JSON_START = re.compile(r'\s*+(```\w*+\s*+|//.*+\s*+)?(\{\s*"|\[\s*[{"\]])')
_SCHEMA = """
    CREATE TABLE rows (position INTEGER PRIMARY KEY, id TEXT UNIQUE, prompt TEXT, metadata BLOB, line INT);
    CREATE TABLE copies (fingerprint TEXT PRIMARY KEY, count INT) WITHOUT ROWID;
"""


@attrs.frozen
class Row:
    """One job. `index` counts rows from 0, and `line` is where the row starts in the file."""

    index: int
    id: str
    prompt: str
    metadata: Object
    line: int


@attrs.frozen
class Input:
    """The checked rows: `len` counts them, `[index]` gets one, and iterating yields them lazily."""

    _database: sqlite3.Connection
    _count: int
    has_ids: bool
    """Whether every row brought its own id."""
    notes: tuple[str, ...]
    """Sentences for the user about how the file was read."""
    source: os.stat_result
    """Which file this is, under any of its names."""

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        found = self._database.execute("SELECT * FROM rows WHERE position = ?", (index,)).fetchone()
        if found is None:
            raise IndexError(f"the input has no row {index}")
        return _row(*found)

    def __iter__(self) -> Iterator[Row]:
        return starmap(_row, self._database.execute("SELECT * FROM rows ORDER BY position"))


def _row(index: int, id: str, prompt: str, metadata: bytes, line: int) -> Row:
    return Row(index, id, prompt, loads(metadata), line)


@contextmanager
def open_input(
    path: str | os.PathLike[str],
    *,
    prompt: str | None = None,
    id_column: str | None = None,
    format: str | None = None,
    encoding: str | None = None,
) -> Generator[Input]:
    """Read and check the file at `path`, or standard input for `-`. Raises `ConfigError` with the lines."""
    columns = Columns(prompt, id_column)
    _check_options(format, encoding)
    format = _FORMATS[format.lower()] if format else _EXTENSIONS.get(Path(path).suffix[1:].lower())
    piped = os.fspath(path) == "-"
    name, notes = "standard input" if piped else os.fspath(path), list[str]()
    with closing(temporary_database(_SCHEMA)) as database:
        try:
            with ExitStack() as stack:
                file = sys.stdin.buffer if piped else stack.enter_context(Path(path).open("rb"))
                source = os.fstat(file.fileno()) if _has_descriptor(file) else os.stat_result([0] * 10)
                pieces = read_text(file, encoding, notes)
                records = _records(pieces, format, columns, notes)
                count, has_ids, problems = _store(database, records, columns)
        except OSError as error:
            raise ConfigError(f"cannot read {name}: {error.strerror}; check the path") from error
        except sqlite3.OperationalError as error:
            raise ConfigError(f"cannot keep a copy of {name}: {error}; make room, or set TMPDIR") from error
        if problems:
            raise ConfigError("\n".join(f"{name}, {problem}" for problem in problems))
        if not count:
            raise ConfigError(f"{name} has no rows; check that the export worked")
        yield Input(database, count, has_ids, tuple(notes), source)


def temporary_database(schema: str) -> sqlite3.Connection:
    """A database that spills to a nameless file, which vanishes however the process ends."""
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript(f"PRAGMA temp_store = FILE; PRAGMA journal_mode = OFF; {schema}")
    return database


def _has_descriptor(file: Any) -> bool:
    try:
        return file.fileno() >= 0
    except OSError:
        return False


def _check_options(format: str | None, encoding: str | None) -> None:
    if format is not None and format.lower() not in _FORMATS:
        raise ConfigError(f"--format {format!r} is unknown; {suggest(format, _FORMATS)}")
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise ConfigError(f"--encoding {encoding!r} is unknown; use a name such as utf-8 or cp1251") from None


def _records(
    pieces: Iterator[str], format: str | None, columns: Columns, notes: list[str]
) -> Iterator[tuple[int, Object]]:
    start = _take(pieces)
    pieces = chain(start, pieces)
    if format == "json" or (format is None and _JSON_START.match("".join(start))):
        yield from read_json(pieces)
        return
    lines = whole_lines(pieces)
    top = _take(lines)
    if top and (format == "csv" or (format is None and _is_table(top, columns))):
        yield from read_table(top, lines, columns.wanted, notes)
    elif format == "lines" or not top or not looks_like_table(top):
        texts = enumerate(map(tidy, chain(top, lines)), 1)
        yield from ((number, {"prompt": text}) for number, text in texts if text)
    else:
        raise BadLine(
            1,
            "this looks like a table with no 'prompt' column; name its columns with "
            '--prompt "{column}", or use --format lines if each line is a prompt',
        )


def _take(texts: Iterator[str]) -> list[str]:
    """Enough of the start to tell the format and find a header."""
    taken, size = list[str](), 0
    while len(taken) < 100 and size < 100_000 and (text := next(texts, None)) is not None:
        taken.append(text)
        size += len(text)
    return taken


def _is_table(top: list[str], columns: Columns) -> bool:
    if columns.wanted != {"prompt"}:
        return True
    header = find_header(top, columns.wanted)
    if header is None:
        return False
    # Among plain lines, "Be kind, prompt, and brief" is a prompt and no header.
    text = top[header.line - 1]
    is_first = not any(map(tidy, top[: header.line - 1]))
    if len(header.names) == 1:
        return is_first
    return f"{header.separator} " not in text or looks_like_table(
        [text.replace(" ", ""), *top[header.line :]]
    )


def _store(
    database: sqlite3.Connection, records: Iterator[tuple[int, Object]], columns: Columns
) -> tuple[int, bool, list[BadLine]]:
    """Keep the rows. Returns their count, whether all have their own id, and the first problems."""
    count, has_ids, problems = 0, True, list[BadLine]()
    try:
        for line, cells in records:
            if count == MAX_ROWS:
                raise BadLine(line, f"there are more than {MAX_ROWS:,} rows; split the file")
            try:
                own_id, prompt, metadata = columns.split(line, cells)
                _insert(database, count, own_id or _derive_id(database, cells), prompt, metadata, line)
                count, has_ids = count + 1, has_ids and own_id is not None
            except BadLine as problem:
                problems.append(problem)
                if len(problems) == _MAX_PROBLEMS:
                    raise BadLine(line, "checking stopped here; later rows may have problems too") from None
    except BadLine as problem:
        problems.append(problem)
    return count, has_ids, problems


def _derive_id(database: sqlite3.Connection, cells: Object) -> str:
    name = fingerprint(cells)
    seen = database.execute("SELECT count FROM copies WHERE fingerprint = ?", (name,)).fetchone()
    count = seen[0] + 1 if seen else 1
    database.execute("REPLACE INTO copies VALUES (?, ?)", (name, count))
    return name if count == 1 else f"{name}-{count}"


def _insert(
    database: sqlite3.Connection, index: int, id: str, prompt: str, metadata: Object, line: int
) -> None:
    values = (index, id, prompt, dumps(metadata), line)
    if not database.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?, ?)", values).rowcount:
        (first,) = database.execute("SELECT line FROM rows WHERE id = ?", (id,)).fetchone()
        remedy = "make the ids unique, or name another --id-column"
        raise BadLine(line, f"the id {id!r} is also on line {first}; {remedy}")

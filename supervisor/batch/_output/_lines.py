"""The formats that are written a line at a time: JSON Lines, and CSV that is safe to open in Excel.

A layout turns a result into a *record*, and records into lines. It also reads its own lines back as
records, and raises `ValueError` at anything that it would not have written.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import msgspec

from ....agents._base import Json, Object, clean, dumps, is_object, loads
from ..._rows import as_text
from .._excel import MAX_ROWS, Cutter, guarded, guarded_id, printable
from .._input import Input, Row
from ._table import ALL_FIELDS, FIELDS, Table

_UNSAFE_IN_JSON = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8\xa9]")  # Controls and rare line breaks.
_NEEDED = frozenset(FIELDS)
_ALLOWED = frozenset(ALL_FIELDS)

_sorted = msgspec.json.Encoder(order="sorted").encode


class JsonLines:
    """A record is the line itself."""

    start = re.compile(rb'\{"id": ?".*?", ?"status": ?"')

    def record(self, _row: Row, result: Object) -> bytes:
        line = dumps(result)
        if not line.isascii() or b"\x7f" in line:
            line = _UNSAFE_IN_JSON.sub(lambda found: rb"\u%04x" % ord(found[0].decode()), line)
        return line + b"\n"

    def header(self) -> bytes:
        return b""

    def line(self, record: bytes) -> bytes:
        return record

    def forget_earlier(self) -> None:
        """Lines owe nothing to each other, so there is nothing to forget."""

    def notes(self, _count: int) -> list[str]:
        return []

    def read(self, file: BinaryIO) -> Iterator[tuple[str, bytes]]:
        """Yield each line's id and record."""
        for line in file:
            try:
                result = loads(line)
            except ValueError:
                if line.isspace() or _is_unfinished(line, b'{"id":"', b"\n"):
                    continue
                raise
            if not (is_object(result) and _NEEDED <= result.keys() <= _ALLOWED):
                raise ValueError("a line is not a result")
            yield str(result["id"]), line.rstrip() + b"\n"


class Csv:
    """A record is a JSON object of the filled cells, by their headings.

    Every cell is quoted and `\\r` only ever ends a row. No spreadsheet saves a file that way, which is
    how a file that a person has worked on is told from one that may be replaced.
    """

    start = re.compile(rb'[^\r]*?(sep=.\s+[^\r]*?)?status"?[,;\t]"?reason')

    def __init__(self, rows: Input) -> None:
        self._table = Table(rows, is_csv=True)
        self._cutter = Cutter()
        self._earlier: list[str] = []
        self._headings: dict[str, str] = {}
        self._arrange()

    def record(self, row: Row, result: Object) -> bytes:
        values = self._table.cells(row, result)
        if not values.keys() <= self._headings.keys():
            self._headings |= {label: _heading(label) for label in values}
            self._arrange()
        cells = {self._headings[label]: self._cell(value) for label, value in values.items()}
        cells["id"] = guarded_id(row.id)
        return _sorted({heading: cell for heading, cell in cells.items() if cell})

    def header(self) -> bytes:
        return self._header

    def line(self, record: bytes) -> bytes:
        cells = loads(record)
        return _join([cells.get(heading, "") for heading in self._columns]).encode()

    def forget_earlier(self) -> None:
        """Drop the columns that only an earlier run's results had."""
        self._earlier = []
        self._arrange()

    def notes(self, count: int) -> list[str]:
        hidden = [f"Excel shows only the first {MAX_ROWS:,} rows of a file."] if count >= MAX_ROWS else []
        return self._cutter.notes() + hidden

    def read(self, file: BinaryIO) -> Iterator[tuple[str, bytes]]:
        """Yield each line's id and record."""
        lines = iter(io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="\r\n"))
        self._earlier = _split(next(lines))
        if not {heading.partition(".")[0] for heading in self._earlier} >= _NEEDED:
            raise ValueError("the columns are not those of results")
        self._arrange()
        for line in lines:
            end = b"\r\n" if line.count('"') % 2 else b"\n"  # Inside quotes, a line break ends nothing.
            if not _is_unfinished(line.encode(errors="replace"), b'"', end):
                cells = dict(zip(self._earlier, _split(line), strict=True))
                filled = {heading: cell for heading, cell in cells.items() if cell}
                yield cells["id"].removeprefix("'"), _sorted(filled)

    def _arrange(self) -> None:
        """The file keeps its columns for as long as every cell has a place among them."""
        if self._earlier and set(self._headings.values()) <= set(self._earlier):
            self._columns = self._earlier
        else:
            self._columns = list(dict.fromkeys([*map(_heading, self._table.columns), *self._earlier]))
        self._header = _join(self._columns).encode("utf-8-sig")

    def _cell(self, value: Json) -> str:
        if type(value) is int and abs(value) < 10**11:
            return str(value)
        if value is None or isinstance(value, (bool, float)):
            return dumps(value).decode().removeprefix("null")
        return self._cutter.fit(guarded(printable(as_text(value))))


def _heading(label: str) -> str:
    return guarded(printable(label))


def _join(cells: Iterable[str]) -> str:
    return '"' + '","'.join([cell.replace('"', '""') for cell in cells]) + '"\r\n'


def _split(line: str) -> list[str]:
    try:
        cells = next(csv.reader([line]))
    except csv.Error as error:
        raise ValueError(str(error)) from None
    if _join(cells) != line or clean(line) != line:
        raise ValueError("a row was written by another program")
    return cells


def _is_unfinished(line: bytes, start: bytes, end: bytes) -> bool:
    """Whether this is what a power cut or a full disk leaves of a last line."""
    return not line.endswith(end) and start.startswith(line[: len(start)].rstrip(b"\0"))

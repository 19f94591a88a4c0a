"""How results look in a file: as JSON Lines, or as CSV that is safe to open in Excel.

A layout turns a result into a *record*, and records into lines. It also reads its own lines back as
records, and raises `ValueError` at anything that it would not have written.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import msgspec

from ...agents._base import Json, Object, clean, dumps, is_object, loads, plain

FIELDS = ("id", "status", "reason", "output", "error", "approvals", "iterations", "tool_calls", "usage")
INPUT_FIELDS = ("prompt", "metadata")

MAX_CELL = 32_767
MAX_COLUMNS = 500

_UNSAFE_IN_JSON = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8\xa9]")  # Controls and rare line breaks.
_LINE_BREAK = re.compile("\r\n?|[\u2028\u2029]")
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,10})(\.\d+)?", re.ASCII)
_FORMULA = re.compile("'|[\t\n]|[\\s\ufeff\u200b]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_CODE = re.compile(r"\s*(0\d+|\d{12,}|\d+(\.\d+)?e[-+]?\d+)\s*", re.IGNORECASE)
_MONTH = "jan|feb|march|mar|april|apr|may|june|jun|july|jul|aug|sept|sep|oct|nov|dec"
_CONVERTED_ID = re.compile(rf"(?=.*\d)(?!\d+$)([-\d\s.,/:%$()]|{_MONTH}|[ap]m)++|true|false", re.IGNORECASE)
_CUT = " [cut to fit Excel; the rest is in the journal]"

_NEEDED, _ALLOWED = {*FIELDS}, {*FIELDS, *INPUT_FIELDS}

_sorted = msgspec.json.Encoder(order="sorted").encode


class JsonLines:
    """A record is the line itself."""

    start = re.compile(rb'\{"id": ?".*?", ?"status": ?"')
    cut_cells = 0

    def record(self, result: Object) -> tuple[str, bytes]:
        if not (line := dumps(result)).isascii() or b"\x7f" in line:
            line = _UNSAFE_IN_JSON.sub(lambda found: rb"\u%04x" % ord(found[0].decode()), line)
        return result["id"], line + b"\n"

    def header(self) -> bytes:
        return b""

    def line(self, record: bytes) -> bytes:
        return record

    def forget_earlier(self) -> None:
        """Lines owe nothing to each other, so there is nothing to forget."""

    def read(self, file: BinaryIO) -> Iterator[tuple[str, bytes]]:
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


class Spreadsheet:
    """A record is a JSON object of the filled cells.

    Every cell is quoted and `\\r` only ever ends a row. No spreadsheet saves a file that way, which is
    how a file that a person has worked on is told from one that may be replaced.
    """

    start = re.compile(rb'(\xef\xbb\xbf|\xff\xfe)?(sep=.\s+)?"?id"?[,;\t]"?status"?[,;\t]"?reason')

    def __init__(self) -> None:
        self.cut_cells = 0
        self._earlier: list[str] = []
        self._seen: dict[str, None] = {}
        self._arrange()

    def record(self, result: Object) -> tuple[str, bytes]:
        values: Object = {}
        for field, value in plain(result).items():
            if field != "output" and value in ([], {}):
                continue
            if is_object(value):
                spread = _spread(field, value)
                known = spread.keys() <= self._seen.keys()
                values |= spread if known or len(self._seen | spread) <= MAX_COLUMNS else {field: value}
            elif value is not None:
                values[field] = value
        if not values.keys() <= self._seen.keys():
            self._seen |= dict.fromkeys(values)
            self._arrange()
        cells = {name: cell for name, value in values.items() if (cell := self._cell(value))}
        if _CONVERTED_ID.fullmatch(cells["id"]):
            cells["id"] = "'" + cells["id"]
        return cells["id"], _sorted(cells)

    def header(self) -> bytes:
        return self._header

    def line(self, record: bytes) -> bytes:
        cells = loads(record)
        return _join([cells.get(name, "") for name in self._columns]).encode()

    def forget_earlier(self) -> None:
        """Drop the columns that only an earlier run's results had."""
        self._earlier = []
        self._arrange()

    def read(self, file: BinaryIO) -> Iterator[tuple[str, bytes]]:
        lines = iter(io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="\r\n"))
        self._earlier = _split(next(lines))
        self._arrange()
        if self._columns != self._earlier:
            raise ValueError("the columns are not those of results")
        for line in lines:
            end = b"\r\n" if line.count('"') % 2 else b"\n"  # Inside quotes, a line break ends nothing.
            if not _is_unfinished(line.encode(errors="replace"), b'"', end):
                cells = dict(zip(self._columns, _split(line), strict=True))
                yield cells["id"], _sorted({name: cell for name, cell in cells.items() if cell})

    def _arrange(self) -> None:
        names = dict.fromkeys(self._earlier) | self._seen
        self._columns: list[str] = []
        for field in FIELDS + INPUT_FIELDS:
            group = [name for name in names if name.partition(".")[0] == field]
            self._columns += group or [field] * (field in FIELDS)
        self._header = _join(self._columns).encode("utf-8-sig")

    def _cell(self, value: Json) -> str:
        if type(value) is int and abs(value) < 10**11:
            return str(value)
        if not isinstance(value, str):
            text = "" if value is None else dumps(value).decode()
            if isinstance(value, float):
                return "" if text == "null" else text
            value = text
        text = _printable(value)
        if (_FORMULA.match(text) and not _NUMBER.fullmatch(text)) or _CODE.fullmatch(text):
            text = "'" + text
        if len(text) > MAX_CELL // 2 and len(units := text.encode("utf-16-le")) > 2 * MAX_CELL:
            self.cut_cells += 1
            text = units[: 2 * (MAX_CELL - len(_CUT))].decode("utf-16-le", "ignore") + _CUT
        return text


def _spread(name: str, value: Object) -> Object:
    """An object's values under dotted names. Where a key has a dot itself, names could collide: stop."""
    keys = "".join(value)
    if not value or not keys.isprintable() or len(keys) > 10_000:
        return {name: value}
    columns: Object = {}
    for key, inner in value.items():
        if is_object(inner) and "." not in keys:
            columns |= _spread(f"{name}.{key}", inner)
        else:
            columns[f"{name}.{key}"] = inner
    return columns


def _printable(text: str) -> str:
    if text.isprintable():
        return text
    return _CONTROLS.sub("\ufffd", _LINE_BREAK.sub("\n", clean(text)))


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

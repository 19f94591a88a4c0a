"""The formats that can only be written whole: a workbook, Parquet and gzip.

Each turns a result into a record, writes all records to a file, and knows a file that it wrote and
that no other program has saved since.
"""

import datetime
import gzip
import io
import itertools
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from ....agents._base import Json, Object, dumps, loads
from ..._rows import as_text, import_for_tables
from .._excel import MARK, Cutter, printable
from .._input import Input, Row
from ._lines import Csv, JsonLines
from ._table import Table

Records = Callable[[], Iterable[bytes]]
"""Gives the records in order, as often as it is called."""

_ROWS_AT_ONCE = 1000
_END_OF_ARROW_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class Gzip:
    def __init__(self, lines: JsonLines | Csv) -> None:
        self._lines = lines
        self.record = lines.record
        self.notes = lines.notes

    def write(self, file: BinaryIO, records: Records) -> None:
        with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
            packed.write(self._lines.header())
            packed.writelines(map(self._lines.line, records()))

    def wrote(self, path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(1 << 16)
        with suppress(OSError, EOFError), gzip.open(path) as packed:  # Plain text may have this name too.
            start = packed.read(1 << 16)
        return bool(self._lines.start.match(start))


class _Typed:
    """A record is a JSON object of the cells."""

    def __init__(self, rows: Input) -> None:
        self._table = Table(rows, is_csv=False)
        self._reading = rows.reading

    def record(self, row: Row, result: Object) -> bytes:
        return dumps(self._table.cells(row, result))

    def notes(self, _count: int) -> list[str]:
        return []


class Workbook(_Typed):
    """Text is written as text, so nothing can become a formula or lose its zeros."""

    def __init__(self, rows: Input) -> None:
        super().__init__(rows)
        self._xlsxwriter = import_for_tables("xlsxwriter", "writing a workbook")
        self._cutter = Cutter()

    def notes(self, _count: int) -> list[str]:
        return self._cutter.notes()

    def write(self, file: BinaryIO, records: Records) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            options = {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
            book = self._xlsxwriter.Workbook(file, options)
            self._fill(book, book.add_worksheet("Results"), records())
            try:
                book.close()
            except self._xlsxwriter.exceptions.FileCreateError as error:
                raise error.args[0] from None
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = MARK.encode()  # A spreadsheet that saves the file drops this.

    def wrote(self, path: Path) -> bool:
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return archive.comment == MARK.encode()
        return False

    def _fill(self, book: Any, sheet: Any, records: Iterable[bytes]) -> None:
        columns = self._table.columns
        bold = book.add_format({"bold": True})
        formats = {
            label: book.add_format({"num_format": code})
            for label, code in self._reading.number_formats.items()
        }
        iso = book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(columns) - 1, 18)
        for at, label in enumerate(columns):
            self._write_text(sheet, (0, at), label, bold)
        number = 0
        for number, record in enumerate(records, 1):
            cells = loads(record)
            for at, label in enumerate(columns):
                value = cells.get(label)
                if label in self._reading.dates and (moment := _moment(value)):
                    sheet.write_datetime(number, at, moment, formats.get(label, iso))
                elif isinstance(value, bool):
                    sheet.write_boolean(number, at, value)
                elif isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15):
                    sheet.write_number(number, at, value, formats.get(label))
                elif value not in (None, ""):
                    self._write_text(sheet, (number, at), as_text(value), None)
        sheet.autofilter(0, 0, number, len(columns) - 1)

    def _write_text(self, sheet: Any, place: tuple[int, int], text: str, style: Any) -> None:
        text = self._cutter.fit(printable(text))
        if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take it for its own markup.
            sheet.write_rich_string(*place, text[0], text[1], text[2:])
        else:
            sheet.write_string(*place, text, style)


def _moment(value: Json) -> datetime.datetime | None:
    """The date and time that ISO text stands for, if Excel can hold it."""
    with suppress(TypeError, ValueError):
        moment = datetime.datetime.fromisoformat(value)
        if moment.tzinfo is None and moment.year > 1900 and value[4] == "-":
            return moment
    return None


class Parquet(_Typed):
    """A column has the type that all its values share. Lists and mixed columns are text."""

    def __init__(self, rows: Input) -> None:
        super().__init__(rows)
        self._arrow = import_for_tables("arro3.core", "writing Parquet")
        self._io = import_for_tables("arro3.io", "writing Parquet")

    def write(self, file: BinaryIO, records: Records) -> None:
        kinds = self._kinds(records())
        # arro3 takes its batches lazily only from a file, so they go through one.
        with tempfile.TemporaryFile() as stream:
            stream.writelines(self._arrow_stream(kinds, iter(records())))
            stream.seek(0)
            batches = self._io.read_ipc_stream(stream)
            try:
                self._io.write_parquet(
                    batches,
                    file,
                    compression="snappy",
                    created_by=MARK,
                    max_row_group_size=10 * _ROWS_AT_ONCE,
                )
            except Exception as error:  # arro3 raises no narrower kind.
                raise OSError(0, str(error)) from error

    def wrote(self, path: Path) -> bool:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - (1 << 16)))
            footer = file.read()
        return footer.endswith(b"PAR1") and MARK.encode() in footer

    def _kinds(self, records: Iterable[bytes]) -> dict[str, str]:
        found = {label: set[str]() for label in self._table.columns}
        for record in records:
            for label, value in loads(record).items():
                if value not in (None, ""):
                    found[label].add(_kind(value, label in self._reading.dates))
        return {label: _common(kinds) for label, kinds in found.items()}

    def _arrow_stream(self, kinds: dict[str, str], records: Iterator[bytes]) -> Iterator[bytes]:
        """A stream is a schema, batches and an end. arro3 writes each batch as a whole stream."""
        empty = self._arrow.Table.from_batches([], schema=self._batch(kinds, [{}]).schema)
        schema = self._encoded(empty)
        yield schema
        while rows := [loads(record) for record in itertools.islice(records, _ROWS_AT_ONCE)]:
            yield self._encoded(self._batch(kinds, rows)).removeprefix(schema)
        yield _END_OF_ARROW_STREAM

    def _encoded(self, data: Any) -> bytes:
        buffer = io.BytesIO()
        self._io.write_ipc_stream(data, buffer, compression=None)
        return buffer.getvalue().removesuffix(_END_OF_ARROW_STREAM)

    def _batch(self, kinds: dict[str, str], rows: list[Object]) -> Any:
        arrays = [self._array(kind, [row.get(label) for row in rows]) for label, kind in kinds.items()]
        fields = [
            self._arrow.Field(label, it.type, nullable=True) for label, it in zip(kinds, arrays, strict=True)
        ]
        return self._arrow.RecordBatch.from_arrays(arrays, schema=self._arrow.Schema(fields))

    def _array(self, kind: str, values: list[Json]) -> Any:
        types = self._arrow.DataType
        if kind == "string":
            return self._arrow.Array([it if it is None else as_text(it) for it in values], types.string())
        values = [None if value == "" else value for value in values]
        if kind in ("date32", "timestamp"):
            temporal = types.date32() if kind == "date32" else types.timestamp("us")
            return self._arrow.Array(values, types.string()).cast(temporal)
        return self._arrow.Array(values, getattr(types, kind)())


def _kind(value: Json, may_be_date: bool) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int64" if abs(value) < 2**63 else "string"
    if may_be_date and _moment(value):
        return "date32" if len(value) == len("2000-01-01") else "timestamp"
    return "float64" if isinstance(value, float) else "string"


def _common(kinds: set[str]) -> str:
    if len(kinds) == 1:
        return next(iter(kinds))
    if kinds == {"int64", "float64"}:
        return "float64"
    return "timestamp" if kinds == {"date32", "timestamp"} else "string"

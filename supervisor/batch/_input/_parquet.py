"""A Parquet file, read a few rows at a time by arro3."""

import datetime
import os
from collections.abc import Iterator
from typing import IO, Any

from ....agents._base import Json, describe, dumps, loads
from ..._rows import MAX_ROW, TOO_LARGE, column_name, import_for_tables
from ._reading import BadLine, Reading, Record

_ROWS_AT_ONCE = 64  # A row may be a whole document.
_END = b"PAR1"
_PANDAS_INDEX = "__index_level_"


def read_parquet(file: IO[bytes], reading: Reading) -> Iterator[Record]:
    arro3 = import_for_tables("arro3.io", "reading Parquet")
    reading.unit = "row"
    _check_end(file)
    number = 0
    try:
        batches = arro3.read_parquet(file, batch_size=_ROWS_AT_ONCE)
        reading.header = [name for name in batches.schema.names if not name.startswith(_PANDAS_INDEX)]
        for batch in batches:
            columns = [_values(name, batch.column(name), reading) for name in reading.header]
            for values in zip(*columns, strict=True):
                number += 1
                if all(map(_is_blank, values)):
                    continue
                encoded = dumps(dict(zip(reading.header, values, strict=True)))
                yield BadLine(number, TOO_LARGE) if len(encoded) > MAX_ROW else (number, loads(encoded))
    except (BadLine, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # arro3 panics at some damage, and a panic is no `Exception`.
        raise _damaged(describe(error)[:200]) from None


def _check_end(file: IO[bytes]) -> None:
    """A download that was cut off is the usual damage."""
    file.seek(-len(_END), os.SEEK_END)
    if file.read() != _END:
        raise _damaged("it does not end as one should")
    file.seek(0)


def _damaged(detail: str) -> BadLine:
    return BadLine(None, f"this Parquet file is damaged or encrypted ({detail}); export it again")


def _is_blank(value: Json) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _values(name: str, column: Any, reading: Reading) -> list[Json]:
    """A column's values, as the program that wrote them would show them."""
    types = import_for_tables("arro3.core", "reading Parquet").DataType
    if types.is_float32(column.type):  # Or 0.1 would be 0.10000000149011612.
        column = column.cast(types.string()).cast(types.float64())
    values: list[Json] = column.to_pylist()
    if any(isinstance(value, datetime.date) for value in values):
        reading.dates.add(name)
    if column_name(name) in reading.wanted:  # Hive and Impala store text as plain bytes.
        return [_text(name, value) if isinstance(value, bytes) else value for value in values]
    return values


def _text(name: str, data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise BadLine(
            None, f"the column {name!r} holds bytes that are not UTF-8; export it as text"
        ) from None

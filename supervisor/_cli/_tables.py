"""CSV and TSV as spreadsheets and people save them.

The header is the first row that has the columns the batch needs, and the separator is the one that
reveals it. Below the header nothing is guessed: a row of another width is an error.
"""

import csv
import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import attrs

from ...agents._base import suggest
from ._text import MAX_ROW, TOO_LARGE, BadLine

_MAX_COLUMNS = 16_384
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\uffff"  # In a table of one column, commas are text.
_REPEATED = "Rows that repeat the header were skipped."
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)


@attrs.frozen
class Header:
    line: int
    separator: str
    names: list[str]


def tidy(text: str) -> str:
    """A cell without the padding around it, and with its accents composed."""
    return unicodedata.normalize("NFC", text.strip().strip("\0\ufeff").strip())


@functools.lru_cache(maxsize=256)
def column_name(text: str) -> str:
    """The form in which column names are compared."""
    return " ".join(tidy(text).lower().split())


def no_such_column(name: str, known: Iterable[str]) -> str:
    """The message for a column that the batch needs and a row or a header lacks."""
    others = [other[:40] for other in known if other and other.isprintable()][:50]
    remedy = 'add it, or build the prompt from other columns with --prompt "{column}"'
    return f"there is no column {name!r} ({suggest(name, others)})" + (f"; {remedy}" * (name == "prompt"))


def find_header(top: Sequence[str], wanted: set[str]) -> Header | None:
    """The first row among the `top` lines of a file that names every `wanted` column."""
    found = [header for header in _candidates(top) if wanted <= set(header.names)]
    return min(found, key=lambda header: (header.line, -len(header.names)), default=None)


def looks_like_table(top: Sequence[str]) -> bool:
    """Whether lines with no known header are a table all the same. Prose has spaces after its commas."""
    rows = list(_candidates(top))
    for separator in _SEPARATORS:
        widths = [len(row.names) for row in rows if row.separator == separator][:10]
        packed = re.search(rf"{re.escape(separator)}[^\s\d]", top[0])
        if packed and len(widths) > 1 and len(set(widths)) == 1 and widths[0] > 1:
            return True
    return False


def read_table(
    top: Sequence[str], rest: Iterable[str], wanted: set[str], notes: list[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's first line and its cells by column name."""
    header = find_header(top, wanted)
    if header is None:
        best = max(_candidates(top), key=lambda row: _likeness(row, wanted), default=Header(1, ",", []))
        raise BadLine(best.line, no_such_column(min(wanted - set(best.names)), best.names))
    if any(tidy(line) and not _SEPARATOR_LINE.fullmatch(line) for line in top[: header.line - 1]):
        notes.append(f"The header is on line {header.line}; what is above it was skipped.")
    if len(header.names) == 1 and (below := find_header(top[header.line :][:3], wanted)) and below.names[1:]:
        remedy = "delete the title above the header, or put double quotes around this prompt"
        raise BadLine(header.line + below.line, f"this or line {header.line} could be the header; {remedy}")
    names = _distinct_names(header, wanted)
    separator = header.separator if len(names) > 1 else _NO_SEPARATOR
    for line, cells in _rows(chain(top[header.line - 1 :], rest), separator, header.line):
        if line == header.line or not any(cells) or cells == ["```"]:  # The end of a pasted code block.
            continue
        if _is_header(cells, header):  # As in files that were joined.
            notes += [] if _REPEATED in notes else [_REPEATED]
            continue
        if len(cells) != len(names):
            raise BadLine(
                line,
                f"the header on line {header.line} has {len(names)} cells, but this row "
                f"({separator.join(cells)[:40]!r}) has {len(cells)}; mend or delete it, and put "
                f"double quotes around a cell that holds {separator!r} or a line break",
            )
        yield (
            line,
            {n: cell for n, cell, named in zip(names, cells, header.names, strict=True) if named or cell},
        )


def _candidates(top: Sequence[str]) -> Iterator[Header]:
    """Each row of the `top` lines, read with each separator, as if it were the header."""
    csv.field_size_limit(max(csv.field_size_limit(), 3 * MAX_ROW))
    declared = _SEPARATOR_LINE.fullmatch(top[0]) if top else None
    for separator in declared[1] if declared and declared[1] not in '" \0' else _SEPARATORS:
        reader, line = csv.reader(top, delimiter=separator, skipinitialspace=True), 1
        for cells in reader:
            if len(cells) <= _MAX_COLUMNS and any(map(tidy, cells)) and not (declared and line == 1):
                yield Header(line, separator, [column_name(cell) for cell in cells])
            line = reader.line_num + 1


def _likeness(row: Header, wanted: set[str]) -> tuple[int, bool, int, int]:
    named = sum(map(bool, row.names))
    return len(wanted & set(row.names)), named > 1, -row.line, named


def _is_header(cells: list[str], header: Header) -> bool:
    same_start = len(cells) == len(header.names) > 1 and column_name(cells[0]) == header.names[0]
    return same_start and list(map(column_name, cells)) == header.names


def _distinct_names(header: Header, wanted: set[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, name in enumerate(header.names, 1):
        if name in names and name in wanted | {"id"}:
            raise BadLine(header.line, f"two columns are named {name!r}; rename one")
        name = name or f"column {number}"
        while name in names:
            name += f" {number}"
        names[name] = None
    return list(names)


def _rows(lines: Iterable[str], separator: str, first: int) -> Iterator[tuple[int, list[str]]]:
    start, size = first, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > MAX_ROW:
                raise BadLine(start, f"a quote is never closed, or {TOO_LARGE}")
            yield line

    reader = csv.reader(measured(), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield start, [tidy(cell) for cell in cells]
            start, size = first + reader.line_num, 0
    except csv.Error:
        raise BadLine(
            start,
            "a cell opens with a double quote and does not end with one; put quotes around the "
            'whole cell, and write each quote inside it twice ("")',
        ) from None

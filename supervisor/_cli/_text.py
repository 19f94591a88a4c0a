"""An input file's bytes as text, in whatever encoding and with whatever line ends it was saved."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import BinaryIO

MAX_ROW = 10_000_000
TOO_LARGE = f"the row has more than {MAX_ROW:,} characters; shorten it, or let a tool read the text"

_CHUNK = 1 << 16
_SAVE_AS = "save it as CSV UTF-8"
_BINARY = {
    b"PK\x03\x04": f"an Excel workbook or another zip archive; {_SAVE_AS}",
    b"\xd0\xcf\x11\xe0": f"an Excel workbook or another Office file; {_SAVE_AS}",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"%PDF-": "a PDF; export the rows as CSV or JSON Lines",
    b"SQLite format 3\0": "a SQLite database; export the rows as CSV or JSON Lines",
}
_MARKS = {  # UTF-32's mark begins with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x19]")
_UNDECODED = re.compile("[\ud800-\udfff]")
_SURELY_UTF8 = re.compile("[\x80-\xff\u2000-\u206f]")
# What other alphabets look like in Windows-1252: runs of accents, or symbols inside words.
_NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[\x80-\x84\x86-\x9f\xa1-\xff]{4}"
    rb"|[a-z][\x82\x83\x86-\x8c\x8e\x9f\xa1-\xa9\xac\xaf\xb3\xb9\xbc-\xbf][a-z]|[a-z][\x8a\x8c\x8e\x9f]"
)


class BadLine(Exception):
    """Something is wrong at one line of the input. The message gives the cause and the remedy."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(f"line {line}: {message}")


def read_text(file: BinaryIO, encoding: str | None, notes: list[str]) -> Iterator[str]:
    """Yield the text in pieces of bounded size. A line break is always `\\n`, and ends its piece."""
    head = file.read(_CHUNK)
    declared = _declared_encoding(head) or encoding
    _refuse_binary(head, declared)
    pieces = _decode(chain([head], iter(lambda: file.read(_CHUNK), b""), [b""]), declared or "utf-8")
    line, found = 1, declared
    try:
        for piece in pieces:
            if not piece.isascii():
                broken = _UNDECODED.search(piece)
                if not found:
                    found = "western" if broken else "UTF-8"
                    notes += ["The input is not UTF-8, so it was read as Windows-1252."] if broken else []
                if found == "western":
                    piece = _as_western(piece, line)
                elif broken:
                    raise BadLine(line, f"this is not valid {found}; retype it, or name the --encoding")
            yield piece
            line += piece.endswith("\n")
    except UnicodeError:
        raise BadLine(line, f"the text after this is not valid {found}; {_SAVE_AS}") from None


def whole_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Join pieces into lines, and refuse a line that is too long as soon as that is known."""
    number, line = 1, ""
    for piece in pieces:
        line += piece
        if len(line) > MAX_ROW:
            raise BadLine(number, TOO_LARGE)
        if line.endswith("\n"):
            yield line
            number, line = number + 1, ""
    if line:
        yield line


def _declared_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0:200:2].count(0), head[1:200:2].count(0)
    if max(even, odd) > max(len(head[:200]) / 5, 4 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _refuse_binary(head: bytes, encoding: str | None) -> None:
    for mark, what in _BINARY.items():
        if head.startswith(mark):
            raise BadLine(1, f"this file is {what}")
    if not encoding and (len(_CONTROL.findall(head)) > 2 + len(head) / 50 or head.count(0) > len(head) / 2):
        raise BadLine(1, "this is a binary file, not text; export the rows as CSV or JSON Lines")


def _decode(chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("surrogateescape"), True)
    for chunk in chunks:
        yield from io.StringIO(decoder.decode(chunk, final=not chunk))


def _as_western(piece: str, line: int) -> str:
    data = piece.encode("utf-8", "surrogateescape")
    if _NOT_WESTERN.search(data):
        raise BadLine(
            line,
            f"this is neither UTF-8 nor Western European text; {_SAVE_AS}, "
            "or name its --encoding, such as cp1250, cp1251, cp1252, gbk, shift_jis or mac_roman",
        )
    if _SURELY_UTF8.search(piece):
        raise BadLine(line, "the file mixes UTF-8 with another encoding; save all of it as UTF-8")
    return data.decode("cp1252")

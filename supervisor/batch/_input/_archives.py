"""Packed input, and the limits that keep a small file from unpacking into a huge one."""

import gzip
import re
import zipfile
import zlib
from typing import IO

from ._reading import BadLine

_MB = 1_000_000
_MAX_RATIO = 200
"""Real tables unpack to between 3 and 50 times their size."""
_ANY_RATIO_BELOW = 50 * _MB
_MAX_SHEET = 2000 * _MB
_MAX_SHARED_TEXT = 200 * _MB  # It is held in memory.
_MAX_OTHER_XML = 20 * _MB  # Such as the styles, which take many times their size in memory.
_ROW_END = re.compile(rb"</(\w+:)?row>")


def is_bomb(packed: int, unpacked: int) -> bool:
    return unpacked > max(_ANY_RATIO_BELOW, _MAX_RATIO * packed)


def too_packed(remedy: str) -> BadLine:
    return BadLine(None, f"this file unpacks to over {_MAX_RATIO} times its size, which is refused; {remedy}")


def gunzip(packed: IO[bytes], size: int, unpacked: IO[bytes]) -> None:
    """Fill `unpacked`, and rewind it."""
    try:
        with gzip.GzipFile(fileobj=packed, mode="rb") as stream:
            while data := stream.read(_MB):
                unpacked.write(data)
                if is_bomb(size, unpacked.tell()):
                    raise too_packed("if you trust it, unpack it first")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BadLine(None, f"this gzip file is damaged or cut off ({error}); fetch it again") from None
    unpacked.seek(0)


def check_workbook(archive: zipfile.ZipFile) -> None:
    """Refuse before anything is parsed. `zipfile` never reads more of a part than its stated size."""
    names = archive.namelist()
    if "xl/workbook.bin" in names or "content.xml" in names:
        raise BadLine(None, "this is an .xlsb or .ods workbook; save it as .xlsx")
    if "[Content_Types].xml" not in names or not any(name.startswith("xl/") for name in names):
        raise BadLine(None, "this zip archive is no Excel workbook; unpack it, or save it as CSV or .xlsx")
    parts = archive.infolist()
    if any(part.flag_bits & 1 for part in parts):
        raise BadLine(None, "this workbook is encrypted; save a copy without the password")
    if is_bomb(sum(part.compress_size for part in parts), sum(part.file_size for part in parts)):
        raise too_packed("if you trust it, save it as CSV")
    for part in parts:
        limit = _limit_for(part.filename.lower())
        if part.file_size > limit or is_bomb(part.compress_size, part.file_size):
            size = f"its part {part.filename[:80]!r} unpacks to {part.file_size // _MB:,} MB"
            raise BadLine(None, f"this workbook is too large: {size}; save the sheet as CSV")
    for part in parts:
        if part.filename.lower().startswith("xl/worksheets/") and part.file_size > _MAX_OTHER_XML:
            with archive.open(part) as sheet:
                _check_rows(sheet)


def _check_rows(sheet: IO[bytes]) -> None:
    """A sheet is parsed a row at a time, so memory is bounded only if each row is."""
    since_row_end = 0
    while data := sheet.read(_MB):
        since_row_end = 0 if _ROW_END.search(data) else since_row_end + len(data)
        if since_row_end > _MAX_OTHER_XML:
            size = f"a row unpacks to over {_MAX_OTHER_XML // _MB} MB"
            raise BadLine(None, f"this workbook is too large: {size}; save the sheet as CSV")


def _limit_for(name: str) -> int:
    if "sharedstrings" in name:
        return _MAX_SHARED_TEXT
    is_loaded_whole = name.endswith((".rels", "styles.xml", "workbook.xml", "types].xml"))
    return _MAX_OTHER_XML if is_loaded_whole or name.startswith(("xl/theme", "docprops")) else _MAX_SHEET

"""What Excel does to the text that it is given, and how to keep it from that."""

import re

from ...agents._base import clean

MAX_CELL = 32_767
MAX_ROWS = 1_048_576
MARK = "creche results"
"""A workbook or a Parquet file holds it until another program saves that."""

_LINE_BREAK = re.compile("\r\n?|[\u2028\u2029]")
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,10})(\.\d+)?", re.ASCII)
_FORMULA = re.compile("'|[\t\n]|[\\s\ufeff\u200b]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_CODE = re.compile(r"\s*(0\d+|\d{12,}|\d+(\.\d+)?e[-+]?\d+)\s*", re.IGNORECASE)
_MONTH = "jan|feb|march|mar|april|apr|may|june|jun|july|jul|aug|sept|sep|oct|nov|dec"
_CONVERTED_ID = re.compile(rf"(?=.*\d)(?!\d+$)([-\d\s.,/:%$()]|{_MONTH}|[ap]m)++|true|false", re.IGNORECASE)
_CUT = " [cut to fit Excel; the rest is in the journal]"


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return _CONTROLS.sub("\ufffd", _LINE_BREAK.sub("\n", clean(text)))


def guarded(text: str) -> str:
    """For CSV: with an apostrophe before what would run as a formula, or would lose digits."""
    is_formula = _FORMULA.match(text) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula or _CODE.fullmatch(text) else text


def guarded_id(id: str) -> str:
    """An id must not become a date, a decimal or a truth value either."""
    text = guarded(printable(id))
    return f"'{text}" if _CONVERTED_ID.fullmatch(text) else text


def unguarded(text: str) -> str:
    """Without the apostrophe that `guarded` or `guarded_id` could have added. Any other is the text's own."""
    if not text.startswith("'"):
        return text
    rest = text[1:]
    was_guarded = not rest or _FORMULA.match(rest) or _CODE.fullmatch(rest) or _CONVERTED_ID.fullmatch(rest)
    return rest if was_guarded else text


class Cutter:
    """Cuts text to what a cell holds, and counts how often it had to."""

    def __init__(self) -> None:
        self.count = 0

    def fit(self, text: str) -> str:
        if len(text) <= MAX_CELL // 2:
            return text
        units = text.encode("utf-16-le")
        if len(units) <= 2 * MAX_CELL:
            return text
        self.count += 1
        return units[: 2 * (MAX_CELL - len(_CUT))].decode("utf-16-le", "ignore") + _CUT

    def notes(self) -> list[str]:
        if not self.count:
            return []
        cut = f"Cells cut to Excel's limit of {MAX_CELL:,} characters: {self.count:,}."
        return [f"{cut} `creche show ID` has the whole text."]

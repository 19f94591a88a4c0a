"""JSON Lines and JSON arrays, read one row at a time however the rows are spread over lines."""

import json
import re
from collections.abc import Iterator

from ...agents._base import MAX_DEPTH, Json, Object, too_deep
from ._text import MAX_ROW, TOO_LARGE, BadLine

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_TOO_DEEP = f"the row is nested more than {MAX_DEPTH} deep; flatten it"


def read_json(pieces: Iterator[str]) -> Iterator[tuple[int, Object]]:
    """Yield each row's first line and its fields. A bare string is a prompt."""
    text = _Window(pieces)
    in_array = text.skip("[")
    while start := text.peek():
        line = text.line
        if in_array and text.skip("]"):
            if text.peek():
                raise BadLine(text.line, "something follows the array; put all rows in one array of objects")
            return
        if start[0] not in '{"':
            example = '{"prompt": "..."}'
            raise BadLine(line, f"{start!r} is not a row; delete it, or write an object such as {example}")
        value = text.value()
        yield line, {"prompt": value} if isinstance(value, str) else value
    if in_array:
        raise BadLine(text.line, "the array has no closing ']', so the file may be cut off; export it again")


class _Window:
    """The part of the text that is being read, and the line that reading has reached."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self.line = 1
        self._pieces, self._text, self._at = pieces, "", 0

    def peek(self) -> str:
        """Move to what comes next and return its start, or `""` at the end."""
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            self._move(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._widen():
                return self._text[self._at : self._at + 30].partition("\n")[0]

    def skip(self, mark: str) -> bool:
        found = self.peek().startswith(mark)
        self._at += found
        return found

    def value(self) -> Json:
        while True:
            try:
                value, end = _decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text can mend only an error on the last one.
                cut_off = self._text.find("\n", error.pos) < 0
                if cut_off and len(self._text) - self._at > MAX_ROW:
                    raise BadLine(self.line, TOO_LARGE) from None
                place = self.line + self._text.count("\n", self._at, error.pos)
                near = self._text[max(self._at, error.pos - 20) : error.pos + 20]
                if not (cut_off and self._widen()):
                    cause = f"{error.msg.removesuffix(' at').lower()} on line {place}, near {near!r}"
                    raise BadLine(self.line, f"the row is not JSON ({cause}); mend or delete it") from None
            except RecursionError:
                raise BadLine(self.line, _TOO_DEEP) from None
            except ValueError as error:
                raise BadLine(self.line, f"{str(error).partition(':')[0]}; mend the row") from None
            else:
                if end - self._at > MAX_ROW:
                    raise BadLine(self.line, TOO_LARGE)
                if not isinstance(value, str) and too_deep(value):
                    raise BadLine(self.line, _TOO_DEEP)
                self._move(end)
                return value

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _widen(self) -> bool:
        """Read as much again as is unread, so that a long row takes linear time. False at the end."""
        parts, added = [self._text[self._at :]], 0
        for piece in self._pieces:
            parts.append(piece)
            added += len(piece)
            if added > len(parts[0]):
                break
        self._text, self._at = "".join(parts), 0
        return added > 0


def _object(pairs: list[tuple[str, Json]]) -> Object:
    fields: Object = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {key[:40]!r} appears twice")
        fields[key] = value
    return fields


# Python and pandas write a missing number as NaN.
_decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda _: None)

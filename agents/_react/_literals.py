"""Values as models write them: JSON, Python's literals, and the slips in between.

One pass, with no guessing: text that is cut off or unclear raises `ValueError`.
"""

import math
import re

from .._base import MAX_DEPTH, Json, Object

QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}

_GAP = re.compile(r"(?:\s+|//[^\n]*|#[^\n]*|/\*.*?\*/)*", re.DOTALL)
_STRING = re.compile(
    "|".join(
        [rf"{quote * 3}((?:[^\\]|\\.)*?){quote * 3}" for quote in "\"'"]
        + [rf"{opening}((?:[^{closing}\\]|\\.)*){closing}" for opening, closing in QUOTES.items()]
    ),
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPES = dict(zip("nrtbf\"'/\\", "\n\r\t\b\f\"'/\\", strict=True))
_NUMBER = re.compile(r"[-+]?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORD = re.compile(r"\w+")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_KEYWORD = re.compile(r"(\w+)[ \t]*[=:]")


class Literals:
    """A cursor over `text`."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def value(self, depth: int = 0) -> Json:
        if depth >= MAX_DEPTH:
            raise ValueError("nested too deeply")
        if self._skip("{"):
            return self._object(depth + 1)
        if self._skip("["):
            return self._array("]", depth + 1)
        if depth and self._skip("("):
            return self._array(")", depth + 1)
        if string := self._take(_STRING):
            text = _ESCAPE.sub(_unescape, string[string.lastindex or 0])
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # Joins pairs.
        if number := self._take(_NUMBER):
            if not number.lastindex:
                return int(number[0])
            if math.isfinite(float(number[0])):
                return float(number[0])
        elif (word := self._take(_WORD)) and word[0].lower() in _WORDS:
            return _WORDS[word[0].lower()]
        raise ValueError("no value")

    def arguments(self) -> tuple[list[Json], Object]:
        """Read all of the text as a call's arguments, as in `1, b="x"`."""
        positional: list[Json] = []
        named: Object = {}
        while self._take(_GAP) and self._at < len(self._text):
            if keyword := self._take(_KEYWORD):
                named[keyword[1]] = self.value(1)
            elif named:
                raise ValueError("no name")
            else:
                positional.append(self.value(1))
            end = self._at
            if not (self._skip(",") or self._at == len(self._text) or "\n" in self._text[end : self._at]):
                raise ValueError("no comma")
        return positional, named

    def _object(self, depth: int) -> Object:
        if self._skip("{"):  # Braces doubled, as in a prompt's template.
            inner = self._object(depth + 1) if depth < MAX_DEPTH else None
            if inner is None or not self._skip("}"):
                raise ValueError("no closing brace")
            return inner
        members: Object = {}
        while not self._skip("}"):
            key = word[0] if (word := self._take(_WORD)) else self.value(depth)
            if not (isinstance(key, str) and self._skip(":\uff1a")):
                raise ValueError("no key")
            members[key] = self.value(depth)
            self._separator("}")
        return members

    def _array(self, closing: str, depth: int) -> list[Json]:
        items: list[Json] = []
        while not self._skip(closing):
            items.append(self.value(depth))
            self._separator(closing)
        return items

    def _separator(self, closing: str) -> None:
        if not (self._skip(",\uff0c") or self._text.startswith(closing, self._at)):
            raise ValueError("no comma")

    def _skip(self, marks: str) -> bool:
        """Pass any space and comments, and then one of `marks` if it is next."""
        self._take(_GAP)
        found = self._text.startswith(tuple(marks), self._at)
        self._at += found
        return found

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) == 5 else _ESCAPES.get(code, escape[0])

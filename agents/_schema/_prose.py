"""Finding the JSON among a model's words, in one pass."""

import re
from collections.abc import Iterator

# Not every bracket opens JSON: "{name}" and "[see above]" do not.
_OPENING = re.compile(r"""\{\s*+(?:["'}]|\w++\s*+:)|\[\s*+(?:[][{"'\d-]|true|false|null)""")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{}]', re.DOTALL)


def bracketed(text: str) -> Iterator[tuple[int, int]]:
    """The start and the end of each outermost part of `text` that opens like an object or an array.

    It need not be valid JSON. One that never closes runs to the end of the text.
    """
    end = 0
    while opening := _OPENING.search(text, end):
        end = _end_of(text, opening.start())
        yield opening.start(), end


def _end_of(text: str, start: int) -> int:
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text, start):
        mark = text[token.start()]
        if mark in "[{":
            depth += 1
        elif mark in "]}":
            depth -= 1
        if depth == 0:
            return token.end()
    return len(text)

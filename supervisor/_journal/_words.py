"""Searching by words: what the words of a session and of a search are, and when they match.

Words are cut and folded here, so every kind of journal finds the same sessions. A database only indexes them.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...agents import ConfigError
from ...agents._base import is_array, is_object
from .._errors import JournalError
from .._record import Record, SessionInfo
from ._interface import Filter, Journal

MAX_SOUGHT = 32
MAX_BYTES = 800_000
"""Of one session's distinct words. PostgreSQL indexes a megabyte."""

_LONGEST_WORD = 64
_SHORTEST_STEM = 3
_PAGE = 200

_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)
_ACCENT = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u064b-\u065f]")
_VOWEL_SIGNS = "\u0900-\u0963\u0970-\u0dff"  # India's scripts have marks in their words, which `\w` lacks.
_WORD = rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[{_VOWEL_SIGNS}])+)"  # Too slow to compile on import.


class Sought(NamedTuple):
    word: str
    is_stem: bool
    """Whether it finds longer words too. A number does not: 17 is not 170."""


def sought_in(text: str) -> list[Sought]:
    """Raises `ConfigError` if there are too many."""
    words = list(dict.fromkeys(_words_in(text)))
    if len(words) > MAX_SOUGHT:
        raise ConfigError(f"a search may have {MAX_SOUGHT} words, and this has {len(words)}; keep the rarest")
    return [Sought(word, len(word) >= _SHORTEST_STEM and not any(map(str.isdigit, word))) for word in words]


def words_of(record: Record) -> list[str]:
    """Each once, in the order that they came. A text that a review has replaced counts in its new form."""
    words = dict.fromkeys(_words_in("\n".join(_texts_of(record))))
    room = MAX_BYTES
    return [word for word in words if (room := room - len(word.encode()) - 4) >= 0]


def has_all(words: Collection[str], sought: Sequence[Sought]) -> bool:
    return bool(sought) and all(
        any(word.startswith(each.word) for word in words) if each.is_stem else each.word in words
        for each in sought
    )


async def search_by_reading(
    journal: Journal, filter: Filter, *, after: str | None, limit: int, newest_first: bool
) -> list[SessionInfo]:
    """As `Journal.list`, for a journal that has no index of words."""
    text, others = filter.text or "", replace(filter, text=None)
    sought = sought_in(text)
    found: list[SessionInfo] = []
    while len(found) < limit:
        page = await journal.list(others, after=after, limit=_PAGE, newest_first=newest_first)
        if not page:
            break
        for info in page:
            try:
                stored = await journal.read(info.id)
            except JournalError:  # One that is damaged hides no other.
                stored = None
            if info.id.startswith(text) or (stored and has_all(words_of(stored.record), sought)):
                found.append(info)
        after = page[-1].id
    return found[:limit]


def _words_in(text: str) -> Iterator[str]:
    """In a script that has no spaces, each character is a word, and so is each pair."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))
    for unspaced, word in re.findall(_WORD, text.casefold()):
        if word:
            yield word[:_LONGEST_WORD]
        else:
            yield from unspaced
            yield from (unspaced[index : index + 2] for index in range(len(unspaced) - 1))


def _texts_of(record: Record) -> Iterator[str]:
    ended = record.run.ended
    yield from (record.id, ended.error or "" if ended else "", *_texts_in(record.metadata))
    results = [call.result for call in record.calls.values() if call.result]
    for message in (*record.conversation, *results, *(mailed.message for mailed in record.mail)):
        yield message.content
        yield from (file.name or "" for file in message.attachments)
        for call in message.tool_calls:
            yield from (call.name, call.unparsed or "", *_texts_in(dict(call.arguments)))


def _texts_in(value: Any) -> Iterator[str]:
    if is_object(value) or is_array(value):
        for item in value.values() if is_object(value) else value:
            yield from _texts_in(item)
    elif value is not None:
        yield str(value)

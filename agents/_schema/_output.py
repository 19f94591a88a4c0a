"""Typed answers: asking for one, and reading one.

A reply may wrap its answer in words. It may also hold a draft or an example, and no rule can tell
which value is meant. So a reply with rival values is refused, and the model is asked again.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, cast

from .._base import (
    ConfigError,
    InvalidValue,
    Json,
    Object,
    dumps,
    is_array,
    is_object,
    loads,
    loads_exactly,
    too_deep,
)
from ._documents import inline, shown
from ._prose import bracketed
from ._schema import schema_of
from ._signature import build
from ._validation import Validator

_FENCED = re.compile(r"```(?:json)?[ \t]*\n(.*)```", re.DOTALL | re.IGNORECASE)
_FOOTNOTE = re.compile(r"\[\d{1,3}\]")
_NOT_JSON: Any = object()
_RIVALS = "the reply holds more than one value that could be the answer"


class Output:
    """The shape of an agent's answer, given as a type or as a JSON Schema."""

    def __init__(self, kind: Any) -> None:
        self.type: Any = None if isinstance(kind, Mapping) else kind
        try:
            marked = schema_of(kind) if self.type else inline(cast("Object", kind))
            self._validator = Validator(marked)
        except ConfigError as error:
            raise ConfigError(f"output_type: {error}") from None
        self.schema: Object = shown(marked)
        self.instructions = (
            "Your final answer must be JSON that fits this schema, with no other text:\n"
            + dumps(self.schema).decode()
        )

    def read(self, text: str) -> Any:
        """The answer in `text`, as an instance of the type. Raises `InvalidValue`."""
        parse = loads_exactly if self._validator.has_decimals else loads
        value = _parsed(text, parse)
        if value is _NOT_JSON:
            text = _after_thinking(text)
            value = _parsed(self._only_answer(text), parse)
        if value is _NOT_JSON:
            value = text.strip()
        value = self._validator.check(value)
        return build(value, self.type, "answer") if self.type else value

    def _only_answer(self, text: str) -> str:
        """The part of a wordy reply that is its answer. Raises `InvalidValue` if that is in doubt."""
        if _parsed(text) is not _NOT_JSON:
            return text
        spans = [(start, end) for start, end in bracketed(text) if self._could_be_answer(text[start:end])]
        if not spans:
            return _fenced_scalar(text) or _longest_json(text)
        start, end = spans[-1]
        final = _parsed(text[start:end])
        if len(spans) > 1 and final is _NOT_JSON:
            raise InvalidValue(_RIVALS)
        if any(_parsed(text[begin:stop]) != final for begin, stop in spans[:-1]):
            raise InvalidValue(_RIVALS)
        if self._ends_in_scalar(text[end:]):
            raise InvalidValue(_RIVALS)
        return text[start:end]

    def _could_be_answer(self, part: str) -> bool:
        """Whether it has the answer's outward shape. A final value that misfits still outranks a draft."""
        if _FOOTNOTE.fullmatch(part) and not self._validator.accepts(_parsed(part, otherwise=part)):
            return False
        return self._validator.takes("object" if part[0] == "{" else "array")

    def _ends_in_scalar(self, words: str) -> bool:
        """Whether the words after a value end in another, as "On reflection: null" does."""
        last = words.rstrip("`*. \r\n").rsplit(maxsplit=1)[-1:]
        value = _parsed(last[0].lstrip("`*")) if last else _NOT_JSON
        return value is not _NOT_JSON and self._validator.accepts(value)


def find_json(text: str) -> Json:
    """The JSON in an answer that was once accepted, for a reader without its schema; else the text."""
    value = _parsed(text)
    if value is _NOT_JSON:
        text = text.rpartition("</think>")[2]
        parts = (text, _fenced(text)[0], _longest_json(text))
        value = next((each for each in map(_parsed, parts) if each is not _NOT_JSON), text.strip())
    return value


def _after_thinking(text: str) -> str:
    """Some servers leave a model's thinking in its text, drafts and all."""
    if not text.lstrip().startswith("<think>"):
        return text
    return text.partition("</think>")[2]


def _fenced(text: str) -> tuple[str, str]:
    """What is inside the text's code fence, and what follows it."""
    fence = _FENCED.match(text, max(text.find("```"), 0))
    return (fence[1], text[fence.end() :]) if fence else ("", "")


def _fenced_scalar(text: str) -> str:
    inside, after = _fenced(text)
    if after.strip() and _parsed(inside) is not _NOT_JSON and not inside.lstrip().startswith(("{", "[")):
        raise InvalidValue("words follow the value, so it may be a draft")
    return inside


def _longest_json(text: str) -> str:
    return max((text[start:end] for start, end in bracketed(text)), key=len, default="")


def _parsed(text: str, parse: Callable[[str], Json] = loads, otherwise: Json = _NOT_JSON) -> Json:
    try:
        value = parse(text)
    except ValueError:
        return otherwise
    if (is_object(value) or is_array(value)) and too_deep(value):
        raise InvalidValue("the JSON is nested too deeply")
    return value

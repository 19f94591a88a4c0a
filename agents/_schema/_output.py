"""Typed answers: asking for one, and reading one."""

import re
from collections.abc import Mapping
from typing import Any, cast

from .._base import ConfigError, InvalidValue, Json, Object, dumps, is_array, is_object, loads, too_deep
from ._schema import inline, schema_of
from ._signature import build
from ._validation import Validator

_FENCED = re.compile(r"```(?:json)?[ \t]*\n(.*)```", re.DOTALL | re.IGNORECASE)


class Output:
    """The shape of an agent's answer, given as a type or as a JSON Schema."""

    def __init__(self, kind: Any) -> None:
        self.type: Any = None if isinstance(kind, Mapping) else kind
        try:
            self.schema: Object = schema_of(kind) if self.type else inline(cast("Object", kind))
            self._validator = Validator(self.schema)
        except ConfigError as error:
            raise ConfigError(f"output_type: {error}") from None
        self.instructions = (
            "Your final answer must be JSON that fits this schema, with no other text:\n"
            + dumps(self.schema).decode()
        )

    def read(self, text: str) -> Any:
        """The answer in `text`, as an instance of the type. Raises `InvalidValue`."""
        value = self._validator.check(find_json(text))
        return build(value, self.type, "answer") if self.type else value


def find_json(text: str) -> Json:
    """The JSON in a reply, though it be fenced or have words around it; failing that, the text."""
    candidates = [text]
    if "```" in text and (fenced := _FENCED.match(text, text.index("```"))):
        candidates.append(fenced[1])
    spans = [(text.find(opening), text.rfind(closing)) for opening, closing in ("{}", "[]")]
    candidates += sorted((text[start : end + 1] for start, end in spans if 0 <= start < end), key=len)[::-1]
    for candidate in candidates:
        try:
            value = loads(candidate)
        except ValueError:
            continue
        if (is_object(value) or is_array(value)) and too_deep(value):
            raise InvalidValue("the JSON is nested too deeply")
        return value
    return text.strip()

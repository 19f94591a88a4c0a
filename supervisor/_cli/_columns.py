"""What a row's columns mean: which make the prompt, which is the id, and which are metadata."""

import hashlib
import re

import msgspec

from ...agents._base import ConfigError, Json, Object, clean, dumps, loads
from ._tables import column_name, no_such_column, tidy
from ._text import MAX_ROW, TOO_LARGE, BadLine

MAX_ID = 200

_PLACEHOLDER = re.compile(r'\{\{|\}\}|\{([^{}"]+)\}|[{}]')
_EXCEL_TEXT = re.compile(r'="(.*)"')


class Columns:
    """The meaning that `--prompt` and `--id-column` give to the columns."""

    def __init__(self, template: str | None, id_column: str | None) -> None:
        self._template = template
        self._id = column_name(id_column or "id")
        self._in_prompt = {"prompt"} if template is None else _placeholders(template)
        self.wanted = self._in_prompt | ({self._id} if id_column else set[str]())

    def split(self, line: int, cells: Object) -> tuple[str | None, str, Object]:
        """A row's own id if it has one, its prompt and its metadata."""
        keys: dict[str, str] = {}
        for key in cells:
            name = column_name(key)
            if name in keys and (name in self.wanted or name == self._id):
                raise BadLine(line, f"both {keys[name]!r} and {key!r} could be meant; rename one")
            keys[name] = key
        if missing := self.wanted - keys.keys():
            raise BadLine(line, no_such_column(min(missing), keys))
        prompt = self._prompt(line, {name: cells[keys[name]] for name in self._in_prompt})
        own_id = self._own_id(line, cells[keys[self._id]] if self._id in keys else None)
        taken = (keys.get(self._id), keys["prompt"] if self._template is None else None)
        return own_id, prompt, {key: value for key, value in cells.items() if key not in taken}

    def _prompt(self, line: int, values: Object) -> str:
        texts = {name: _as_text(value) for name, value in values.items()}
        if not any(map(tidy, texts.values())):
            empty = " and ".join(map(repr, sorted(texts)))
            raise BadLine(line, f"the prompt is empty (nothing in {empty}); fill it in, or delete the row")
        if self._template is None:
            if isinstance(values["prompt"], (dict, list)):
                raise BadLine(line, 'the prompt is not text; to send it as JSON, use --prompt "{prompt}"')
            return clean(texts["prompt"])
        prompt = _PLACEHOLDER.sub(lambda m: texts[column_name(m[1])] if m[1] else m[0][0], self._template)
        if len(prompt) > MAX_ROW:
            raise BadLine(line, TOO_LARGE)
        return clean(prompt)

    def _own_id(self, line: int, value: Json) -> str | None:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        text = tidy(_as_text(value))
        text = quoted[1] if (quoted := _EXCEL_TEXT.fullmatch(text)) else text
        if not text and self._id in self.wanted:
            raise BadLine(line, f"the id in {self._id!r} is empty; fill it in, or delete the row")
        printable = text.replace("\xa0", " ").replace("\u3000", " ").isprintable()
        if isinstance(value, (bool, dict, list)) or len(text) > MAX_ID or not printable:
            rule = f"a number or one line of at most {MAX_ID} printable characters"
            raise BadLine(line, f"the id {text[:40]!r} is not {rule}; change it, or name another --id-column")
        return text or None


def fingerprint(cells: Object) -> str:
    """A name for a row's content. Empty cells, and the order and case of the columns, do not count."""
    filled = {column_name(key): value for key, value in cells.items() if value not in ("", None)}
    canonical = msgspec.json.encode(loads(dumps(filled)), order="sorted")
    return "row-" + hashlib.sha256(canonical).hexdigest()[:16]


def _placeholders(template: str) -> set[str]:
    marks = list(_PLACEHOLDER.finditer(template))
    if any(mark[0] in ("{", "}") or (mark[1] or "").isspace() for mark in marks):
        raise ConfigError("--prompt has a brace that names no column; write {{ and }} for plain braces")
    if not (names := {column_name(mark[1]) for mark in marks if mark[1]}):
        raise ConfigError('--prompt names no column; put one in braces, as in "Summarise: {prompt}"')
    return names


def _as_text(value: Json) -> str:
    return "" if value is None else value if isinstance(value, str) else dumps(value).decode()

"""A prompt with `{columns}` in it. It is filled in once, so a cell's own braces are only text."""

import re
from collections.abc import Mapping

from ...agents import ConfigError
from ._cells import column_name

_MARK = re.compile(r'\{\{|\}\}|\{([^{}"]+)\}|[{}]')


class Template:
    """Raises `ConfigError` for a brace that is neither doubled nor around a name."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.names = set[str]()
        for mark in _MARK.finditer(text):
            if mark[0] in ("{", "}") or (mark[1] or "").isspace():
                near = text[max(0, mark.start() - 15) : mark.end() + 15]
                raise ConfigError(
                    f"the prompt has a brace that names no column, near {near!r}; "
                    "write {{ and }} for plain braces"
                )
            if mark[1]:
                self.names.add(column_name(mark[1]))

    def fill(self, texts: Mapping[str, str]) -> str:
        def replacement(mark: re.Match[str]) -> str:
            return texts[column_name(mark[1])] if mark[1] else mark[0][0]

        return _MARK.sub(replacement, self._text)

"""Picking rows by their cells: `lang=fr`, `status!=closed`."""

import re
from collections.abc import Sequence

from ....agents import ConfigError
from ....agents._base import Object
from ..._rows import BadRow, as_text, column_name, value_at

_CONDITION = re.compile(r"(.+?)(!=|==?)(.*)", re.DOTALL)
_EXAMPLES = 8


class Where:
    """A row must meet every column's conditions. Several `=` on one column are alternatives.

    Values are compared as text, in any letter case. A row that lacks the column has an empty cell.
    """

    def __init__(self, conditions: Sequence[str]) -> None:
        self._conditions = conditions
        self._allowed: dict[str, set[str]] = {}
        self._barred: dict[str, set[str]] = {}
        for condition in conditions:
            parts = _CONDITION.fullmatch(condition)
            if parts is None:
                raise ConfigError(f"write --where as COLUMN=VALUE or COLUMN!=VALUE, not {condition!r}")
            values = self._barred if parts[2] == "!=" else self._allowed
            values.setdefault(column_name(parts[1]), set()).add(column_name(parts[3]))
        self._seen: dict[str, dict[str, None]] = {name: {} for name in self._allowed | self._barred}
        self._why_unseen: dict[str, str] = {}
        self._has_matched = not conditions

    def holds_for(self, cells: Object) -> bool:
        holds = True
        for name in self._seen:
            value = self._value(cells, name)
            if value not in self._allowed.get(name, {value}) or value in self._barred.get(name, ()):
                holds = False
        self._has_matched |= holds
        return holds

    def check_matched(self, source: str) -> None:
        """After the last row, raise `ConfigError` for a misspelt column, or if no row was picked."""
        for name, values in self._seen.items():
            if not values:
                raise ConfigError(f"--where cannot be used on {source}: {self._why_unseen[name]}")
        if not self._has_matched:
            found = "; ".join(f"{name!r} has {list(values)}" for name, values in self._seen.items())
            raise ConfigError(
                f"no row of {source} has {' and '.join(self._conditions)}. For a start, {found}"
            )

    def _value(self, cells: Object, name: str) -> str:
        try:
            value = column_name(as_text(value_at(cells, name)))
        except BadRow as problem:
            self._why_unseen[name] = str(problem)
            return ""
        if len(self._seen[name]) < _EXAMPLES:
            self._seen[name][value[:40]] = None
        return value

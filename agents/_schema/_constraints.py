"""Constraints such as `gt` and `max_length`: where each applies, what it demands, and its schema.

pydantic, msgspec and annotated-types give them the same names.
"""

import datetime
import math
import operator
import pathlib
import re
import uuid
from collections.abc import Callable, Sized
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from .._base import Object, plain
from ._validation import Validator

_NUMBERS = (int, float, Decimal)
_CLOCKS = (datetime.datetime, datetime.time)
_WRITTEN_AS_TEXT = (str, pathlib.Path, uuid.UUID, Decimal, datetime.date, datetime.time, datetime.timedelta)
_MAX_EXPONENT = 4000  # Exact arithmetic on 1e999999999 would never end.


class Constraint(NamedTuple):
    types: tuple[type, ...] | None
    """What it applies to. `None` stands for whatever its setting can be compared with."""
    holds: Callable[[Any, Any], bool]
    """Whether a value meets a setting."""
    demand: str


def _compare(relation: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def holds(value: Any, bound: Any) -> bool:
        if isinstance(value, _NUMBERS):  # As written: the float 0.1 is a little over Decimal("0.1").
            return relation(_as_written(value), _as_written(bound))
        return relation(value, bound)

    return holds


def _as_written(number: Any) -> Decimal:
    return Decimal(repr(number) if isinstance(number, float) else number)


def _is_multiple(value: Any, step: Any) -> bool:
    number = _as_written(value)
    return abs(number.adjusted()) < _MAX_EXPONENT and Fraction(number) % Fraction(_as_written(step)) == 0


def _length(value: Any) -> int:
    return len(value if isinstance(value, Sized) else plain(value))


def _matches(value: Any, pattern: Any) -> bool:
    if isinstance(pattern, re.Pattern):
        return pattern.search(plain(value)) is not None  # pyright: ignore[reportUnknownMemberType]
    return Validator({"pattern": pattern}).accepts(plain(value))  # As the schema reads it.


def _digits(value: Any) -> tuple[int, int]:
    """How many digits a number has before its point, and after it. Trailing zeros do not count."""
    _, digits, exponent = _as_written(value).as_tuple()
    significant = "".join(map(str, digits)).rstrip("0")
    if not significant:
        return 0, 0
    places = -int(exponent) - (len(digits) - len(significant))
    return max(len(significant) - places, 0), max(places, 0)


def _has_zone(value: Any, zone: Any) -> bool:
    if zone in (True, False, ...):
        return (value.tzinfo is not None) == bool(zone)
    if isinstance(zone, str):
        import zoneinfo

        zone = zoneinfo.ZoneInfo(zone)
    return value.utcoffset() == value.replace(tzinfo=zone).utcoffset()


def _at_most(measure: Callable[[Any], int]) -> Callable[[Any, int], bool]:
    return lambda value, most: measure(value) <= most


def _is_long_enough(value: Any, least: int) -> bool:
    return _length(value) >= least


def _is_ascii(value: str, is_wanted: bool) -> bool:
    return value.isascii() or not is_wanted


CONSTRAINTS = {
    "gt": Constraint(None, _compare(operator.gt), "be greater than {}"),
    "ge": Constraint(None, _compare(operator.ge), "be at least {}"),
    "lt": Constraint(None, _compare(operator.lt), "be less than {}"),
    "le": Constraint(None, _compare(operator.le), "be at most {}"),
    "multiple_of": Constraint(_NUMBERS, _is_multiple, "be a multiple of {}"),
    "min_length": Constraint((Sized, *_WRITTEN_AS_TEXT), _is_long_enough, "have a length of at least {}"),
    "max_length": Constraint((Sized, *_WRITTEN_AS_TEXT), _at_most(_length), "have a length of at most {}"),
    "pattern": Constraint(_WRITTEN_AS_TEXT, _matches, "match {}"),
    "ascii_only": Constraint((str,), _is_ascii, "be ASCII"),
    "max_digits": Constraint(_NUMBERS, _at_most(lambda value: sum(_digits(value))), "have at most {} digits"),
    "whole_digits": Constraint(
        _NUMBERS, _at_most(lambda value: _digits(value)[0]), "have at most {} digits before the point"
    ),
    "decimal_places": Constraint(
        _NUMBERS, _at_most(lambda value: _digits(value)[1]), "have at most {} decimal places"
    ),
    "tz": Constraint(_CLOCKS, _has_zone, "have a time zone as tz={} demands"),
}

_NUMBER_KEYWORDS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
}
_LENGTH_KEYWORDS = {"string": "Length", "array": "Items", "object": "Properties"}


def applies(name: str, setting: Any, cls: type) -> bool:
    """Whether a constraint says anything about instances of `cls`."""
    types = CONSTRAINTS[name].types
    if types is not None:
        return issubclass(cls, types)
    if isinstance(setting, _NUMBERS):
        return issubclass(cls, _NUMBERS)
    if issubclass(cls, datetime.datetime) != isinstance(setting, datetime.datetime):
        return False  # A datetime is a date, yet the two cannot be compared.
    return issubclass(cls, type(setting))


def keywords(name: str, setting: Any, json_types: list[str]) -> Object:
    """A constraint in JSON Schema's words, for a value of those JSON types. Some have none."""
    if name in _NUMBER_KEYWORDS and isinstance(setting, _NUMBERS):
        number = float(setting) if isinstance(setting, Decimal) else setting
        is_exact = isinstance(number, int) or (
            math.isfinite(number) and _as_written(number) == _as_written(setting)
        )
        return {_NUMBER_KEYWORDS[name]: number} if is_exact else {}
    if name in ("min_length", "max_length"):
        units = [unit for kind, unit in _LENGTH_KEYWORDS.items() if kind in json_types]
        return {f"{name[:3]}{unit}": setting for unit in units}
    if name == "pattern" and isinstance(setting, str):
        return {"pattern": setting}
    return {}

"""Checks on the options that users set, with errors that say what to change."""

from collections.abc import Callable, Iterable
from typing import Any

from ._errors import ConfigError


def check_number(name: str, value: object, *, whole: bool = False, zero: bool = False) -> None:
    """Refuse anything but a number above zero (or from zero, with `zero`)."""
    kinds = int if whole else (int, float)
    if isinstance(value, bool) or not isinstance(value, kinds) or not (value >= 0 if zero else value > 0):
        wanted = f"a {'whole ' * whole}number {'of 0 or more' if zero else 'above 0'}"
        raise ConfigError(f"{name} must be {wanted}, not {value!r}")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        wanted = (
            "True or False"
            if kind is bool
            else f"{'an' if kind.__name__[0] in 'AEIOUaeiou' else 'a'} {kind.__name__}"
        )
        raise ConfigError(f"{name} must be {wanted}, not {type(value).__name__}")


def number(
    *, whole: bool = False, zero: bool = False, optional: bool = True
) -> Callable[[Any, Any, Any], None]:
    """`check_number` as an attrs validator."""

    def validate(_instance: Any, attribute: Any, value: Any) -> None:
        if value is not None or not optional:
            check_number(attribute.name, value, whole=whole, zero=zero)

    return validate


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest known one, or else all of them."""
    import difflib

    names = sorted(known)
    close = difflib.get_close_matches(word, names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from: {', '.join(names) or '(none)'}"

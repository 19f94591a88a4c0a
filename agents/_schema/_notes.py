"""The notes in an `Annotated`: descriptions, constraints and validators.

Invariant: a note that is a check is enforced on the built value, or refused when the tool is made. The
schema repeats what it can, so that the model knows beforehand.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, cast, get_args, get_origin

from .._base import ConfigError, InvalidValue, Object
from ._constraints import CONSTRAINTS, applies, keywords
from ._documents import RAW
from ._hints import is_union, unwrapped

Reader = Callable[[Any], Any]

_TEXT_CHANGES = {"strip_whitespace": str.strip, "to_lower": str.lower, "to_upper": str.upper}
_VALIDATORS = ("BeforeValidator", "AfterValidator", "WrapValidator", "PlainValidator")
_READS_RAW = ("strict", "BeforeValidator", "WrapValidator", "PlainValidator", *_TEXT_CHANGES)
# The notes of pydantic and annotated-types that demand nothing beyond the type. JSON has no inf or nan.
_NO_CHECK = re.compile(
    r"\w+Serializer|SerializeAsAny|\w+JsonSchema|Examples|Discriminator|Tag|SkipValidation|FailFast"
    r"|AllowInfNan|Json|Unit|Doc(Info)?|_PydanticGeneralMetadata|Strict"
)


class Check(NamedTuple):
    """A key of `CONSTRAINTS`, one of `_READS_RAW` or `_VALIDATORS`, `predicate` or `pydantic`."""

    name: str
    setting: Any


def annotate(schema: Object, kind: Any, notes: list[Any]) -> None:
    """Add what the notes say to the schema of `kind`. Raises `ConfigError` if one cannot be enforced."""
    for note in notes:
        description = note if isinstance(note, str) else getattr(note, "description", None)
        if description:
            schema["description"] = description
    checks = checks_in(notes)
    has_changed = False  # After a validator, the value may be anything.
    for name, setting in checks:
        if name in _READS_RAW or (has_changed and name in CONSTRAINTS):
            schema[RAW] = True
        if name in CONSTRAINTS:
            if not has_changed:
                _require_use(name, setting, kind)
            schema |= keywords(name, setting, _json_types(schema))
        has_changed = has_changed or name in _VALIDATORS
    enforcing(checks, kind, lambda value: value)  # So that pydantic refuses now what it cannot do.


def checks_in(notes: Iterable[Any]) -> list[Check]:
    """The checks among some notes, in the order in which they apply."""
    return [check for note in notes for check in _checks_of(note)]


def _checks_of(note: Any) -> Iterator[Check]:
    is_class = inspect.isclass(cast("object", note))
    name: str = note.__name__ if is_class else type(note).__name__
    families = {base.__name__ for base in type(note).__mro__}
    needs_pydantic = hasattr(note, "__get_pydantic_core_schema__") and not _NO_CHECK.fullmatch(name)
    if is_class and needs_pydantic and note.__module__.startswith("pydantic."):
        yield Check("pydantic", note)  # As in Annotated[datetime, AwareDatetime].
    if is_class or isinstance(note, str):
        return
    if isinstance(note, (re.Pattern, range)):
        raise _unenforceable(note)
    if "FieldInfo" in families:
        if not hasattr(note, "metadata"):
            raise ConfigError("pydantic 1's Field cannot be enforced; use pydantic 2's")
        yield from checks_in(note.metadata)
    elif validators := families.intersection(_VALIDATORS):
        yield Check(validators.pop(), note)
    elif "Predicate" in families:
        yield Check("predicate", note.func)
    elif settings := list(_settings_of(note)):
        yield from settings
        if needs_pydantic:  # It may demand more, as `UrlConstraints` does.
            yield Check("pydantic", note)
    elif hasattr(note, "__is_annotated_types_grouped_metadata__"):
        yield from checks_in(note)
    elif _NO_CHECK.fullmatch(name):
        return
    elif needs_pydantic:
        yield Check("pydantic", note)
    elif callable(note) or "BaseMetadata" in families:
        raise _unenforceable(note)


def _unenforceable(note: Any) -> ConfigError:
    return ConfigError(
        f"the check {note!r} cannot be enforced; "
        "write it as annotated_types.Predicate(function) or pydantic.AfterValidator(function)"
    )


def _settings_of(note: Any) -> Iterator[Check]:
    for name in (*_TEXT_CHANGES, "strict"):
        if getattr(note, name, None) is True:
            yield Check(name, True)
    if type(note).__name__ == "Timezone" and note.tz is None:
        yield Check("tz", False)
    for name in CONSTRAINTS:
        setting = getattr(note, name, None)
        if setting is not None:
            yield Check(name, setting)
    if None not in (getattr(note, "max_digits", None), getattr(note, "decimal_places", None)):
        yield Check("whole_digits", note.max_digits - note.decimal_places)


def _require_use(name: str, setting: Any, kind: Any) -> None:
    classes = _classes_of(kind)
    if object not in classes and not any(applies(name, setting, cls) for cls in classes):
        raise ConfigError(
            f"{name}={setting!r} cannot be enforced on {getattr(kind, '__name__', kind)}; "
            "put it on the type that it is meant for, or remove it"
        )


def _classes_of(hint: Any) -> list[type]:
    """What a value of this type may be an instance of."""
    kind = unwrapped(hint)
    if is_union(kind):
        return [cls for member in get_args(kind) for cls in _classes_of(member)]
    if get_origin(kind) is Literal:
        return [type(value) for value in get_args(kind)]  # pyright: ignore[reportUnknownVariableType]
    return [object if kind is Any else get_origin(kind) or kind]


def _json_types(schema: Object) -> list[str]:
    if "anyOf" in schema:
        return [kind for option in schema["anyOf"] for kind in _json_types(option)]
    kinds = schema.get("type", ["string", "array", "object"])
    return [kinds] if isinstance(kinds, str) else kinds


def enforcing(checks: Iterable[Check], kind: Any, read: Reader) -> Reader:
    """`read`, which makes a `kind` from JSON, with each check wrapped round it in turn."""
    for name, setting in checks:
        if name in _VALIDATORS:
            from . import _pydantic

            read = _pydantic.around(setting, read)
        elif name != "strict":  # That one is for `read` itself, which then coerces nothing.
            read = _then(read, _step(name, setting, kind))
    return read


def _then(first: Reader, second: Reader) -> Reader:
    return lambda value: second(first(value))


def _step(name: str, setting: Any, kind: Any) -> Reader:
    """One check, as a function that returns the value or raises."""
    if name == "pydantic":
        from . import _pydantic

        return _pydantic.after(kind, setting)
    if name in _TEXT_CHANGES:
        return lambda value: _TEXT_CHANGES[name](value) if isinstance(value, str) else value

    def predicate(value: Any) -> Any:
        if value is not None and not setting(value):
            raise InvalidValue(f"the value fails the check {getattr(setting, '__qualname__', setting)}")
        return value

    def constraint(value: Any) -> Any:
        rule = CONSTRAINTS[name]
        if applies(name, setting, value.__class__) and not rule.holds(value, setting):
            raise InvalidValue(f"{str(value)[:100]} must {rule.demand.format(setting)}")
        return value

    return predicate if name == "predicate" else constraint

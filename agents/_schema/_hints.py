"""Reading type hints: a class's fields, and what lies inside a hint's wrappers."""

import dataclasses
import enum
import inspect
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

import attrs

from .._base import ConfigError

NO_DEFAULT: Any = inspect.Parameter.empty


class Field(NamedTuple):
    """A parameter of a function, or a field of a class."""

    name: str
    type: Any
    required: bool
    default: Any = NO_DEFAULT
    description: str = ""
    converted_to: str | None = None
    """For an attrs field that has a converter, the attribute that holds what it gave."""


def fields_of(cls: Any) -> list[Field] | None:
    """The fields of an attrs class, a dataclass, a TypedDict or a NamedTuple; otherwise None."""
    if origin := get_origin(cls):
        bound = _bound_in(cls)
        fields = fields_of(origin)
        return fields and [field._replace(type=_substituted(field.type, bound)) for field in fields]
    if attrs.has(cls):
        hints = hints_of(cls)
        return [
            Field(
                name=f.alias,
                type=hints.get(f.name, f.type or Any),
                required=f.default is attrs.NOTHING,
                default=f.default,
                converted_to=f.name if f.converter else None,
            )
            for f in attrs.fields(cls)
            if f.init
        ]
    if dataclasses.is_dataclass(cls):
        hints = hints_of(cls)
        return [
            _dataclass_field(f, hints[f.name])
            for f in cls.__dataclass_fields__.values()  # With InitVars, unlike `dataclasses.fields`.
            if f.init and typing.ClassVar not in (hints[f.name], get_origin(hints[f.name]))
        ]
    if hasattr(cls, "__required_keys__"):
        # Under postponed annotations, `__required_keys__` cannot see Required and NotRequired.
        marks = {typing.Required: True, typing.NotRequired: False}
        return [
            Field(name, hint, marks.get(get_origin(hint), name in cls.__required_keys__))  # pyright: ignore
            for name, hint in hints_of(cls).items()
        ]
    if hasattr(cls, "_field_defaults"):
        hints = hints_of(cls)
        return [Field(name, hints.get(name, Any), name not in cls._field_defaults) for name in cls._fields]
    return None


def _dataclass_field(field: "dataclasses.Field[Any]", hint: Any) -> Field:
    if type(field.default).__name__ == "FieldInfo":  # Left out, the field would be this object.
        return Field(field.name, Annotated[hint, field.default], required=True)
    is_required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    return Field(field.name, hint, is_required, field.default)


def _bound_in(generic: Any) -> dict[Any, Any]:
    """What each type variable stands for in a hint such as `Page[Order]`."""
    variables = getattr(get_origin(generic), "__parameters__", ())
    return dict(zip(variables, get_args(generic), strict=False))


def _substituted(hint: Any, bound: Mapping[Any, Any]) -> Any:
    if get_origin(hint) and (variables := getattr(hint, "__parameters__", ())):
        return hint[tuple(bound.get(variable, Any) for variable in variables)]
    return bound.get(hint, Any) if isinstance(hint, typing.TypeVar) else hint


def hints_of(owner: Any) -> dict[str, Any]:
    """The resolved type hints of a function or a class."""
    try:
        own = {owner.__name__: owner} if isinstance(owner, type) else None
        hints = typing.get_type_hints(owner, localns=own, include_extras=True)
    except NameError as error:
        raise ConfigError(
            f"cannot resolve the type hints of {getattr(owner, '__name__', owner)}: {error}. "  # pyright: ignore
            "Define or import that name at the top level of its module"
        ) from None
    return _as_inherited(owner, hints) if isinstance(owner, type) else hints


def _as_inherited(cls: type, hints: dict[str, Any]) -> dict[str, Any]:
    """`hints`, with what the class gives its generic bases, as in `class Orders(Page[Order])`."""
    generic = {name for name, hint in hints.items() if _substituted(hint, {}) is not hint}
    if not generic:
        return hints
    for base in reversed(vars(cls).get("__orig_bases__", cls.__bases__)):
        origin = get_origin(base) or base
        inherited = hints_of(origin) if isinstance(origin, type) else {}
        hints |= {name: _substituted(inherited[name], _bound_in(base)) for name in generic & inherited.keys()}
    return hints


def unwrap(hint: Any) -> tuple[Any, list[Any]]:
    """The type inside `Annotated`, `Required`, `NotRequired`, `InitVar`, a NewType or an alias.

    With it come the notes of each `Annotated` on the way, innermost first.
    """
    notes: list[Any] = []
    while True:
        if get_origin(hint) is Annotated:
            own = [each.note if isinstance(each, _Held) else each for each in hint.__metadata__]
            notes = [*own, *notes]
            hint = get_args(hint)[0]
        elif get_origin(hint) in (typing.Required, typing.NotRequired):
            hint = get_args(hint)[0]
        elif type(hint).__name__ == "InitVar":
            hint = hint.type
        elif type(hint) is typing.TypeVar:
            return Any, notes
        elif hasattr(hint, "__supertype__"):
            hint = hint.__supertype__
        elif type(hint).__name__ == "TypeAliasType":
            hint = hint.__value__
        else:
            return type(None) if hint is None else hint, notes


def unwrapped(hint: Any) -> Any:
    return unwrap(hint)[0]


def is_union(kind: Any) -> bool:
    return get_origin(kind) in (Union, types.UnionType)


def is_pydantic(kind: Any) -> bool:
    """Whether pydantic validates a class: a model, one of its dataclasses, or a type such as `HttpUrl`."""
    if hasattr(kind, "model_json_schema") or hasattr(kind, "__pydantic_validator__"):
        return True
    if not hasattr(kind, "__get_pydantic_core_schema__") or get_origin(kind) is Annotated:
        return False
    return not isinstance(kind, enum.EnumMeta) and fields_of(kind) is None


def reads_other_values(kind: Any) -> bool:
    """Whether an enum has a `_missing_` of its user's, which may take values that are not its members'."""
    return kind._missing_.__module__ != "enum"


@attrs.frozen
class _Held:
    """A note that is hashed by its identity."""

    note: Any = attrs.field(eq=id)  # pyright: ignore[reportUnknownVariableType]


def hashable(hint: Any) -> Any:
    """The same hint, fit to be a cache's key even if one of its notes is not."""
    try:
        hash(hint)
    except TypeError:
        origin: Any = Union if is_union(hint) else get_origin(hint)
        if origin is Annotated:
            return origin[(hashable(get_args(hint)[0]), *map(_Held, hint.__metadata__))]
        return origin[tuple(map(hashable, get_args(hint)))]
    return hint

"""JSON Schemas from Python types, with references inlined where they can be."""

import collections.abc as abc
import dataclasses
import datetime
import decimal
import enum
import inspect
import pathlib
import types
import typing
import uuid
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import attrs

from .._base import ConfigError, Json, Object, digest, is_array, is_object, plain

NO_DEFAULT: Any = inspect.Parameter.empty

SCALARS: dict[Any, Object] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    type(None): {"type": "null"},
}
TEXTUAL: dict[Any, Object] = {
    datetime.datetime: {"type": "string", "description": "ISO 8601, as in 2030-01-31T09:30:00Z"},
    datetime.date: {"type": "string", "format": "date"},
    datetime.time: {"type": "string", "description": "ISO 8601, as in 09:30:00"},
    datetime.timedelta: {"type": "string", "format": "duration"},
    uuid.UUID: {"type": "string", "format": "uuid"},
    decimal.Decimal: {"type": ["number", "string"]},
    pathlib.Path: {"type": "string"},
}
_ARRAYS = (list, set, frozenset, abc.Sequence, abc.MutableSequence, abc.Set, abc.MutableSet)
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}

# Inlining can double a schema at each level, so it stops after this many references.
_MAX_INLINED = 500


class Field(NamedTuple):
    """A parameter of a function, or a field of a class."""

    name: str
    type: Any
    required: bool
    default: Any = NO_DEFAULT
    description: str = ""


def schema_of(kind: Any) -> Object:
    """The schema of one type. Raises `ConfigError` for a type that JSON cannot hold."""
    writer = _Writer()
    return writer.finish(writer.schema(kind))


def schema_of_fields(fields: Iterable[Field]) -> Object:
    """The schema of an object that has just these fields."""
    writer = _Writer()
    return writer.finish(writer.object(fields))


def fields_of(cls: Any) -> list[Field] | None:
    """The fields of an attrs class, a dataclass, a TypedDict or a NamedTuple; otherwise None."""
    if origin := get_origin(cls):
        bound = dict(zip(getattr(origin, "__parameters__", ()), get_args(cls), strict=False))
        fields = fields_of(origin)
        return fields and [field._replace(type=_substituted(field.type, bound)) for field in fields]
    if attrs.has(cls):
        hints = hints_of(cls)
        return [
            Field(f.alias, hints.get(f.name, f.type or Any), f.default is attrs.NOTHING, f.default)
            for f in attrs.fields(cls)
            if f.init
        ]
    if dataclasses.is_dataclass(cls):
        hints, missing = hints_of(cls), dataclasses.MISSING
        return [
            Field(f.name, hints[f.name], f.default is missing and f.default_factory is missing, f.default)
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
        return [Field(name, hint, name not in cls._field_defaults) for name, hint in hints_of(cls).items()]
    return None


def _substituted(hint: Any, bound: Mapping[Any, Any]) -> Any:
    if get_origin(hint) and (variables := getattr(hint, "__parameters__", ())):
        return hint[tuple(bound.get(variable, Any) for variable in variables)]
    return bound.get(hint, Any) if isinstance(hint, typing.TypeVar) else hint


def hints_of(owner: Any) -> dict[str, Any]:
    """The resolved type hints of a function or a class."""
    try:
        own = {owner.__name__: owner} if isinstance(owner, type) else None
        return typing.get_type_hints(owner, localns=own, include_extras=True)
    except NameError as error:
        raise ConfigError(
            f"cannot resolve the type hints of {getattr(owner, '__name__', owner)}: {error}. "  # pyright: ignore
            "Define or import that name at the top level of its module"
        ) from None


def unwrapped(kind: Any) -> Any:
    """The type inside `Annotated`, `Required`, `NotRequired`, `InitVar`, a NewType or an alias."""
    while True:
        if get_origin(kind) in (Annotated, typing.Required, typing.NotRequired):
            kind = get_args(kind)[0]
        elif type(kind).__name__ == "InitVar":
            kind = kind.type
        elif type(kind) is typing.TypeVar:
            return Any
        elif hasattr(kind, "__supertype__"):
            kind = kind.__supertype__
        elif type(kind).__name__ == "TypeAliasType":
            kind = kind.__value__
        else:
            return type(None) if kind is None else kind


def is_union(kind: Any) -> bool:
    return get_origin(kind) in (Union, types.UnionType)


class _Writer:
    def __init__(self) -> None:
        self._names: dict[Any, str] = {}
        self._definitions: Object = {}

    def finish(self, schema: Object) -> Object:
        return inline({**schema, "$defs": self._definitions})

    def object(self, fields: Iterable[Field]) -> Object:
        properties: Object = {}
        required: list[str] = []
        for field in fields:
            try:
                schema = self.schema(field.type)
            except ConfigError as error:
                raise ConfigError(f"{field.name}: {error}") from None
            if field.description:
                schema["description"] = field.description
            if field.required:
                required.append(field.name)
            else:
                schema |= _default(field.default)
            properties[field.name] = schema
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }

    def schema(self, hint: Any) -> Object:
        if get_origin(hint) in (typing.Required, typing.NotRequired):
            hint = get_args(hint)[0]
        schema = self._bare(unwrapped(hint))
        for note in getattr(hint, "__metadata__", ()):
            _annotate(schema, note)
        return schema

    def _bare(self, kind: Any) -> Object:
        origin, arguments = get_origin(kind) or kind, get_args(kind)
        if type(kind) in (list, dict, set):
            raise ConfigError(f"{kind!r} is not a type; for a list of int, write list[int]")
        if kind in (Any, object):
            return {}
        if origin is Literal:
            return _choice(arguments)
        if is_union(kind):
            return {"anyOf": [self.schema(member) for member in arguments]}
        if known := SCALARS.get(kind) or TEXTUAL.get(kind):
            return dict(known)
        if origin is tuple and arguments and arguments[-1] is not ...:
            items, size = [self.schema(item) for item in arguments], len(arguments)
            return {"type": "array", "prefixItems": items, "items": {}, "minItems": size, "maxItems": size}
        if origin is tuple or origin in _ARRAYS:
            return {"type": "array", "items": self.schema(arguments[0]) if arguments else {}}
        if origin in (dict, abc.Mapping, abc.MutableMapping):
            return {
                "type": "object",
                "additionalProperties": self.schema(arguments[1]) if arguments else True,
            }
        if isinstance(kind, enum.EnumMeta):
            return _choice(list[Any](kind))
        return self._reference(kind)

    def _reference(self, cls: Any) -> Object:
        if cls not in self._names:
            name = self._names[cls] = f"{getattr(cls, '__name__', 'Type')}{len(self._names) or ''}"
            if hasattr(cls, "model_json_schema"):
                schema = cls.model_json_schema(ref_template=f"#/$defs/{name}.{{model}}")
                self._definitions |= {
                    f"{name}.{key}": value for key, value in schema.pop("$defs", {}).items()
                }
                self._definitions[name] = schema
            elif (fields := fields_of(cls)) is not None:
                self._definitions[name] = self.object(fields)
            else:
                raise ConfigError(
                    f"JSON cannot hold a {getattr(cls, '__name__', cls)}. Use str, int, float, bool, a list, "
                    "a dict, Literal, an Enum, a date, or an attrs, dataclass, TypedDict or pydantic class"
                )
        return {"$ref": f"#/$defs/{self._names[cls]}"}


def _choice(members: Iterable[Any]) -> Object:
    values = [plain(member) for member in members]
    kinds = {type(value) for value in values}  # pyright: ignore[reportUnknownVariableType]
    return {**(SCALARS.get(kinds.pop(), {}) if len(kinds) == 1 else {}), "enum": values}  # pyright: ignore


def _default(value: Any) -> Object:
    if value is NO_DEFAULT or value is dataclasses.MISSING or hasattr(value, "takes_self"):
        return {}
    try:
        if isinstance(value, abc.Set):  # A set's order differs from one process to the next.
            return {"default": sorted(plain(value), key=repr)}  # pyright: ignore[reportUnknownArgumentType]
        return {"default": plain(value)}
    except TypeError:
        return {}


def _annotate(schema: Object, note: Any) -> None:
    """Take a description, or bounds as pydantic, msgspec and annotated-types write them."""
    if description := note if isinstance(note, str) else getattr(note, "description", None):
        schema["description"] = description
    is_list = any(option.get("type") == "array" for option in schema.get("anyOf", [schema]))
    size = "Items" if is_list else "Length"
    names = {**_BOUNDS, "min_length": f"min{size}", "max_length": f"max{size}", "pattern": "pattern"}
    for attribute, keyword in names.items():
        if isinstance(bound := getattr(note, attribute, None), (int, float, str)):
            schema[keyword] = bound
    for inner in getattr(note, "metadata", None) or ():
        _annotate(schema, inner)


_ONE_SCHEMA = ("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")


_PROSE = ("description", "title", "examples", "$comment")


def signature_of_schema(parameters: Mapping[str, Any]) -> str:
    """A short, stable hash of a schema. Its prose and the order of its keys do not count."""
    return digest(_without_prose(plain(parameters)))


def _without_prose(schema: Json) -> Json:
    if type(schema) in (list, tuple):
        return [_without_prose(member) for member in schema]
    if not is_object(schema):
        return schema
    kept: Object = {}
    for key, value in schema.items():
        if key in _ONE_SCHEMA or key in _SCHEMA_LISTS:
            kept[key] = _without_prose(value)
        elif key in (*_SCHEMA_MAPS, "$defs", "definitions") and is_object(value):
            kept[key] = {name: _without_prose(member) for name, member in value.items()}
        elif key in ("required", "enum"):
            kept[key] = sorted(value, key=repr)
        elif key not in _PROSE:
            kept[key] = value
    return kept


def inline(root: Mapping[str, Any]) -> Object:
    """Replace references by their definitions, since some servers drop them. Recursive ones stay."""
    definitions: Object = {
        f"#/{place}/{name}": schema
        for place in ("$defs", "definitions")
        for name, schema in root.get(place, {}).items()
    }
    budget, dangling = _MAX_INLINED, False

    def walk(schema: Json, inside: tuple[str, ...]) -> Json:
        nonlocal budget, dangling
        if not is_object(schema):
            return schema
        if (target := schema.get("$ref")) in definitions and is_object(definitions[target]):
            if target not in inside and budget > 0 and len(inside) < 32:
                budget -= 1
                beside = {key: value for key, value in schema.items() if key != "$ref"}
                return walk(definitions[target] | beside, (*inside, target))
            dangling = True
        elif target is not None:
            dangling = True
        result: Object = dict(schema)
        for key, value in schema.items():
            if key in _ONE_SCHEMA:
                result[key] = walk(value, inside)
            elif key in _SCHEMA_LISTS and is_array(value):
                result[key] = [walk(member, inside) for member in value]
            elif key in _SCHEMA_MAPS and is_object(value):
                result[key] = {name: walk(member, inside) for name, member in value.items()}
        return result

    result: Object = walk(dict(root), ())
    if not dangling:
        result.pop("$defs", None)
        result.pop("definitions", None)
    return result

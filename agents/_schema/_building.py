"""Python objects from JSON that has passed its schema, with the checks that no schema can make.

A value that the schema marks as `RAW` has not been checked, so whatever reads one here checks it.
Imported only for types beyond str, int, float and bool, since cattrs is slow to load.
"""

import datetime
import decimal
import functools
import pathlib
from collections.abc import Callable
from typing import Any, get_args, get_origin

import attrs
import cattrs
import msgspec

from .._base import InvalidValue, Json, Object, describe, dumps, plain
from ._hints import Field, fields_of, hashable, is_pydantic, is_union, unwrap, unwrapped
from ._notes import checks_in, enforcing
from ._schema import MAPPINGS, TEXTUAL, schema_of
from ._validation import Validator

_Hook = Callable[[Json, Any], Any]


def build(value: Json, kind: Any, path: str) -> Any:
    """`value` as a `kind`. Raises `InvalidValue` if the type's own checks refuse it."""
    try:
        return _structure(value, kind)
    except Exception as error:
        problems = cattrs.transform_error(error, path, lambda cause, _: _reason(cause))
        raise InvalidValue("; ".join(problems[:8]).replace(" @ ", " at ")) from error


def _reason(error: BaseException) -> str:
    if type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
        return "; ".join(map(_pydantic_problem, error.errors()[:8]))  # pyright: ignore
    # attrs' validators add the attribute and the value to their message, as further arguments.
    return error.args[0] if len(error.args) > 1 and isinstance(error.args[0], str) else describe(error)


def _pydantic_problem(problem: Object) -> str:
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {problem['msg']}" if place else problem["msg"]


@functools.cache
def _converter() -> cattrs.Converter:
    """Of the hooks that apply to a type, the last one registered is used."""
    converter = cattrs.Converter()
    converter.register_structure_hook_factory(is_union, _for_union)
    converter.register_structure_hook_factory(_has_keys_to_parse, _for_mapping)
    converter.register_structure_hook(int, _from_number)
    converter.register_structure_hook_factory(lambda kind: bool(fields_of(kind)), _for_class)
    converter.register_structure_hook_factory(is_pydantic, _for_pydantic)
    converter.register_structure_hook_func(lambda kind: kind in (object, type(None)), lambda value, _: value)
    converter.register_structure_hook_factory(lambda hint: unwrapped(hint) is not hint, _for_wrapped)
    for textual in TEXTUAL.keys() - {pathlib.Path}:
        converter.register_structure_hook(textual, _from_text)
    return converter


def _structure(value: Json, kind: Any) -> Any:
    return _converter().structure(value, hashable(kind))


def _for_union(union: Any) -> _Hook:
    members = [(member, Validator(schema_of(member))) for member in get_args(union)]

    def structure(value: Json, _: Any) -> Any:
        fitting = [member for member, validator in members if validator.accepts(value)]
        # A member of the value's own type goes first: 3 stays an int in `float | int`.
        fitting.sort(key=lambda member: member is not type(value) or member is str)
        for member in fitting[:-1]:
            try:
                return _structure(value, member)
            except Exception:
                continue
        return _structure(value, fitting[-1])

    return structure


def _for_wrapped(hint: Any) -> _Hook:
    kind, notes = unwrap(hint)
    checks = checks_in(notes)
    if not checks:
        return lambda value, _: _structure(value, kind)
    validator = Validator(schema_of(kind))
    is_strict = any(check.name == "strict" for check in checks)

    def read(value: Any) -> Any:
        if type(value) is kind and kind not in (list, dict):  # A validator may have built it already.
            return value
        checked = validator.check(plain(value))
        if is_strict and (not validator.accepts(plain(value)) or (kind is int and type(value) is float)):
            raise InvalidValue(f"{dumps(value).decode()[:100]} must be sent as just the type in the schema")
        return _structure(checked, kind)

    enforce = enforcing(checks, kind, read)
    return lambda value, _: enforce(value)


def _for_class(cls: Any) -> _Hook:
    fields = {field.name: field for field in fields_of(cls) or ()}
    validators = {name: Validator(schema_of(f.type)) for name, f in fields.items() if f.converted_to}
    make = get_origin(cls) or cls

    def structure(value: Object, _: Any) -> Any:
        keywords: Object = {}
        misfits: dict[str, str] = {}  # These go to their converters as they came.
        for name, item in value.items():
            field = fields[name]
            try:
                checked = validators[name].check(item) if field.converted_to else item
            except InvalidValue as misfit:
                if item is not None or field.required:  # Models send null for a field that they leave out.
                    keywords[name] = item
                    misfits[name] = f"{name}: {misfit}"
                continue
            keywords[name] = _in_field(cls, field, functools.partial(_structure, checked, field.type))
            if field.converted_to and _wants_json(make, field, keywords[name], checked):
                keywords[name] = checked
        try:
            instance = make(**keywords)
        except Exception as error:
            if not misfits:
                raise
            raise InvalidValue("; ".join([*misfits.values(), _reason(error)])) from error
        for field in map(fields.__getitem__, misfits):
            converted = getattr(instance, field.converted_to or field.name)
            _in_field(cls, field, functools.partial(_confirm, converted, field, validators[field.name]))
        return instance

    return structure


def _wants_json(cls: Any, field: Field, built: Any, value: Json) -> bool:
    """Whether a converter does the building itself, as `date.fromisoformat` does. Only a trial can tell."""
    attribute: Any = attrs.fields_dict(cls)[field.converted_to or field.name]
    converter = attribute.converter
    if built == value or isinstance(converter, attrs.Converter) or not callable(converter):
        return False
    try:
        converter(built)
    except (TypeError, AttributeError):
        return True
    return False


def _confirm(converted: Any, field: Field, validator: Validator) -> None:
    """A converter that was given a value which misfits its field must have made one that fits."""
    value = plain(converted)
    if validator.check(value) != value:
        raise InvalidValue(f"{dumps(value).decode()[:100]} is not of the type in the schema")
    _structure(value, field.type)


def _in_field(cls: Any, field: Field, work: Callable[[], Any]) -> Any:
    """Do `work`, and give its error the field's path."""
    try:
        return work()
    except Exception as error:
        error.add_note(cattrs.AttributeValidationNote(field.name, field.name, field.type))
        raise cattrs.ClassValidationError(field.name, [error], cls) from None  # pyright: ignore[reportCallIssue]


def _for_pydantic(cls: Any) -> _Hook:
    from ._pydantic import from_json

    return lambda value, _: from_json(value, cls)


def _has_keys_to_parse(kind: Any) -> bool:
    """Whether it is a mapping whose keys are not text, though JSON writes them so."""
    if get_origin(kind) not in MAPPINGS or not get_args(kind):
        return False
    return not Validator(schema_of(unwrapped(get_args(kind)[0]))).takes("string")


def _for_mapping(kind: Any) -> _Hook:
    key_type, item_type = get_args(kind)
    keys = Validator(schema_of(key_type))

    def structure(value: Object, _: Any) -> Any:
        built: dict[Any, Any] = {}
        for key, item in value.items():
            try:
                built[_structure(keys.check(key), key_type)] = _structure(item, item_type)
            except Exception as error:
                error.add_note(cattrs.IterableValidationNote(key, key, item_type))
                raise cattrs.IterableValidationError(key, [error], kind) from None  # pyright: ignore[reportCallIssue]
        return built

    return structure


def _from_number(value: Json, kind: Any) -> int:
    if isinstance(value, float) and abs(value) >= 2**53:
        raise InvalidValue(f"{value!r} may have lost digits; write it with no point and no exponent")
    return kind(value)


def _from_text(value: Json, kind: Any) -> Any:
    if kind in (datetime.datetime, datetime.time):  # Models leave out the seconds, which msgspec refuses.
        return kind.fromisoformat(value)
    built = msgspec.convert(value, kind)
    if kind is decimal.Decimal and not built.is_finite():
        raise ValueError(f"{value} is not a finite number")
    return built

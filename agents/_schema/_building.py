"""Python objects from JSON that has passed its schema.

Imported only for types beyond str, int, float and bool, since cattrs is slow to load.
"""

import datetime
import decimal
import functools
import pathlib
from collections.abc import Callable
from typing import Any, get_args, get_origin

import cattrs
import msgspec

from .._base import InvalidValue, Json, describe, dumps
from ._schema import TEXTUAL, fields_of, is_union, schema_of, unwrapped
from ._validation import Validator

_Hook = Callable[[Json, Any], Any]


def build(value: Json, kind: Any, path: str) -> Any:
    """`value` as a `kind`. Raises `InvalidValue` if the type's own checks refuse it."""
    try:
        return _converter().structure(value, kind)
    except Exception as error:
        problems = cattrs.transform_error(error, path, lambda cause, _: _reason(cause))
        raise InvalidValue("; ".join(problems[:8]).replace(" @ ", " at ")) from error


def _reason(error: BaseException) -> str:
    # attrs' validators add the attribute and the value to their message, as further arguments.
    return error.args[0] if len(error.args) > 1 and isinstance(error.args[0], str) else describe(error)


@functools.cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter()

    def for_union(union: Any) -> _Hook:
        members = [(member, Validator(schema_of(member))) for member in get_args(union)]

        def structure(value: Json, _: Any) -> Any:
            fitting = [member for member, validator in members if validator.accepts(value)]
            # A member of the value's own type goes first: 3 stays an int in `float | int`.
            fitting.sort(key=lambda member: member is not type(value) or member is str)
            for member in fitting[:-1]:
                try:
                    return converter.structure(value, member)
                except Exception:
                    continue
            return converter.structure(value, fitting[-1])

        return structure

    def for_class(cls: Any) -> _Hook:
        kinds = {field.name: field.type for field in fields_of(cls) or ()}

        def field(key: str, item: Json) -> Any:
            try:
                return converter.structure(item, kinds[key])
            except Exception as error:
                error.add_note(cattrs.AttributeValidationNote(key, key, kinds[key]))  # It gives the path.
                raise cattrs.ClassValidationError(key, [error], cls) from None  # pyright: ignore[reportCallIssue]

        return lambda value, _: (get_origin(cls) or cls)(**{k: field(k, item) for k, item in value.items()})

    def register(applies: Callable[[Any], bool], hook: _Hook) -> None:
        converter.register_structure_hook_func(applies, hook)

    converter.register_structure_hook_factory(is_union, for_union)
    converter.register_structure_hook_factory(lambda k: bool(fields_of(k)), for_class)
    register(lambda k: hasattr(k, "model_validate_json"), lambda v, k: k.model_validate_json(dumps(v)))
    register(lambda k: k in (object, type(None)), lambda value, _: value)
    register(lambda k: unwrapped(k) is not k, lambda value, kind: converter.structure(value, unwrapped(kind)))
    for textual in TEXTUAL.keys() - {pathlib.Path}:
        converter.register_structure_hook(textual, _from_text)
    return converter


def _from_text(value: Json, kind: Any) -> Any:
    if kind in (datetime.datetime, datetime.time):  # Models leave out the seconds, which msgspec refuses.
        return kind.fromisoformat(value)
    built = msgspec.convert(value, kind)
    if kind is decimal.Decimal and not built.is_finite():
        raise ValueError(f"{value} is not a finite number")
    return built

"""What only pydantic can say about its classes and validators. Imported once one of those is seen."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from .._base import ConfigError, Json, Object, dumps
from ._documents import DECIMAL, RAW
from ._hints import reads_other_values

_UPDATES = "pydantic_js_updates"
_CONSTRAINED = {
    *("minLength", "maxLength", "minItems", "maxItems", "pattern", "gt", "ge", "lt", "le"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}


class _Marker(GenerateJsonSchema):
    """Marks what a validator reads before pydantic's own checks do, and each `Decimal`."""

    def function_before_schema(self, schema: Any) -> Object:
        return {**super().function_before_schema(schema), RAW: True}

    def function_wrap_schema(self, schema: Any) -> Object:
        return {**super().function_wrap_schema(schema), RAW: True}

    def function_plain_schema(self, schema: Any) -> Object:
        return {**super().function_plain_schema(schema), RAW: True}

    def function_after_schema(self, schema: Any) -> Object:
        written = super().function_after_schema(schema)
        has_later_constraint = _CONSTRAINED.intersection(schema.get("metadata", {}).get(_UPDATES, ()))
        return {**written, RAW: True} if has_later_constraint else written

    def str_schema(self, schema: Any) -> Object:
        written = super().str_schema(schema)
        is_stripped = schema.get("strip_whitespace", self._config.str_strip_whitespace)
        return {**written, RAW: True} if is_stripped and _CONSTRAINED.intersection(written) else written

    def enum_schema(self, schema: Any) -> Object:
        written = super().enum_schema(schema)
        return {**written, RAW: True} if reads_other_values(schema["cls"]) else written

    def decimal_schema(self, schema: Any) -> Object:
        return {**super().decimal_schema(schema), DECIMAL: True}

    def generate_inner(self, schema: Any) -> Object:
        written = super().generate_inner(schema)
        return {**written, RAW: True} if schema.get("strict") else written


def marked_schema(cls: Any, ref_template: str) -> Object:
    """The schema of a class that pydantic validates. Raises `ConfigError` if it has none."""
    try:
        write = getattr(cls, "model_json_schema", None) or _adapter_of(cls).json_schema
        return write(ref_template=ref_template, schema_generator=_Marker)
    except (pydantic.PydanticUserError, ImportError) as error:
        raise ConfigError(
            f"pydantic has no schema for {cls.__name__}: {str(error).splitlines()[0]}"
        ) from None


def from_json(value: Json, cls: Any) -> Any:
    """`value` as an instance of a class that pydantic validates."""
    validate = getattr(cls, "model_validate_json", None) or _adapter_of(cls).validate_json
    return validate(dumps(value))


@functools.lru_cache(maxsize=256)
def _adapter_of(cls: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(cls)


def around(validator: Any, inner: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`inner`, with a before, after, wrap or plain validator where pydantic would put it."""
    return _adapter(Annotated[Any, pydantic.BeforeValidator(lambda value: inner(value)), validator])


def after(kind: Any, note: Any) -> Callable[[Any], Any]:
    """Any other note of pydantic's, as a check on a value that is already a `kind`."""
    validate = _adapter(Annotated[kind, note])
    # pydantic takes a URL that it has built without another look.
    return lambda value: validate(str(value) if isinstance(value, pydantic.AnyUrl) else value)


def _adapter(hint: Any) -> Callable[[Any], Any]:
    try:
        return pydantic.TypeAdapter[Any](hint).validate_python
    except (TypeError, ValueError, RuntimeError, ImportError) as error:
        raise ConfigError(f"pydantic cannot enforce this check: {str(error).splitlines()[0]}") from None

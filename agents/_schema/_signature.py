"""What a typed function takes, and how to call it with a model's arguments."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, get_args

import attrs

from .._base import ConfigError, Json, Object, plain
from ._hints import NO_DEFAULT, Field, hints_of, is_union, unwrapped
from ._schema import schema_of_fields


@attrs.frozen(kw_only=True)
class ToolContext:
    """Given to a tool that annotates a parameter with this class. The model never sees it."""

    session_id: str = ""
    idempotency_key: str = ""
    """The same on every attempt at one call, across crashes too, and different for every other call."""
    metadata: Mapping[str, Any] = attrs.field(factory=dict[str, Any])
    deps: Any = attrs.field(default=None, repr=False)
    """Live objects that were passed with the run. They are never stored."""


def build(value: Json, kind: Any, path: str) -> Any:
    """JSON that has passed the schema of `kind`, as a `kind`."""
    if type(value) is kind and kind in (str, int, float, bool):
        return value
    from . import _building

    return _building.build(plain(value), kind, path)


def innermost(function: Any) -> Any:
    """The function that holds the hints and the docstring of a partial or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func  # pyright: ignore
    speaks_for_itself = inspect.isroutine(function) or inspect.isclass(function)
    is_wrapper = hasattr(function, "__wrapped__") and hasattr(function, "__name__")
    return function if speaks_for_itself or is_wrapper else function.__call__


def context_parameter(function: Callable[..., Any]) -> str | None:
    """The name of the parameter that asks for a `ToolContext`, if any."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some builtins have no signature.
        return None
    return next((p.name for p in parameters if _is_context(p.annotation)), None)


def _is_context(hint: Any) -> bool:
    if isinstance(hint, str):
        return re.search(r"\bToolContext\b", hint) is not None
    return unwrapped(hint) is ToolContext or (is_union(hint) and ToolContext in get_args(hint))


def read_signature(name: str, function: Callable[..., Any]) -> tuple[str, Object, dict[str, Any]]:
    """A function's description, the marked schema of its parameters, and their types by name."""
    inner = innermost(function)
    description, notes = _read_docstring(_docstring_of(inner))
    hints, context = hints_of(inner), context_parameter(function)
    # What a partial has bound is the program's choice, and not the model's to override.
    bound: Mapping[str, Any] = getattr(function, "keywords", {})
    fields: list[Field] = []
    for p in inspect.signature(function).parameters.values():
        if p.name == context or p.name in bound:
            continue
        if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            raise ConfigError(
                f"{name}() must take {p.name!r} by name; a model cannot fill *args, **kwargs or /"
            )
        if p.name not in hints:
            raise ConfigError(f"{name}() needs a type hint on {p.name!r} to build its schema")
        if type(p.default).__name__ == "FieldInfo":  # Left out, the parameter would be this object.
            raise ConfigError(f"{name}() must write {p.name}: Annotated[type, Field(...)] = default")
        fields.append(Field(p.name, hints[p.name], p.default is NO_DEFAULT, p.default, notes.get(p.name, "")))
    try:
        return description, schema_of_fields(fields), {field.name: field.type for field in fields}
    except ConfigError as error:
        raise ConfigError(f"{name}(), parameter {error}") from None


def _docstring_of(function: Any) -> str:
    """A callable object whose `__call__` has no docstring is described by its class's."""
    text = inspect.getdoc(function) or ""
    if inspect.ismethod(function) and function.__name__ == "__call__" and text in ("", type.__call__.__doc__):
        return inspect.cleandoc(type(function.__self__).__doc__ or "")
    return text


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {p.arg_name: " ".join((p.description or "").split()) for p in parsed.params}
    return ((parsed.description or "").strip() if notes else text), notes

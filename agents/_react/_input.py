"""From an action's input, as text, to a tool's arguments."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, cast

from .._base import Json, Object, is_array, is_object
from ._labels import FENCE
from ._literals import QUOTES, Literals

Schema = Mapping[str, Any]

_NOTHING = ("", "none", "null", "n/a", "(none)", "no input", "()")
_OPENING_FENCE = re.compile(r"```(?:[\w+-]{0,20}[ \t]*\n|json\b)?")
_OBJECT = re.compile(r"\{[{\s]*(?:[\"'\u201c\u2018}/#]|\w+\s*:|\Z)")
_LINE_END = re.compile(r"[ \t.`*]*(?:\n|\Z|\([^\n]*\)[ \t.]*(?:\n|\Z))")


def read_input(bare: str, rest: str, schema: Schema) -> Object | None:
    """The arguments in an input, or None if it is empty. Raises `ValueError` if it is unclear.

    `bare` is the input up to the next label, and `rest` runs on to the reply's end, since an input
    with brackets, quotes or a fence shows its own end, and may have labels inside.
    """
    if fence := _OPENING_FENCE.match(rest):
        rest = rest[fence.end() :]
        inside, closed, _ = rest.partition(f"\n{FENCE}" if f"\n{FENCE}" in rest else FENCE)
        if not (closed or _OBJECT.match(rest.lstrip())):
            raise ValueError("the fence is not closed")
        bare, rest = inside.strip("\n").rstrip(), rest.lstrip()
    elif len(bare) > 2 and bare[0] == bare[-1] == "`" and bare.count("`") == 2:
        bare = rest = bare[1:-1]
    if _OBJECT.match(opened := rest.removeprefix("json").lstrip("` \n")):
        return Literals(opened).value()
    if bare.lower().rstrip(".") in _NOTHING:
        return None
    if rest[:1] in QUOTES:
        cursor = Literals(rest)
        try:
            quoted = cursor.value()
        except ValueError:
            if rest[0] == '"':
                raise
        else:
            if _LINE_END.match(cursor.rest):
                return bind(quoted, schema)
    return _read_bare(bare, schema)


def read_call(inside: str, schema: Schema) -> Object | None:
    """The arguments between the brackets of `tool(...)`. Raises `ValueError`."""
    try:
        positional, named = Literals(inside).arguments()
    except ValueError:
        return read_input(inside, inside, schema)
    names = list(schema["properties"])[: len(positional)]
    fits = len(names) == len(positional) and named.keys() <= schema["properties"].keys() - set(names)
    if not fits or (len(positional) == 1 and not named):
        return read_input(inside, inside, schema)
    return dict(zip(names, positional, strict=True)) | named or None


def bind(value: Json, schema: Schema) -> Object:
    """One value as arguments: an object is all of them, and anything else is the only parameter."""
    if isinstance(value, str) and _OBJECT.match(value):  # Encoded twice.
        with contextlib.suppress(ValueError):
            if (inner := Literals(value).value()) and inner.keys() <= schema["properties"].keys():
                return inner
    if is_object(value):
        return cast("Object", value)
    return {_only_parameter(schema): value} if schema["properties"] else {}


def _read_bare(text: str, schema: Schema) -> Object:
    if not schema["properties"]:
        return {}
    try:
        positional, named = Literals(text).arguments()
    except ValueError:
        positional, named = list[Json](), Object()
    if named and not positional and named.keys() <= schema["properties"].keys():
        return named
    name = _only_parameter(schema)
    if len(positional) == 1 and not named and (is_array(positional[0]) or not _takes_text(schema, name)):
        return {name: positional[0]}
    return {name: text if "\n" in text else text.removeprefix(f"{name}: ").removeprefix(f"{name}=")}


def _only_parameter(schema: Schema) -> str:
    names = list(schema.get("required") or schema["properties"])
    if len(names) != 1:
        raise ValueError("the tool has several parameters")
    return names[0]


def _takes_text(schema: Schema, name: str) -> bool:
    parameter: Json = schema["properties"].get(name)
    options: list[Json] = parameter.get("anyOf", [parameter]) if is_object(parameter) else []
    return any(is_object(option) and "string" in option.get("type", "string") for option in options)

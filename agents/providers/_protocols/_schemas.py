"""JSON Schemas in the forms that vendors take.

These forms only guide the model. Arguments and answers are checked against the originals.
"""

from collections.abc import Mapping
from typing import Any

from ..._base import Json, Object, is_array, is_object

_BRANCHING = ("allOf", "anyOf", "oneOf")
_REFUSED_AT_ROOT = (*_BRANCHING, "enum", "const", "not", "if", "then", "else")
_HOLDS_SCHEMAS = (*_BRANCHING, "items", "prefixItems", "additionalProperties", "not", "if", "then", "else")
_NAMES_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_STRICT_WORDS = {
    "type",
    "description",
    "title",
    "enum",
    "anyOf",
    "items",
    "properties",
    "required",
    "additionalProperties",
}


def portable(schema: Mapping[str, Any]) -> Object:
    """An object's schema with a plain root, and `items` on every array. Vendors refuse any other."""
    return _with_items(_plain_root(schema))


def _plain_root(schema: Mapping[str, Any]) -> Object:
    """One object with every branch's properties, which requires what all valid values have."""
    root = {word: value for word, value in schema.items() if word not in _REFUSED_AT_ROOT}
    if schema.keys().isdisjoint(_BRANCHING):
        return root
    forms: dict[str, list[Json]] = {}
    required: list[str] = list(root.get("required", ()))
    for word in _BRANCHING:
        branches = [_plain_root(branch) for branch in schema.get(word, ()) if is_object(branch)]
        for branch in branches:
            for name, form in branch.get("properties", {}).items():
                if form not in forms.setdefault(name, []):
                    forms[name].append(form)
            for name in branch.get("required", ()):
                if word == "allOf" or all(name in other.get("required", ()) for other in branches):
                    required.append(name)
    merged = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()}
    root["properties"] = merged | root.get("properties", {})
    if required:
        root["required"] = list(dict.fromkeys(required))
    return root


def _with_items(schema: Json) -> Json:
    if is_array(schema):
        return [_with_items(each) for each in schema]
    if not is_object(schema):
        return schema
    copy = dict(schema)
    for word in _HOLDS_SCHEMAS:
        if word in copy:
            copy[word] = _with_items(copy[word])
    for word in _NAMES_SCHEMAS:
        if is_object(copy.get(word)):
            copy[word] = {name: _with_items(each) for name, each in copy[word].items()}
    if "array" in copy.get("type", ()):
        copy.setdefault("items", {})
    return copy


def is_strict(schema: Mapping[str, Any]) -> bool:
    """Whether a schema is plain and small enough for both OpenAI's and Anthropic's strict modes."""
    nodes: list[Json] = [schema]
    unions = 0
    for node in nodes:  # It grows as it is read.
        if not _is_strict_node(node):
            return False
        if "anyOf" in node or not isinstance(node["type"], str):
            unions += 1
        nodes += node.get("properties", {}).values()
        nodes += node.get("anyOf", ())
        if "items" in node:
            nodes.append(node["items"])
    return unions <= 16 and len(nodes) <= 100


def _is_strict_node(node: Json) -> bool:
    if not is_object(node) or not node.keys() <= _STRICT_WORDS or node.keys().isdisjoint(("type", "anyOf")):
        return False
    kinds = node.get("type", "")
    if "array" in kinds and "items" not in node:
        return False
    if "object" not in kinds:
        return True
    names = set(node.get("properties", ()))
    return (
        bool(names) and node.get("additionalProperties") is False and set(node.get("required", ())) == names
    )

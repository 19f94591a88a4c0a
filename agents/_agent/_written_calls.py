"""Knowing a tool call that a model wrote as text, where its server should have made it a call.

Each family of models has its own markup, and servers often fail to parse it. Such a reply is no answer.
Nor is it run, as it may only be a quotation: the model is asked again. Few replies get this far, so the
module loads late.
"""

import ast
import re
from collections.abc import Mapping

from .._base import Json, Object, dumps, is_array, is_object, loads
from .._core import Tool
from .._schema import bracketed

_NAME_KEYS = {"name", "tool", "tool_name", "function", "function_name", "action", "recipient_name"}
_ARGUMENT_KEYS = {"arguments", "parameters", "args", "params", "input", "tool_input", "action_input"}
_SIDE_KEYS = {"id", "type", "index", "call_id", "tool_call_id", "thought", "reasoning"}
_ENVELOPES = {"tool_calls", "tool_call", "toolCall", "function_call", "functionCall", "function", "tool_uses"}

# What comes just before a tool's name: a tag or a special token, or one of a few bare markers.
_MARKER = re.compile(
    r"<[^<>\s]{0,20}?(?:tool|function|invoke|python_tag)[^<>\s=]{0,20}(?:>|=|\s+name=)"
    r"|\[(?:TOOL_\w{1,20}\]|(?i:tool[ _]call|calling tool):)"
    r"|```(?:tool|function)_\w{1,20}"
    r"|\bto=(?=functions\.)|✿FUNCTION✿:|^>>>(?=[\w-]{1,64}\n\{)"
    r"|\A[^`]*?^Action:(?=.{1,80}\nAction Input:)",
    re.MULTILINE,
)
# What may lie between a marker and the name: punctuation, and words such as `print(default_api.`.
_LEAD_IN = re.compile(
    r"(?:\W|(?:name|tool_name|function|functions|call|print|default_api|json|xml|python)\b(?![-(]\w*=)){0,40}"
)
_WORD = re.compile(r"[\w-]{1,64}")
_ELEMENT = re.compile(r"^[ \t]*<([\w-]{1,64})>\s*<(/?[\w-]{1,64})>", re.MULTILINE)
_NAMED_IN_BROKEN_JSON = re.compile(
    r"""[\[\s]*\{\s*["']?name["']?\s*:\s*["']([\w-]{1,64})["']\s*,\s*["']?(?:arguments|parameters)\b"""
)
_QUOTED = re.compile(r"(?<!`)`[^`\n]++`(?!`)")
_FENCE = re.compile(r"```\w*")
_MAX_PYTHON = 100_000


def tool_called_in(text: str, tools: Mapping[str, Tool], schema: Object | None) -> str | None:
    """The name of a tool that `text` calls, if any. `schema` is that of the agent's answer."""
    if not _QUOTED.fullmatch(text.strip()) and _json(text) is None:
        text = _QUOTED.sub("", text)  # Code within a sentence is talked about, and not meant.
    if _json(text) is None:
        name = _in_markup(text, tools) or _in_python(text, tools) or _before_arguments(text, tools)
        if name:
            return name
    if schema is not None and _asks_for_a_call(schema):
        return None
    for start, end in bracketed(text):
        part = text[start:end]
        name = _in_json(_json(part) or _literal(part), tools, is_typed=schema is not None)
        if name is None and _json(part) is None and (broken := _NAMED_IN_BROKEN_JSON.match(part)):
            name = broken[1]
        if name in tools:
            return name
    return None


def _json(text: str) -> Json:
    try:
        return loads(text)
    except ValueError:
        return None


def _literal(text: str) -> Json:
    """The value that `text` is in Python's syntax, if any."""
    try:
        return ast.literal_eval(text) if len(text) <= _MAX_PYTHON else None
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def _before_arguments(text: str, tools: Mapping[str, Tool]) -> str | None:
    """A reply that ends as `add{"a": 1}` does, which is what is left once a server drops special tokens."""
    for start, end in bracketed(text):
        words = text[max(start - 100, 0) : start].rstrip().rpartition("\n")[2].strip()
        if words in tools and not text[end:].strip() and _are_arguments(_json(text[start:end]), tools[words]):
            return words
    return None


def _are_arguments(value: Json, tool: Tool) -> bool:
    required = set(tool.parameters.get("required", ()))
    return is_object(value) and required <= value.keys() <= tool.parameters["properties"].keys()


def _in_markup(text: str, tools: Mapping[str, Tool]) -> str | None:
    for marker in _MARKER.finditer(text):
        lead_in = _LEAD_IN.match(text, marker.end())
        for word in _WORD.finditer(text, marker.end(), (lead_in.end() if lead_in else marker.end()) + 64):
            if word[0] in tools:
                return word[0]
            if lead_in is None or word.start() >= lead_in.end():
                break
    for element in _ELEMENT.finditer(text):  # As in <add><a>1</a></add>.
        name, inner = element.groups()
        if name in tools and (inner == f"/{name}" or inner in tools[name].parameters["properties"]):
            return name
    return None


def _in_python(text: str, tools: Mapping[str, Tool]) -> str | None:
    """A reply that is nothing but calls, as in `[add(a=1, b=2)]`, or whose last line is such a list."""
    code = _FENCE.sub("", text).strip().strip("`")
    last_line = code.rpartition("\n")[2].strip()
    for source in (code, last_line if last_line.startswith("[") else ""):
        if len(source) > _MAX_PYTHON or not source.endswith((")", ")]", "\n]")):
            continue
        try:
            statements = ast.parse(source).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        values = [each.value if isinstance(each, ast.Expr) else None for each in statements]
        calls = [item for each in values for item in (each.elts if isinstance(each, ast.List) else [each])]
        names = [_called_name(call) for call in calls]
        if names and all(name in tools for name in names):
            return names[0]
    return None


def _called_name(node: ast.expr | None) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    name = ast.unparse(node.func).removeprefix("functions.").removeprefix("default_api.")
    return _called_name(node.args[0]) if name == "print" and node.args else name


def _in_json(value: Json, tools: Mapping[str, Tool], *, is_typed: bool, depth: int = 0) -> str | None:
    """A call is an object of a name, arguments and little else, perhaps in a list or an envelope."""
    inner: list[Json] = []
    if is_array(value):
        inner = value
    elif is_object(value):
        inner = [value[key] for key in _ENVELOPES.intersection(value)]
        name = _named_tool(value, tools, is_typed=is_typed)
        if name:
            return name
    if depth > 4:
        return None
    names = (_in_json(each, tools, is_typed=is_typed, depth=depth + 1) for each in inner)
    return next(filter(None, names), None)


def _named_tool(value: Object, tools: Mapping[str, Tool], *, is_typed: bool) -> str | None:
    if len(value) == 1 and not is_typed:  # As in {"add": {"a": 1}}.
        [(key, arguments)] = value.items()
        if key in tools and arguments and _are_arguments(arguments, tools[key]):
            return key
    if value.keys() - _NAME_KEYS - _ARGUMENT_KEYS - _SIDE_KEYS:
        return None
    for key in _NAME_KEYS.intersection(value):
        name = str(value[key]).removeprefix("functions.")
        if name not in tools:
            continue
        needs_nothing = not is_typed and len(value) == 1 and not tools[name].parameters.get("required")
        if needs_nothing or _ARGUMENT_KEYS.intersection(value):
            return name
    return None


def _asks_for_a_call(schema: Object) -> bool:
    """Whether the answer itself is meant to look like a call, as a planner's may."""
    text = dumps(schema).decode()
    return all(any(f'"{key}":{{' in text for key in keys) for keys in (_NAME_KEYS, _ARGUMENT_KEYS))

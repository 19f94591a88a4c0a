"""LangChain's chat models as providers, and its tools as tools.

langchain-core is imported only when one of these functions is called.
"""

from __future__ import annotations

import base64
import secrets
from typing import TYPE_CHECKING, Any

from ._base import ConfigError, Object, ToolError, is_array, is_object
from ._core import Attachment, Provider, Tool
from ._schema import schema_of

if TYPE_CHECKING:
    from langchain_core.language_models import LanguageModelLike
    from langchain_core.tools import BaseTool

__all__ = ["from_chat_model", "from_tool"]

_TEXT_BLOCK_KEYS = {"type", "text", "id", "index", "annotations", "extras", "cache_control"}


def from_chat_model(model: LanguageModelLike) -> Provider:
    """A provider that calls `model` on asyncio. Its own settings hold unless the agent sets others."""
    if not hasattr(model, "astream") or hasattr(model, "tool_call_schema"):
        raise ConfigError(f"from_chat_model takes a LangChain chat model, not {type(model).__name__}")
    from .providers._langchain import ChatModel

    return ChatModel(model)


def from_tool(
    tool: BaseTool, *, name: str | None = None, timeout: float | None = None, idempotent: bool = False
) -> Tool:
    """A tool that calls `tool`: on asyncio if it has an async form, and otherwise in a thread."""
    if not hasattr(tool, "tool_call_schema"):
        raise ConfigError(f"from_tool takes a LangChain tool, not {type(tool).__name__}")
    from langchain_core.tools import BaseTool, ToolException
    from langchain_core.utils import function_calling

    inner: Any = tool
    parameters = function_calling.convert_to_openai_tool(tool)["function"].get("parameters", {})
    model = inner.get_input_schema() if inner.args_schema is None else inner.args_schema
    offered = {*_fields_of(inner.tool_call_schema), *parameters.get("properties", ())}
    injected = _fields_of(model) - offered
    # Only a whole call has an id, and learns that the tool handled a failure. But its result is made text.
    needs_whole_call = injected or tool.handle_tool_error or tool.handle_validation_error

    def as_input(arguments: Object) -> Object:
        given = {name: value for name, value in arguments.items() if name not in injected}
        if needs_whole_call or given.get("type") == "tool_call":  # Bare, that would pass for a whole call.
            return {"type": "tool_call", "id": secrets.token_hex(8), "name": tool.name, "args": given}
        return given

    def blocking(**arguments: Any) -> Any:
        try:
            return _content(inner.invoke(as_input(arguments)))
        except ToolException as error:
            raise ToolError(str(error)) from error

    async def waiting(**arguments: Any) -> Any:
        try:
            return _content(await inner.ainvoke(as_input(arguments)))
        except ToolException as error:
            raise ToolError(str(error)) from error

    overridden = type(tool)._arun is not BaseTool._arun  # pyright: ignore[reportPrivateUsage]
    is_async = bool(getattr(tool, "coroutine", overridden))
    return Tool(
        name or tool.name,
        tool.description,
        waiting if is_async else blocking,
        parameters,
        timeout=timeout,
        idempotent=idempotent,
        loop="asyncio" if is_async else None,
        _marked=_marked(parameters, inner.args_schema),
    )


def _fields_of(model: Any) -> set[str]:
    return set(getattr(model, "model_fields", ()))


def _marked(parameters: Object, model: Any) -> Object | None:
    """The schema of the tool's own class for those `parameters`, which marks its validators and decimals."""
    try:
        own = schema_of(model) if _fields_of(model) else {}
    except ConfigError:  # An injected argument may be of any type.
        return None
    names = parameters.get("properties", {}).keys()
    if not names or not names <= own.get("properties", {}).keys():
        return None
    properties = {name: own["properties"][name] for name in names}
    return own | {"properties": properties, "required": parameters.get("required", [])}


def _content(result: Any) -> Any:
    """What a tool returned, with its message opened and its content blocks as text and attachments."""
    from langchain_core.messages import ToolMessage

    if isinstance(result, ToolMessage):
        if result.status == "error":
            raise ToolError(str(result.text or result.content))
        result = result.content
    if not is_array(result):
        return result
    parts = [_part(item) for item in result]
    if all(part is item for part, item in zip(parts, result, strict=True)):
        return result
    return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts


def _part(item: Any) -> Any:
    """A content block as text or an attachment. Anything else, such as a row of data, stays as it is."""
    from langchain_core.messages import HumanMessage

    if not is_object(item) or not isinstance(item.get("type"), str):
        return item
    if item["type"] == "text":
        is_block = isinstance(item.get("text"), str) and item.keys() <= _TEXT_BLOCK_KEYS
        return item["text"] if is_block else item
    block: Any = HumanMessage([item]).content_blocks[0]  # It knows each vendor's form.
    if block.get("base64") and block.get("mime_type"):
        return Attachment(base64.b64decode(block["base64"]), block["mime_type"])
    return item

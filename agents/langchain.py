"""LangChain's chat models as providers, and its tools as tools.

langchain-core is imported only when one of these functions is called.
"""

from __future__ import annotations

import base64
import secrets
from typing import TYPE_CHECKING, Any

from ._base import ConfigError, Object, ToolError
from ._core import Attachment, Provider, Tool

if TYPE_CHECKING:
    from langchain_core.language_models import LanguageModelLike
    from langchain_core.tools import BaseTool

__all__ = ["from_chat_model", "from_tool"]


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

    def as_call(arguments: Object) -> Object:
        # Only a whole call gets back a message that says whether the tool failed.
        return {"type": "tool_call", "id": secrets.token_hex(8), "name": tool.name, "args": arguments}

    def blocking(**arguments: Any) -> Any:
        try:
            return _content(inner.invoke(as_call(arguments)))
        except ToolException as error:
            raise ToolError(str(error)) from error

    async def waiting(**arguments: Any) -> Any:
        try:
            return _content(await inner.ainvoke(as_call(arguments)))
        except ToolException as error:
            raise ToolError(str(error)) from error

    overridden = type(tool)._arun is not BaseTool._arun  # pyright: ignore[reportPrivateUsage]
    is_async = bool(getattr(tool, "coroutine", overridden))
    return Tool(
        name or tool.name,
        tool.description,
        waiting if is_async else blocking,
        function_calling.convert_to_openai_tool(tool)["function"].get("parameters", {}),
        timeout=timeout,
        idempotent=idempotent,
        loop="asyncio" if is_async else None,
    )


def _content(result: Any) -> Any:
    if getattr(result, "type", None) != "tool":
        return result
    content = result.text or result.content
    if result.status == "error":
        raise ToolError(str(content))
    files = [
        Attachment(base64.b64decode(block["base64"]), block["mime_type"])
        for block in result.content_blocks
        if block.get("base64") and block.get("mime_type")
    ]
    return [str(result.text), *files] if files else content

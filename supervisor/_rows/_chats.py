"""Rows that hold a whole conversation: `messages`, alone or in a request of a vendor's batch file."""

import base64
import re

from ...agents import Attachment, ConfigError, Message, ToolCall
from ...agents._base import Json, Object, is_array, is_object
from ...agents._core import as_messages
from ._cells import BadRow

CHAT_COLUMNS = ("messages", "body", "params")
"""The last two are the requests of OpenAI's batch files and of Anthropic's."""

_DATA_URL = re.compile(r"data:([^;,]+);base64,")
_ROLES: Object = {"developer": "system"}


def is_chat(column: str, value: Json) -> bool:
    if column == "messages":
        return is_array(value)
    return is_object(value) and ("messages" in value or "input" in value)


def read_chat(value: Json) -> tuple[Message, ...]:
    """The messages of a cell for which `is_chat` holds. Raises `BadRow`."""
    try:
        messages = as_messages(map(_message, _turns(value)), finished=True)
    except ConfigError as error:
        raise BadRow(str(error)) from None
    except (KeyError, TypeError, AttributeError, ValueError):
        raise BadRow('write each message as {"role": "user", "content": "..."}') from None
    if not messages or messages[-1].role not in ("user", "tool"):
        raise BadRow("the messages leave nothing to answer; end them with one from the user")
    if messages[-1].role == "user" and not (messages[-1].content.strip() or messages[-1].attachments):
        raise BadRow("the last message is empty; fill it in, or delete the row")
    return messages


def _turns(value: Json) -> list[Json]:
    if is_array(value):
        return value
    turns = value.get("messages", value.get("input"))
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    system = value.get("system", value.get("instructions"))
    return [{"role": "system", "content": system}, *turns] if system else turns


def _message(turn: Json) -> Message:
    content = turn.get("content") or ""
    parts: list[Json] = [{"text": content}] if isinstance(content, str) else content
    calls: list[Json] = turn.get("tool_calls") or []
    return Message(
        _ROLES.get(turn["role"], turn["role"]),
        "\n".join(part["text"] for part in parts if part.get("text") is not None),
        attachments=[_attachment(part) for part in parts if part.get("text") is None],
        tool_calls=[
            ToolCall.parse(it["id"], it["function"]["name"], it["function"]["arguments"]) for it in calls
        ],
        tool_call_id=turn.get("tool_call_id"),
    )


def _attachment(part: Json) -> Attachment:
    match part:
        case {"image_url": {"url": str(url)}} | {"image_url": str(url)} | {"source": {"url": str(url)}}:
            return _at_url(url)
        case {"file": {"file_data": str(url)}} | {"file_data": str(url)}:
            return _at_url(url)
        case {"source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            return Attachment(base64.b64decode(data), media_type)
        case _:
            raise BadRow(
                f"a message has a part of type {part['type']!r}; only text, images and files are read"
            )


def _at_url(url: str) -> Attachment:
    if inline := _DATA_URL.match(url):
        return Attachment(base64.b64decode(url[inline.end() :]), inline[1])
    return Attachment.from_url(url)

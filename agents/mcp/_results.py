"""An MCP tool's result, as the text and attachments that a model reads."""

import base64
from collections.abc import Sequence

from mcp import types

from .._base import Json, dumps, is_object, loads
from .._core import Attachment


def read_result(result: types.CallToolResult) -> tuple[str, list[Attachment]]:
    """Its text, with any structured data that the text leaves out, and its files."""
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    attachments = [part for part in parts if isinstance(part, Attachment)]
    data: Json = result.structured_content
    if data is not None and not _repeats(data, texts):
        written = dumps(data).decode()
        if not any(encoded and encoded in written for encoded in map(_encoded_file, result.content)):
            texts.append(written)
    return "\n".join(filter(None, texts)), attachments


def _part(block: types.ContentBlock) -> str | Attachment:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[{block.name}: {block.uri}]"
    if block.type != "resource":
        return _file(block.data, block.mime_type, None)
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    name = str(resource.uri).rpartition("/")[2] or None
    return _file(resource.blob, resource.mime_type or "application/octet-stream", name)


def _file(encoded: str, media_type: str, name: str | None) -> str | Attachment:
    try:
        return Attachment(base64.b64decode(encoded), media_type, name=name)
    except ValueError as error:  # The call has had its effect, so the rest of its result still counts.
        return f"[{name or 'a file'} is not shown: {error}]"


def _encoded_file(block: types.ContentBlock) -> str:
    return getattr(block, "data", "") or getattr(getattr(block, "resource", None), "blob", "")


def _repeats(data: Json, texts: Sequence[str]) -> bool:
    """Whether the texts hold the same data. Servers wrap what is no object in one, and split a list."""
    if not any(texts):
        return False
    values = [_parsed(text) for text in texts]
    readings = [*texts, *values, list(texts), values]
    if data in readings:
        return True
    return is_object(data) and len(data) == 1 and next(iter(data.values())) in readings


def _parsed(text: str) -> Json:
    try:
        return loads(text)
    except ValueError:
        return text

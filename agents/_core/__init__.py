"""The vocabulary: messages, tools, and the seam to a model."""

from ._attachments import Attachment, derived
from ._messages import (
    NO_USAGE,
    Message,
    Role,
    ToolCall,
    Usage,
    VendorState,
    as_messages,
    encode_each,
    unanswered,
)
from ._model import (
    Allowance,
    Chunk,
    ModelInfo,
    OnChunk,
    Provider,
    Reasoning,
    Reply,
    Request,
    check_reasoning,
    info_of,
)
from ._tools import Tool, tool

__all__ = [
    "NO_USAGE",
    "Allowance",
    "Attachment",
    "Chunk",
    "Message",
    "ModelInfo",
    "OnChunk",
    "Provider",
    "Reasoning",
    "Reply",
    "Request",
    "Role",
    "Tool",
    "ToolCall",
    "Usage",
    "VendorState",
    "as_messages",
    "check_reasoning",
    "derived",
    "encode_each",
    "info_of",
    "tool",
    "unanswered",
]

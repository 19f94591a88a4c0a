"""The vocabulary: messages, tools, and the seam to a model."""

from .._base import NO_USAGE, PLAIN_BILLING, Allowance, Billing, Usage
from .._schema import signature_of_schema
from ._attachments import Attachment, derived, held_bytes
from ._messages import (
    Message,
    Role,
    ToolCall,
    VendorState,
    as_messages,
    encode_each,
    unanswered,
)
from ._model import (
    Chunk,
    ModelInfo,
    OnChunk,
    Provider,
    Reasoning,
    Reply,
    Request,
    check_reasoning,
    info_of,
    is_sent,
)
from ._tool_search import SEARCH, found_by_searches, found_in, search_tool
from ._tools import Tool, editing_schema, followed_by, invoke_for, needs_supervisor, recover_for, tool
from ._wait import Wait

__all__ = [
    "NO_USAGE",
    "PLAIN_BILLING",
    "SEARCH",
    "Allowance",
    "Attachment",
    "Billing",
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
    "Wait",
    "as_messages",
    "check_reasoning",
    "derived",
    "editing_schema",
    "encode_each",
    "followed_by",
    "found_by_searches",
    "found_in",
    "held_bytes",
    "info_of",
    "invoke_for",
    "is_sent",
    "needs_supervisor",
    "recover_for",
    "search_tool",
    "signature_of_schema",
    "tool",
    "unanswered",
]

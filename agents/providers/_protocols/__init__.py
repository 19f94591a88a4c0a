"""What vendors' requests, replies and errors mean. Nothing here does I/O."""

from ._anthropic import Anthropic
from ._chat import Chat
from ._draft import Draft
from ._failures import body_error, http_error
from ._framing import check_size
from ._ollama import Ollama
from ._rate_headers import allowances
from ._responses import Responses
from ._wire import DONE, MISSHAPEN, Case, Reader, Vendor, bearer, merged

__all__ = [
    "DONE",
    "MISSHAPEN",
    "Anthropic",
    "Case",
    "Chat",
    "Draft",
    "Ollama",
    "Reader",
    "Responses",
    "Vendor",
    "allowances",
    "bearer",
    "body_error",
    "check_size",
    "http_error",
    "merged",
]

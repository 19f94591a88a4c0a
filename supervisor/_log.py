"""structlog events. The application configures structlog; creche only warns, and never on success."""

import sys
import traceback
from collections.abc import Callable
from typing import Any


def warn(event: str, **fields: Any) -> None:
    import structlog  # It takes longer to import than the rest of creche.

    structlog.get_logger("creche").warning(event, **fields)


def trace(error: BaseException) -> str:
    """A traceback as text. With `exc_info`, structlog would print locals, and so API keys."""
    return "".join(traceback.format_exception(error))


def bind(session_id: str) -> Callable[[], None]:
    """Put the session's id on what its tools and hooks log. Returns the function that takes it off."""
    context: Any = sys.modules.get("structlog.contextvars")
    if not hasattr(context, "reset_contextvars"):
        return lambda: None
    tokens = context.bind_contextvars(session_id=session_id)
    return lambda: context.reset_contextvars(**tokens)

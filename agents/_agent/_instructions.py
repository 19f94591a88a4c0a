"""Instructions that a hook writes for each session."""

from collections.abc import Mapping
from typing import Any

import attrs

from .._base import ConfigError, Hook, call_hook, hook_host


@attrs.frozen(kw_only=True)
class SessionContext:
    """What an `instructions` hook is told of the session that it writes for."""

    session_id: str = ""
    metadata: Mapping[str, Any] = attrs.field(factory=dict[str, Any])
    deps: Any = attrs.field(default=None, repr=False)
    """Live objects that were passed with the run. They are never stored."""


async def write_instructions(hook: Hook[SessionContext, str], context: SessionContext) -> str:
    """Call the hook, where a pool would call its own. Raises `ConfigError` unless it gives text."""
    text: object = await call_hook(hook_host.get()(hook), context)
    if not isinstance(text, str):
        raise ConfigError(f"the instructions hook must return a string, not {type(text).__name__}")
    return text

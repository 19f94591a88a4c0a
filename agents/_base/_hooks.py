"""Hooks: users' functions of one argument, written with `def` or with `async def`."""

import contextvars
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ._interrupts import interruptible

_A = TypeVar("_A")
_R = TypeVar("_R")

Hook = Callable[[_A], _R | Awaitable[_R]]

hook_host = contextvars.ContextVar[Callable[[Any], Any]]("creche.hook_host", default=lambda hook: hook)
"""Wraps a hook that an agent brings with it, so that it runs where the host runs the other hooks."""


@interruptible
async def call_hook(hook: Hook[_A, _R], argument: _A) -> _R:
    result: Any = hook(argument)
    return await result if hasattr(result, "__await__") else result


@interruptible
def begin_hook(hook: Hook[_A, Any], argument: _A) -> Any:
    """The hook's result, or an awaitable of it, for a caller that cannot wait."""
    return hook(argument)

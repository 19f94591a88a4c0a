"""Where Ctrl-C may land.

Python raises `KeyboardInterrupt` between any two operations, and one that lands in our books, or in Trio's
`start_soon`, leaves a task that never ends. So each task that we start, and each method that changes a
fleet, is `protected`: Trio holds Ctrl-C back until the main task's next checkpoint. Each call from there
into a user's code, which may never reach a checkpoint, is `interruptible` again.
"""

import contextlib
import functools
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, ParamSpec, TypeVar

import trio

_P = ParamSpec("_P")
_T = TypeVar("_T")

protected = trio.lowlevel.enable_ki_protection
interruptible = trio.lowlevel.disable_ki_protection


def protected_block(
    function: Callable[_P, AsyncGenerator[_T]],
) -> Callable[_P, AbstractAsyncContextManager[_T]]:
    """As `asynccontextmanager`, but Ctrl-C cannot leave the block half entered or half left."""
    make = contextlib.asynccontextmanager(function)

    @functools.wraps(function)
    def block(*args: _P.args, **kwargs: _P.kwargs) -> AbstractAsyncContextManager[_T]:
        return _Block(make(*args, **kwargs))

    return block


class _Block(AbstractAsyncContextManager[_T]):
    def __init__(self, inner: AbstractAsyncContextManager[_T]) -> None:
        self._inner = inner

    @protected
    async def __aenter__(self) -> _T:
        return await self._inner.__aenter__()

    @protected
    async def __aexit__(self, *details: Any) -> bool | None:
        try:
            return await self._inner.__aexit__(*details)
        finally:
            del self._inner  # Freeing a generator runs a callback of Trio's, where a Ctrl-C would be lost.

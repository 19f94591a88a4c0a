"""What the two kinds of pool share: handles on objects that live on the pool's thread."""

import collections
import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import outcome
import trio

from ...agents import ConfigError, Message
from .._fleet import Session, Supervisor
from .._fleet._statistics import Statistics
from ._bridge import Bridge
from ._host import hosted_options

_P = ParamSpec("_P")
_S = TypeVar("_S")
_T = TypeVar("_T")

_BATCH = 256


def signature_of(
    _: Callable[_P, object],
) -> Callable[[Callable[..., _T]], Callable[Concatenate[Any, _P], _T]]:
    """Tell type checkers that a method takes what this function takes."""
    return lambda method: method


class Handle(Generic[_S]):
    def __init__(self, bridge: Bridge, target: _S) -> None:
        self._bridge, self._target = bridge, target


def bind(
    handle: Handle[_S], method: Callable[..., _T], /, *args: Any, **options: Any
) -> tuple[Bridge, Callable[[], _T]]:
    """The handle's bridge, and a call of its target's `method` that is ready to cross it."""
    bridge, target = handle._bridge, handle._target  # pyright: ignore[reportPrivateUsage]
    return bridge, functools.partial(method, target, *args, **hosted_options(options, bridge.loop))


class SupervisorHandle(Handle[Supervisor]):
    def statistics(self) -> Statistics:
        """A snapshot of the fleet. It blocks for one turn of the pool's loop."""

        async def take() -> Statistics:
            return self._target.statistics()

        if threading.current_thread() is self._bridge.thread:
            return self._target.statistics()
        return self._bridge.wait(take, is_work=False)


class SessionHandle(Handle[Session]):
    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    @property
    def id(self) -> str:
        return self._target.id

    @property
    def conversation(self) -> list[Message]:
        """A copy, as this process last saw it."""
        return self._target.conversation


class Block(Generic[_T]):
    """An `async with` block, kept open in a task of its own between two calls to the pool's thread."""

    def __init__(self, bridge: Bridge, open: Callable[[], AbstractAsyncContextManager[_T]]) -> None:
        self._bridge, self._open = bridge, open
        self._leaving, self._left = trio.Event(), trio.Event()
        self._entered, self._error = False, None

    async def enter(self) -> _T:
        value: Any = await self._bridge.nursery.start(self._keep)
        return value

    async def enter_for_good(self) -> _T:
        """Enter it, to be left when the supervisor has closed."""
        self._bridge.held.push_async_callback(self.leave)
        return await self.enter()

    async def leave(self) -> None:
        """Once this is called the block is left, even if the caller is cancelled."""
        self._leaving.set()
        if self._entered:
            await self._left.wait()
        if self._error:
            raise self._error

    async def _keep(self, task_status: trio.TaskStatus[_T]) -> None:
        manager = self._open()
        if not isinstance(manager, AbstractAsyncContextManager):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise ConfigError(f"enter takes an async context manager, not {type(manager).__name__}")
        try:
            async with manager as value:
                self._entered = True
                task_status.started(value)
                await self._leaving.wait()
        except Exception as error:
            if not self._entered:
                raise
            self._error = error
        finally:
            self._left.set()


class Reader(Generic[_T]):
    """An async iterator's items, fetched in batches. A wait that is cancelled loses none of them."""

    def __init__(self, bridge: Bridge, source: AsyncIterator[_T]) -> None:
        self._bridge, self._source = bridge, source
        self._ready = collections.deque[outcome.Outcome[_T]]()

    def _pop(self) -> outcome.Outcome[_T] | None:
        with contextlib.suppress(IndexError):
            return self._ready.popleft()
        return None

    async def _fetch(self) -> None:
        """Wait for one item, and take those that are ready behind it."""
        try:
            self._ready.append(outcome.Value(await anext(self._source)))
            with trio.move_on_after(1e-4):  # A deadline is noticed only when the source has to wait.
                for _ in range(_BATCH):
                    self._ready.append(outcome.Value(await anext(self._source)))
        except Exception as error:
            self._ready.append(outcome.Error(error))

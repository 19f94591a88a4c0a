"""Finding out what the tasks of a workflow's function are doing, at a cost that follows what they do.

A task that nobody has woken is as it was. So Trio is asked to tell of each waking, for as long as any
function is loaded, and only the tasks that were woken are looked at.
"""

import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Generator
from typing import Any

import trio
from trio.lowlevel import Task

_AWAIT_THE_WORLD = ("trio._core._io", "trio._threads", "trio._subprocess")
_MOST_TURNS = 100  # Of Trio's loop, for a function's tasks to come to rest in.

_function_key = contextvars.ContextVar[object]("creche.function")
"""Set in a function's first task, from which its others inherit it."""


class _Wakings(trio.abc.Instrument):
    """One for each `trio.run`."""

    def __init__(self) -> None:
        self._by_key: dict[object, set[Task]] = {}

    @contextlib.contextmanager
    def collected(self, key: object, woken: set[Task]) -> Generator[None]:
        if not self._by_key:
            trio.lowlevel.add_instrument(self)
        self._by_key[key] = woken
        try:
            yield
        finally:
            del self._by_key[key]
            if not self._by_key:
                trio.lowlevel.remove_instrument(self)

    def task_scheduled(self, task: Task) -> None:
        woken = self._by_key.get(task.context.get(_function_key))
        if woken is not None:
            woken.add(task)


_wakings = trio.lowlevel.RunVar[_Wakings | None]("creche.wakings", None)


class Tasks:
    """Those of one function: its first, and those of its nurseries on every level."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._woken: set[Task] = set()
        self._stopped: set[Task] = set()
        """Those that have run, and may now wait for the world."""

    @contextlib.contextmanager
    def running(self, function: Callable[[], Awaitable[None]]) -> Generator[None]:
        """Start the function, and follow its tasks for the length of the block."""
        key = object()
        context = contextvars.copy_context()
        context.run(_function_key.set, key)
        wakings = _wakings.get() or _Wakings()
        _wakings.set(wakings)
        with wakings.collected(key, self._woken):
            context.run(self._nursery.start_soon, function)
            yield

    async def let_run(self) -> None:
        """Return once each has gone as far as it can for now."""
        for _ in range(_MOST_TURNS):
            if not self._is_any_runnable():
                return
            await trio.lowlevel.checkpoint()

    def are_idle(self) -> bool:
        """Whether none can go on until some other task wakes it."""
        if self._is_any_runnable():
            return False
        while self._stopped:
            task = self._stopped.pop()
            if _is_inside(task, self._nursery) and _awaits_the_world(task):
                self._stopped.add(task)
                return False
        return True

    def _is_any_runnable(self) -> bool:
        while self._woken:
            task = self._woken.pop()
            if _is_runnable(task):
                self._woken.add(task)
                return True
            if task.coro.cr_frame is None:  # It has ended.
                self._stopped.discard(task)
            else:
                self._stopped.add(task)
        return False


def _is_runnable(task: Task) -> bool:
    """Whether Trio has it in line to run. No public name says so."""
    return task._next_send_fn is not None  # pyright: ignore[reportPrivateUsage]


def _is_inside(task: Task, nursery: trio.Nursery) -> bool:
    """A task that the function has started in someone else's nursery inherits its key all the same."""
    above = task.parent_nursery
    while above is not None and above is not nursery:
        above = above.parent_task.parent_nursery
    return above is nursery


def _awaits_the_world(task: Task) -> bool:
    """Whether it waits for a clock, a socket or a thread, and not for another task."""
    for frame, _ in task.iter_await_frames():
        module: str = frame.f_globals.get("__name__", "")
        if module.startswith(_AWAIT_THE_WORLD) or frame.f_code is trio.sleep_until.__code__:
            return True
    return False


def expire_deadline(task: Task) -> None:
    """Cancel the scope whose deadline a task would meet first. No public name gives a task's scopes."""
    status: Any = task._cancel_status  # pyright: ignore[reportPrivateUsage]
    scopes: list[trio.CancelScope] = []
    while status is not None and not (scopes and scopes[-1].shield):
        scopes.append(status._scope)
        status = status.parent
    min(scopes, key=lambda scope: scope.deadline).cancel()

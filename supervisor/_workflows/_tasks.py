"""The tasks of a workflow's function: running them in the same order in every pass, and seeing what they do.

Trio runs the tasks that are ready in a random order, so a lock or a channel would go to another branch in
the next pass. So each of a function's tasks is taken out of Trio's line when it is woken, and put back when
its turn comes. Trio has no public names for that line or for a task's cancel scopes. This file alone uses
the private ones.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Awaitable, Callable, Generator, Iterator
from types import FrameType
from typing import Any

import trio
from trio.lowlevel import Task

_IO_MODULES = ("trio._core._io", "trio._threads", "trio._subprocess")
_MOST_ROUNDS = 100  # For a function's tasks to come to rest in.


class Tasks:
    """Those of one function: its first, and those of its nurseries on every level."""

    def __init__(self, on_wake: Callable[[], None]) -> None:
        """`on_wake` must lead to a call of `let_run`, or the function stands still."""
        self.in_steps: set[Task] = set()
        self._on_wake = on_wake
        self._owners = _Owners.current()
        self._counter = itertools.count()
        self._numbers: dict[Task, int] = {}
        """The living ones, numbered as they were started."""
        self._woken: set[Task] = set()
        self._round = collections.deque[Task]()
        """Those of the woken whose turns have been fixed."""
        self._stopped: set[Task] = set()
        """Those that have run, and may now wait for the world."""

    @contextlib.contextmanager
    def running(self, nursery: trio.Nursery, function: Callable[[], Awaitable[None]]) -> Generator[None]:
        """Start the function. After the block, its tasks are Trio's again."""
        with self._owners.owning(nursery, self):
            try:
                nursery.start_soon(function)
                yield
            finally:
                for task in self._numbers:
                    del self._owners.of_tasks[task]
                for task in (*self._round, *self._woken):
                    _line_of(task).append(task)

    async def let_run(self) -> None:
        """Return once each has gone as far as it can for now. Of the woken, the oldest goes first."""
        for _ in range(_MOST_ROUNDS):
            if not self._woken:
                return
            self._round += sorted(self._woken, key=self._numbers.__getitem__)
            self._woken.clear()
            while self._round:
                await self._give_turn(self._round.popleft())

    @property
    def count(self) -> int:
        return len(self._numbers)

    @property
    def is_any_woken(self) -> bool:
        return bool(self._woken)

    def are_idle(self) -> bool:
        """Whether only a step's outcome can move the function on. It looks only at those that have run."""
        while self._stopped and not self._woken:
            task = self._stopped.pop()
            if self._awaits_the_world(task):
                self._stopped.add(task)
                return False
        return not self._woken

    def are_all_idle(self) -> bool:
        """As `are_idle`, with a look at each, since one may have given another a deadline."""
        self._stopped.update(self._numbers)
        return self.are_idle()

    def skip_time(self) -> bool:
        """If they wait only for clocks, bring all their deadlines on until the first. Returns if it has."""
        waiting = list(filter(self._awaits_the_world, self._stopped))
        if self._woken or not waiting or any(map(_awaits_io, waiting)):
            return False
        seconds = min(map(deadline_of, waiting)) - trio.current_time()
        for scope in {scope for task in waiting for scope in _scopes_of(task)}:
            scope.deadline -= max(0, seconds)
        return True

    def lift_shields(self) -> None:
        """Let the cancel of the function's outermost scope reach every task."""
        for task in self._numbers:
            while (shield := [*_scopes_of(task)][-1]).shield and not shield.cancel_called:
                shield.shield = False

    def adopt(self, task: Task) -> None:
        self._numbers[task] = next(self._counter)
        self._owners.of_tasks[task] = self

    def hold(self, task: Task) -> None:
        """Trio has just put it at the end of its line."""
        _line_of(task).pop()
        self._woken.add(task)
        self._on_wake()

    def _awaits_the_world(self, task: Task) -> bool:
        return task not in self.in_steps and (_awaits_io(task) or self._awaits_a_clock(task))

    def _awaits_a_clock(self, task: Task) -> bool:
        """A deadline that is around a step too is that step's. One around a nursery is its children's."""
        scope = _nearest_scope(task)
        if scope.deadline == math.inf or _awaits_its_nursery(task):
            return False
        return all(_nearest_scope(each) is not scope for each in self.in_steps)

    async def _give_turn(self, task: Task) -> None:
        _line_of(task).append(task)
        while _is_in_line(task) and task not in self._woken:
            await trio.lowlevel.checkpoint()
        if task.coro.cr_frame is None:  # It has ended.
            del self._numbers[task], self._owners.of_tasks[task]
            self._stopped.discard(task)
        else:
            self._stopped.add(task)


class _Owners(trio.abc.Instrument):
    """Whose each task is. There is one for each `trio.run`, which Trio calls while any function is loaded."""

    def __init__(self) -> None:
        self.of_tasks: dict[Task, Tasks] = {}
        self._of_nurseries: dict[trio.Nursery, Tasks] = {}

    @staticmethod
    def current() -> "_Owners":
        if (owners := _current_owners.get()) is None:
            _current_owners.set(owners := _Owners())
        return owners

    @contextlib.contextmanager
    def owning(self, nursery: trio.Nursery, owner: Tasks) -> Generator[None]:
        if not self._of_nurseries:
            trio.lowlevel.add_instrument(self)
        self._of_nurseries[nursery] = owner
        try:
            yield
        finally:
            del self._of_nurseries[nursery]
            if not self._of_nurseries:
                trio.lowlevel.remove_instrument(self)

    def task_spawned(self, task: Task) -> None:
        nursery = task.parent_nursery
        if nursery and (owner := self._of_nurseries.get(nursery) or self.of_tasks.get(nursery.parent_task)):
            owner.adopt(task)

    def task_scheduled(self, task: Task) -> None:
        if owner := self.of_tasks.get(task):
            owner.hold(task)


_current_owners = trio.lowlevel.RunVar[_Owners | None]("creche.owners", None)


def deadline_of(task: Task) -> float:
    """The first that it would meet, by Trio's clock."""
    return _nearest_scope(task).deadline


def timed_scopes_of(task: Task) -> list[trio.CancelScope]:
    """Those that have a deadline, innermost first."""
    return [scope for scope in _scopes_of(task) if scope.deadline < math.inf]


def _awaits_io(task: Task) -> bool:
    """Whether it waits for a socket, a thread or a process."""
    return _is_inside(task, lambda frame: frame.f_globals.get("__name__", "").startswith(_IO_MODULES))


def _awaits_its_nursery(task: Task) -> bool:
    return _is_inside(task, lambda frame: frame.f_code.co_name == "_nested_child_finished")


def _is_inside(task: Task, is_it: Callable[[FrameType], bool]) -> bool:
    return any(is_it(frame) for frame, _ in task.iter_await_frames())


def _nearest_scope(task: Task) -> trio.CancelScope:
    return min(_scopes_of(task), key=lambda scope: scope.deadline)


def _scopes_of(task: Task) -> Iterator[trio.CancelScope]:
    """From the innermost to the first that shields it. The function's outermost does."""
    status: Any = task._cancel_status  # pyright: ignore[reportPrivateUsage]
    while status:
        yield status._scope
        status = None if status._scope.shield else status.parent


def _line_of(task: Task) -> collections.deque[Task]:
    return task._runner.runq  # pyright: ignore[reportPrivateUsage]


def _is_in_line(task: Task) -> bool:
    """Or held by us."""
    return task._next_send_fn is not None  # pyright: ignore[reportPrivateUsage]

"""Who goes next: by priority, then by turns among groups, then the oldest session."""

import collections
import heapq
from collections.abc import Hashable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import attrs
import outcome
import trio

_T = TypeVar("_T")


class Rank(NamedTuple):
    priority: float
    group: Hashable
    age: int
    """Lower is older."""


@attrs.define(eq=False)
class Waiter(Generic[_T]):
    """A task's place in one or more queues. It leaves them all by being served or cancelled."""

    rank: Rank
    wish: Any = None
    gone: bool = False
    _task: trio.lowlevel.Task = attrs.field(factory=trio.lowlevel.current_task, init=False)

    def __lt__(self, other: "Waiter[_T]") -> bool:
        return self.rank.age < other.rank.age

    async def wait(self) -> _T:
        return await trio.lowlevel.wait_task_rescheduled(self._abort)

    def serve(self, value: _T) -> None:
        self.gone = True
        trio.lowlevel.reschedule(self._task, outcome.Value(value))

    def _abort(self, _raise_cancel: object) -> trio.lowlevel.Abort:
        self.gone = True
        return trio.lowlevel.Abort.SUCCEEDED


class FairQueue(Generic[_T]):
    def __init__(self) -> None:
        self._levels: dict[float, collections.OrderedDict[Hashable, list[Waiter[_T]]]] = {}
        self._pushes_until_sweep = 64

    def __iter__(self) -> Iterator[Waiter[_T]]:
        heaps = (heap for groups in self._levels.values() for heap in groups.values())
        return (waiter for heap in heaps for waiter in heap if not waiter.gone)

    def push(self, waiter: Waiter[_T]) -> None:
        priority, group, _ = waiter.rank
        if priority not in self._levels:
            self._levels[priority] = collections.OrderedDict()
        heapq.heappush(self._levels[priority].setdefault(group, []), waiter)
        self._pushes_until_sweep -= 1
        if not self._pushes_until_sweep:  # Those who left would pile up behind a head that never moves.
            staying, self._levels = list(self), {}
            self._pushes_until_sweep = 2 * len(staying) + 64
            for each in staying:
                self.push(each)

    def pop(self) -> Waiter[_T] | None:
        while self._levels:
            groups = self._levels[priority := max(self._levels)]
            group, heap = groups.popitem(last=False)
            waiter = heapq.heappop(heap)
            while waiter.gone and heap:
                waiter = heapq.heappop(heap)
            if heap:
                groups[group] = heap
            elif not groups:
                del self._levels[priority]
            if not waiter.gone:
                return waiter
        return None


class Slots:
    """A fair semaphore whose holders each belong to a lane: the gate of their model.

    A holder that is stalled at its gate lends its slot to the other lanes, so one throttled model cannot
    starve another. When the stall ends, there are more holders than `capacity` until some finish.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self.held = capacity, 0
        self._queue = FairQueue[None]()
        self._lanes: dict[Hashable, FairQueue[None]] = {}
        self._waiting, self._stalled = collections.Counter[Hashable](), collections.Counter[Hashable]()

    async def acquire(self, rank: Rank, lane: Hashable) -> None:
        """Take a slot. It does not yield to the scheduler if one is free."""
        if self.held < self._capacity or self._can_lend_to(lane):
            self.held += 1
            return
        waiter = Waiter[None](rank)
        self._queue.push(waiter)
        self._lanes.setdefault(lane, FairQueue()).push(waiter)
        self._waiting[lane] += 1
        try:
            await waiter.wait()
        finally:
            self._waiting[lane] -= 1
            if not self._waiting[lane]:
                del self._waiting[lane], self._lanes[lane]

    def release(self) -> None:
        self.held -= 1
        if self._lanes:
            self._serve()

    def stall(self, lane: Hashable, change: int) -> None:
        self._stalled[lane] += change
        if not self._stalled[lane]:
            del self._stalled[lane]
        self._serve()

    def _can_lend_to(self, lane: Hashable) -> bool:
        return self.held - (self._stalled.total() - self._stalled[lane]) < self._capacity

    def _serve(self) -> None:
        while self.held < self._capacity and (waiter := self._queue.pop()):
            self.held += 1
            waiter.serve(None)
        for lane, queue in self._lanes.items():
            if self.held - self._stalled.total() >= self._capacity:
                break
            while self._can_lend_to(lane) and (waiter := queue.pop()):
                self.held += 1
                waiter.serve(None)

"""Who goes next: by priority, then by turns among groups, then the oldest session."""

import collections
import contextlib
import heapq
from collections.abc import Generator, Hashable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import trio
from msgspec import Struct, field

_T = TypeVar("_T")


class Rank(NamedTuple):
    priority: float
    group: Hashable
    age: int
    """Lower is older."""


class Waiter(Struct, Generic[_T], eq=False):
    """A task's place in one or more queues. It leaves them all by being served or cancelled."""

    rank: Rank
    wish: Any = None
    gone: bool = False
    _served: list[_T] = field(default_factory=list[Any])
    _asleep: trio.lowlevel.Task | None = None

    def __lt__(self, other: "Waiter[_T]") -> bool:
        return self.rank.age < other.rank.age

    async def wait(self) -> _T:
        """Returns at once if it has been served."""
        if not self._served:
            self._asleep = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._abort)
        return self._served[0]

    def serve(self, value: _T) -> None:
        self.gone = True
        self._served.append(value)
        if self._asleep:
            trio.lowlevel.reschedule(self._asleep)

    def _abort(self, _raise_cancel: object) -> trio.lowlevel.Abort:
        self.gone = True
        return trio.lowlevel.Abort.SUCCEEDED


class FairQueue(Generic[_T]):
    def __init__(self) -> None:
        self._levels: dict[float, collections.OrderedDict[Hashable, list[Waiter[_T]]]] = {}
        self._priorities: list[float] = []  # A heap of their negatives.
        self._pushes_until_sweep = 64

    def __iter__(self) -> Iterator[Waiter[_T]]:
        heaps = (heap for groups in self._levels.values() for heap in groups.values())
        return (waiter for heap in heaps for waiter in heap if not waiter.gone)

    def push(self, waiter: Waiter[_T]) -> None:
        priority, group, _ = waiter.rank
        if priority not in self._levels:
            self._levels[priority] = collections.OrderedDict()
            heapq.heappush(self._priorities, -priority)
        heapq.heappush(self._levels[priority].setdefault(group, []), waiter)
        self._pushes_until_sweep -= 1
        if not self._pushes_until_sweep:  # Those who left would pile up behind a head that never moves.
            staying, self._levels, self._priorities = list(self), {}, []
            self._pushes_until_sweep = 2 * len(staying) + 64
            for each in staying:
                self.push(each)

    def pop(self) -> Waiter[_T] | None:
        while self._levels:
            groups = self._levels[-self._priorities[0]]
            group, heap = groups.popitem(last=False)
            waiter = heapq.heappop(heap)
            while waiter.gone and heap:
                waiter = heapq.heappop(heap)
            if heap:
                groups[group] = heap
            elif not groups:
                del self._levels[-heapq.heappop(self._priorities)]
            if not waiter.gone:
                return waiter
        return None


class Slots:
    """A fair semaphore whose holders each belong to a lane: the gate of their model.

    A holder that waits at its gate lends its slot to the other lanes, so one throttled model cannot
    starve another. When the wait ends, there are more holders than `capacity` until some finish.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self.held = capacity, 0
        self._queue = FairQueue[None]()
        self._lanes: dict[Hashable, FairQueue[None]] = {}
        self._waiting, self._lent = collections.Counter[Hashable](), collections.Counter[Hashable]()

    def acquire_nowait(self, lane: Hashable) -> bool:
        is_free = self._can_lend_to(lane)
        self.held += is_free
        return is_free

    async def acquire(self, rank: Rank, lane: Hashable) -> None:
        """It first lets the other ready tasks queue too, so that rank decides and not the scheduler."""
        waiter = Waiter[None](rank)
        self._queue.push(waiter)
        if lane not in self._lanes:
            self._lanes[lane] = FairQueue()
        self._lanes[lane].push(waiter)
        self._waiting[lane] += 1
        try:
            await trio.lowlevel.cancel_shielded_checkpoint()
            if not waiter.gone:
                self._serve()
            await waiter.wait()
        finally:
            self._waiting[lane] -= 1
            if not self._waiting[lane]:
                del self._waiting[lane], self._lanes[lane]

    def release(self) -> None:
        self.held -= 1
        if self._lanes:
            self._serve()

    @contextlib.contextmanager
    def lent(self, lane: Hashable) -> Generator[None]:
        self._lent[lane] += 1
        self._serve()
        try:
            yield
        finally:
            self._lent[lane] -= 1
            if not self._lent[lane]:
                del self._lent[lane]

    def _can_lend_to(self, lane: Hashable) -> bool:
        return self.held - (self._lent.total() - self._lent[lane]) < self._capacity

    def _serve(self) -> None:
        while self.held < self._capacity and (waiter := self._queue.pop()):
            self.held += 1
            waiter.serve(None)
        for lane, queue in self._lanes.items():
            if self.held - self._lent.total() >= self._capacity:
                break
            while self._can_lend_to(lane) and (waiter := queue.pop()):
                self.held += 1
                waiter.serve(None)

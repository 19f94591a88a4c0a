"""Who goes next: by priority, then by turns among groups, then the oldest session."""

import collections
import heapq
from collections.abc import Hashable, Iterator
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
    """Waiters in order. Those who are gone are dropped as they come to the front."""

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
        if not self._pushes_until_sweep:
            self._sweep()

    def peek(self) -> Waiter[_T] | None:
        """The waiter whose turn it is."""
        while self._levels:
            groups = self._levels[-self._priorities[0]]
            group, heap = next(iter(groups.items()))
            while heap and heap[0].gone:
                heapq.heappop(heap)
            if heap:
                return heap[0]
            del groups[group]
            if not groups:
                del self._levels[-heapq.heappop(self._priorities)]
        return None

    def take_turn(self) -> None:
        """The group that `peek` just chose from has had its turn."""
        groups = self._levels[-self._priorities[0]]
        groups.move_to_end(next(iter(groups)))

    def pop(self) -> Waiter[_T] | None:
        """The waiter whose turn it is. The caller must serve it."""
        waiter = self.peek()
        if waiter:
            self.take_turn()
        return waiter

    def has_lower(self, priority: float) -> bool:
        """Whether waiters of a lower priority are in line."""
        return any(level < priority for level in self._levels)

    def _sweep(self) -> None:
        """Those who left would pile up behind a head that never moves."""
        staying = list(self)
        self._levels = {}
        self._priorities = []
        self._pushes_until_sweep = 2 * len(staying) + 64
        for waiter in staying:
            self.push(waiter)

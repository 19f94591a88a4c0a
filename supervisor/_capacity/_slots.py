"""How many sessions may run at once, and which go first."""

import collections
import contextlib
from collections.abc import Generator, Hashable

import trio

from ._queue import FairQueue, Rank, Waiter


class Slots:
    """A fair semaphore whose holders each belong to a lane: the gate of their model.

    There can be more holders than `capacity` in two ways, until some finish.

    - A holder that waits at its gate lends its slot to the other lanes, so one throttled model cannot
      starve another.
    - Behind a crowd, a session of higher priority gets in at once, up to a tenth beyond the capacity. So does
      a session of another group than the one that has most of the slots, up to half of that.
    """

    def __init__(self, capacity: int) -> None:
        self.held = 0
        self._capacity = capacity
        self._queue = FairQueue[None]()
        self._lanes: dict[Hashable, FairQueue[None]] = {}
        self._waiting = collections.Counter[Hashable]()
        self._lent = collections.Counter[Hashable]()
        self._crowd = _Crowd(capacity)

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
            if not waiter.gone and self._has_room_for(rank):
                self._admit(waiter)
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
        if len(self._lanes) > (lane in self._lanes):
            self._serve()
        try:
            yield
        finally:
            self._lent[lane] -= 1
            if not self._lent[lane]:
                del self._lent[lane]

    def _can_lend_to(self, lane: Hashable) -> bool:
        return self.held - (self._lent.total() - self._lent[lane]) < self._capacity

    def _has_room_for(self, rank: Rank) -> bool:
        excess = self.held - self._capacity
        if excess < 0:
            return True
        if excess < self._capacity // 10 and self._crowd.is_below(rank):
            return True
        return excess < self._capacity // 20 and self._crowd.is_of_another_group(rank)

    def _serve(self) -> None:
        while (waiter := self._queue.peek()) and self._has_room_for(waiter.rank):
            self._queue.take_turn()
            self._admit(waiter)
        for lane, queue in self._lanes.items():
            if self.held - self._lent.total() >= self._capacity:
                break
            while self._can_lend_to(lane) and (waiter := queue.pop()):
                self._admit(waiter)

    def _admit(self, waiter: Waiter[None]) -> None:
        if self.held < self._capacity:
            self._crowd.add(waiter.rank)
        self.held += 1
        waiter.serve(None)


class _Crowd:
    """The priority and the group that most of the latest holders have had, by a running majority vote."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._kind: tuple[float, Hashable] = (0, None)
        self._lead = 0

    def add(self, rank: Rank) -> None:
        if not self._lead:
            self._kind = rank[:2]
        self._lead = min(self._lead + 1, self._size) if rank[:2] == self._kind else self._lead - 1

    def is_below(self, rank: Rank) -> bool:
        return rank.priority > self._kind[0]

    def is_of_another_group(self, rank: Rank) -> bool:
        priority, group = self._kind
        return self._lead > self._size / 2 and rank.priority == priority and rank.group != group

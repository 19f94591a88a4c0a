"""Which sessions are due, and in what order, where there is no database to ask. Pure."""

import heapq
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .._record import NEVER
from ._interface import Due


class Lane(NamedTuple):
    """Sessions in one lane go in the order in which they became due."""

    agent: str
    priority: float
    group: str | None


class Timetable:
    def __init__(self) -> None:
        self._booked: dict[str, tuple[float, Lane]] = {}
        self._later: list[tuple[float, int, str]] = []
        """A heap of bookings whose time has not been seen to come. Some have since been changed."""
        self._numbers = itertools.count()
        self._ready: dict[Lane, dict[str, None]] = {}
        """The lane that was served longest ago comes first."""

    def add(self, id: str, due: float, lane: Lane) -> None:
        self._booked[id] = due, lane
        heapq.heappush(self._later, (due, next(self._numbers), id))
        if len(self._later) > 2 * len(self._booked) + 64:
            self._later = sorted(each for each in self._later if self._still_holds(each[2], each[0]))

    def remove(self, id: str) -> None:
        """Its lane has had its turn, and goes to the back."""
        if id not in self._booked:
            return
        _, lane = self._booked.pop(id)
        if id in self._ready.get(lane, ()):
            others = self._ready.pop(lane)
            del others[id]
            if others:
                self._ready[lane] = others

    def due(self, now: float, agents: Collection[str] | None, limit: int, skip: Collection[str]) -> Due:
        while self._later and self._later[0][0] <= now:
            due, _, id = heapq.heappop(self._later)
            if self._still_holds(id, due):
                self._ready.setdefault(self._booked[id][1], {})[id] = None
        lanes = [lane for lane in self._ready if agents is None or lane.agent in agents]
        wanted = (id for id in self._in_turn(lanes) if id not in skip)
        return Due(list(itertools.islice(wanted, limit)), self._later[0][0] if self._later else NEVER)

    def _still_holds(self, id: str, due: float) -> bool:
        return id in self._booked and self._booked[id][0] == due

    def _in_turn(self, lanes: list[Lane]) -> Iterator[str]:
        for priority in sorted({lane.priority for lane in lanes}, reverse=True):
            level = [self._ready[lane] for lane in lanes if lane.priority == priority]
            for round in itertools.zip_longest(*level):
                yield from filter(None, round)

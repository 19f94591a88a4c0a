"""Which outcome a workflow's function is given next. They go in the record's order, in every pass."""

import heapq
from collections.abc import Callable, Container

from .._record import NEVER, Steps
from .._time import wall_time

_LONGEST_GAP = 60  # Seconds for which an outcome waits for the function to ask for an earlier one.


class Order:
    """The outcomes that the function has asked for, and that the record has."""

    def __init__(self, steps: Steps, asked: Container[str]) -> None:
        """`steps` is as the pass found it, and `asked` the names of the steps in which the function waits."""
        self._recorded_steps = steps
        self._recorded = len(steps.outcomes)
        self._asked = asked
        self._ready: list[tuple[int, str]] = []
        """A heap of places and names."""
        self._next_place = 0
        self._gap_ends_at = NEVER

    def add(self, place: int, name: str) -> None:
        heapq.heappush(self._ready, (place, name))

    def first(self) -> str | None:
        """The name of the step whose outcome comes first."""
        while self._ready and self._ready[0][1] not in self._asked:
            heapq.heappop(self._ready)
        return self._ready[0][1] if self._ready else None

    def take_first(self, *, may_wait: Callable[[], bool]) -> int | None:
        """Returns its place, or `None` if it `may_wait` for the function to ask for an earlier one."""
        place, _ = self._ready[0]
        if self._has_gap_before(place) and may_wait():
            self._gap_ends_at = min(self._gap_ends_at, wall_time() + _LONGEST_GAP)
            if wall_time() < self._gap_ends_at:
                return None
        heapq.heappop(self._ready)
        self._gap_ends_at = NEVER
        self._next_place = max(self._next_place, place + 1)
        return place

    def _has_gap_before(self, place: int) -> bool:
        """Whether an earlier pass had an outcome that this one has not asked for. It may never ask."""
        if place >= self._recorded:
            return False
        while self._next_place < place and not self._recorded_steps.is_given_at(self._next_place):
            self._next_place += 1
        return self._next_place < place

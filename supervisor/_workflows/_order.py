"""Replaying a workflow's outcomes in the record's order, each when the function is as far as it was then.

A function that was idle when it was given an outcome must be so again. If it was busy, with a task that
sleeps or is in a thread, it must at least have asked for all the earlier outcomes.
Time that an earlier pass has slept through is skipped.
"""

import heapq
from collections.abc import Container

from .._record import NEVER, Steps
from .._time import wall_time
from ._tasks import Tasks

# A deploy may have added a task that never rests. So a pass waits in vain only once, and skips only so often.
_PATIENCE = 60  # Seconds.
_MOST_SKIPS = 1000


class Order:
    """The outcomes that the function has asked for, and that the record has."""

    def __init__(self, steps: Steps, asked: Container[str], tasks: Tasks) -> None:
        """`steps` is as the pass found it, and `asked` the names of the steps in which the function waits."""
        self._steps = steps
        self._recorded = len(steps.outcomes)
        self._asked = asked
        self._tasks = tasks
        self._ready: list[tuple[int, str]] = []
        """A heap of places and names."""
        self._last_given = -1
        self._next_place = 0
        """That of the first outcome that the function has yet to be given."""
        self._has_caught_up = not steps.size
        self._waits_until = NEVER
        self._skips_left = _MOST_SKIPS

    def add(self, place: int, name: str) -> None:
        heapq.heappush(self._ready, (place, name))

    def first(self) -> str | None:
        """The name of the step whose outcome comes first."""
        while self._ready and self._ready[0][1] not in self._asked:
            heapq.heappop(self._ready)
        return self._ready[0][1] if self._ready else None

    def take_first(self, *, may_wait: bool) -> int | None:
        """Returns its place, or `None` if it `may_wait` and the function is not that far yet."""
        place, _ = self._ready[0]
        if may_wait and self.is_replayed(place) and not self._has_reached(place):
            return None
        heapq.heappop(self._ready)
        self._last_given = place
        self._next_place = max(self._next_place, place + 1)
        return place

    def is_replayed(self, place: int) -> bool:
        return place < self._recorded

    def has_caught_up(self) -> bool:
        """Whether the function is as far as the last pass was, and has been given all that it asks for."""
        if self.first():
            return False
        self._has_caught_up = self._has_caught_up or self._has_reached(self._recorded)
        return self._has_caught_up

    def _has_reached(self, place: int) -> bool:
        now = wall_time()
        if now >= self._waits_until:
            return True
        if self._tasks.are_idle() or (self._steps.was_busy_at(place) and not self._has_gap_before(place)):
            self._waits_until = NEVER
            return True
        if self._steps.came_to_rest(self._last_given + 1, place) and self._skips_left:
            self._skips_left -= self._tasks.skip_time()
        self._waits_until = min(self._waits_until, now + _PATIENCE)
        return False

    def _has_gap_before(self, place: int) -> bool:
        """Whether an earlier pass had an outcome that this one has not asked for. It may never ask."""
        while self._next_place < place and not self._steps.is_given_at(self._next_place):
            self._next_place += 1
        return self._next_place < place

"""The open steps of a pass, and the order in which the things that they wait for have come.

Those may have come while the workflow was unloaded. So each is taken by its own time: when a signal was sent,
a person answered, a child stopped or a deadline passed. A step is looked at only when something concerns it.
"""

import heapq

from .._record import NEVER, Record, Step
from .._time import wall_time
from ._request import Moment, Request

SCOPE = 1 << 62
"""In a `Moment`, it marks the deadline of a cancel scope. That comes last in its instant."""


class Arrivals:
    def __init__(self, record: Record) -> None:
        self.has_news = False
        """Set it when the record has had an inbox entry, or has been given a signal back."""
        self._record = record
        self._waiting: dict[str, Request] = {}
        self._by_signal: dict[str, set[str]] = {}
        self._due: dict[str, float] = {}
        self._timers: list[tuple[float, str]] = []
        """A heap. A time counts only while `_due` has it."""
        self._came: dict[str, Moment] = {}
        self._line: list[tuple[Moment, int, str]] = []
        """A heap, with positions to settle ties. A moment counts only while `_came` has it."""
        self._reports_seen = len(record.steps.reported) if record.steps else 0
        self._decisions_seen = len(record.decisions)

    def add(self, request: Request) -> None:
        self._waiting[request.name] = request
        call = self._record.calls.get(self._step(request).position)
        if call and call.awaited and call.awaited.name:
            self._by_signal.setdefault(call.awaited.name, set()).add(request.name)
        self._look_at(request)

    def remove(self, name: str) -> None:
        for table in (self._waiting, self._due, self._came):
            table.pop(name, None)

    def first(self) -> tuple[Request, Moment] | None:
        """Of the steps that are due, the one that has been so for longest."""
        if self.has_news:
            self._look_at_news()
        while self.next_due <= wall_time():
            _, name = heapq.heappop(self._timers)
            del self._due[name]
            self._look_at(self._waiting[name])
        while self._line:
            first = moment, _, name = self._line[0]
            if self._came.get(name) != moment:
                heapq.heappop(self._line)
                continue
            self._look_at(self._waiting[name])  # Another step may have taken its signal.
            if self._came.get(name) == moment and self._line[0] is first:
                return self._waiting[name], moment
        return None

    @property
    def next_due(self) -> float:
        """The time of the next timer."""
        while self._timers and self._due.get(self._timers[0][1]) != self._timers[0][0]:
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else NEVER

    def _look_at(self, request: Request) -> None:
        """Put a step in line if it is due, and otherwise set its timer."""
        step, name, now = self._step(request), request.name, wall_time()
        due = request.work.due_at(step)
        scope_ends_at = step.scoped.ends_at if step.scoped and request.deadlines else NEVER
        moments = [request.work.came_at(step)] if due <= now else []
        if scope_ends_at <= now:
            moments.append((scope_ends_at, SCOPE))
        if not moments:
            self._came.pop(name, None)
            if self._due.get(name, NEVER) != (due := min(due, scope_ends_at)):
                self._due[name] = due
                heapq.heappush(self._timers, (due, name))
        elif self._came.get(name) != (moment := min(moments)):
            self._came[name] = moment
            heapq.heappush(self._line, (moment, step.position, name))

    def _look_at_news(self) -> None:
        self.has_news = False
        record = self._record
        if record.steps is None:
            return
        names = {record.steps.by_position[each].name for each in record.steps.reported[self._reports_seen :]}
        self._reports_seen = len(record.steps.reported)
        for signal in self._by_signal.keys() & {each.name for each in record.signals}:
            self._by_signal[signal] = self._waiting.keys() & self._by_signal[signal]
            names |= self._by_signal[signal]
        if len(record.decisions) > self._decisions_seen:  # People are slow, so there are few of these.
            self._decisions_seen = len(record.decisions)
            names |= self._waiting.keys()
        for name in names:
            if name in self._waiting and name not in self._came:
                self._look_at(self._waiting[name])

    def _step(self, request: Request) -> Step:
        assert self._record.steps
        return self._record.steps.by_name[request.name]

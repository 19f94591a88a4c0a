"""What a workflow's entries add up to: its steps, by name. A record has these once it has a step."""

import bisect
import copy

from msgspec import Struct
from msgspec.structs import astuple, replace

from ...agents import Message
from . import entries as e
from ._parts import OpenCall


class Reports(Struct, eq=False):
    """What one step's children have reported, by their indices."""

    latest: dict[int, e.ChildStopped] = {}
    completed: set[int] = set()
    failed: dict[int, None] = {}
    paused: set[int] = set()
    """A child is in one of these three, or else is moving. Those that failed first come first."""
    failures: list[int] = []
    """The child of each report of a failure so far."""
    first_runs: dict[int, int] = {}
    """For a child that has been reopened, the run from which its restarts are counted."""
    last: tuple[float, int] = (0, 0)
    """The time of the latest report, and its number among all the workflow's."""

    def copy(self) -> "Reports":
        return Reports(*map(copy.copy, astuple(self)))

    def add(self, report: e.ChildStopped, number: int) -> None:
        index = report.index
        self.last = report.at, number
        self.latest[index] = report
        self.completed.discard(index)
        self.failed.pop(index, None)
        self.paused.discard(index)
        if report.ended.status == "completed":
            self.completed.add(index)
        elif report.ended.status == "waiting" or report.ended.reason == "budget":
            self.paused.add(index)
        else:
            self.failed[index] = None
            self.failures.append(index)


_NO_REPORTS = Reports()
"""Shared by the steps that have no children, of which a workflow may have very many."""


class Step(Struct, eq=False, gc=False):
    began: e.StepBegan
    position: int
    since: float
    """When it began, or was last reopened."""
    reports: Reports
    ended: e.StepEnded | None = None
    order: int = 0
    """The place of its outcome among all that have come."""
    scoped: e.Scoped | None = None
    expired_order: int | None = None
    """If a deadline passed first, the place of that."""
    next_position: int = 0
    """The record's, when it ended. If that has grown, a later step has begun."""
    result: Message | None = None
    """What its call came to."""
    kept_call: OpenCall | None = None
    """Its call, if that had returned when the step was cancelled. Reopening it does not make that again."""
    is_spawned: bool = False
    outcomes: dict[int, e.ChildStopped] = {}
    """The latest reports when it ended. A child that is resumed later does not change them."""

    @property
    def name(self) -> str:
        return self.began.name

    @property
    def moving(self) -> int:
        reports = self.reports
        return len(self.began.jobs) - len(reports.completed) - len(reports.failed) - len(reports.paused)

    @property
    def has_outcome(self) -> bool:
        return self.ended is not None and self.ended.how != "cancelled"

    @property
    def given_order(self) -> int | None:
        """Where a pass hears of it. `None` while it is open, and if the function cancels it by itself."""
        if self.expired_order is not None:
            return self.expired_order
        return self.order if self.has_outcome else None

    def copy(self) -> "Step":
        return replace(self, reports=self.reports.copy() if self.began.jobs else _NO_REPORTS)

    def child_id(self, index: int) -> str:
        began = self.began
        return began.jobs[index].id or (began.prefix if began.step == "run" else f"{began.prefix}/{index}")

    def not_completed(self) -> list[int]:
        return [index for index in range(len(self.began.jobs)) if index not in self.reports.completed]


class Steps(Struct, eq=False):
    """Those of one turn."""

    by_name: dict[str, Step] = {}
    by_position: dict[int, Step] = {}
    open: dict[int, Step] = {}
    """By position."""
    outcomes: list[Step] = []
    """In the order in which they came."""
    reported: list[int] = []
    """The position of the step of each report so far."""
    size: int = 0
    """How many steps and children there are."""
    to_retry: tuple[str, ...] = ()
    to_reopen: tuple[str, ...] = ()
    """The steps that are tried again if the run goes on after failing.

    They are in the first as it fails, and in the second once it has.
    """
    busy: list[e.Busy] = []
    """Each change, in the order of their places."""
    idled: e.Idled | None = None
    """With its countdown as it now stands. It is `None` if there is news that the function has not had."""

    def copy(self) -> "Steps":
        copies = {position: step.copy() for position, step in self.by_position.items()}
        return replace(
            self,
            by_name={name: copies[step.position] for name, step in self.by_name.items()},
            by_position=copies,
            open={position: copies[position] for position in self.open},
            outcomes=[copies[step.position] for step in self.outcomes],
            reported=self.reported.copy(),
            busy=self.busy.copy(),
        )

    def begin(self, entry: e.StepBegan, position: int) -> None:
        step = Step(entry, position, entry.at, Reports() if entry.jobs else _NO_REPORTS)
        self.by_name[entry.name] = self.by_position[position] = self.open[position] = step
        self.size += 1 + len(entry.jobs)
        self.idled = None

    def take_report(self, step: Step, report: e.ChildStopped) -> None:
        self.reported.append(step.position)
        step.reports.add(report, len(self.reported))
        if self.idled:
            countdown = self.idled.countdown - 1
            is_news = step.ended is None and (report.urgent or countdown <= 0)
            self.idled = None if is_news else replace(self.idled, countdown=countdown)

    def restart(self, entry: e.Restarted) -> None:
        reports = self.by_position[entry.position].reports
        if reports.latest[entry.index].run == entry.run:  # Or else it has stopped again already.
            del reports.failed[entry.index]

    def end(self, entry: e.StepEnded, result: Message | None, next_position: int) -> None:
        step = self.by_name[entry.name]
        del self.open[step.position]
        step.ended = entry
        step.result = result
        step.outcomes = step.reports.latest.copy()
        step.order = len(self.outcomes)
        step.next_position = next_position
        self.outcomes.append(step)

    def expire(self, entry: e.Expired) -> None:
        step = self.by_name[entry.name]
        step.expired_order = len(self.outcomes)
        self.outcomes.append(step)

    def was_busy_at(self, place: int) -> bool:
        """Whether the function had a task that waited for the world, when it was given this outcome."""
        changes = self._changes_up_to(place) if self.busy else 0
        return changes > 0 and self.busy[changes - 1].is_busy

    def came_to_rest(self, first: int, last: int) -> bool:
        """Whether all such tasks had done, just before any of the outcomes in these places."""
        changes = range(self._changes_up_to(first - 1), self._changes_up_to(last))
        return any(not self.busy[number].is_busy for number in changes)

    def _changes_up_to(self, place: int) -> int:
        return bisect.bisect_right(self.busy, place, key=lambda change: change.place)

    def is_given_at(self, order: int) -> bool:
        """Whether the outcome in this place is one that a pass waits for, and has not been replaced."""
        step = self.outcomes[order]
        return step.given_order == order and self.by_name.get(step.name) is step

    def mark_to_retry(self, escaped: tuple[str, ...]) -> None:
        """Besides those that escaped, the steps that were cancelled as the errors made their way out."""
        start = len(self.outcomes)
        while start and _is_cancelled(self.outcomes[start - 1]):
            start -= 1
        steps = [self.by_name[name] for name in escaped if name in self.by_name]
        start = min([start, *(step.order for step in steps if step.ended)])
        steps += filter(_is_cancelled, self.outcomes[start:])
        self.to_retry = tuple(
            {step.name: None for step in steps if self._can_retry(step)} | dict.fromkeys(self.to_retry)
        )

    def reopen(self, entry: e.Reopened) -> None:
        """A call is made afresh at a new position, unless it was kept. Children go on from their records."""
        for name in entry.names:
            step = self.by_name[name]
            if step.began.call and not step.kept_call:
                del self.by_name[name]
                continue
            step.ended = step.kept_call = step.scoped = step.expired_order = None
            step.since = entry.at
            for index in step.reports.failed:
                step.reports.first_runs[index] = step.reports.latest[index].run + 1
            self.open[step.position] = step
        self.to_retry = self.to_reopen = ()

    def _can_retry(self, step: Step) -> bool:
        is_current = self.by_name.get(step.name) is step
        return is_current and step.ended is not None and step.ended.how not in ("done", "denied")


def _is_cancelled(step: Step) -> bool:
    return step.ended is not None and step.ended.how == "cancelled"

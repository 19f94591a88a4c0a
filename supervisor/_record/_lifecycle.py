"""What state a session is in, what it waits for, and when it can next go on.

Statuses, listings and resumption all come from here.

```
Idle ─▶ Queued ─▶ Active ─▶ Finished ─▶ (a new run)
                   ▲   │
                   └───┴── Waiting, Suspended
```

Two things are not in a record, and so are handed in: whether a living worker has `claimed` the session,
and the records of its `descendants`, which are the subagents that it waits for, on every level.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Literal, assert_never

import attrs
from msgspec import Struct

from . import entries as e
from ._parts import OpenCall
from ._record import Record
from ._steps import Step, Steps

Descendants = Mapping[str, Record]

NOW = 0.0
NEVER = math.inf

ENDED = ("completed", "failed", "limited", "cancelled")
"""The statuses under which a run is shown as over."""

_REASONS = ("approval", "signal", "timer")  # Of several waits, the one that names the run's reason.


@attrs.frozen(kw_only=True)
class WaitInfo:
    """One thing that a session waits for."""

    kind: str
    """`approval`, `signal`, `timer`, `batch` or a workflow's `children`. More may come."""
    session_id: str
    """The session that waits: the one asked about, or one of its subagents."""
    name: str | None = None
    """The approval's id, the signal's name, or that of the step whose children they are."""
    prompt: str | None = None
    """The question for a person, or the reason that an approval is needed."""
    since: float | None = None
    until: float | None = None
    """When it runs out of time. Both are seconds since 1970."""
    position: int | None = attrs.field(default=None, eq=False, repr=False)
    """That of the call which waits for a signal. It tells two waits of one name apart."""


class Idle(Struct, frozen=True):
    """It has had no run, or its caller has yet to start the first."""


class Queued(Struct, frozen=True):
    """It was submitted, resumed or woken, and no worker has claimed it since."""


class Active(Struct, frozen=True):
    """A living worker has claimed it."""


class Waiting(Struct, frozen=True):
    """Its run goes on when something that the record names has happened."""

    reason: str


class Suspended(Struct, frozen=True):
    """Its run stopped short through no fault of its own, and goes on when it is next run."""

    why: Literal["interrupted", "budget", "endpoint"]


class Finished(Struct, frozen=True):
    """Its run is over, and has no open calls."""

    status: e.Status
    reason: str | None


Lifecycle = Idle | Queued | Active | Waiting | Suspended | Finished


def lifecycle(record: Record, *, claimed: bool = False) -> Lifecycle:
    if claimed:
        return Active()
    state = state_of_run(record)
    return Queued() if record.is_woken and isinstance(state, (Idle, Finished)) else state


def state_of_run(record: Record) -> Lifecycle:
    """The state of the latest run, whoever has the session and whatever its mail asks for."""
    run = record.run
    if run.ended:
        return state_after(run.ended)
    if not run.number:
        return Idle()
    if run.is_queued:
        return Queued() if record.spec and not record.spec.by_hand else Idle()
    return Suspended("interrupted")


def state_after(ended: e.Ended) -> Waiting | Suspended | Finished:
    """The state in which an ending leaves a session."""
    if ended.is_final:
        return Finished(ended.status, ended.reason)
    if ended.status == "waiting":
        return Waiting(ended.reason or "approval")
    if ended.reason == "budget":
        return Suspended("budget")
    return Suspended("interrupted" if ended.reason == "suspended" else "endpoint")


def is_unfinished(record: Record) -> bool:
    """Whether it has a run that is under way or has only paused. Such a run's calls may stay open."""
    return record.run.number > 0 and not isinstance(state_of_run(record), Finished)


def is_busy(record: Record) -> bool:
    """Whether it has an unfinished run, or mail that asks for one."""
    return is_unfinished(record) or record.is_woken


def shows_as_ended(ended: e.Ended) -> bool:
    """Whether people are shown this as the run's end, even if it may yet go on."""
    return listed_as(state_after(ended), ended)[0] in ENDED


def listed_as(state: Lifecycle, ended: e.Ended | None) -> tuple[str, str | None]:
    """The status and the reason that people are shown."""
    match state:
        case Idle():
            return "idle", None
        case Queued():
            return "queued", None
        case Active():
            return "running", None
        case Waiting("deps"):
            return "queued", "deps"
        case Waiting(reason):
            return "waiting", reason
        case Suspended(why):
            return (ended.status, ended.reason) if ended and why != "interrupted" else ("suspended", None)
        case Finished(status, reason):
            return status, reason
        case _:
            assert_never(state)


def due_at(record: Record, state: Lifecycle, descendants: Descendants) -> float:
    """When a supervisor can next make progress with the session, without being given anything more.

    One that is over its budget, or waits for its provider, is due at once: whether there is money again, or
    an answer, is not in the record.
    """
    if record.run.cancelling and not isinstance(state, Finished):
        return NOW
    match state:
        case Queued():
            return record.run.not_before or NOW
        case Suspended("interrupted" | "budget") | Waiting("deps"):
            return NOW
        case Waiting():
            return _wait_ends_at(record, descendants)
        case Suspended("endpoint") if record.is_woken:
            return NOW
        case _:
            return NEVER


def is_under_way(record: Record, state: Lifecycle, descendants: Descendants, now: float) -> bool:
    """Whether it is running, or about to be. Until that is false, its run has no result to give."""
    if state == Suspended("budget") and not record.run.cancelling:
        return False
    return isinstance(state, (Active, Queued)) or due_at(record, state, descendants) <= now


def _wait_ends_at(record: Record, descendants: Descendants) -> float:
    """Nothing moves until people have given every answer. After that, any one wait's end will do."""
    if record.steps and not record.is_held:
        return _workflow_goes_on_at(record, record.steps)
    if asked := [call.asked for call in awaiting_people(record) if call.asked]:
        return max(NEVER if each.expires is None else each.expires for each in asked)
    if record.awaited_reply:
        return _ends_at(record, record.awaited_reply)
    # Once some calls have started, those that have not are waiting their turn behind them.
    started = [call for call in record.unanswered() if call.started]
    return min((_call_goes_on_at(record, call, descendants) for call in started), default=NOW)


def _workflow_goes_on_at(record: Record, steps: Steps) -> float:
    """Its steps wait side by side, so the end of any one wait will do."""
    if steps.idled is None:
        return NOW
    calls = (call for call in record.calls.values() if call.position not in steps.idled.ignored)
    until = NEVER if steps.idled.until is None else steps.idled.until
    return min([until, *(step_goes_on_at(record, call) for call in calls)])


def step_goes_on_at(record: Record, call: OpenCall) -> float:
    """When there is something to do about the open call of a workflow's step."""
    call = record.hold_on("tool_result", call.position) or call
    if call.asked and call.awaits_person:
        return NEVER if call.asked.expires is None else call.asked.expires
    return _ends_at(record, call.awaited) if call.awaited else NOW


def has_moving_children(record: Record, descendants: Descendants) -> bool:
    """Whether a workflow in the tree has a child that goes on with nobody's help, or has news of one."""
    for each in tree_of(record, descendants):
        steps = None if each.is_held else each.steps
        if steps and (steps.idled is None or any(step.moving for step in _awaited_steps(steps))):
            return True
        if each is not record and not each.is_subagent and not _is_paused(each, descendants):
            return True
    return False


def is_reported(state: Lifecycle) -> bool:
    """Whether a workflow's child that stops like this tells the workflow."""
    return state in (Waiting("approval"), Waiting("signal")) or not (
        isinstance(state, Waiting) or state == Suspended("interrupted")
    )


def _is_paused(child: Record, descendants: Descendants) -> bool:
    state = lifecycle(child)
    is_blocked = isinstance(state, Waiting) and is_reported(state) and due_at(child, state, descendants) > NOW
    return is_blocked or state == Suspended("budget")


def _awaited_steps(steps: Steps) -> list[Step]:
    ignored = steps.idled.ignored if steps.idled else ()
    return [step for step in steps.open.values() if step.position not in ignored]


def _call_goes_on_at(record: Record, call: OpenCall, descendants: Descendants) -> float:
    if call.awaited:
        return _ends_at(record, call.awaited)
    child = descendants.get(record.key_of(call)) if call.is_delegated else None
    if (
        child
        and isinstance(state := lifecycle(child), Waiting)
        and not waits_to_forward_to(record, child, descendants)
    ):
        return due_at(child, state, descendants)
    return NOW


def waits_to_forward_to(record: Record, child: Record, descendants: Descendants) -> list[WaitInfo]:
    """The waits in a child's tree for which its parent has a signal."""
    if not record.signals:
        return []
    return [
        wait
        for wait in waits_of(child, descendants)
        if wait.kind == "signal" and record.signal_named(wait.name, deadline=wait.until)
    ]


def _ends_at(record: Record, awaited: e.Awaited) -> float:
    if record.signal_for(awaited):
        return NOW
    return NEVER if awaited.deadline is None else awaited.deadline


def awaiting_people(record: Record) -> list[OpenCall]:
    """The session's own calls and held texts that nobody has answered."""
    if record.run.cancelling:
        return []
    return [call for call in (*record.calls.values(), *record.holds) if call.awaits_person]


def open_children(record: Record) -> list[str]:
    """The ids of the subagents that have yet to answer it, or of a workflow's children that have paused."""
    if record.steps:
        return [
            step.child_id(index)
            for step in _awaited_steps(record.steps)
            for index in sorted(step.reports.paused)
        ]
    return [record.key_of(call) for call in record.unanswered() if call.is_delegated]


def tree_of(record: Record, descendants: Descendants) -> Iterator[Record]:
    """The record, then those of its open subagents, depth first."""
    yield record
    for id in open_children(record):
        if id in descendants:
            yield from tree_of(descendants[id], descendants)


def waits_of(record: Record, descendants: Descendants) -> tuple[WaitInfo, ...]:
    """All that a session and its subagents still wait for."""
    return tuple(wait for each in tree_of(record, descendants) for wait in _own_waits(each))


def _own_waits(record: Record) -> Iterator[WaitInfo]:
    if record.run.cancelling:
        return
    for call in awaiting_people(record):
        assert call.asked
        yield WaitInfo(
            kind="approval",
            session_id=record.id,
            name=approval_id(record, call.position),
            prompt=call.asked.reason,
            since=call.asked.at,
            until=call.asked.expires,
        )
    for step in _awaited_steps(record.steps) if record.steps else ():
        if step.moving:
            yield WaitInfo(kind="children", session_id=record.id, name=step.name, since=step.since)
    for awaited in (record.awaited_reply, *(call.awaited for call in record.unanswered())):
        if awaited and not record.signal_for(awaited):
            yield WaitInfo(
                kind=awaited.wait,
                session_id=record.id,
                name=awaited.name,
                prompt=awaited.prompt,
                since=awaited.at,
                until=awaited.deadline,
                position=awaited.position,
            )


def waiting_ending(record: Record, descendants: Descendants) -> e.Ended:
    """How a run pauses whose open calls all wait."""
    if has_moving_children(record, descendants):
        return e.AWAITING_CHILDREN
    kinds = [wait.kind for wait in waits_of(record, descendants)]
    # A subagent's reply may have come already, and is still what its parent pauses for.
    kinds += ["batch" for each in tree_of(record, descendants) if each.awaited_reply]
    for each in tree_of(record, descendants):
        if each is not record and (ended := each.run.ended) and ended.reason == "provider":
            return e.Ended("waiting", "provider", ended.error)  # It is due at once, whatever else waits.
    reason = next((kind for kind in (*_REASONS, *kinds) if kind in kinds), "signal")
    return e.Ended("waiting", reason)


def approval_id(record: Record, position: int) -> str:
    """It ends with some of the session's token, so that it fits no later session that reuses the id.

    A subagent's id holds its parent's token already.
    """
    if record.opened and not record.is_subagent:
        return f"{record.id}:{position}-{record.opened.token[:6]}"
    return f"{record.id}:{position}"

"""Making the deadlines of a function's cancel scopes outlive the pass, though each pass makes them afresh.

The record has the deadlines that each step was under, innermost first, and when its outcome was given.
A later pass leaves each scope as much time after the step as it had then.
"""

import trio
from msgspec.structs import replace

from .._record import Step
from .._record import entries as e
from .._run import RunContext
from .._time import wall_time
from ._request import Request
from ._tasks import deadline_of, timed_scopes_of


def keep_deadlines(run: RunContext, request: Request, step: Step) -> None:
    """Call it when a pass takes up an open step. Those that an earlier pass recorded stand."""
    if step.scoped:
        request.deadlines = _deadlines_of(request)
    else:
        renew_deadlines(run, request, step)


def renew_deadlines(run: RunContext, request: Request, step: Step) -> bool:
    """Record a step's deadlines, if the function has moved any. Returns whether it has."""
    before, deadlines = request.deadlines, _deadlines_of(request)
    if deadlines == before:
        return False
    request.deadlines = deadlines
    offset = wall_time() - trio.current_time()
    times = [offset + max(deadline, trio.current_time()) for deadline in deadlines]
    recorded = step.scoped.times if step.scoped else ()
    if len(recorded) == len(before) == len(deadlines):  # A fresh scope is later than the recorded one.
        times = [recorded[at] if before[at] == deadlines[at] else time for at, time in enumerate(times)]
    if times:
        run.claim.add(e.Scoped(step.name, min(times), tuple(times) if len(times) > 1 else ()))
    return True


def carry_deadlines_on(run: RunContext, request: Request, step: Step) -> None:
    """Call it as a step's outcome is given."""
    if step.scoped and step.scoped.given_at is None:
        if request.deadlines:  # This pass has had it open.
            renew_deadlines(run, request, step)
        run.claim.add(replace(step.scoped, given_at=min(request.came_at, wall_time())))
    if step.scoped and step.scoped.given_at is not None:
        _restore(request, step.scoped, step.scoped.given_at)


def expire(request: Request, step: Step) -> bool:
    """Cancel the scope whose deadline passed while the step was open. Returns false if it has none now."""
    scopes = timed_scopes_of(request.task)
    if step.scoped:
        _restore(request, step.scoped, step.scoped.ends_at)
    if scopes:
        min(scopes, key=lambda scope: scope.deadline).cancel()
    return bool(scopes)


def note_any_expiry(run: RunContext, request: Request, step: Step) -> None:
    """Call it when the function cancels a step. If a deadline did that, later passes do not wait for it."""
    if step.expired_order is None and deadline_of(request.task) <= trio.current_time():
        renew_deadlines(run, request, step)
        run.claim.add(e.Expired(step.name))


def _restore(request: Request, scoped: e.Scoped, as_of: float) -> None:
    """Leave the scopes no more time than they had then. If a deploy has changed them, only the nearest."""
    scopes, times = timed_scopes_of(request.task), scoped.times
    if len(scopes) != len(times):
        scopes, times = sorted(scopes, key=lambda scope: scope.deadline)[:1], (scoped.ends_at,)
    for scope, time in zip(scopes, times, strict=False):
        scope.deadline = min(scope.deadline, trio.current_time() + max(0, time - as_of))


def _deadlines_of(request: Request) -> tuple[float, ...]:
    return tuple(scope.deadline for scope in timed_scopes_of(request.task))

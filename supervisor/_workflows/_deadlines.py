"""Making the deadline of a function's cancel scope outlive the pass, though each pass makes the scope afresh.

The record has the deadline that each step was under, and how much of it was left after the step.
"""

import trio

from .._record import NEVER, Step
from .._record import entries as e
from .._run import RunContext
from .._time import wall_time
from ._request import Request
from ._tasks import bring_deadline_to, deadline_of


def keep_deadline(run: RunContext, request: Request, step: Step) -> None:
    """Call it when a pass takes up an open step. A deadline that an earlier pass recorded stands."""
    if step.scope_ends_at is None:
        renew_deadline(run, request)
    else:
        request.deadline = deadline_of(request.task)


def renew_deadline(run: RunContext, request: Request) -> bool:
    """Record an open step's deadline, if the function has moved that. Returns whether it has."""
    deadline = deadline_of(request.task)
    if deadline == request.deadline:
        return False
    request.deadline = deadline
    if deadline < NEVER:
        run.claim.add(e.Scoped(request.name, wall_time() + max(0, deadline - trio.current_time())))
    return True


def carry_deadline_on(run: RunContext, request: Request, step: Step) -> None:
    """Call it as an outcome is given under a deadline. The scope then has what it had left the first time."""
    if step.scope_left is None:
        if request.deadline < NEVER:  # This pass has had it open.
            renew_deadline(run, request)
        if step.scope_ends_at is None:
            return
        left = max(0, step.scope_ends_at - min(request.came_at, wall_time()))
        run.claim.add(e.Scoped(step.name, step.scope_ends_at, left))
    assert step.scope_left is not None
    bring_deadline_to(request.task, trio.current_time() + step.scope_left)


def note_any_expiry(run: RunContext, request: Request, step: Step) -> None:
    """Call it when the function cancels a step. If a deadline did that, later passes do not wait for it."""
    if step.expired_order is None and deadline_of(request.task) <= trio.current_time():
        run.claim.add(e.Expired(step.name))

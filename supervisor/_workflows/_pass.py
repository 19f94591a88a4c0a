"""One pass through a workflow's function, from the top until it returns, raises or has only to wait.

Invariants:

- A step's outcome reaches the function only from the record, one at a time, in the record's order. Each
  goes as far as it can before the next is given, so every pass takes the same branches.
- No step takes effect until the function has caught up with the record.
- Once the pass is over, nothing that the function does is recorded, and none of its steps starts.
"""

import contextlib
import contextvars
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import outcome
import trio

from ...agents import ConfigError
from ...agents._base import fail_if_stop, interruptible, open_plain_nursery, protected
from .._record import NEVER, NOW, Step, Steps, Suspended, lifecycle, waiting_ending
from .._record import entries as e
from .._run import RunContext
from .._sessions import check_label, read_descendants
from .._time import Alarm, wall_time
from ._arrivals import SCOPE, Arrivals
from ._deadlines import carry_deadlines_on, expire, keep_deadlines, note_any_expiry, renew_deadlines
from ._order import Order
from ._request import Request, Work
from ._slot import Slot
from ._tasks import Tasks, deadline_of

_LINGER = 0.02  # Seconds that it stays loaded with nothing to do, for each step or child so far.
_LONGEST_LINGER = 30
_QUICK_TO_REPLAY = 50  # Steps and children, or tasks. So few are not worth keeping loaded for a person.
_SHORT = 60  # Seconds. It stays loaded for a cancel scope's deadline that is no further off.
_WRITE_DELAY = 0.002  # Seconds, so that one step's end and the next one's start share a commit.
_LONGEST_LEAD = 1  # Seconds for which a step that is advanced holds up those whose news came later.
_MARGIN = 1  # Seconds. Replay waits for the function until a deadline is this near.

_advancing: contextvars.ContextVar["Pass | None"] = contextvars.ContextVar("advancing", default=None)
"""Set in the tasks that do a step's work, such as the function of a `flow.call`."""


class _Unloaded(BaseException):
    """Raised by a step that shields itself from the end of the pass."""


class Pass:
    def __init__(self, run: RunContext) -> None:
        self.run = run
        self.returned: outcome.Outcome[Any] | None = None
        self.not_given: list[str] = []
        """The steps that had ended when the function cancelled them, so that it never had their outcomes."""
        self._alarm = Alarm()
        self._tasks = Tasks(self._alarm.ring)
        self._slot = Slot(run)
        self._names: set[str] = set()
        self._requests: dict[str, Request] = {}
        """Each is also in one of the next four, unless it is being advanced."""
        self._unstarted: list[Request] = []
        self._arrivals = Arrivals(run.record)
        self._order = Order(self._steps, self._requests, self._tasks)
        self._were_cancelled: dict[str, Request] = {}
        """Steps that an earlier pass cancelled. They wait for this one to do the same."""
        self._busy = 0
        """How many steps are being advanced or cancelled."""
        self._leader: tuple[Request, float] | None = None
        """The step that is taking what came first, and until when the others wait for it."""
        self._is_out_of_tokens = False
        self._is_over = False

    async def take(self, function: Callable[[], Awaitable[Any]]) -> e.Ended | None:
        """Returns how the run pauses, or `None` once the function has `returned`."""
        shield = trio.CancelScope(shield=True)  # So that the function's own cancels can be told from ours.
        self.run.on_change = self._note_news
        self.run.claim.write_delay = _WRITE_DELAY
        async with open_plain_nursery() as self._workers, open_plain_nursery() as nursery:
            try:
                with self._tasks.running(nursery, functools.partial(self._call, function, shield)):
                    is_idle = await self._drive()
            finally:
                self._is_over = True
                self.run.on_change = self._alarm.ring  # So that the run does not keep the pass alive.
                shield.cancel()
                for request in self._requests.values():
                    request.given.set()
            if is_idle:
                self._tasks.lift_shields()
        if is_idle:
            return await self._pause()
        if self.returned:
            return None
        return e.OUT_OF_TOKENS if self._is_out_of_tokens else e.SUSPENDED

    @protected
    async def step(self, name: str, kind: str, make_work: Callable[[], Work]) -> Any:
        """For the function's tasks: wait for the outcome of the step with this name."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._is_over:
            raise _Unloaded
        if _advancing.get() is self:
            raise ConfigError(f"the step {name!r} is inside another; take it in the workflow's own function")
        self._check_name(name, kind)
        try:
            work = make_work()
        except ConfigError as error:
            raise ConfigError(f"the step {name!r}: {error}") from None
        request = self._requests[name] = Request(name, work, trio.lowlevel.current_task())
        self._tasks.in_steps.add(request.task)
        self._sort(request)
        try:
            await request.given.wait()
        except trio.Cancelled:
            if not self._is_over:
                self._cancel(request)
            if name in self._requests:  # A deadline did it, and that is heard of in the order of outcomes.
                with trio.CancelScope(shield=True):
                    await request.given.wait()
            raise
        if self._is_over:
            raise _Unloaded
        if request.error:
            raise request.error
        return work.outcome(self._steps.by_name[name])

    # Deciding what comes next.

    @property
    def _steps(self) -> Steps:
        return self.run.record.steps or Steps()

    @property
    def _is_stopping(self) -> bool:
        return bool(self.returned) or self.run.is_handing_over or self._is_out_of_tokens

    def _note_news(self) -> None:
        self._arrivals.has_news = True
        self._alarm.ring()

    async def _drive(self) -> bool:
        """Returns whether it has recorded that it is idle."""
        while True:
            await self._tasks.let_run()
            self._alarm.reset()
            if self._give_next_outcome():
                continue
            if self._is_stopping and not self._busy:
                return False
            if self._is_stopping:
                await self._sleep_until(NEVER)
            elif not self._order.has_caught_up():
                await self._sleep_until(wall_time() + _MARGIN / 2)
            else:
                self._begin_steps()
                self._record_if_busy(len(self._steps.outcomes))
                self._advance_steps()
                if await self._rest():
                    self._record_idle()
                    return True

    def _give_next_outcome(self) -> bool:
        if (name := self._order.first()) is None:
            return False
        request, step = self._requests[name], self._steps.by_name[name]
        deadline = deadline_of(request.task)
        has_time = deadline == NEVER or deadline > trio.current_time() + _MARGIN
        place = self._order.take_first(may_wait=has_time or step.expired_order is not None)
        if place is None:
            return False
        if place != step.given_order:  # Its deadline has passed since it was put in order.
            return True
        if not self._order.is_replayed(place):
            self._record_if_busy(place)
        request.has_had_turn = True
        if request.is_cancelled:
            self._give(request)
        elif step.expired_order is None or not expire(request, step):
            self._give_outcome(request, step)
        return True

    def _give_outcome(self, request: Request, step: Step) -> None:
        if step.has_outcome:
            self._give(request)
            carry_deadlines_on(self.run, request, step)
        else:  # A deploy has taken its deadline away.
            self._sort_as_unanswered(request, step)

    def _record_if_busy(self, place: int) -> None:
        """A later pass must know whether to wait for the function's own sleeps and threads."""
        steps, is_busy = self.run.record.steps, not self._tasks.are_idle()
        if steps and is_busy != steps.was_busy_at(place):
            self.run.claim.add(e.Busy(place, is_busy))

    def _begin_steps(self) -> None:
        """Record the new steps. They can now be advanced, as can those that an earlier pass left open."""
        unstarted, self._unstarted = self._unstarted, []
        for request in unstarted:
            if request.is_cancelled:
                continue
            if request.name not in self._steps.by_name:
                if self.run.is_out_of_tokens:
                    self._is_out_of_tokens = True
                    self._alarm.ring()
                    return
                request.work.begin()
            keep_deadlines(self.run, request, self._steps.by_name[request.name])
            self._arrivals.add(request)

    def _advance_steps(self) -> None:
        """What has come goes one at a time, so that a race's loser is cancelled before it takes anything."""
        if self._leader and (self._leader[0].busy is None or self._leader[1] <= wall_time()):
            self._leader = None
        while not self._is_out_of_tokens and (first := self._arrivals.first()):
            request, (came_at, number) = first
            if came_at != NOW and self._leader:
                return
            self._arrivals.remove(request.name)
            step = self._steps.by_name[request.name]
            if number != SCOPE:
                request.came_at = came_at or NEVER
                self._leader = (request, wall_time() + _LONGEST_LEAD) if came_at else self._leader
                self._advance_soon(request)
            elif renew_deadlines(self.run, request, step):
                self._arrivals.add(request)
            else:
                expire(request, step)
                return

    # Waiting, loaded or not.

    async def _rest(self) -> bool:
        """Wait for something to do. Returns true at once if the function had better be unloaded."""
        if not self._busy and self._requests and self._tasks.are_idle() and not self._alarm.has_rung:
            if not self._were_cancelled and await self._linger():
                return False
            if self._is_at_rest():
                return not self._reopen_cancelled_steps()
        await self._sleep_until(min(self._arrivals.next_due, self._leader[1] if self._leader else NEVER))
        return False

    def _is_at_rest(self) -> bool:
        """Whether only a step's outcome, or a distant deadline around a step, can move the function on."""
        soon = trio.current_time() + _SHORT
        is_near = any(deadline_of(request.task) < soon for request in self._requests.values())
        return not is_near and self._tasks.are_all_idle()

    def _reopen_cancelled_steps(self) -> bool:
        """The function has changed, and cancels them no more. Returns whether there are any."""
        requests = list(self._were_cancelled.values())
        self._were_cancelled.clear()
        if requests:
            self.run.claim.add(e.Reopened(tuple(each.name for each in requests), wall_time()))
            self._unstarted += requests
        return bool(requests)

    async def _linger(self) -> bool:
        """Stay loaded, with no slot, for a time in proportion to what a new pass would cost.

        Returns whether something came. So a long workflow is not replayed after each of its steps.
        """
        run, steps = self.run, self._steps
        due = self._arrivals.next_due
        size = max(steps.size, self._tasks.count)
        until = wall_time() + min(_LINGER * size, _LONGEST_LINGER)
        is_worth_it = size > _QUICK_TO_REPLAY or due <= until
        if run.parent or not (is_worth_it or any(step.moving for step in steps.open.values())):
            return False
        await self._sleep_until(min(due, until))
        return self._alarm.has_rung or due <= until

    async def _sleep_until(self, when: float) -> None:
        """Or until something changes. While steps only wait, so does the clock of `run_timeout`."""
        self._slot.leave_if_unused()
        if not self._tasks.is_any_woken:
            with self.run.clock if self._requests and not self._busy else contextlib.nullcontext():
                await self._alarm.sleep_until(when)

    def _record_idle(self) -> None:
        steps = self._steps
        awaited = [steps.by_name[name] for name in self._requests]
        countdown = min((step.moving for step in awaited if step.began.step == "map"), default=0)
        for request in self._requests.values():
            if renew_deadlines(self.run, request, steps.by_name[request.name]):
                self._arrivals.add(request)
        until = self._arrivals.next_due
        ignored = tuple(step.position for step in steps.open.values() if step.name not in self._requests)
        self.run.claim.add(e.Idled(countdown, None if until == NEVER else until, ignored))

    async def _pause(self) -> e.Ended:
        run = self.run
        descendants = await read_descendants(run.services.journal, run.record)
        ending = waiting_ending(run.record, descendants)
        if any(lifecycle(child) == Suspended("budget") for child in descendants.values()):
            is_stuck = ending != e.AWAITING_CHILDREN and run.services.ledger.is_spent_for(run.rank.group)
            return e.OVER_BUDGET if is_stuck else e.AWAITING_CHILDREN
        return ending

    # Requests.

    def _check_name(self, name: str, kind: str) -> None:
        if not name:
            raise ConfigError(f"a step needs a name, as in flow.{kind}('plan', ...)")
        check_label("a step's name", name)
        if name in self._names:
            raise ConfigError(
                f"two steps are named {name!r}; give each its own name, and in a loop number them"
            )
        self._names.add(name)
        if (step := self._steps.by_name.get(name)) and step.began.step != kind:
            raise ConfigError(
                f"the step {name!r} was recorded as flow.{step.began.step}, and is now flow.{kind}; "
                "give it a new name"
            )

    def _sort(self, request: Request) -> None:
        """Put a request where the state of its step says that it belongs."""
        step = self._steps.by_name.get(request.name)
        if step and step.given_order is not None:
            self._order.add(step.given_order, request.name)
        else:
            self._sort_as_unanswered(request, step)
        self._alarm.ring()

    def _sort_as_unanswered(self, request: Request, step: Step | None) -> None:
        if step and step.ended:
            self._were_cancelled[request.name] = request
        else:
            self._unstarted.append(request)

    def _give(self, request: Request) -> None:
        self._forget(request)
        request.given.set()

    def _forget(self, request: Request) -> None:
        self._requests.pop(request.name, None)
        self._were_cancelled.pop(request.name, None)
        self._arrivals.remove(request.name)
        self._tasks.in_steps.discard(request.task)

    def _cancel(self, request: Request) -> None:
        request.is_cancelled = True
        if (step := self._steps.by_name.get(request.name)) is None:
            self._forget(request)
            return
        if step.given_order is not None:
            self.not_given.append(step.name)
        note_any_expiry(self.run, request, step)
        if step.expired_order is None or request.has_had_turn:
            self._forget(request)
        else:
            self._arrivals.remove(step.name)
            self._order.add(step.expired_order, step.name)
        if request.busy:
            request.busy.cancel()
        elif step.ended is None:
            self._advance_soon(request)

    def _advance_soon(self, request: Request) -> None:
        step = self._steps.by_name[request.name]
        request.busy = trio.CancelScope()
        self._busy += 1
        self._slot.calls += step.began.step == "call"
        self._workers.start_soon(self._advance, request, step, request.busy)

    @protected
    async def _advance(self, request: Request, step: Step, scope: trio.CancelScope) -> None:
        _advancing.set(self)
        try:
            with scope:
                if step.began.step == "call" and not request.is_cancelled:
                    await self._slot.take()
                may_have_lost = request.came_at < NEVER and self._order.first()  # To one that has just ended.
                if not (request.is_cancelled or may_have_lost):
                    await request.work.advance(step)
        except ConfigError as error:
            request.error = ConfigError(f"the step {step.name!r}: {error}")
            self._give(request)
        if request.is_cancelled and step.ended is None:
            await request.work.cancel(step)
            if step.position in self._steps.open:
                self.run.claim.add(e.StepEnded(step.name, "cancelled"))
            self._note_news()  # A signal that it had taken is free again.
        elif not (request.is_cancelled or request.error):
            if step.ended:
                self._order.add(step.order, request.name)
            else:
                self._arrivals.add(request)
        request.busy = None
        self._busy -= 1
        self._slot.calls -= step.began.step == "call"
        self._alarm.ring()

    @protected
    async def _call(self, function: Callable[[], Awaitable[Any]], shield: trio.CancelScope) -> None:
        with shield:
            returned: outcome.Outcome[Any] = await outcome.acapture(_call_users_code, function)
            if error := _interrupt_in(returned):
                raise error
            if not self._is_over:
                self.returned = returned
                self._alarm.ring()


@interruptible
async def _call_users_code(function: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return await function()
    except BaseException as error:
        fail_if_stop(error)
        raise


def _interrupt_in(returned: outcome.Outcome[Any]) -> BaseException | None:
    """Ctrl-C is no failure of the function's."""
    errors = [returned.error] if isinstance(returned, outcome.Error) else []
    return BaseExceptionGroup("", errors).subgroup(KeyboardInterrupt) if errors else None

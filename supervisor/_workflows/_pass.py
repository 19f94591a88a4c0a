"""One pass through a workflow's function, from the top until it returns, raises or has only to wait.

Invariants:

- A step's outcome reaches the function only from the record, one at a time, in the record's order. Each
  goes as far as it can before the next is given, so every pass takes the same branches.
- No step takes effect while a recorded outcome has yet to be given.
- Once the pass is over, nothing that the function does is recorded, and none of its steps starts.
"""

import contextvars
import functools
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import outcome
import trio
from msgspec import Struct, field

from ...agents import ConfigError
from ...agents._base import fail_if_stop, interruptible, open_plain_nursery, protected
from .._record import NEVER, Step, Steps, Suspended, lifecycle, waiting_ending
from .._record import entries as e
from .._run import RunContext
from .._sessions import check_label, read_descendants
from .._time import Alarm, wall_time
from ._order import Order
from ._slot import Slot
from ._tasks import Tasks, expire_deadline

_LINGER = 0.02  # Seconds that it stays loaded with nothing to do, for each step or child so far.
_LONGEST_LINGER = 30
_QUICK_TO_REPLAY = 50  # Steps and children. So few are not worth keeping loaded for a person.
_SHORT = 60  # Seconds. It stays loaded for a cancel scope's deadline that is no further off.
_WRITE_DELAY = 0.002  # Seconds, so that one step's end and the next one's start share a commit.

_advancing: contextvars.ContextVar["Pass | None"] = contextvars.ContextVar("advancing", default=None)
"""Set in the tasks that do a step's work, such as the function of a `flow.call`."""


class Work(Protocol):
    """What one kind of step does. Its state is in the record, so any pass can go on with it."""

    def begin(self) -> None:
        """Record the step."""

    async def advance(self, step: Step) -> None:
        """Do all that can be done now, and record the step's end if that has come."""

    async def cancel(self, step: Step) -> None:
        """Stop what the step has started. If it turns out to be over, record its end."""

    def due_at(self, step: Step) -> float:
        """When there is more to do. A child's report counts besides."""
        ...

    def outcome(self, step: Step) -> Any:
        """What a step that has ended returns or raises."""


class _Unloaded(BaseException):
    """Raised by a step that shields itself from the end of the pass."""


class _Request(Struct, eq=False):
    """A task of the function, waiting in a step."""

    name: str
    work: Work
    task: trio.lowlevel.Task
    deadline: float
    """That of the function's cancel scopes, by Trio's clock."""
    given: trio.Event = field(default_factory=trio.Event)
    error: ConfigError | None = None
    busy: trio.CancelScope | None = None
    """Set while a task advances or cancels the step."""
    is_stale: bool = False
    """Whether something has changed since that task began."""
    is_cancelled: bool = False


class Pass:
    def __init__(self, run: RunContext) -> None:
        self.run = run
        self.returned: outcome.Outcome[Any] | None = None
        self.not_given: list[str] = []
        """The steps that had ended when the function cancelled them, so that it never had their outcomes."""
        self._names: set[str] = set()
        self._requests: dict[str, _Request] = {}
        self._unstarted: list[_Request] = []
        self._order = Order(self._steps, self._requests)
        self._were_cancelled: dict[str, _Request] = {}
        """Steps that an earlier pass cancelled. They wait for this one to do the same."""
        self._timed: dict[str, _Request] = {}
        """The started steps that anything but a child's report may move on."""
        self._busy = 0
        """How many steps are being advanced or cancelled."""
        self._slot = Slot(run)
        self._reports_seen = len(self._steps.reported)
        self._is_out_of_tokens = False
        self._is_over = False
        self._alarm = Alarm()

    async def take(self, function: Callable[[], Awaitable[Any]]) -> e.Ended | None:
        """Returns how the run pauses, or `None` once the function has `returned`."""
        shield = trio.CancelScope(shield=True)  # So that the function's own cancels can be told from ours.
        self.run.on_change = self._alarm.ring
        self.run.claim.write_delay = _WRITE_DELAY
        async with open_plain_nursery() as self._workers, open_plain_nursery() as nursery:
            self._tasks = Tasks(nursery)
            try:
                with self._tasks.running(functools.partial(self._call, function, shield)):
                    is_idle = await self._drive()
            finally:
                self._is_over = True
                shield.cancel()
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
        request = _Request(name, work, trio.lowlevel.current_task(), trio.current_effective_deadline())
        self._requests[name] = request
        self._sort(request)
        try:
            await request.given.wait()
        except trio.Cancelled:
            if not self._is_over:
                self._cancel(request)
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

    @property
    def _may_start(self) -> bool:
        return not (self._order.first() or self._is_stopping)

    async def _drive(self) -> bool:
        """Returns whether it has recorded that it is idle."""
        pause = 0.005
        while True:
            await self._tasks.let_run()
            self._alarm.reset()
            if self._give_next_outcome():
                continue
            if self._may_start:
                self._start_steps()
            if self._busy:
                await self._sleep_until(self._next_due())
            elif self._is_stopping:
                return False
            elif self._order.first() or not self._requests or not self._is_at_rest():
                await self._sleep_until(min(self._next_due(), wall_time() + pause))
                pause = 0.005 if self._alarm.has_rung else min(2 * pause, 1)
            elif self._were_cancelled:  # The function has changed, and cancels them no more.
                self._give(next(iter(self._were_cancelled.values())))
            elif not await self._linger():
                self._record_idle()
                return True

    def _is_at_rest(self) -> bool:
        """Whether only a step's outcome, or a distant deadline, can move the function on."""
        soon = trio.current_time() + _SHORT
        return self._tasks.are_idle() and all(request.deadline >= soon for request in self._requests.values())

    def _give_next_outcome(self) -> bool:
        if (name := self._order.first()) is None:
            return False
        request = self._requests[name]
        place = self._order.take_first(
            may_wait=lambda: request.deadline == NEVER and not self._tasks.are_idle()
        )
        if place is None:
            return False
        if self._steps.by_name[name].expired_order == place and request.deadline < NEVER:
            expire_deadline(request.task)
        else:
            self._give(request)
        return True

    def _start_steps(self) -> None:
        """Begin the new steps, and advance those for which something has come."""
        unstarted, self._unstarted = self._unstarted, []
        for request in unstarted:
            if request.name in self._requests:
                if request.name not in self._steps.by_name:
                    if self.run.is_out_of_tokens:
                        self._is_out_of_tokens = True
                        return
                    request.work.begin()
                self._record_deadline(request)
                self._advance_soon(request)
        steps, now = self._steps, wall_time()
        for position in set(steps.reported[self._reports_seen :]):
            if request := self._requests.get(steps.by_position[position].name):
                self._advance_soon(request)
        self._reports_seen = len(steps.reported)
        for request in list(self._timed.values()):
            if self._scope_ends_at(request) <= now:
                request.deadline = trio.current_time()
                self._timed.pop(request.name)
                expire_deadline(request.task)
            elif self._due_at(request) <= now:
                self._advance_soon(request)

    def _record_deadline(self, request: _Request) -> None:
        """A cancel scope starts afresh in each pass, so its deadline is kept as the step first met it."""
        if request.deadline < NEVER and self._steps.by_name[request.name].scope_ends_at is None:
            ends_at = wall_time() + (request.deadline - trio.current_time())
            self.run.claim.add(e.Scoped(request.name, ends_at))

    def _scope_ends_at(self, request: _Request) -> float:
        ends_at = self._steps.by_name[request.name].scope_ends_at
        return NEVER if ends_at is None or request.deadline == NEVER else ends_at

    def _due_at(self, request: _Request) -> float:
        return min(request.work.due_at(self._steps.by_name[request.name]), self._scope_ends_at(request))

    def _next_due(self) -> float:
        return min(map(self._due_at, self._timed.values()), default=NEVER) if self._may_start else NEVER

    # Waiting, loaded or not.

    async def _linger(self) -> bool:
        """Stay loaded, with no slot, for a time in proportion to what a new pass would cost.

        Returns whether something came. So a long workflow is not replayed after each of its steps.
        """
        run, steps = self.run, self._steps
        due = self._next_due()
        until = wall_time() + min(_LINGER * steps.size, _LONGEST_LINGER)
        may_be_soon = due <= until or any(step.moving for step in steps.open.values())
        if run.parent or not (may_be_soon or steps.size > _QUICK_TO_REPLAY):
            return self._alarm.has_rung
        with run.clock:
            await self._sleep_until(min(due, until))
        return self._alarm.has_rung or due <= until

    async def _sleep_until(self, when: float) -> None:
        """Or until something changes."""
        self._slot.leave_if_unused()
        await self._alarm.sleep_until(when)

    def _record_idle(self) -> None:
        steps = self._steps
        awaited = [steps.by_name[name] for name in self._requests]
        countdown = min((step.moving for step in awaited if step.began.step == "map"), default=0)
        until = self._next_due()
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

    def _sort(self, request: _Request) -> None:
        """Put a request where the state of its step says that it belongs."""
        step = self._steps.by_name.get(request.name)
        if step and step.given_order is not None and (step.ended or request.deadline < NEVER):
            self._order.add(step.given_order, request.name)
        elif step and step.ended:
            self._were_cancelled[request.name] = request
        else:
            self._unstarted.append(request)
        self._alarm.ring()

    def _give(self, request: _Request) -> None:
        self._forget(request)
        request.given.set()

    def _forget(self, request: _Request) -> None:
        for table in (self._requests, self._timed, self._were_cancelled):
            table.pop(request.name, None)

    def _cancel(self, request: _Request) -> None:
        self._forget(request)
        request.is_cancelled = True
        step = self._steps.by_name.get(request.name)
        if step and step.given_order is not None:
            self.not_given.append(step.name)
        if step and step.expired_order is None and request.deadline <= trio.current_time():
            self.run.claim.add(e.Expired(step.name))
        if request.busy:
            request.busy.cancel()
        self._advance_soon(request)
        self._alarm.ring()

    def _advance_soon(self, request: _Request) -> None:
        step = self._steps.by_name.get(request.name)
        request.is_stale = True
        if step and step.ended is None and request.busy is None:
            request.busy = trio.CancelScope()
            self._timed.pop(request.name, None)
            self._busy += 1
            self._slot.calls += step.began.step == "call"
            self._workers.start_soon(self._advance, request, step, request.busy)

    @protected
    async def _advance(self, request: _Request, step: Step, scope: trio.CancelScope) -> None:
        _advancing.set(self)
        try:
            with scope:
                if step.began.step == "call":
                    await self._slot.take()
                while request.is_stale and step.ended is None and not request.is_cancelled:
                    request.is_stale = False
                    await request.work.advance(step)
        except ConfigError as error:
            request.error = ConfigError(f"the step {step.name!r}: {error}")
            self._give(request)
        if request.is_cancelled and step.ended is None:
            await request.work.cancel(step)
            if step.position in self._steps.open:
                self.run.claim.add(e.StepEnded(step.name, "cancelled"))
        elif step.ended and request.name in self._requests:
            self._sort(request)
        elif request.name in self._requests and (step.began.call or self._due_at(request) < NEVER):
            self._timed[request.name] = request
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

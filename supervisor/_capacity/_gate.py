"""The gate that every call to one model passes: a queue and a timer round three pure parts.

`Throttle` says when the limits let a call go, `Health` whether the endpoint is down, and `_denials` whether
it says no to everyone.

Every ticket goes back exactly once, through `succeed`, `fail` or `withdraw`. While anybody waits, one task
sleeps until the first of them may go. A call can wait at several gates at once, and takes the first ticket.
"""

import math
from collections.abc import Callable, Sequence

import trio
from msgspec import Struct, field

from ...agents import ModelInfo, Provider, ProviderError, Reply, Usage
from ...agents._base import protected
from .._log import warn
from .._policy import Outlook, RateLimit, too_long_a_wait
from ._denials import IN_A_ROW, Bar, Refusals, is_hopeless
from ._health import Failures, Health
from ._queue import FairQueue, Rank, Waiter
from ._rooms import Rooms
from ._sizes import Forecast, Size
from ._throttle import QUOTA_TO_RETURN, Flight, Throttle

_LONG_HOLD = 60  # A wait that is worth a line in the log, and a second look by those who wait.
_CHECK_GAP = 4  # The least time between two checks of whether the endpoint is up.
_BARRED_GAP = 30  # Between two tries of a bad key, where calls have somewhere else to go.
_NO_SIZE = Size()
_OUTAGE_TO_END = "an outage to end"


class Caller(Struct, eq=False):
    """One model call at one gate, across its attempts."""

    gate: "Gate"
    session_id: str
    rank: Rank
    timeout: float
    """For one attempt."""
    characters: int = 0
    max_output: int = 0
    """These two are known only where tokens are counted."""
    failures: Failures = field(default_factory=Failures)
    refusals: Failures = field(default_factory=Failures)
    verdict: ProviderError | None = None
    """The error with which it was turned away, since no call can succeed."""


class Ticket(Struct, eq=False):
    """Leave to make one attempt."""

    caller: Caller
    flight: Flight


class Gate:
    def __init__(self, provider: Provider, info: ModelInfo, limit: RateLimit, nursery: trio.Nursery) -> None:
        self.name = info.name
        self.throttle = Throttle(limit, info.max_concurrency)
        self.rooms = Rooms()
        self.queued = 0
        self.resting: dict[Caller, float] = {}
        """The calls that wait outside the queue for their next attempt, and until when."""
        self.ever_reached = False
        """Whether the endpoint has ever accepted a connection."""
        self.on_queue: Callable[[], None] | None = None
        """Called whenever a call has to wait."""
        self._provider = provider  # Its address may be this gate's key, so it must not be reused.
        self._can_check = info.gate_key is not None
        self._nursery = nursery
        self._health = Health()
        self._refusals = Refusals()
        self._bar = Bar()
        self._forecast = Forecast()
        self._queue = FairQueue[Ticket | None]()
        self._timer: trio.CancelScope | None = None
        self._youngest = 0
        self._last_error: ProviderError | None = None
        self._succeeded_at = -math.inf
        self._checked_at = -math.inf

    # How things stand.

    @property
    def is_down(self) -> bool:
        return self._health.down_since is not None

    @property
    def is_barred(self) -> bool:
        return self._bar.is_set

    @property
    def outlook(self) -> Outlook:
        is_refusing = not self.is_down and self._refusals.since is not None
        return Outlook(
            down_since=self._refusals.since if is_refusing else self._health.down_since,
            is_refusing=is_refusing,
            is_unreachable=self._last_error is not None and not self.ever_reached,
            held_until=self.throttle.held_until,
            succeeded_at=self._succeeded_at,
        )

    def next_release(self) -> tuple[float, str] | None:
        """When the first of those who wait may go, and what it waits for."""
        if waiter := self._queue.peek():
            return self._wait_of(waiter.wish[self])
        if self.resting and not self.throttle.in_flight:
            was_refused = self._last_error is not None and self._last_error.kind == "throttled"
            return min(self.resting.values()), QUOTA_TO_RETURN if was_refused else _OUTAGE_TO_END
        return None

    def wants_probe(self, now: float) -> bool:
        """Whether it is out of use, and is due a call that would show it to be back."""
        if self.throttle.in_flight:
            return False
        if self.is_down:
            return self._health.ready_at <= now
        return self.is_barred and now - self.throttle.last_busy > _BARRED_GAP

    def likely_usage(self, ticket: Ticket) -> Usage:
        """For a budget to reserve. Until a reply has shown better, each character may be a token."""
        size = ticket.flight.size
        input = size.input if self._forecast.has_learnt else ticket.caller.characters
        return Usage(math.ceil(input), math.ceil(size.output))

    def _likely_size(self, caller: Caller) -> Size:
        if not caller.characters:
            return _NO_SIZE
        return self._forecast.likely(caller.characters, caller.max_output, self.throttle.in_flight)

    def blames(self, caller: Caller) -> bool:
        """Whether a call's failures have been shown to be its own."""
        return self._health.blames(trio.current_time(), caller.failures, can_check=self._can_check)

    # Going in.

    def enter_nowait(self, caller: Caller) -> Ticket | None:
        """A ticket, if nobody is ahead and no limit holds the call."""
        now = trio.current_time()
        if self.queued and self._queue.peek():
            return None
        may_hold = self.throttle.may_hold(now) or self._bar.is_set or self._health.down_since is not None
        if may_hold and self._wait_of(caller)[0] > now:
            return None
        return self._issue(caller, now)

    def join(self, waiter: Waiter[Ticket | None]) -> None:
        """Queue a waiter, whose wish holds its `Caller` for this gate. It must `leave` afterwards."""
        self.queued += 1
        self._queue.push(waiter)
        if self.on_queue:
            self.on_queue()
        self.release()

    def leave(self) -> None:
        self.queued -= 1
        self.release()

    def place_for(self, caller: Caller) -> Rank:
        """A call that keeps being refused goes to the back of its line, lest it be the reason."""
        self._youngest = max(self._youngest, caller.rank.age)
        if caller.refusals.count < IN_A_ROW:
            return caller.rank
        return caller.rank._replace(age=self._youngest + 1)

    def release(self) -> None:
        """Serve all who may go now, and set the timer for the next."""
        if not (self.queued or self._timer):
            return
        now = trio.current_time()
        deadline = now
        while waiter := self._queue.peek():
            deadline = self._wait_of(waiter.wish[self])[0]
            if deadline > now:
                break
            waiter = self._best_probe() if self.is_down else waiter
            self._queue.take_turn()
            waiter.serve(self._issue(waiter.wish[self], now))
        if self._timer:
            self._timer.deadline = deadline
        elif deadline > now:
            self._timer = trio.CancelScope(deadline=deadline)
            self._nursery.start_soon(self._keep_time)

    # Coming out.

    def succeed(self, ticket: Ticket, reply: Reply) -> None:
        now = trio.current_time()
        caller = ticket.caller
        if caller.characters and reply.usage.input_tokens:
            self._forecast.learn(caller.characters, reply.usage)
        self.throttle.succeed(now, ticket.flight, reply, caller.timeout)
        self._note_success(now, ticket.flight.number, caller.failures.count)

    def fail(self, ticket: Ticket, error: ProviderError) -> None:
        now = trio.current_time()
        self.ever_reached |= error.kind != "unreachable"
        if error.retryable:
            self._last_error = _copy(error)
        if error.kind == "throttled":
            self._refuse(now, ticket, error)
        else:
            self.throttle.fail(now, ticket.flight, ticket.caller.timeout)
            if error.retryable:
                self._note_failure(now, ticket, error)
            else:
                self._note_rejection(ticket, error)
        self.release()

    def withdraw(self, ticket: Ticket, *, sent: bool) -> None:
        """The attempt was cancelled, or never made."""
        if sent:
            self.throttle.leave(trio.current_time())
        else:
            self.throttle.take_back(trio.current_time(), ticket.flight)
        self.release()

    def begin_check(self, caller: Caller) -> int | None:
        """The number for a trivial request, if one is needed to tell whose fault a call's failures are."""
        now = trio.current_time()
        is_due = self._can_check and self.ever_reached and now - self._checked_at >= _CHECK_GAP
        if not (is_due and self._health.is_in_doubt(now, caller.failures)):
            return None
        self._checked_at = now
        self.throttle.sends += 1
        return self.throttle.sends

    def pass_check(self, number: int) -> None:
        self._note_success(trio.current_time(), number, 0)

    def give_up(self, waited: float) -> ProviderError:
        """The error for a call that stops waiting. When the last one has, the gate starts afresh."""
        if not self.queued:
            self.throttle.start_afresh()
            self._health = Health(last_success=self._health.last_success)
            self._refusals.clear()
        last = self._last_error or ProviderError("no reply")
        if not self.ever_reached:
            return ProviderError(str(last), kind=last.kind)
        why = f"gave up after {waited:.0f} s without a success (max_outage). Last error: {last}"
        return ProviderError(why, kind="outage", retryable=True, status=last.status)

    def too_long_a_wait(self, seconds: float) -> ProviderError:
        return too_long_a_wait(self._last_error or ProviderError("no reply"), seconds)

    # The workings.

    def _wait_of(self, caller: Caller) -> tuple[float, str]:
        """When the call could go if it were first in line, and what it would wait for."""
        if self._bar.is_set and self.throttle.in_flight:
            return math.inf, "a call to show whether the key and the model work"
        is_urgent = self.queued > 0 and self._queue.has_lower(caller.rank.priority)
        longest = max(self.throttle.waits(self._likely_size(caller), is_urgent=is_urgent))
        if self._health.ready_at > longest[0]:
            return self._health.ready_at, _OUTAGE_TO_END
        return longest

    def _issue(self, caller: Caller, now: float) -> Ticket:
        self._health.send(now)
        return Ticket(caller, self.throttle.send(now, self._likely_size(caller)))

    def _best_probe(self) -> Waiter[Ticket | None]:
        """The call that is least likely to be at fault itself."""
        return min(self._queue, key=lambda waiter: waiter.wish[self].failures.count)

    @protected
    async def _keep_time(self) -> None:
        while self._timer:
            with self._timer:
                await trio.sleep_forever()
            self._timer = trio.CancelScope()
            self.release()
            if not self._queue.peek():
                self._timer = None

    def _note_success(self, now: float, number: int, failures: int) -> None:
        self.ever_reached = True
        self._succeeded_at = now
        self._health.succeed(now, number, failures)
        self._refusals.clear()
        self._bar.succeed(number)
        self.release()

    def _refuse(self, now: float, ticket: Ticket, error: ProviderError) -> None:
        caller = ticket.caller
        caller.refusals.add(ticket.flight.number, self._health.last_success)
        is_alone = self.throttle.in_flight <= 1
        is_evidence = self._refusals.add(now, caller.rank, caller.refusals, is_alone=is_alone)
        held_before = max(now, self.throttle.held_until)
        self.throttle.refuse(now, ticket.flight, error, is_evidence=is_evidence)
        if self.throttle.held_until - held_before > _LONG_HOLD:
            warn(
                "gate.held", model=self.name, seconds=round(self.throttle.held_until - now), error=str(error)
            )
            self._turn_away(None)

    def _note_failure(self, now: float, ticket: Ticket, error: ProviderError) -> None:
        was_down = self.is_down
        self._health.fail(now, ticket.flight.number, ticket.caller.session_id, ticket.caller.failures)
        if self.is_down and not was_down:
            warn("gate.opened", model=self.name, error=str(error))
            self._turn_away(None)

    def _note_rejection(self, ticket: Ticket, error: ProviderError) -> None:
        number = ticket.flight.number
        self._health.answer(number)
        if not is_hopeless(error) or number < self._health.last_success:
            return
        if not self.is_barred:
            self._bar.add(number)
        elif not self.throttle.in_flight:  # Nothing is left that could prove it wrong.
            self._turn_away(error)

    def _turn_away(self, verdict: ProviderError | None) -> None:
        """Send everyone who waits to think again, or with a `verdict`, to fail."""
        for waiter in list(self._queue):
            waiter.wish[self].verdict = None if verdict is None else _copy(verdict)
            waiter.serve(None)


async def enter_any(callers: Sequence[Caller]) -> Ticket | None:
    """Wait at each caller's gate, for the first ticket. `None` means that things have changed."""
    rank = max(caller.gate.place_for(caller) for caller in callers)
    waiter = Waiter[Ticket | None](rank, {caller.gate: caller for caller in callers})
    for caller in callers:
        caller.gate.join(waiter)
    try:
        return await waiter.wait()
    finally:
        for caller in callers:
            caller.gate.leave()


def _copy(error: ProviderError) -> ProviderError:
    """Without its traceback, which would keep the failed session alive."""
    return ProviderError(str(error), kind=error.kind, status=error.status)

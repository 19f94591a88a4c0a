"""The gate that every call to one model passes: a thin Trio shell round four pure parts."""

import math

import trio
from msgspec import Struct

from ...agents import ModelInfo, Provider, ProviderError, Reply
from ...agents._base import protected
from .._log import warn
from .._policy import Health, RateLimit
from ._breaker import Breaker
from ._ceiling import Ceiling
from ._meters import Quota, Spacing
from ._pacer import STUCK, Pacer
from ._queue import FairQueue, Rank, Waiter


class Caller(Struct, eq=False):
    """One model call at one gate, across its attempts."""

    session_id: str
    rank: Rank
    tokens: int = 0
    """A guess at the request's size, where the gate counts tokens."""
    has_others: bool = False
    """Whether it has other models, and so is turned away when the breaker opens."""
    failures: int = 0
    """Refusals included."""
    first_failure: int | None = None
    last_refusal: float = math.inf
    overtaken: int = 0
    """How often a later request has succeeded between two of its refusals."""


class Ticket(Struct, eq=False):
    """Leave to make one attempt. It goes back through `succeed`, `fail` or `withdraw`."""

    caller: Caller
    number: int
    at: float
    ahead: int
    """The calls in flight, plus the refusals so far."""
    evidence: int | None
    """Its number at the breaker."""
    tokens: float


class Gate:
    def __init__(self, provider: Provider, info: ModelInfo, limit: RateLimit, nursery: trio.Nursery) -> None:
        self.name, self._nursery = info.name, nursery
        self._provider = provider  # Its address may be this gate's key, so it must not be reused.
        self._last_error: ProviderError | None = None
        self._pacer, self._ceiling, self._breaker = Pacer(), Ceiling(), Breaker()
        self._max_in_flight = limit.max_concurrency or info.max_concurrency or math.inf
        self._requests = Spacing(limit.requests_per_minute) if limit.requests_per_minute else None
        self._tokens = Spacing(limit.tokens_per_minute) if limit.tokens_per_minute else None
        self._extra_tokens: float | None = None  # What calls cost beyond the guess at their request.
        self._max_tokens = info.max_tokens or 4096
        self._quotas: dict[str, Quota] = {}
        self._queue, self.queued = FairQueue[Ticket | None](), 0
        self.in_flight = self._sends = self._refusals = self._last_success = 0
        self._last_refusal = self._in_a_row = 0
        self._refusing_since: float | None = None
        self._timer: trio.CancelScope | None = None

    @property
    def counts_tokens(self) -> bool:
        return self._tokens is not None

    @property
    def rate(self) -> float | None:
        rates = [self._pacer.rate, self._requests and self._requests.per_minute / 60]
        return min(filter(None, rates), default=None)

    @property
    def is_open(self) -> bool:
        """Whether the breaker is: the endpoint is taken to be down."""
        return self._breaker.open_since is not None

    @property
    def ever_reached(self) -> bool:
        return self._breaker.ever_reached

    @property
    def health(self) -> Health:
        since = self._refusing_since if self._breaker.open_since is None else self._breaker.open_since
        return Health(since, unreachable=self._last_error is not None and not self.ever_reached)

    def is_worth_trying(self, now: float) -> bool:
        """Whether the endpoint is up, or a probe may go at once."""
        return not self.is_open or (not self.queued and self._ready_at() <= now)

    def enter_nowait(self, caller: Caller) -> Ticket | None:
        now = trio.current_time()
        return None if self.queued or self._ready_at() > now else self._issue(caller, now)

    async def enter(self, caller: Caller) -> Ticket | None:
        waiter = Waiter[Ticket | None](caller.rank, caller)
        self._queue.push(waiter)
        self.queued += 1
        if self._timer is None:
            self._timer = trio.CancelScope()
            self._nursery.start_soon(self._release_in_turn)
        try:
            return await waiter.wait()
        except BaseException:
            self.queued -= 1
            self._look_again()
            raise

    def succeed(self, ticket: Ticket, reply: Reply) -> None:
        self._refusing_since, self._last_success = None, max(self._last_success, ticket.number)
        self._ceiling.succeed()
        self._breaker.succeed(ticket.evidence)
        if self._tokens and (cost := reply.usage.total_tokens):
            self._tokens.correct(cost - ticket.tokens)
            extra = cost - ticket.caller.tokens
            self._extra_tokens = extra if self._extra_tokens is None else (self._extra_tokens * 4 + extra) / 5
        for said in reply.allowances:
            quota = self._quotas.get(said.unit) or self._quotas.setdefault(said.unit, Quota())
            quota.update(said, reply.usage, ticket.number, ticket.at, trio.current_time())
        self._leave()

    def fail(self, ticket: Ticket, error: ProviderError) -> None:
        now, caller, was_open = trio.current_time(), ticket.caller, self.is_open
        self._breaker.ever_reached |= error.kind != "unreachable"
        if self._tokens:
            self._tokens.correct(-ticket.tokens)
        if error.kind == "throttled":
            self._refuse(now, ticket, error.retry_after)
        elif error.retryable:
            self._breaker.fail(now, ticket.evidence, caller.session_id)
            caller.failures += 1
            caller.first_failure = caller.first_failure or ticket.evidence
        else:  # An endpoint that refuses a request is up.
            self._breaker.succeed(ticket.evidence)
        if error.retryable:  # A copy, since a traceback would keep the failed session alive.
            self._last_error = ProviderError(str(error), kind=error.kind, status=error.status)
        if self.is_open and not was_open:
            warn("gate.opened", model=self.name, error=str(error))
            for waiter in [waiter for waiter in self._queue if waiter.wish.has_others]:
                self.queued -= 1
                waiter.serve(None)
        self._leave()

    def withdraw(self, ticket: Ticket, *, sent: bool) -> None:
        """The attempt was cancelled, or never made."""
        if not sent:
            self._pacer.ready_at = min(self._pacer.ready_at, ticket.at)
            for meter, amount in ((self._requests, 1), (self._tokens, ticket.tokens)):
                if meter:
                    meter.correct(-amount)
        self._leave()

    def give_up(self, waited: float) -> ProviderError:
        """The error for a call that stops waiting. When the last one has, the gate starts afresh."""
        if not self.queued:
            self._pacer, self._ceiling, self._refusing_since = Pacer(), Ceiling(), None
            self._breaker.close()
            self._quotas.clear()
        last = self._last_error or ProviderError("no reply")
        if not self.ever_reached:
            return ProviderError(str(last), kind=last.kind)
        why = f"gave up after {waited:.0f} s without a success (max_outage). Last error: {last}"
        return ProviderError(why, kind="outage", retryable=True, status=last.status)

    def _refuse(self, now: float, ticket: Ticket, retry_after: float | None) -> None:
        met = ticket.ahead - self._refusals  # Less those ahead of it that have been refused since.
        self._refusals += 1
        caller = ticket.caller
        caller.failures += 1
        caller.overtaken += self._last_success > caller.last_refusal
        caller.last_refusal = ticket.number
        self._in_a_row = self._in_a_row + 1 if ticket.number == self._last_refusal + 1 else 1
        self._last_refusal = ticket.number
        if caller.overtaken >= (3 if caller.failures < 5 else 1):
            return  # It is the request that is refused, perhaps for its size.
        if self._refusing_since is None:
            self._refusing_since = now
        if not self._ceiling.refuse(met):
            self._pacer.refuse(now, ticket.number, retry_after)
        for quota in self._quotas.values():
            quota.trickles &= quota.ready_at(self._sends) == -math.inf

    def _ready_at(self) -> float:
        if self.in_flight >= self._max_in_flight or self.in_flight >= self._ceiling.limit:
            return math.inf
        when = max(self._pacer.ready_at, self._breaker.ready_at())
        for meter in (self._requests, self._tokens):
            if meter:
                when = max(when, meter.ready_at)
        for quota in self._quotas.values():
            when = max(when, quota.ready_at(self._sends))
        return when

    def _issue(self, caller: Caller, now: float) -> Ticket:
        tokens = 0.0
        if self._requests:
            self._requests.spend(now, 1)
        if self._tokens:
            tokens = caller.tokens + (self._max_tokens if self._extra_tokens is None else self._extra_tokens)
            self._tokens.spend(now, tokens)
        ahead, evidence = self.in_flight + self._refusals, self._breaker.send(now, caller.first_failure)
        self.in_flight += 1
        self._sends += 1
        self._pacer.send(now, self._sends)
        return Ticket(caller, self._sends, now, ahead, evidence, tokens)

    def _leave(self) -> None:
        self.in_flight -= 1
        self._look_again()

    def _look_again(self) -> None:
        if self._timer:
            self._timer.cancel()

    @protected
    async def _release_in_turn(self) -> None:
        try:
            while self.queued:
                now = trio.current_time()
                while self._ready_at() <= now and (waiter := self._next_waiter()):
                    self.queued -= 1
                    waiter.serve(self._issue(waiter.wish, now))
                self._timer = trio.CancelScope(deadline=self._ready_at() if self.queued else now)
                with self._timer:
                    await trio.sleep_forever()
        finally:
            self._timer = None

    def _next_waiter(self) -> Waiter[Ticket | None] | None:
        is_stuck = self._last_refusal == self._sends and self._in_a_row >= STUCK
        if not (self.is_open or is_stuck):
            return self._queue.pop()
        # The best probe is the call that is least likely to be at fault itself.
        fresh = next((waiter for waiter in self._queue if not waiter.wish.failures), None)
        if fresh or not self.is_open:
            return fresh or self._queue.pop()
        return min(self._queue, key=lambda waiter: waiter.wish.failures, default=None)

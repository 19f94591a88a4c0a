"""One model call, through the gate, the budget, timeouts, retries and fallbacks.

An attempt needs a ticket from a gate, and then a reservation from the ledger. It never waits for the
second while it holds the first, since others could use the ticket meanwhile.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable, Sequence

import trio
from msgspec import Struct

from ....agents import Agent, Message, ProviderError, Reply, Request
from ....agents._agent import NO_ANSWER, settle, shown_tools_of
from ....agents._agent._repair import NO_REPAIRS, may_be_repaired
from ..._capacity import Caller, Reservation, Ticket, enter_any
from ..._policy import RetryDeadline, size, size_of_tools, timeout_for
from ..._record import entries as e
from .._context import RunContext
from ._billing import billed_for, count_reply, count_waste, estimate
from ._choices import Choice, Try, candidates
from ._repairs import as_sent, asked_of, bounds_of, context_limit, in_force, note_success, search_of
from ._retries import ProviderAtFault, audience_of, goes_by_evidence, leave_at, next_delay, next_look
from ._sending import Sending

_SHUN = 60  # How long a run prefers its other models, after giving up on one.
_LOYALTY = 1  # How long a call waits for the member that has its prompt cached, before it takes any.
_USUAL_TIMEOUT = 600
_USUAL_MAX_TOKENS = 4096
_NEVER_REPAIRED = ("throttled", "unreachable", "auth", "quota")

Renew = Callable[[], Awaitable[Sequence[Message]]]


class _CutOff(ProviderError):
    """A reply ran out of room, and is to be asked for again with more."""


class Paid(Struct, frozen=True):
    """A reply that has come, and has been counted against the budget."""

    reply: Reply
    model: str
    cost: float | None = None
    """`None` if the model has no price."""


async def ask_model(
    run: RunContext,
    agent: Agent,
    choices: Sequence[Choice],
    messages: Sequence[Message],
    keep: Callable[[Paid], None],
    after_overflow: Renew | None = None,
) -> e.Ended | None:
    """Get one reply from the first of `choices` that gives one, or return how the run ends for want of it.

    `keep` is called the moment the reply is in hand, so that no cancellation can lose what was paid for.
    `after_overflow` gives the messages to send in place of those that a model found too long.
    """
    call = _Call(run, agent, choices, messages, after_overflow)
    ledger = run.services.ledger
    try:
        while not ledger.is_spent_for(run.rank.group):
            ticket = call.enter_nowait() or await call.enter()
            if (
                ticket
                and (not ledger.has_cap or await call.reserve(ticket))
                and await call.attempt(ticket, keep)
            ):
                return None
    except ProviderAtFault as fault:
        return e.Ended("waiting", "provider", str(fault))
    except ProviderError as error:
        run.error = error
        return e.Ended("failed", error.kind, str(error), error.status)
    finally:
        if call.reservation:
            ledger.release(call.reservation)
        for choice in choices:
            choice.search = None
    return e.OVER_BUDGET


class _Call:
    """One call, across its attempts.

    Its methods raise `ProviderError` once every model is given up, and `ProviderAtFault` when the session
    should wait for them with no task.
    """

    def __init__(
        self,
        run: RunContext,
        agent: Agent,
        choices: Sequence[Choice],
        messages: Sequence[Message],
        after_overflow: Renew | None,
    ) -> None:
        self._run = run
        self._after_overflow = after_overflow
        self._agent = agent
        self._messages = messages
        self.reservation: Reservation = []
        policy = run.config.policy
        audience = audience_of(run)
        self._tries = [
            Try(
                choice,
                Caller(choice.gate, run.id, run.rank, _USUAL_TIMEOUT, audience),
                RetryDeadline(policy, run.audience),
            )
            for choice in choices
        ]

    # Getting leave to go.

    def enter_nowait(self) -> Ticket | None:
        """A ticket in the usual case: a first attempt at an only model, which is ready and has room."""
        this = self._tries[0]
        if len(self._tries) > 1 or this.not_before > -math.inf or hasattr(this.choice.provider, "prepare"):
            return None
        self._measure(this)
        return this.choice.gate.enter_nowait(this.caller)

    async def enter(self) -> Ticket | None:
        """A ticket for one of the models, or `None` when it is time to look again."""
        for this in self._tries:
            self._forget_repairs_of_an_outage(this.choice)
            if verdict := this.choice.gate.verdict_for(this.caller, this.deadline.since):
                return self._give_up(this, verdict)
        now = trio.current_time()
        chosen = candidates(self._tries, now)
        ready = [each for each in chosen if each.not_before <= now]
        if not ready:
            return await self._rest(min(chosen, key=lambda each: each.not_before))
        for place, this in enumerate(ready):
            await self._prepare(this)
            if ticket := this.choice.gate.enter_nowait(this.caller):
                return ticket
            if not place and len(ready) > 1 and (ticket := await self._wait_at_home(this)):
                return ticket
        now = trio.current_time()
        look_again = min((each.not_before for each in chosen if each not in ready), default=math.inf)
        for this in ready:
            try:
                look_again = min(look_again, next_look(this, now))
            except ProviderError as error:
                return self._give_up(this, error)
        look_again = min(look_again, leave_at(self._run, self._tries))
        with self._run.waiting_for_model(), trio.move_on_at(look_again):
            if ticket := await enter_any([each.caller for each in ready]):
                return ticket
        self._run.services.ledger.release(self.reservation)
        return None

    def _forget_repairs_of_an_outage(self, choice: Choice) -> None:
        """Or the request would be left as it was last changed, and pass like that when the outage ends."""
        fault = choice.gate.fault
        if fault and choice.search and choice.search.is_after(fault.error, bounds_of(self._run, choice)):
            choice.search = None

    async def _rest(self, this: Try) -> None:
        """Wait out the delay before a retry."""
        until = min(this.not_before, leave_at(self._run, self._tries))
        with self._run.waiting_for_model():
            if await this.choice.gate.rest(this.caller, until, for_evidence=this.is_refused):
                this.not_before = trio.current_time()

    async def _prepare(self, this: Try) -> None:
        choice = this.choice
        if prepare := getattr(choice.provider, "prepare", None):
            with self._run.clock:  # A model that must load does so off the clock.
                await prepare()
        self._measure(this)

    def _measure(self, this: Try) -> None:
        """Tell the gate the call's size, if anything counts tokens."""
        choice = this.choice
        is_counted = choice.gate.throttle.counts_tokens or self._run.services.ledger.has_cap
        if is_counted and not this.caller.characters:
            characters = _characters(self._agent, self._messages)
            this.caller.characters = int(min(characters, context_limit(self._run, self._agent, choice)))
            this.caller.max_output = self._agent.max_tokens or choice.info.max_tokens or _USUAL_MAX_TOKENS

    async def _wait_at_home(self, this: Try) -> Ticket | None:
        choice = this.choice
        if choice.answered_at > -math.inf and not choice.gate.is_down and not this.caller.refusals.count:
            with self._run.waiting_for_model(), trio.move_on_after(_LOYALTY):
                return await enter_any([this.caller])
        return None

    async def reserve(self, ticket: Ticket) -> bool:
        """Whether the budget lets the attempt go. If it had to be waited for, the ticket has gone back."""
        run = self._run
        ledger = run.services.ledger
        gate = ticket.caller.gate
        likely = gate.likely_usage(ticket)
        if not self.reservation:
            self.reservation = ledger.reserve_nowait(run.rank, gate.name, likely) or []
        if self.reservation and not ledger.is_spent_for(run.rank.group):
            return True
        gate.withdraw(ticket, sent=False)
        if not self.reservation:
            with run.waiting_for_model():
                self.reservation = await ledger.reserve(run.rank, gate.name, likely) or []
        return False

    # One attempt.

    async def attempt(self, ticket: Ticket, keep: Callable[[Paid], None]) -> bool:
        """Whether it got its reply."""
        run = self._run
        this = self._try_of(ticket)
        choice = this.choice
        model = choice.info.name
        request = None
        is_repaired = False
        sending = Sending(run)
        async with run.listeners.delivering():  # Slow listeners catch up at its end, with the gate free.
            try:
                asked = asked_of(run, self._agent, choice, self._messages)
                repairs = in_force(run, self._agent, choice)
                request = as_sent(run, choice, asked, repairs)
                await run.listeners.model_call_started(model, request)
                await run.claim.confirm()  # The lease may have lapsed while the call waited for its turn.
                timeout = timeout_for(run.config.limits, request.max_tokens)
                this.caller.timeout = timeout if timeout < math.inf else _USUAL_TIMEOUT
                with run.clock if _is_off_the_clock(this) else _NO_BLOCK:
                    reply = await sending.complete(choice, request, timeout)
                outcome = settle(self._agent, reply)
                if outcome.stop_reason == "length" and self._makes_room(choice, asked, reply):
                    raise _CutOff(NO_ANSWER["length"], kind="length", usage=reply.usage)
            except ProviderError as error:
                outcome = error
                seconds = trio.current_time() - ticket.flight.at
                billed = request and billed_for(request, error, sending.received, seconds)
                try:
                    cost = count_waste(run, model, billed)
                    is_repaired = isinstance(error, _CutOff) or self._repairs(this, error)
                finally:
                    choice.gate.fail(ticket, error, is_repaired=is_repaired)
            except BaseException as error:
                choice.gate.withdraw(ticket, sent=True)
                was_stopped = sending.is_sent and not isinstance(error, Exception)
                if request and (was_stopped or sending.received):
                    count_waste(run, model, estimate(request, sending.received))
                raise
            else:
                choice.gate.succeed(ticket, outcome)
                choice.answered_at = ticket.flight.at
                if choice.search or repairs is not NO_REPAIRS:
                    note_success(run, self._agent, choice, asked, repairs)
                cost = count_reply(run, model, request, outcome)
                keep(Paid(outcome, model, cost))
            finally:
                if self.reservation:
                    run.services.ledger.release(self.reservation)
        await run.listeners.model_call_ended(model, ticket.flight.at, outcome, cost)
        if isinstance(outcome, Reply):
            return True
        await (self._after_repair(this) if is_repaired else self._after_failure(this, outcome))
        return False

    def _try_of(self, ticket: Ticket) -> Try:
        for this in self._tries:
            if this.caller is ticket.caller:
                return this
        raise LookupError("the ticket is another call's")

    def _makes_room(self, choice: Choice, asked: Request, reply: Reply) -> bool:
        return search_of(self._run, self._agent, choice).after_reply(
            asked, reply, bounds_of(self._run, choice)
        )

    def _repairs(self, this: Try, error: ProviderError, *, is_own: bool = False) -> bool:
        """Whether the request is to go again, changed. With `is_own`, the fault is shown to be the call's.

        Only for a caller does it guess any sooner. A 413 may be a proxy's, so it too needs a strike first.
        """
        choice = this.choice
        is_believed = this.caller.audience == "caller" or not choice.gate.can_probe
        if error.kind in _NEVER_REPAIRED or (
            error.status == 413 and not (is_believed or this.caller.failures.strikes)
        ):
            return False
        may_guess = choice.gate.can_probe and (is_own or (is_believed and may_be_repaired(error)))
        search = search_of(self._run, self._agent, choice)
        search.is_proven |= is_own
        asked = asked_of(self._run, self._agent, choice, self._messages)
        return search.after_error(asked, error, bounds_of(self._run, choice), may_guess=may_guess)

    async def _after_repair(self, this: Try) -> None:
        search = this.choice.search
        if search and search.has_found_an_overflow and self._after_overflow:
            self._messages = await self._after_overflow()
        this.caller.characters = 0
        this.not_before = trio.current_time()
        await trio.lowlevel.checkpoint()

    async def _after_failure(self, this: Try, error: ProviderError) -> None:
        """Set the time of the next attempt at this model, or give the model up."""
        run = self._run
        deadline = this.deadline
        try:
            delay = await next_delay(run, this, error)
        except ProviderError as final:
            is_own = final is error and goes_by_evidence(run) and this.choice.gate.blames(this.caller, error)
            if is_own and self._repairs(this, error, is_own=True):
                return await self._after_repair(this)
            return self._give_up(this, final)
        run.services.ledger.retries += 1
        await run.listeners.retrying(error, deadline.attempt, delay)
        this.not_before = trio.current_time() + delay
        this.is_refused = not error.retryable and this.caller.audience != "caller"
        is_counted = error.kind != "throttled" and not this.choice.gate.is_down
        if this.is_refused or (is_counted and not deadline.attempt % deadline.policy.max_attempts):
            this.choice.shunned_until = trio.current_time() + _SHUN  # Its other models are due a turn.
        deadline.attempt += is_counted
        await trio.lowlevel.checkpoint()
        return None

    def _give_up(self, this: Try, error: ProviderError) -> None:
        self._tries.remove(this)
        this.choice.shunned_until = trio.current_time() + _SHUN
        if not self._tries:
            raise error


_NO_BLOCK = contextlib.nullcontext()


def _is_off_the_clock(this: Try) -> bool:
    """Attempts that hang through hours of outage must not use up `run_timeout`."""
    return this.choice.gate.is_down or (this.caller.failures.count > 1 and this.deadline.audience != "caller")


def _characters(agent: Agent, messages: Sequence[Message]) -> int:
    """Roughly how much a model would read."""
    instructions = len(agent.instructions) if isinstance(agent.instructions, str) else 0
    return size(messages) + instructions + size_of_tools(shown_tools_of(agent))

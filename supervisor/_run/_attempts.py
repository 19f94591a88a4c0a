"""One model call, through the gate, the budget, timeouts, retries and fallbacks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import attrs
import trio
from msgspec import Struct

from ...agents import (
    Agent,
    Chunk,
    Message,
    ModelInfo,
    Provider,
    ProviderError,
    Reply,
    Request,
    Usage,
)
from ...agents._agent import providers_of, request_for, settle
from ...agents._base import interruptible
from ...agents._core import info_of
from .._capacity import Caller, Gate, Ticket
from .._policy import (
    NEVER_REACHED,
    Failure,
    Patience,
    delay_after,
    size,
    trim,
)
from .._record import entries as e

if TYPE_CHECKING:
    from ._context import RunContext, Services

_RECONSIDER = 2  # How often a call whose models are all down looks at them again.
_SHUN = 60  # How long a run prefers its other models, after giving up on one.


class Choice(Struct, eq=False):
    """One of an agent's models, as one run has found it."""

    provider: Provider
    info: ModelInfo
    gate: Gate
    shunned_until: float = -math.inf
    max_size: int | None = None
    """The characters that a request is trimmed to, once one has overflowed."""
    stateless: bool = False
    """Whether the vendor has refused the conversation's reasoning state."""


class _Try(NamedTuple):
    """One call's dealings with one model."""

    choice: Choice
    caller: Caller
    patience: Patience


def choices_for(agent: Agent, services: Services) -> list[Choice]:
    """Raises `ConfigError` if a model has no key, or no price in the budget."""
    choices: list[Choice] = []
    for provider in providers_of(agent):
        info = info_of(provider)
        services.ledger.check_priced(info.name)
        choices.append(Choice(provider, info, services.gates.gate_for(provider, info)))
    return choices


class Paid(NamedTuple):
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
) -> e.Ended | None:
    """Get one reply from the first of `choices` that gives one, or return how the run ends for want of it.

    `keep` is called the moment the reply is in hand, so that no cancellation can lose what was paid for.
    """
    tries = [_Try(choice, Caller(run.id, run.rank), Patience(run.config.policy)) for choice in choices]
    while not run.services.ledger.is_spent:
        this = _pick(tries)
        try:
            ticket = await _enter(run, agent, this, messages, has_others=len(tries) > 1)
            if ticket and await _attempt(run, agent, this, ticket, messages, keep):
                return None
        except ProviderError as error:
            tries.remove(this)
            this.choice.shunned_until = trio.current_time() + _SHUN
            if not tries:
                run.error = error
                return e.Ended("failed", error.kind, str(error), error.status)
    return e.OVER_BUDGET


def _pick(tries: list[_Try]) -> _Try:
    """The first model that is up, or due a probe. If none is, the last."""
    if len(tries) == 1:
        return tries[0]
    now = trio.current_time()
    usable = [each for each in tries if each.choice.shunned_until <= now] or tries
    return next((each for each in usable if each.choice.gate.is_worth_trying(now)), usable[-1])


async def _enter(
    run: RunContext, agent: Agent, this: _Try, messages: Sequence[Message], *, has_others: bool
) -> Ticket | None:
    """A ticket, or `None` when it is time to look again. Raises `ProviderError` after too long an outage."""
    choice, caller, patience = this
    gate = choice.gate
    if prepare := getattr(choice.provider, "prepare", None):  # A model that must load does so off the clock.
        with run.clock:
            await prepare()
    if gate.counts_tokens:
        caller.tokens = size(_request(run, agent, choice, messages).messages) // 4
    if ticket := gate.enter_nowait(caller):
        return ticket
    now, caller.has_others = trio.current_time(), has_others
    if (deadline := patience.runs_out(now, gate.health)) <= now:
        raise gate.give_up(now - patience.since)
    # An outage may begin during the wait, and the deadline with it.
    look_again = max(patience.policy.max_outage, 1) if gate.ever_reached else NEVER_REACHED
    look_again = _RECONSIDER if has_others and gate.is_open else look_again
    with run.waiting_for_model(), trio.move_on_at(min(deadline, now + look_again)):
        return await gate.enter(caller)
    return None


def _request(run: RunContext, agent: Agent, choice: Choice, messages: Sequence[Message]) -> Request:
    if choice.stateless:
        messages = [attrs.evolve(message, state=None) if message.state else message for message in messages]
    request = request_for(agent, choice.info, messages, first=not run.record.run.iterations)
    if choice.max_size:
        return attrs.evolve(request, messages=trim(request.messages, choice.max_size))
    return request


async def _attempt(
    run: RunContext,
    agent: Agent,
    this: _Try,
    ticket: Ticket,
    messages: Sequence[Message],
    keep: Callable[[Paid], None],
) -> bool:
    """Whether it got its reply. Raises `ProviderError` if it did not, and is not to be made again."""
    choice, listeners, ledger = this.choice, run.listeners, run.services.ledger
    if ledger.is_spent:
        choice.gate.withdraw(ticket, sent=False)
        return False
    request, model = _request(run, agent, choice, messages), choice.info.name
    async with listeners.delivering():  # Slow listeners catch up at its end, once the gate is free again.
        try:
            await listeners.model_call_started(model, request)
            outcome = settle(agent, await _complete(run, choice, request))
        except ProviderError as error:
            choice.gate.fail(ticket, outcome := error)
        except BaseException:
            choice.gate.withdraw(ticket, sent=True)
            raise
        else:
            choice.gate.succeed(ticket, outcome)
            _count(run, model, request, outcome)
            keep(Paid(outcome, model))
    await listeners.model_call_ended(model, ticket.at, outcome)
    if isinstance(outcome, Reply):
        return True
    if _send_less(choice, request, outcome) or await _wait_to_retry(run, this, outcome):
        return False
    raise outcome


@interruptible
async def _complete(run: RunContext, choice: Choice, request: Request) -> Reply:
    """One attempt, under `model_timeout` and, if it is streamed, `stall_timeout`."""
    limits, listeners, heard = run.config.limits, run.listeners, trio.current_time()
    streamed, timeout = listeners.is_delivering, limits.model_timeout or math.inf
    stall, deadline = (streamed and limits.stall_timeout) or math.inf, heard + timeout

    async def on_chunk(chunk: Chunk) -> None:
        nonlocal heard
        if chunk.text or chunk.kind == "reset":
            listeners.chunk(chunk)
        if (now := trio.current_time()) - heard > stall / 1000:  # Moving a deadline is too dear to do always.
            heard, scope.deadline = now, min(deadline, now + stall)

    with trio.CancelScope(deadline=min(deadline, heard + stall)) as scope:
        return await choice.provider.complete(request, on_chunk if streamed else None)
    if scope.deadline < deadline:
        raise ProviderError(f"{choice.info.name} was silent for {stall:g} s (stall_timeout)", retryable=True)
    raise ProviderError(f"{choice.info.name} timed out after {timeout:g} s (model_timeout)", retryable=True)


def _count(run: RunContext, model: str, request: Request, reply: Reply) -> None:
    ledger, usage = run.services.ledger, reply.usage
    if not usage.total_tokens and ledger.has_cap:  # A budget must hold for a server that reports no usage.
        usage = Usage(size(request.messages) // 4, size([reply.message]) // 4)
    ledger.count_step(trio.current_time(), model, usage)


def _send_less(choice: Choice, request: Request, error: ProviderError) -> bool:
    """Arrange to, where that is the cure and there is less to send."""
    if error.kind == "stale_state" and not choice.stateless:
        choice.stateless = True
        return True
    if error.kind == "overflow":
        sent = size(request.messages)
        choice.max_size = min(sent, choice.max_size or sent) * 2 // 3
        return size(trim(request.messages, choice.max_size)) < sent * 0.97
    return False


async def _wait_to_retry(run: RunContext, this: _Try, error: ProviderError) -> bool:
    """A 429 or an outage is the gate's affair: it spends no attempt, and its wait is off the clock."""
    gate, patience, asked = this.choice.gate, this.patience, error.retry_after or 0
    throttled, in_outage = error.kind == "throttled", error.retryable and gate.is_open
    if asked > patience.policy.max_outage and run.config.retry is patience.policy:
        why = f"{error} (it asks for a wait of {asked:g} s, beyond max_outage)"
        raise ProviderError(why, kind=error.kind, status=error.status, retry_after=asked) from error
    delay = asked
    if throttled:
        patience.refused(trio.current_time(), this.caller.overtaken)
    if not (in_outage and run.config.retry is patience.policy):
        failure = Failure(
            error=error, attempt=patience.attempt, refusals=patience.refusals, session_id=run.id
        )
        if (delay := await delay_after(run.config.retry, failure)) is None:
            return False
    now, health = trio.current_time(), gate.health
    if now + asked > patience.runs_out(now, health) and (throttled or in_outage or health.unreachable):
        raise gate.give_up(now - patience.since) from error
    run.services.ledger.retries += 1
    await run.listeners.retrying(error, patience.attempt, delay)
    if throttled or in_outage:
        with run.waiting_for_model():
            await trio.sleep(delay)
    else:
        patience.attempt += 1
        await trio.sleep(delay)
    return True

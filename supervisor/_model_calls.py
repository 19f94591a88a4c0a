"""The first half of a supervised step: one model call, through the gate, timeouts, retries and fallbacks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs
import trio

from ..agents import Chunk, Message, ModelInfo, Provider, ProviderError, Reply, Request
from ..agents._hooks import call_hook
from ..agents._messages import as_messages
from ..agents._replies import request_for, settle
from . import _entries as e
from ._gate import Caller, Gate, Ticket
from ._options import Outgoing
from ._retry import Failure, delay_after
from ._trim import size, trim
from .events import ModelCallEnded, ModelCallStarted

if TYPE_CHECKING:
    from ._run import Run

NEVER_REACHED = 3
"""Seconds of patience with an endpoint that has never accepted a connection."""
_RECONSIDER = 2  # How often a call that waits at one gate looks at its other models.
_SHUN = 60  # How long a run prefers its other models, after giving up on one.


@attrs.define(eq=False)
class Choice:
    """One of an agent's models, as one run has found it."""

    provider: Provider
    info: ModelInfo
    gate: Gate
    shunned_until: float = -math.inf
    room: int | None = None
    """The characters that a request is trimmed to, once one has overflowed."""
    stateless: bool = False
    """Whether the vendor has refused the conversation's reasoning state."""


@attrs.define(eq=False)
class _Try:
    """One call's dealings with one model."""

    choice: Choice
    caller: Caller
    attempt: int = 1
    since: float | None = None
    """When it first failed or had to wait."""
    refusals: int = 0
    refused_since: float = math.inf


async def call_model(run: Run) -> Reply | e.Ended:
    """The next reply, or how the run ends for the want of one."""
    messages = await _outgoing(run)
    tries = [_Try(choice, Caller(run.id, run.session.rank)) for choice in run.choices]
    while not run.fleet.ledger.is_spent:
        this = _pick(tries)
        request = _request(run, this.choice, messages)
        if this.choice.gate.counts_tokens:
            this.caller.tokens = size(request.messages) // 4
        try:
            ticket = this.choice.gate.enter_nowait(this.caller) or await _wait(run, this, len(tries) > 1)
            if ticket and (reply := await _attempt(run, this, ticket, request)):
                return reply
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


async def _outgoing(run: Run) -> Sequence[Message]:
    messages, plan = run.record.conversation, run.plan
    if plan.replaces_system:
        start = next((index for index, message in enumerate(messages) if message.role != "system"), 0)
        messages = messages[start:]
    if plan.shape is None:
        return messages
    about = Outgoing(
        messages=[*messages], session_id=run.id, metadata=run.record.metadata, deps=run.session.deps
    )
    return as_messages(await call_hook(plan.shape, about), finished=True)


def _request(run: Run, choice: Choice, messages: Sequence[Message]) -> Request:
    if choice.stateless:
        messages = [attrs.evolve(message, state=None) if message.state else message for message in messages]
    request = request_for(run.plan.agent, choice.info, messages, first=not run.record.run.iterations)
    return attrs.evolve(request, messages=trim(request.messages, choice.room)) if choice.room else request


async def _wait(run: Run, this: _Try, has_others: bool) -> Ticket | None:
    """A ticket, or `None` when it is time to look again. Raises `ProviderError` after too long an outage."""
    gate, now = this.choice.gate, trio.current_time()
    deadline = _deadline(run, this, now)
    if now >= deadline:
        raise _give_up(this, now)
    if has_others or not gate.ever_reached:
        deadline = min(deadline, now + _RECONSIDER)
    with run.stalled(), trio.move_on_at(deadline):
        return await gate.enter(this.caller)
    return None


def _deadline(run: Run, this: _Try, now: float) -> float:
    """When the call gives up on its endpoint, unless someone has a success there first."""
    gate, patience = this.choice.gate, run.plan.policy.max_outage
    if this.since is None:
        this.since = now
    if gate.last_error and not gate.ever_reached:
        return this.since + min(patience, NEVER_REACHED)
    if gate.down_since is None:
        return now + max(patience, 1)
    return max(this.since, gate.down_since) + patience


def _give_up(this: _Try, now: float) -> ProviderError:
    gate = this.choice.gate
    last = gate.last_error or ProviderError("no reply")
    gate.give_up()
    if not gate.ever_reached:
        return ProviderError(str(last), kind=last.kind)
    why = f"gave up after {now - (this.since or 0):.0f} s without a success (max_outage). Last error: {last}"
    return ProviderError(why, kind="outage", retryable=True, status=last.status)


async def _attempt(run: Run, this: _Try, ticket: Ticket, request: Request) -> Reply | None:
    """The reply, or `None` if the call is to be made again. Raises `ProviderError` if it is not."""
    choice, listeners, began = this.choice, run.listeners, trio.current_time()
    if run.fleet.ledger.is_spent:
        return choice.gate.withdraw(ticket, sent=False)
    try:
        if listeners:
            await listeners.event(ModelCallStarted(run.id, choice.info.name, request))
        reply = settle(run.plan.agent, await _complete(run, choice, request))
    except ProviderError as error:
        choice.gate.fail(ticket, error)
        await listeners.reset()
        if listeners:
            await listeners.event(
                ModelCallEnded(run.id, choice.info.name, trio.current_time() - began, None, error)
            )
        if _make_smaller(choice, request, error) or await _wait_to_retry(run, this, error):
            return None
        raise
    except BaseException:
        choice.gate.withdraw(ticket, sent=True)
        raise
    choice.gate.succeed(ticket, reply)
    run.claim.add(e.Replied(reply.message, reply.stop_reason, choice.info.name, reply.usage))
    if reply.correction:
        run.claim.add(e.Said(Message("user", reply.correction)))
    run.fleet.ledger.count_step(now := trio.current_time(), choice.info.name, reply.usage)
    if reply.stop_reason == "malformed":
        await listeners.reset()
    if listeners:
        await listeners.event(ModelCallEnded(run.id, choice.info.name, now - began, reply))
    return reply


async def _complete(run: Run, choice: Choice, request: Request) -> Reply:
    """One attempt, under `model_timeout` and, if it is streamed, `stall_timeout`."""
    limits, listeners = run.plan.limits, run.listeners
    timeout, stall = limits.model_timeout or math.inf, limits.stall_timeout or math.inf
    deadline = trio.current_time() + timeout
    if not listeners.want_chunks:
        with trio.CancelScope(deadline=deadline):
            return await choice.provider.complete(request, None)
    else:

        async def on_chunk(chunk: Chunk) -> None:
            scope.deadline = deadline  # A slow listener is not the model's silence.
            if chunk.text or chunk.kind == "reset":
                await listeners.chunk(chunk)
            scope.deadline = min(deadline, trio.current_time() + stall)

        await listeners.begin_reply()
        with trio.CancelScope(deadline=min(deadline, trio.current_time() + stall)) as scope:
            return await choice.provider.complete(request, on_chunk)
        if trio.current_time() < deadline:
            raise ProviderError(
                f"{choice.info.name} was silent for {stall:g} s (stall_timeout)", retryable=True
            )
    raise ProviderError(f"{choice.info.name} timed out after {timeout:g} s (model_timeout)", retryable=True)


def _make_smaller(choice: Choice, request: Request, error: ProviderError) -> bool:
    """Arrange to send less, where that is the cure and there is less to send."""
    if error.kind == "stale_state" and not choice.stateless:
        choice.stateless = True
        return True
    if error.kind == "overflow":
        sent = size(request.messages)
        choice.room = min(sent, choice.room or sent) * 2 // 3
        return size(trim(request.messages, choice.room)) < sent * 0.97
    return False


async def _wait_to_retry(run: Run, this: _Try, error: ProviderError) -> bool:
    gate, now, throttled = this.choice.gate, trio.current_time(), error.kind == "throttled"
    policy, in_outage = run.plan.policy, error.retryable and gate.is_open
    if in_outage and run.plan.retry is policy:  # The gate decides when, and no attempt is spent.
        delay = error.retry_after or 0 if (error.retry_after or 0) <= policy.max_outage else None
    else:
        delay = await delay_after(
            run.plan.retry, Failure(error=error, attempt=this.attempt, session_id=run.id)
        )
    if delay is None:
        if (error.retry_after or 0) > policy.max_outage:
            error.args = (f"{error} (it asks for a wait of {error.retry_after:g} s, beyond max_outage)",)
        return False
    if throttled:
        this.refusals, this.refused_since = this.refusals + 1, min(this.refused_since, now)
    deadline = _deadline(run, this, now)
    if this.refusals > policy.max_attempts:  # Refused again and again, though others get through.
        deadline = min(deadline, this.refused_since + policy.max_outage)
    if (throttled or in_outage or not gate.ever_reached) and now + (
        error.retry_after or 0
    ) >= deadline + 1e-9:
        raise _give_up(this, now) from error
    await run.announce_retry(error, this.attempt, delay)
    if throttled or in_outage:
        with run.stalled():
            await trio.sleep(delay)
    else:
        this.attempt += 1
        await trio.sleep(delay)
    return True

"""The second half of a supervised step: decide every call, mark the allowed ones started, and run them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import attrs
import trio

from ...agents import Message, Tool, ToolContext, ToolError, Usage
from ...agents._agent import TOOL_FAILURES, concurrently, failure, resolve
from ...agents._base import Object, dumps, protected
from ...agents._core import NO_USAGE
from .._policy import Ask, Deny, Failure, PermissionRequest, consult, delay_after, shorten, with_defaults
from .._record import PendingCall
from .._record import entries as e
from ._subagent import Delegate, delegate

if TYPE_CHECKING:
    from ._runner import Runner


class _Ready(NamedTuple):
    pending: PendingCall
    tool: Tool
    arguments: Object


async def run_tools(runner: Runner) -> None:
    """Answer the open calls, unless one of them waits for a person: then none runs."""
    ready = await _sort_out(runner)
    if runner.fleet.permission and (undecided := [each for each in ready if _needs_hooks(each.pending)]):
        with runner.clock:
            await concurrently(lambda each: _decide(runner, each), undecided)
        ready = await _sort_out(runner)
    if not any(each.pending.is_waiting for each in ready):
        await _mark_started(runner, ready)
        await concurrently(lambda each: _run(runner, each), ready)


async def _sort_out(runner: Runner) -> list[_Ready]:
    """Answer the calls that cannot or must not run, and return the rest."""
    ready: list[_Ready] = []
    for pending in runner.record.unanswered():
        call, rewritten = pending.call, pending.rewritten
        if pending.decided and not pending.decided.allowed:
            why = f": {pending.decided.reason}" if pending.decided.reason else "."
            await _answer(
                runner, pending, failure(call, ToolError(f"this call was denied and did not run{why}"))
            )
            continue
        try:
            tool, arguments = resolve(
                runner.plan.agent, attrs.evolve(call, arguments=rewritten) if rewritten is not None else call
            )
        except ToolError as error:
            await _answer(
                runner, pending, pending.cut_short("interrupted") if pending.started else failure(call, error)
            )
            continue
        if pending.started and not tool.idempotent:
            await _answer(runner, pending, pending.cut_short("interrupted"))
        else:
            ready.append(_Ready(pending, tool, arguments))
    return ready


def _needs_hooks(pending: PendingCall) -> bool:
    """A new call does. So does one that a person edited, since a hook's denial beats their approval."""
    if pending.decided:
        return pending.decided.by_person and pending.decided.arguments is not None and not pending.started
    return not (pending.asked or pending.started)


@protected
async def _decide(runner: Runner, ready: _Ready) -> None:
    pending, tool, arguments = ready
    call = attrs.evolve(pending.call, arguments=arguments)
    request = PermissionRequest(
        call=call, session_id=runner.id, metadata=runner.record.metadata, deps=runner.session.deps
    )
    answer, final = await consult(runner.fleet.permission, tool, request)
    rewritten = pending.rewritten is not None or final != with_defaults(tool, arguments)
    if isinstance(answer, Deny):
        runner.claim.add(e.Decided(pending.position, False, reason=answer.reason))
    elif isinstance(answer, Ask) and not pending.asked:
        shown = attrs.evolve(call, arguments=final)
        runner.claim.add(e.Asked(pending.position, answer.reason, shown, dict(tool.parameters), rewritten))
    else:
        runner.claim.add(e.Decided(pending.position, True, final if rewritten else None))


async def _mark_started(runner: Runner, ready: list[_Ready]) -> None:
    fresh = [each for each in ready if not each.pending.started]
    for pending, tool, _ in fresh:
        runner.claim.add(e.Started(pending.position, isinstance(tool.function, Delegate)))
    try:
        await runner.claim.flush()
    except trio.Cancelled:
        for each in fresh:
            runner.claim.add(e.Unstarted(each.pending.position))
        raise


@protected
async def _run(runner: Runner, ready: _Ready) -> None:
    pending, tool, arguments = ready
    key, usage = runner.record.key_of(pending), NO_USAGE
    await runner.listeners.tool_call_started(pending.call, arguments, key)
    if isinstance(tool.function, Delegate):
        await _confirm(runner)
        if (done := await delegate(runner, pending, tool.function, arguments)) is None:
            return
        result, usage = done
    else:
        result = await _invoke(runner, ready, key)
    if pending.rewritten is not None and (sent := dumps(pending.call.arguments)) != dumps(arguments):
        note = f"[A reviewer changed the arguments from {sent.decode()} to {dumps(arguments).decode()}.]"
        result = attrs.evolve(result, content=f"{note}\n{result.content}")
    await _answer(runner, pending, result, usage)


async def _invoke(runner: Runner, ready: _Ready, key: str) -> Message:
    (pending, tool, arguments), attempt = ready, 1
    context = ToolContext(
        session_id=runner.id, idempotency_key=key, metadata=runner.record.metadata, deps=runner.session.deps
    )
    while True:
        await _confirm(runner)
        try:
            return pending.call.result(await tool.invoke(arguments, context, runner.plan.limits.tool_timeout))
        except TOOL_FAILURES as error:
            failed = Failure(error=error, attempt=attempt, call=pending.call, session_id=runner.id)
            if not tool.idempotent or (delay := await delay_after(runner.plan.retry, failed)) is None:
                return failure(pending.call, error)
            runner.fleet.ledger.retries += 1
            await runner.listeners.retrying(error, attempt, delay, pending.call)
        await trio.sleep(delay)
        attempt += 1


async def _confirm(runner: Runner) -> None:
    """A worker may have been paused, and replaced, since it marked the call started."""
    if runner.fleet.lease:
        await runner.claim.confirm(runner.fleet.lease)


async def _answer(runner: Runner, pending: PendingCall, result: Message, usage: Usage = NO_USAGE) -> None:
    if (text := shorten(result.content, runner.plan.limits.max_tool_output)) is not result.content:
        result = attrs.evolve(result, content=text)
    runner.claim.add(e.Answered(pending.position, result, usage))
    await runner.listeners.tool_call_ended(pending.call, runner.record.key_of(pending), result)

"""The second half of a supervised step: decide every call, mark the allowed ones started, and run them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import attrs
import trio

from ..agents import Message, Tool, ToolContext, ToolError, Usage
from ..agents._json import Object, dumps
from ..agents._messages import NO_USAGE
from ..agents._step import TOOL_FAILURES, concurrently, failure, resolve
from . import _entries as e
from ._permissions import Ask, Deny, PermissionRequest, consult, with_defaults
from ._record import OpenCall
from ._retry import Failure, delay_after
from ._subagent import Delegate, delegate
from ._trim import shorten
from .events import ToolCallEnded, ToolCallStarted

if TYPE_CHECKING:
    from ._run import Run


class _Ready(NamedTuple):
    open: OpenCall
    tool: Tool
    arguments: Object


async def run_tools(run: Run) -> None:
    """Answer the open calls, unless one of them waits for a person: then none runs."""
    ready = await _sort_out(run)
    if run.fleet.permission and (undecided := [each for each in ready if _needs_hooks(each.open)]):
        with run.clock:
            await concurrently(lambda each: _decide(run, each), undecided)
        ready = await _sort_out(run)
    if not any(each.open.is_waiting for each in ready):
        await _mark_started(run, ready)
        await concurrently(lambda each: _run(run, each), ready)


async def _sort_out(run: Run) -> list[_Ready]:
    """Answer the calls that cannot or must not run, and return the rest."""
    ready: list[_Ready] = []
    for open in run.record.unanswered():
        call, rewritten = open.call, open.rewritten
        if open.decided and not open.decided.allowed:
            why = f": {open.decided.reason}" if open.decided.reason else "."
            await _answer(run, open, failure(call, ToolError(f"this call was denied and did not run{why}")))
            continue
        try:
            tool, arguments = resolve(
                run.plan.agent, attrs.evolve(call, arguments=rewritten) if rewritten is not None else call
            )
        except ToolError as error:
            await _answer(run, open, open.cut_short("interrupted") if open.started else failure(call, error))
            continue
        if open.started and not tool.idempotent:
            await _answer(run, open, open.cut_short("interrupted"))
        else:
            ready.append(_Ready(open, tool, arguments))
    return ready


def _needs_hooks(open: OpenCall) -> bool:
    """A new call does. So does one that a person edited, since a hook's denial beats their approval."""
    if open.decided:
        return open.decided.by_person and open.decided.arguments is not None and not open.started
    return not (open.asked or open.started)


async def _decide(run: Run, ready: _Ready) -> None:
    open, tool, arguments = ready
    call = attrs.evolve(open.call, arguments=arguments)
    request = PermissionRequest(
        call=call, session_id=run.id, metadata=run.record.metadata, deps=run.session.deps
    )
    answer, final = await consult(run.fleet.permission, tool, request)
    rewritten = open.rewritten is not None or final != with_defaults(tool, arguments)
    if isinstance(answer, Deny):
        run.claim.add(e.Decided(open.position, False, reason=answer.reason))
    elif isinstance(answer, Ask) and not open.asked:
        shown = attrs.evolve(call, arguments=final)
        run.claim.add(e.Asked(open.position, answer.reason, shown, dict(tool.parameters), rewritten))
    else:
        run.claim.add(e.Decided(open.position, True, final if rewritten else None))


async def _mark_started(run: Run, ready: list[_Ready]) -> None:
    fresh = [each for each in ready if not each.open.started]
    for open, tool, _ in fresh:
        run.claim.add(e.Started(open.position, isinstance(tool.function, Delegate)))
    try:
        await run.claim.flush()
    except trio.Cancelled:
        for each in fresh:
            run.claim.add(e.Unstarted(each.open.position))
        raise


async def _run(run: Run, ready: _Ready) -> None:
    open, tool, arguments = ready
    key, usage = run.record.key_of(open), NO_USAGE
    if run.listeners:
        await run.listeners.event(ToolCallStarted(run.id, attrs.evolve(open.call, arguments=arguments), key))
    if isinstance(tool.function, Delegate):
        await _confirm(run)
        if (done := await delegate(run, open, tool.function, arguments)) is None:
            return
        result, usage = done
    else:
        result = await _invoke(run, ready, key)
    if open.rewritten is not None and (sent := dumps(open.call.arguments)) != dumps(arguments):
        note = f"[A reviewer changed the arguments from {sent.decode()} to {dumps(arguments).decode()}.]"
        result = attrs.evolve(result, content=f"{note}\n{result.content}")
    await _answer(run, open, result, usage)


async def _invoke(run: Run, ready: _Ready, key: str) -> Message:
    (open, tool, arguments), attempt = ready, 1
    context = ToolContext(
        session_id=run.id, idempotency_key=key, metadata=run.record.metadata, deps=run.session.deps
    )
    while True:
        await _confirm(run)
        try:
            return open.call.result(await tool.invoke(arguments, context, run.plan.limits.tool_timeout))
        except TOOL_FAILURES as error:
            failed = Failure(error=error, attempt=attempt, call=open.call, session_id=run.id)
            if not tool.idempotent or (delay := await delay_after(run.plan.retry, failed)) is None:
                return failure(open.call, error)
            await run.announce_retry(error, attempt, delay, open.call)
        await trio.sleep(delay)
        attempt += 1


async def _confirm(run: Run) -> None:
    """A worker may have been paused, and replaced, since it marked the call started."""
    if run.fleet.confirm_within:
        await run.claim.confirm(run.fleet.confirm_within)


async def _answer(run: Run, open: OpenCall, result: Message, usage: Usage = NO_USAGE) -> None:
    if (text := shorten(result.content, run.plan.limits.max_tool_output)) is not result.content:
        result = attrs.evolve(result, content=text)
    run.claim.add(e.Answered(open.position, result, usage))
    if run.listeners:
        await run.listeners.event(ToolCallEnded(run.id, open.call, run.record.key_of(open), result))

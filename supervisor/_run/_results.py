"""Giving a tool call its result: at once, after a wait, or after a review."""

import attrs

from ...agents import Chunk, Message, Wait
from ...agents._agent import final_reply, final_tools_of
from ...agents._base import dumps
from ...agents._core import NO_USAGE
from .._policy import shorten
from .._record import OpenCall, Record
from .._record import entries as e
from .._time import wall_time
from ._context import RunContext
from ._reviews import review_result
from ._subagent import collect_signals


async def deliver(run: RunContext, call: OpenCall, result: Message) -> None:
    """Answer a call with text from outside, once that has passed its review."""
    if not (run.config.review or run.record.holds or call.verdict):
        await answer(run, call, result)
    elif reviewed := await review_result(run, call, result):
        await answer(run, call, *reviewed)


async def answer(run: RunContext, call: OpenCall, result: Message, verdict: e.Verdict | None = None) -> None:
    """Record a call's result, cut to size, along with what its subagent spent."""
    child = await _take_child(run, run.record.key_of(call)) if call.is_delegated else None
    usage, cost = (child.run.usage, child.run.cost) if child else (NO_USAGE, None)
    for unknown in child.run.unknown if child else ():  # It was cancelled from outside its tree.
        run.root.claim.add(e.Unknown(unknown.call, unknown.key))
    result = result if run.record.steps else _within_limit(run, result)  # No model reads a step's.
    is_answer = call.call.name in final_tools_of(run.agent) and not result.is_error
    run.claim.add(e.Answered(call.position, result, usage, cost, verdict, run.clock.tenths, is_answer))
    is_hidden = is_answer and run.config.hides_text
    await run.listeners.tool_call_ended(call, call.call.result("") if is_hidden else result)


async def take_final_result(run: RunContext) -> None:
    """Once a reply's calls all have their results, record a `final` tool's as the answer."""
    record = run.record
    if record.calls or record.holds or record.run.denial or record.run.cancelling:
        return
    if record.handoffs[-1:] == ((len(record.conversation), run.agent.name),):  # They were another's calls.
        return
    if (reply := final_reply(run.agent, record.conversation)) is None:
        return
    run.claim.add(e.Replied(reply.message, reply.stop_reason, "", cost=0, by_tool=True))
    if reply.correction:
        run.claim.add(e.Said(Message("user", reply.correction)))
        return
    run.output = reply.output
    if not run.config.hides_text:
        await run.listeners.call_back_with(Chunk("content", reply.message.content))


def begin_wait(run: RunContext, call: OpenCall, wait: Wait) -> None:
    now = wall_time()
    deadline = None if wait.timeout is None else now + wait.timeout
    kind = "timer" if wait.name is None else "signal"
    run.claim.add(e.Awaited(call.position, kind, wait.name, deadline, wait.prompt, now))


async def end_wait(run: RunContext, call: OpenCall) -> e.Resolved | None:
    """Give a call its outcome, if it waits and its signal has come or its time is up.

    A signal that was sent in time always wins, even if another process sent it a moment ago.
    A workflow's outcomes are JSON, and a model's are words.
    """
    record, awaited = run.record, call.awaited
    if awaited is None:
        return None
    is_late = awaited.deadline is not None and awaited.deadline <= wall_time()
    if is_late and awaited.name and not record.signal_for(awaited):
        await collect_signals(run)
    if signal := record.signal_for(awaited):
        text = dumps(signal.value).decode() if record.steps else signal.text
    elif is_late:
        text = "null" if record.steps else _out_of_time(awaited.name)
    else:
        return None
    resolved = e.Resolved(call.position, signal is not None, call.call.result(text))
    run.claim.add(resolved)
    return resolved


async def deliver_outcome(run: RunContext, call: OpenCall) -> None:
    """Deliver what an unanswered call has come to, if anything. A person may be seeing that first."""
    if call.outcome:
        await deliver(run, call, call.outcome)


def _out_of_time(signal: str | None) -> str:
    return f"The wait timed out: no signal {signal!r} came." if signal else "The wait is over."


async def _take_child(run: RunContext, id: str) -> Record | None:
    if run.children and id in run.children:
        return run.children.pop(id).record
    stored = await run.services.journal.read(id)
    return stored.record if stored else None


def _within_limit(run: RunContext, result: Message) -> Message:
    text = shorten(result.content, run.config.limits.max_tool_output)
    return result if text is result.content else attrs.evolve(result, content=text)

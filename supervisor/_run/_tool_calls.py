"""The second half of a supervised step: clear every open call, then run those that may run.

A call is marked as started, durably, before it can take effect.
"""

from typing import Any

import attrs
import trio
from msgspec import Struct

from ...agents import Message, ToolError, Wait
from ...agents._agent import failure, in_lanes, tools_of
from ...agents._base import dumps, protected
from .._record import UnknownCall, awaiting_people, waiting_ending
from .._record import entries as e
from .._sessions import read_descendants
from ._authorisation import Authorised, authorise_calls, hold_repeat, signature_of
from ._context import RunContext
from ._handoff import Handoff, hand_off
from ._invocation import Invocation, is_repeatable, repeat_of, wait_for_earlier_threads
from ._mail import Mailer, send_mail
from ._results import answer, begin_wait, deliver, deliver_outcome, end_wait
from ._subagent import Delegate, delegate


async def run_tools(run: RunContext) -> e.Ended | None:
    """Answer the open calls, or return how the run pauses for those that cannot be answered yet.

    While one of them waits for a person, none runs.
    """
    record = run.record
    authorised = await authorise_calls(run, run.agent, record.unanswered())
    for each in authorised:
        if each.call.awaits_person:
            return None
    turn = _Turn(run, [], [])
    await in_lanes(turn.take, authorised, _is_sequential)
    for call in record.unanswered() if record.calls else ():
        await end_wait(run, call)
        await deliver_outcome(run, call)
    if not record.calls or record.run.cancelling:
        return None
    if trouble := next((pause for pause in turn.pauses if pause.status != "waiting"), None):
        return trouble
    if awaiting_people(record) or (turn.held_back and not _awaits_its_turn(run, turn.held_back[0])):
        return None
    return waiting_ending(record, await read_descendants(run.services.journal, record))


class _Turn(Struct):
    """One pass over a reply's calls, and what it leaves unanswered."""

    run: RunContext
    pauses: list[e.Ended]
    held_back: list[Authorised]

    @protected
    async def take(self, authorised: Authorised) -> None:
        if _awaits_its_turn(self.run, authorised):
            self.held_back.append(authorised)
        elif pause := await _run_call(self.run, authorised):
            self.pauses.append(pause)


def _is_sequential(authorised: Authorised) -> bool:
    return authorised.tool.sequential


def _awaits_its_turn(run: RunContext, authorised: Authorised) -> bool:
    """Whether a sequential call follows one that has no result yet, since that one waits for something."""
    if not authorised.tool.sequential:
        return False
    earlier = (each.call.name for each in run.record.unanswered() if each.position < authorised.call.position)
    tools = tools_of(run.agent)
    return any(name in tools and tools[name].sequential for name in earlier)


async def _run_call(run: RunContext, authorised: Authorised) -> e.Ended | None:
    """Returns the ending of a subagent that has paused, which pauses its parent too."""
    call, tool, arguments = authorised
    function: Any = tool.function
    match function:
        case Delegate() as to:
            await _start(run, authorised)
            outcome = await delegate(run, call, to, arguments["task"])
        case Mailer() as mailer:
            await _start(run, authorised, repeat_of(run, tool, arguments))
            outcome = await send_mail(run, call, mailer, arguments["to"], arguments["text"])
        case Handoff() as handoff:
            await _start(run, authorised)
            return await answer(run, call, hand_off(run, call, handoff))
        case _:
            outcome = await call_function(run, authorised)
    if outcome is None or isinstance(outcome, e.Ended):
        return outcome
    if isinstance(outcome, Wait):
        return begin_wait(run, call, outcome)
    return await deliver(run, call, _noting_edits(authorised, outcome))


async def call_function(run: RunContext, authorised: Authorised) -> Message | Wait | None:
    """`None` if it turns out to repeat an unknown call, and now waits for a person."""
    call, tool, arguments = authorised
    was_interrupted = call.started is not None
    repeated = repeat_of(run, tool, arguments) if run.root.record.run.unknown else None
    if not was_interrupted:
        if repeated and repeated.result:  # The first call's own result has come since.
            return attrs.evolve(repeated.result, tool_call_id=call.call.id)
        if repeated and not tool.idempotent and not (call.asked and call.asked.repeats):
            return hold_repeat(run, authorised, repeated)
        if tool.sequential and run.services.stray_threads and not await wait_for_earlier_threads(run, tool):
            return failure(
                call.call, ToolError("this call did not run, since an earlier one is still running")
            )
    async with run.isolated_if_suspect():
        await _start(run, authorised, repeated)
        invocation = Invocation(run, call, tool, arguments)
        outcome = await (invocation.resume() if was_interrupted else invocation.attempt())
    if repeated and not (isinstance(outcome, Message) and outcome.is_error):
        while repeated := repeat_of(run, tool, arguments):
            run.root.claim.add(e.Known(repeated.key))
    return outcome


async def _start(run: RunContext, authorised: Authorised, repeated: UnknownCall | None = None) -> None:
    call, tool, arguments = authorised
    is_fresh = call.started is None
    if is_fresh:
        signature = signature_of(tool) if tool.idempotent or tool.recover else None
        is_delegated = isinstance(tool.function, Delegate)
        key = repeated.key if repeated and tool.idempotent else None
        run.claim.add(
            e.Started(call.position, is_delegated, tool.idempotent, signature, run.clock.tenths, key)
        )
    try:
        await run.claim.flush()
    except trio.Cancelled:
        if is_fresh:
            run.claim.add(e.Unstarted(call.position))
        raise
    if is_fresh or tool.recover or is_repeatable(call, tool):
        await run.listeners.tool_call_started(call, arguments)


def _noting_edits(authorised: Authorised, result: Message) -> Message:
    """The model must not take the result for that of the call that it made, if someone changed the call."""
    if authorised.call.rewritten is None or authorised.tool.final:
        return result
    sent = dumps(authorised.call.call.arguments).decode()
    used = dumps(authorised.arguments).decode()
    if sent == used:
        return result
    note = f"[A reviewer changed the arguments from {sent} to {used}.]"
    return attrs.evolve(result, content=f"{note}\n{result.content}")

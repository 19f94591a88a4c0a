"""The first half of a supervised step: get the conversation ready, and record the model's reply to it."""

import functools
import itertools
from collections.abc import Sequence

import trio

from ....agents import ConfigError, Message
from ....agents._agent import is_batched
from ....agents._base import call_hook
from ....agents._core import as_messages
from ..._policy import Outgoing, after_empty_reply, before_model_call
from ..._record import UNREAD
from ..._record import entries as e
from .._context import RunContext
from .._reviews import review_inputs
from ._attempts import Paid, ask_model
from ._choices import Choice

_STEPS_BETWEEN_YIELDS = 16  # A provider that never waits must not hog the loop.


async def call_model(run: RunContext, choices: Sequence[Choice]) -> e.Ended | None:
    """Record the next reply, or return how the run ends for the want of one.

    If a review stops an input, it does neither: the record then says how the run ends.
    """
    record = run.record
    keep = functools.partial(_record_reply, run)
    if record.awaited_reply:  # Nothing joins the conversation until that has come.
        return await run.services.batcher().ask(run, choices, await _outgoing(run), keep)
    if run.is_out_of_tokens:
        return e.OUT_OF_TOKENS
    if (record.run.iterations + 1) % _STEPS_BETWEEN_YIELDS == 0:
        await trio.lowlevel.checkpoint()
    if record.run.iterations or run.audience != "service":  # A job's input was stored when it was submitted.
        await run.claim.flush()
    for entry in before_model_call(record, run.config.limits, run.repeats()):
        run.claim.add(entry)
    if record.unreviewed and not await review_inputs(run):
        return None
    async with run.isolated_if_suspect(is_model_call=True):
        if run.config.compact and (ending := await _compact(run, choices)):
            return ending
        if is_batched(run.agent.model):
            return await run.services.batcher().ask(run, choices, await _outgoing(run), keep)
        after_overflow = run.config.compact and functools.partial(_compacted, run, choices)
        return await ask_model(run, run.agent, choices, await _outgoing(run), keep, after_overflow)


def _record_reply(run: RunContext, paid: Paid) -> None:
    reply = paid.reply
    run.claim.add(e.Replied(reply.message, reply.stop_reason, paid.model, reply.usage, paid.cost))
    run.output = reply.output if reply.stop_reason == "stop" else UNREAD
    if reply.correction:
        run.claim.add(e.Said(Message("user", reply.correction)))
    elif reply.stop_reason == "empty":
        for entry in after_empty_reply(run.record, run.config.limits):
            run.claim.add(entry)


async def _compact(run: RunContext, choices: Sequence[Choice]) -> e.Ended | None:
    """Have old turns summarised, as far as they need to be. Returns how the run stops, if it must."""
    from ._compaction import compact_if_due

    assert run.config.compact
    pause = await compact_if_due(run, run.config.compact, choices)
    return pause or (e.OUT_OF_TOKENS if run.is_out_of_tokens else None)


async def _compacted(run: RunContext, choices: Sequence[Choice]) -> Sequence[Message]:
    """The messages to send, once an overflow has shown how large a request may be."""
    await _compact(run, choices)
    return await _outgoing(run)


async def _outgoing(run: RunContext) -> Sequence[Message]:
    """The messages to send, without the agent's instructions."""
    messages = run.record.to_send()
    if "instructions" in run.config.options:  # They stand in for the conversation's own system prompt.
        messages = list(itertools.dropwhile(lambda message: message.role == "system", messages))
    if run.config.shape is None:
        return messages
    about = Outgoing(
        messages=[*messages], session_id=run.id, metadata=run.record.metadata, deps=run.session.deps
    )
    try:
        shaped = as_messages(await call_hook(run.config.shape, about), finished=True)
        if not shaped:
            raise ConfigError("it returned no messages")
    except ConfigError as error:
        raise ConfigError(f"the shape hook: {error}") from error
    return shaped

"""The first half of a supervised step: one model call, through the gate, timeouts, retries and fallbacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import trio

from ...agents import (
    ConfigError,
    Message,
)
from ...agents._base import call_hook
from ...agents._core import as_messages
from .._policy import (
    Outgoing,
    before_model_call,
    is_out_of_tokens,
)
from .._record import entries as e
from ._attempts import Paid, ask_model

if TYPE_CHECKING:
    from ._context import RunContext


async def call_model(run: RunContext) -> e.Ended | None:
    """Record the next reply, or return how the run ends for the want of one."""

    def keep(paid: Paid) -> None:
        reply = paid.reply
        run.claim.add(e.Replied(reply.message, reply.stop_reason, paid.model, reply.usage))
        if reply.correction:
            run.claim.add(e.Said(Message("user", reply.correction)))

    if any(is_out_of_tokens(each.record, each.config.limits) for each in run.lineage):
        return e.Ended("limited", "max_total_tokens")
    return await ask_model(run, run.agent, run.choices, await _outgoing(run), keep)


async def _outgoing(run: RunContext) -> Sequence[Message]:
    record, plan = run.record, run.config
    if record.run.iterations % 16 == 15:  # A provider that never waits must not hog the loop.
        await trio.lowlevel.checkpoint()
    await run.claim.flush()
    for entry in before_model_call(record, plan.limits):
        run.claim.add(entry)
    messages = record.conversation
    if plan.replaces_system:
        messages = messages[next((n for n, message in enumerate(messages) if message.role != "system"), 0) :]
    if plan.shape is None:
        return messages
    about = Outgoing(
        messages=[*messages], session_id=record.id, metadata=record.metadata, deps=run.session.deps
    )
    try:
        if shaped := as_messages(await call_hook(plan.shape, about), finished=True):
            return shaped
        raise ConfigError("it returned no messages")
    except ConfigError as error:
        raise ConfigError(f"the shape hook: {error}") from error

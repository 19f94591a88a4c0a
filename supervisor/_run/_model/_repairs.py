"""A run's side of repairing refused requests: what may be touched, what is remembered, and what is recorded.

`agents/_agent/_repair` chooses the repairs. Those that are sure hold for later requests, through the gate's
`lessons`. The record has them too, where they serve as the first try after a restart.
"""

import math
from collections.abc import Sequence

import msgspec

from ....agents import Agent, Message, Request
from ....agents._agent import request_for
from ....agents._agent._repair import NO_REPAIRS, Bounds, Repairs, Search, key_of, repaired
from ..._log import warn
from ..._record import Record
from ..._record import entries as e
from .._context import RunContext
from ._choices import Choice


def asked_of(run: RunContext, agent: Agent, choice: Choice, messages: Sequence[Message]) -> Request:
    """What to ask one model, before any repair."""
    return request_for(
        agent, choice.info, messages, first=not run.record.run.iterations, whole=run.record.conversation
    )


def as_sent(run: RunContext, choice: Choice, request: Request, repairs: Repairs) -> Request:
    return request if repairs is NO_REPAIRS else repaired(request, repairs, bounds_of(run, choice))


def in_force(run: RunContext, agent: Agent, choice: Choice) -> Repairs:
    """The repairs that a request to this model gets now."""
    if choice.search:
        return choice.search.trying
    lessons = choice.gate.lessons
    known = lessons.recall(key_of(agent), run.id) if lessons else NO_REPAIRS
    return msgspec.structs.replace(known, stateless=True) if choice.stateless else known


def context_limit(run: RunContext, agent: Agent, choice: Choice) -> float:
    """The size that refusals have shown requests must keep to. Infinite if there has been none."""
    return in_force(run, agent, choice).max_size or math.inf


def search_of(run: RunContext, agent: Agent, choice: Choice) -> Search:
    """That of the call under way, which begins when a request is first refused."""
    if choice.search is None:
        hunch = _hunch(run.record, choice.info.name) if agent is run.agent else None
        choice.search = Search.beginning(in_force(run, agent, choice), hunch)
    return choice.search


def note_success(run: RunContext, agent: Agent, choice: Choice, request: Request, repairs: Repairs) -> None:
    """A request has passed with these repairs. Call it just before the reply is recorded."""
    search = choice.search
    choice.search = None
    is_sure = search is None or search.is_sure
    if search:
        choice.gate.lessons.learn(key_of(agent), run.id, search, request)
        choice.stateless |= repairs.stateless and is_sure
    model = choice.info.name
    changes = msgspec.to_builtins(repairs)
    last = run.record.repaired
    is_known = last and last.sure and (last.model, msgspec.convert(last.changes, Repairs)) == (model, repairs)
    if changes and not is_known and agent is run.agent and as_sent(run, choice, request, repairs) != request:
        run.claim.add(e.Repaired(model, changes, len(run.record.conversation), is_sure))
        if search:
            warn("model.repaired", session_id=run.id, model=model, changes=sorted(changes))


def bounds_of(run: RunContext, choice: Choice) -> Bounds:
    record = run.record
    conversation = record.conversation
    asked = [at for at in (record.question, record.latest_input) if at is not None]
    inputs = [at for at in range(record.run.start, len(conversation)) if conversation[at].role == "user"]
    replies = (
        at for at in range(record.run.start, record.question or 0) if conversation[at].role == "assistant"
    )
    history_ends = max(replies, default=-1)  # A run may be given earlier turns along with its input.
    current = {id(conversation[at]) for at in inputs or asked if at > history_ends}
    summary = record.compaction.head[-1:] if record.compaction else ()
    pinned = {id(each) for each in (*(conversation[at] for at in asked), *summary)}
    return Bounds(choice.info, current, pinned, is_recorded=True)


def _hunch(record: Record, model: str) -> Repairs | None:
    """Repairs that may have worked by chance are worth a try only for the very next request."""
    last = record.repaired
    if last is None or last.model != model:
        return None
    is_stale = any(each.role == "assistant" for each in record.conversation[last.index + 1 :])
    return None if is_stale and not last.sure else msgspec.convert(last.changes, Repairs)

"""Whether a run goes on. Pure: the answer follows from the record and the limits."""

import collections

from ...agents import Message
from ...agents._agent import NO_ANSWER
from ...agents._base import dumps
from .._record import Record
from .._record import entries as e
from ._limits import Limits


def ending_for(record: Record, limits: Limits) -> e.Ended | None:
    """How the run ends now, or `None` if it takes another step."""
    run = record.run
    if run.cancelling:
        return e.CANCELLED
    if record.calls:
        return e.WAITING if any(call.is_waiting for call in record.calls.values()) else None
    if run.stop_reason and not record.mail:
        if run.stop_reason == "stop":
            return e.COMPLETED
        if run.stop_reason in NO_ANSWER:
            return e.Ended("failed", run.stop_reason, NO_ANSWER[run.stop_reason])
    if limits.max_iterations and run.iterations >= limits.max_iterations:
        return e.Ended("limited", "max_iterations")
    if limits.max_repeats and repeats(record) > max(limits.max_repeats, 2):
        return e.Ended("limited", "max_repeats")
    return None


def is_out_of_tokens(record: Record, limits: Limits) -> bool:
    return limits.max_total_tokens is not None and _tokens(record) >= limits.max_total_tokens


def _tokens(record: Record) -> int:
    """What a run has spent, with its children that are still at work."""
    children = (call.child.record for call in record.unanswered() if call.child)
    return record.run.usage.total_tokens + sum(map(_tokens, filter(None, children)))


def before_model_call(record: Record, limits: Limits) -> list[e.Entry]:
    """What joins the conversation between the tool results and the next model call."""
    entries: list[e.Entry] = []
    if limits.max_repeats and repeats(record) == max(limits.max_repeats, 2):
        warning = (
            "You keep making the same call and getting the same result. "
            "Do something else or give your answer: one more repeat ends this run."
        )
        entries.append(e.Said(Message("user", warning)))
    return [*entries, e.Read()] if record.mail else entries


def repeats(record: Record) -> int:
    """The most replies in this run that share a call and its result with the reply just answered."""
    if not record.conversation or record.conversation[-1].role != "tool":
        return 0
    seen, calls, latest = collections.Counter[object](), dict[str, object](), set[object]()
    for message in record.conversation[record.run.start :]:
        if message.tool_calls:
            seen.update(latest)
            latest = set[object]()
            calls = {
                call.id: (call.name, call.unparsed or dumps(sorted(call.arguments.items())))
                for call in message.tool_calls
            }
        elif message.role == "tool":
            latest.add((calls.get(message.tool_call_id or ""), message.content))
    return max((seen[each] + 1 for each in latest), default=0)

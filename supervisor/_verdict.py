"""Whether a run goes on, and how one opens. Pure: the answers follow from the record."""

import collections
from collections.abc import Callable, Iterator, Sequence

from ..agents import ConfigError, Message
from ..agents._json import dumps
from ..agents._replies import NO_ANSWER
from . import _entries as e
from ._limits import Limits
from ._record import Record

Opening = Callable[[Record], list[e.Entry] | None]
"""The entries that start or resume a run on a record, or `None` if its last result stands."""


def verdict(record: Record, limits: Limits) -> e.Ended | None:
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


def before_model_call(record: Record, limits: Limits) -> Iterator[e.Entry]:
    """What joins the conversation between the tool results and the next model call."""
    if limits.max_repeats and repeats(record) == max(limits.max_repeats, 2):
        warning = (
            "You keep making the same call and getting the same result. "
            "Do something else or give your answer: one more repeat ends this run."
        )
        yield e.Said(Message("user", warning))
    if record.mail:
        yield e.Read()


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


def open_job(record: Record, messages: Sequence[Message], *, rerun: bool) -> list[e.Entry] | None:
    """The opening for `run`, `spawn` and `map`: the same job again is never done twice."""
    if record.run.number == 0:
        return open_turn(record, messages, rerun=rerun)
    check_input(record, messages)
    return _carry_on(record, rerun=rerun)


def check_input(record: Record, messages: Sequence[Message]) -> None:
    if messages and tuple(messages) not in record.inputs:
        raise ConfigError(
            f"session {record.id!r} already exists, with other input. Give this job another id, "
            "or continue the conversation with create(agent, id=...) and session.run(text)"
        )


def open_turn(record: Record, messages: Sequence[Message], *, rerun: bool) -> list[e.Entry] | None:
    """The opening for `Session.run`: say `messages`, if any, and go on from there."""
    run = record.run
    if run.is_unfinished:
        if any(message.tool_calls or message.role == "tool" for message in messages):
            raise ConfigError(f"session {record.id!r} is in the middle of a run; add only plain messages")
        return [*map(e.Mailed, messages), e.Resumed()]
    if messages or record.mail:
        return [e.Began(tuple(messages))]
    if run.ended is None:
        raise ConfigError(f"session {record.id!r} has nothing to run: give it some input, or send it mail")
    return _carry_on(record, rerun=rerun or run.ended.status == "limited")


def open_step(record: Record) -> list[e.Entry] | None:
    """The opening for `Session.step`, which never gives a limited run a fresh allowance."""
    if record.run.ended and record.run.ended.status == "limited" and not record.mail:
        return [e.Resumed()]
    return open_turn(record, (), rerun=False)


def _carry_on(record: Record, *, rerun: bool) -> list[e.Entry] | None:
    run = record.run
    if run.ended is None or run.is_unfinished:
        return [e.Resumed()]
    again = [e.Said(Message("user", "That reply held no complete answer. Try again."))]
    nudge: Sequence[e.Entry] = again if run.stop_reason in NO_ANSWER else []
    if run.ended.status == "failed":
        return [e.Resumed(), *nudge]
    return [e.Began(), *nudge] if rerun and run.ended.status != "completed" else None

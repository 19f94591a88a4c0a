"""What a run came to, read from its record."""

import contextlib
import functools
import re
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import attrs

from ...agents import CrecheError, InvalidValue, Message, ProviderError, ToolCall, Usage
from ...agents._base import dumps, plain
from ...agents._core import NO_USAGE
from ...agents._schema import Output, find_json
from .._errors import JournalError, RunError
from . import entries as e
from ._record import Record


@attrs.frozen(kw_only=True)
class Approval:
    """A tool call that waits for a person. Answer it with `decide(approval.id, ...)`."""

    id: str
    session_id: str
    call: ToolCall
    reason: str
    metadata: Mapping[str, Any] = attrs.field(hash=False)


class _Holder:
    """Without a journal, a session is known for as long as its `Result` is held."""

    __slots__ = ("_record",)


@attrs.frozen(kw_only=True)
class Result(_Holder):
    """How a run ended. The counts are those of the run, across all its suspensions."""

    session_id: str
    status: e.Status
    reason: str | None = None
    """Why it did not complete: a limit's name, a kind of failure, `approval`, `cancelled` or `suspended`."""
    output: Any = None
    iterations: int = 0
    tool_calls: int = 0
    usage: Usage = NO_USAGE
    model: str | None = None
    """The model that gave the last reply."""
    elapsed: float = 0
    conversation: list[Message] = attrs.field(factory=list[Message], repr=False)
    approvals: list[Approval] = attrs.Factory(list[Approval])
    error: Exception | None = attrs.field(default=None, eq=False)
    metadata: Mapping[str, Any] = attrs.field(factory=dict[str, Any], repr=False)
    index: int | None = None
    """From `map`, the job's place in the input."""
    _start: int = attrs.field(default=0, repr=False, alias="_start")

    @property
    def scratchpad(self) -> str:
        """The run as Thought / Action / Observation text."""
        messages = self.conversation[self._start :]
        lines = list(_scratchpad(messages[:-1] if self.status == "completed" else messages))
        if self.status == "completed" and messages:
            lines += [f"Thought: {messages[-1].thinking}"] * bool(messages[-1].thinking)
            lines.append(f"Final Answer: {messages[-1].content}")
        return "\n".join(lines)

    def raise_for_status(self) -> Self:
        """Raise `RunError` unless the run completed."""
        if self.status != "completed":
            raise RunError(self) from self.error
        return self


def result_of(
    record: Record,
    *,
    output: Output | None = None,
    ended: e.Ended | None = None,
    error: Exception | None = None,
    index: int | None = None,
) -> Result:
    """The result of the record's latest run. One that has not ended counts as suspended."""
    run, conversation = record.run, list(record.conversation)
    ended = ended or run.ended or e.SUSPENDED
    if ended.status != "waiting":  # The record keeps the calls open, but this can be sent to a model.
        conversation += [call.result or call.cut_short("interrupted") for call in record.calls.values()]
    result = Result(
        session_id=record.id,
        status=ended.status,
        reason=ended.reason,
        output=_output(conversation[-1].content, ended, output) if ended.status == "completed" else None,
        iterations=run.iterations,
        tool_calls=run.tool_calls,
        usage=run.usage,
        model=run.model,
        elapsed=run.elapsed,
        conversation=conversation,
        approvals=_awaited(record, ended) if ended.status == "waiting" else [],
        error=error or _error(ended),
        metadata=record.metadata,
        index=index,
        _start=run.start,
    )
    object.__setattr__(result, "_record", record)
    return result


def answer_to(messages: tuple[Message, ...], latest: Result, output: Output | None) -> Result:
    """The result for a job with this input. It is `latest`, unless the conversation has since gone on."""
    record: Record | None = getattr(latest, "_record", None)
    if not (messages and record and record.first_turn) or messages == record.inputs[-1]:
        return latest
    run, length = record.first_turn
    then = Record(record.id, record.opened, conversation=record.conversation[:length], run=run)
    result = result_of(then, output=output, index=latest.index)
    object.__setattr__(result, "_record", record)
    return result


def approvals_of(record: Record) -> list[Approval]:
    """The session's own calls that wait for a person."""
    asked = [call.asked for call in record.calls.values() if call.asked and call.is_waiting]
    return [] if record.run.cancelling else [_approval(record.id, each, record) for each in asked]


def _awaited(record: Record, ended: e.Ended) -> list[Approval]:
    return approvals_of(record) + [_approval(each.session_id, each, record) for each in ended.delegated]


def _approval(session_id: str, asked: e.Asked | e.Delegated, record: Record) -> Approval:
    return Approval(
        id=approval_id(record, asked.position)
        if session_id == record.id
        else f"{session_id}:{asked.position}",
        session_id=session_id,
        call=attrs.evolve(asked.call, arguments=plain(asked.call.arguments)),
        reason=asked.reason,
        metadata=record.metadata,
    )


def approval_id(record: Record, position: int) -> str:
    """It ends with some of the session's token, so that it fits no later session that reuses the id.

    A subagent's id holds its parent's token already.
    """
    token = f"-{record.opened.token[:6]}" if record.opened and not record.opened.parent else ""
    return f"{record.id}:{position}{token}"


def split_approval_id(id: str) -> tuple[str, int]:
    """The session and the position that an approval's id names. The position is -1 if it names none."""
    session_id, _, rest = id.rpartition(":")
    found = re.fullmatch(r"([0-9]{1,15})(-\w+)?", rest)
    return session_id, int(found[1]) if found else -1


def _error(ended: e.Ended) -> Exception | None:
    if ended.error is None:
        return None
    if ended.reason in ("crash", "config", "journal"):
        return (JournalError if ended.reason == "journal" else CrecheError)(ended.error)
    return ProviderError(ended.error, kind=ended.reason, status=ended.http_status)


_types = weakref.WeakValueDictionary[str, type | Output]()


def output_name(output: Output) -> str:
    """The name under which a record remembers the type of its answer."""
    kind = output.type
    name = f"{kind.__module__}:{kind.__qualname__}" if isinstance(kind, type) else repr(kind or "json")
    if kind is not None:
        _types[name] = kind if isinstance(kind, type) else output
    return name


def _output(text: str, ended: e.Ended, output: Output | None) -> Any:
    """The answer as its type, where this process has that type and the answer still fits; else as JSON."""
    if output := output or (ended.output_type and _find_output(ended.output_type)) or None:
        with contextlib.suppress(InvalidValue):
            return output.read(text)
    return find_json(text) if ended.output_type else text


def _find_output(name: str) -> Output | None:
    if isinstance(known := _types.get(name), Output):
        return known
    module, _, path = name.partition(":")
    try:  # A journal never makes this process import anything.
        kind = known or functools.reduce(getattr, path.split("."), sys.modules[module])
        return Output(kind) if isinstance(kind, type) else None
    except (KeyError, AttributeError, CrecheError):
        return None


def _scratchpad(messages: Iterable[Message]) -> Iterator[str]:
    calls: dict[str | None, ToolCall] = {}
    for message in messages:
        if message.role == "assistant":
            yield from _actions(calls.values())
            calls = {call.id: call for call in message.tool_calls}
            yield from (f"Thought: {text}" for text in (message.thinking, message.content) if text)
        elif call := calls.pop(message.tool_call_id, None):
            yield from _actions([call])
            yield f"Observation: {message.content}"
    yield from _actions(calls.values())


def _actions(calls: Iterable[ToolCall]) -> Iterator[str]:
    for call in calls:
        yield f"Action: {call.name}\nAction Input: {call.unparsed or dumps(call.arguments).decode()}"

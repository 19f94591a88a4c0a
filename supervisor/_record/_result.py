"""What a run came to, read from its record."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Never, cast, overload

import attrs

from ...agents import Agent, CrecheError, Message, ProviderError, ToolCall, Usage
from ...agents._agent import output_of
from ...agents._base import OutputT, dumps, plain
from ...agents._core import NO_USAGE
from ...agents._schema import Output
from .._errors import JournalError
from . import entries as e
from ._lifecycle import (
    Descendants,
    WaitInfo,
    approval_id,
    awaiting_people,
    tree_of,
    waits_of,
)
from ._outputs import UNREAD, read_output
from ._parts import Run, UnknownCall
from ._record import Record


@attrs.frozen(kw_only=True)
class Approval:
    """A tool call, or a text under review, that waits for a person. Answer it with `decide(id, ...)`."""

    id: str
    session_id: str
    """The session that asks, which may be a subagent's."""
    call: ToolCall
    """For a text, its one argument is `text`."""
    reason: str
    metadata: Mapping[str, Any] = attrs.field(hash=False)
    kind: str = "call"
    """`call`, or for a text `input`, `tool_result` or `answer`."""
    schema: Mapping[str, Any] = attrs.field(factory=dict[str, Any], eq=False, repr=False)
    """The JSON Schema that edited arguments must fit."""
    description: str = attrs.field(default="", eq=False, repr=False)
    """The tool's."""
    position: int = attrs.field(default=0, eq=False, repr=False)
    """That of its entries in the session's record."""
    since: float | None = attrs.field(default=None, eq=False)
    until: float | None = attrs.field(default=None, eq=False)
    """When it expires. Both are seconds since 1970."""
    repeats: ToolCall | None = attrs.field(default=None, eq=False)
    """The earlier call, whose outcome is unknown, that this one would repeat."""


class _Holder:
    """Without a journal, a session is known for as long as its `Result` is held."""

    __slots__ = ("_record",)


@attrs.frozen(kw_only=True)
class _Result(_Holder):
    """A result's fields. `Result` adds the type of its output."""

    session_id: str
    status: e.Status
    reason: str | None = None
    """Why it did not complete: a limit's name, a kind of failure or of wait, `cancelled` or `suspended`."""
    output: Any = None
    """The answer of a completed run: its text, or an object of the agent's `output_type`."""
    iterations: int = 0
    """The model's replies."""
    tool_calls: int = 0
    usage: Usage = NO_USAGE
    cost: float | None = None
    """`None` if a model has no price."""
    model: str | None = None
    """The model that gave the last reply."""
    elapsed: float = 0
    conversation: list[Message] = attrs.field(factory=list[Message], repr=False)
    approvals: list[Approval] = attrs.Factory(list[Approval])
    waits: tuple[WaitInfo, ...] = attrs.field(default=(), repr=False)
    """All that a waiting run waits for, its approvals included."""
    unknown_calls: list[ToolCall] = attrs.field(factory=list[ToolCall], repr=False)
    """The calls, its subagents' too, that may or may not have taken effect since the user's turn began."""
    error: Exception | None = attrs.field(default=None, eq=False)
    metadata: Mapping[str, Any] = attrs.field(factory=dict[str, Any], repr=False)
    index: int | None = None
    """From `map`, the job's place in the input."""
    stale: bool = attrs.field(default=False, eq=False)
    """Whether this is a job's recorded answer, which an agent other than the one that was asked gave."""
    _start: int = attrs.field(default=0, repr=False, alias="_start")
    _is_paused: bool = attrs.field(default=False, repr=False, eq=False, alias="_is_paused")

    @property
    def is_final(self) -> bool:
        """Whether the run is over. If not, it goes on from where it is when it next can, or is next run."""
        return e.Ended(self.status, self.reason, paused=self._is_paused).is_final

    @property
    def scratchpad(self) -> str:
        """The run as Thought / Action / Observation text."""
        messages = self.conversation[self._start :]
        if self.status != "completed" or not messages:
            return "\n".join(_scratchpad(messages))
        *steps, answer = messages
        thought = [f"Thought: {answer.thinking}"] if answer.thinking else []
        return "\n".join([*_scratchpad(steps), *thought, f"Final Answer: {answer.content}"])


class Result(_Result, Generic[OutputT]):
    """How a run ended or paused. The counts are those of the run, across all its pauses.

    To type checkers, a `Result[Invoice]` has an `output` of `Invoice | None`, and a bare one of `Any`.
    """

    __slots__ = ()

    if TYPE_CHECKING:
        output: "_OutputOrNone"

    def raise_for_status(self) -> "_Completed[OutputT]":
        """This result, which is then known to have an output. Raises `RunError` unless the run completed."""
        if self.status != "completed":
            raise RunError(self) from self.error
        return cast("_Completed[OutputT]", self)


if TYPE_CHECKING:

    class _OutputOrNone:
        """A plain `OutputT | None` would make every use of an untyped output an error."""

        @overload
        def __get__(self, result: Result[Never], owner: Any, /) -> Any: ...  # Only `Result[Any]` is one.
        @overload
        def __get__(self, result: Result[OutputT], owner: Any, /) -> OutputT | None: ...
        def __get__(self, result: Any, owner: Any, /) -> Any: ...

    class _Completed(Result[OutputT]):
        @property
        def output(self) -> OutputT: ...  # pyright: ignore[reportIncompatibleVariableOverride]


class RunError(CrecheError):
    """A run did not complete. `result` says how far it got."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        result = self.result
        detail = f": {result.error}" if result.error else ""
        return f"session {result.session_id!r} ended {result.status} ({result.reason}){detail}"


def result_of(
    record: Record,
    *,
    shape: Output | None = None,
    output: Any = UNREAD,
    descendants: Descendants | None = None,
    ended: e.Ended | None = None,
    error: Exception | None = None,
    index: int | None = None,
) -> Result:
    """The result of the record's latest run. One that has not ended counts as suspended.

    The answer is read as `shape`, unless the caller has its `output` already. An answer that does not
    fit the shape gives a failed result, though the record stays completed.
    """
    run = record.run
    ended = ended or run.ended or e.SUSPENDED
    descendants = descendants or {}
    is_waiting = ended.status == "waiting"
    conversation = list(record.conversation) if is_waiting else record.with_calls_closed()
    if ended.status != "completed":
        output = None
        conversation = conversation[: record.unpassed_answer]
    elif output is UNREAD:
        try:
            output = read_output(conversation[-1].content, ended.output_type, shape)
        except CrecheError as misfit:
            output, error, ended = None, misfit, e.Ended("failed", "output_type")
    result = Result(
        session_id=record.id,
        status=ended.status,
        reason=ended.reason,
        output=output,
        iterations=run.iterations,
        tool_calls=run.tool_calls,
        usage=run.usage,
        cost=run.cost,
        model=run.model,
        elapsed=run.elapsed,
        conversation=conversation,
        approvals=_approvals_in_tree(record, descendants) if is_waiting else [],
        waits=waits_of(record, descendants) if is_waiting else (),
        unknown_calls=_unknown_calls(record, is_waiting=is_waiting) if run.unknown or record.calls else [],
        error=error or _error_of(ended),
        metadata=record.metadata,
        index=index,
        _start=run.start,
        _is_paused=ended.paused,
    )
    return _holding(record, result)


def recorded_result(
    record: Record,
    descendants: Descendants,
    agent: Agent | str | None,
    input: Sequence[Message] = (),
    index: int | None = None,
) -> Result:
    """The result of the job with this input, or else of the latest run.

    The answer has `agent`'s type, unless the conversation has been handed to some other agent.
    """
    if earlier := earlier_result(record, agent, input, index):
        return earlier
    is_its_own = isinstance(agent, Agent) and (agent.name == record.agent or not record.handed_off)
    return result_of(
        record, shape=_shape_of(agent) if is_its_own else None, descendants=descendants, index=index
    )


def earlier_result(
    record: Record, agent: Agent | str | None, input: Sequence[Message], index: int | None
) -> Result | None:
    """The result of the job with this input, if the conversation has since gone past it."""
    turn = record.turn_of(input) if input else None
    if turn is None or turn.last_run is None:
        return None
    then = Record(record.id, record.opened, conversation=record.conversation[: turn.end], run=turn.last_run)
    shape = None if record.handed_off else _shape_of(agent)
    return _holding(record, result_of(then, shape=shape, index=index))


def amended(result: Result, **changes: Any) -> Result:
    """A copy with these fields changed, which holds its session as the first does."""
    return _holding(getattr(result, "_record", None), attrs.evolve(result, **changes))


def result_of_child(
    id: str, input: Sequence[Message], report: e.ChildStopped, shape: Output | None, metadata: dict[str, Any]
) -> Result:
    """A child's result as its workflow recorded it. The conversation is only its input and its answer."""
    answer = [] if report.answer is None else [Message("assistant", report.answer)]
    run = Run(
        report.run,
        iterations=report.iterations,
        tool_calls=report.tool_calls,
        usage=report.usage,
        cost=report.cost,
        model=report.model,
        unknown=tuple(UnknownCall(each.call, each.key) for each in report.unknown),
        ended=report.ended,
        elapsed=report.ended.elapsed,
    )
    record = Record(id, conversation=[*input, *answer], run=run, relabelled=e.Relabelled(metadata))
    return result_of(record, shape=shape, index=report.index)


def is_interim(result: Result) -> bool:
    """Whether a run has only paused for what comes with nobody's help: its turn, a batch or children."""
    return result.status == "waiting" and result.reason in ("queued", "batch", "children")


def fingerprint_behind(result: Result) -> str | None:
    """That of the agent which the result's run was given to, whichever it then handed off to."""
    record: Record | None = getattr(result, "_record", None)
    return (record.spec.fingerprint or None) if record and record.spec else None


def approvals_of(record: Record) -> list[Approval]:
    """The session's own calls and texts that wait for a person."""
    return [_approval(record, call.asked) for call in awaiting_people(record) if call.asked]


def split_approval_id(id: str) -> tuple[str, int]:
    """The session and the position that an approval's id names. The position is -1 if it names none."""
    session_id, _, rest = id.rpartition(":")
    found = re.fullmatch(r"([0-9]{1,15})(-\w+)?", rest)
    return session_id, int(found[1]) if found else -1


def _holding(record: Record | None, result: Result) -> Result:
    object.__setattr__(result, "_record", record)
    return result


def _shape_of(agent: Agent | str | None) -> Output | None:
    return output_of(agent) if isinstance(agent, Agent) else None


def _unknown_calls(record: Record, *, is_waiting: bool) -> list[ToolCall]:
    """With those that a stop has cut short, of which no model has been told yet."""
    told = [each.call for each in record.run.unknown if not (each.result or each.is_inherited)]
    cut_short = [call.as_run for call in record.unanswered() if call.is_in_doubt]
    return told if is_waiting else told + cut_short


def _approvals_in_tree(record: Record, descendants: Descendants) -> list[Approval]:
    return [approval for each in tree_of(record, descendants) for approval in approvals_of(each)]


def _approval(record: Record, asked: e.Asked) -> Approval:
    return Approval(
        id=approval_id(record, asked.position),
        session_id=record.id,
        call=attrs.evolve(asked.call, arguments=plain(asked.call.arguments)),
        reason=asked.reason,
        metadata=record.metadata,
        kind=asked.held.subject if asked.held else "call",
        schema=plain(asked.schema),
        description=asked.description,
        position=asked.position,
        since=asked.at,
        until=asked.expires,
        repeats=asked.repeats,
    )


def _error_of(ended: e.Ended) -> Exception | None:
    """An exception like the one that failed the run. The very one is not recorded."""
    if ended.error is None:
        return None
    if ended.reason == "journal":
        return JournalError(ended.error)
    if ended.reason in ("crash", "config", "blocked", "exception") or ended.status == "limited":
        return CrecheError(ended.error)
    return ProviderError(ended.error, kind=ended.reason, status=ended.http_status)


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

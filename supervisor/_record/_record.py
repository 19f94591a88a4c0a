"""A session's record: what its entries add up to. Pure, and the same with or without a journal."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, assert_never

from msgspec import Struct, field

from ...agents import Message, ToolCall, Usage
from ...agents._agent import call_key
from ...agents._core import NO_USAGE, unanswered
from . import entries as e

if TYPE_CHECKING:
    from .._run import SessionState


class PendingCall(Struct, eq=False):
    """A call of the last reply, while that reply still lacks a result."""

    position: int
    call: ToolCall
    asked: e.Asked | None = None
    decided: e.Decided | None = None
    started: e.Started | None = None
    result: Message | None = None
    child: SessionState | None = None
    """Not recorded: the child session that it runs, once this process has seen it."""

    @property
    def is_waiting(self) -> bool:
        return self.asked is not None and self.decided is None and self.result is None

    @property
    def rewritten(self) -> dict[str, Any] | None:
        """The arguments that a hook or a person put in place of the model's."""
        if self.decided and self.decided.arguments is not None:
            return self.decided.arguments
        return dict(self.asked.call.arguments) if self.asked and self.asked.rewritten else None

    def cut_short(self, why: str) -> Message:
        """The result for a call that will not be finished."""
        fate = "Its outcome is unknown: it may or may not have taken effect."
        return self.call.result(
            f"Error: this call was {why}. {fate if self.started else 'It did not run.'}", is_error=True
        )


class Run(Struct, eq=False):
    """The latest run. Run 0 is the time before the first."""

    number: int = 0
    start: int = 0
    """Where it begins in the conversation."""
    iterations: int = 0
    tool_calls: int = 0
    usage: Usage = NO_USAGE
    model: str | None = None
    stop_reason: str | None = None
    """The last reply's, while that reply ends the conversation."""
    cancelling: bool = False
    ended: e.Ended | None = None
    elapsed: float = 0
    worked: float = 0
    workers: int = 0
    """How many took it up since it last stopped or had a tool call succeed."""

    @property
    def is_unfinished(self) -> bool:
        """Whether it is running, or has only paused. Its calls may stay open."""
        return self.number > 0 and (self.ended is None or is_pause(self.ended))


def is_pause(ended: e.Ended) -> bool:
    pauses = e.WAITING, e.SUSPENDED, e.OVER_BUDGET
    return ended.paused or any(
        (ended.status, ended.reason) == (pause.status, pause.reason) for pause in pauses
    )


class Record(Struct, eq=False, weakref=True):
    id: str
    opened: e.Opened | None = None
    placed: e.Placed | None = None
    conversation: list[Message] = field(default_factory=list[Message])
    mail: list[Message] = field(default_factory=list[Message])
    calls: dict[int, PendingCall] = field(default_factory=dict[int, PendingCall])
    """By position. Their results join the conversation together, in call order."""
    run: Run = field(default_factory=Run)
    inputs: tuple[tuple[Message, ...], ...] = ()
    """The first and the latest."""
    first_turn: tuple[Run, int] | None = None
    """Once there is a later input, the last run on the first, and where it ends in the conversation."""
    decisions: dict[int, e.Decided] = field(default_factory=dict[int, e.Decided])
    """What people decided, by position."""
    spent: dict[str, Usage] = field(default_factory=dict[str, Usage])
    """By model, in all its runs. What its children spent is in their own records."""
    children: tuple[str, ...] = ()
    busy: bool = False
    """Not recorded: whether a runner held the session when this was read."""
    _positions: int = 0

    def apply(self, entry: e.Entry) -> None:
        run = self.run
        match entry:
            case e.Replied():
                self.conversation.append(entry.message)
                run.iterations += 1
                run.usage += entry.usage
                self.spent[entry.model] = self.spent.get(entry.model, NO_USAGE) + entry.usage
                run.model, run.stop_reason = entry.model, entry.stop_reason
                self._open(entry.message.tool_calls)
            case e.Started():
                self.calls[entry.position].started = entry
                if entry.delegated and (key := self.key_of(self.calls[entry.position])) not in self.children:
                    self.children += (key,)
            case e.Answered():
                self._answer(entry)
            case e.Opened():
                if self.opened is None:
                    self.opened, self.placed = entry, entry.placed
                    if entry.messages:
                        self._begin(entry.messages)
            case e.Ended():
                run.ended, run.workers = entry, 0
                run.elapsed += entry.elapsed
                run.worked += entry.worked
            case e.Began():
                self._begin(entry.messages)
            case e.Resumed():
                run.ended = None
                run.workers += entry.worker is not None
            case e.Placed():
                self.placed = entry
            case e.Mailed():
                self.mail.append(entry.message)
            case e.Read():
                self.conversation += self.mail
                self.mail, run.stop_reason = [], None
            case e.Said():
                self.conversation.append(entry.message)
                run.stop_reason = None
            case e.Asked():
                self.calls[entry.position].asked = entry
            case e.Decided():
                if entry.by_person:
                    self.decisions[entry.position] = entry
                if call := self.calls.get(entry.position):  # A person may answer after a cancel.
                    call.decided = entry
            case e.Unstarted():
                self.calls[entry.position].started = None
            case e.Cancel():
                run.cancelling |= entry.run == run.number
            case _:
                assert_never(entry)

    @property
    def metadata(self) -> dict[str, Any]:
        return self.opened.metadata if self.opened else {}

    def unanswered(self) -> list[PendingCall]:
        return [call for call in self.calls.values() if call.result is None]

    def key_of(self, call: PendingCall) -> str:
        """The call's idempotency key, which is also the id of any child session that it runs."""
        return call_key(self.opened.token if self.opened else self.id, call.position)

    def _begin(self, messages: tuple[Message, ...]) -> None:
        if messages and len(self.inputs) == 1:
            self.first_turn = self.run, len(self.conversation)
        self.run = Run(self.run.number + 1, len(self.conversation))
        if messages:
            self.inputs = (*self.inputs[:1], messages)
            self.conversation += [*self.mail, *messages]  # Mail that came first is read first.
            self.mail = []
            self._open(unanswered(messages))

    def _open(self, calls: Iterable[ToolCall]) -> None:
        for call in calls:
            self.calls[self._positions] = PendingCall(self._positions, call)
            self._positions += 1
            self.run.tool_calls += 1
            self.run.stop_reason = None

    def _answer(self, entry: e.Answered) -> None:
        self.calls[entry.position].result = entry.message
        if not entry.message.is_error:
            self.run.workers = 0
        if entry.usage is not NO_USAGE:
            self.run.usage += entry.usage
        results = [call.result for call in self.calls.values() if call.result]
        if len(results) == len(self.calls):
            self.conversation += results
            self.calls = {}

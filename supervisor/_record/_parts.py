"""The parts of a record: its open calls, its latest run, and the inputs by which jobs are known."""

import hashlib
from collections.abc import Sequence
from typing import Any

import attrs
from msgspec import Struct

from ...agents import Message, ToolCall, Usage
from ...agents._base import dumps
from ...agents._core import NO_USAGE
from . import entries as e

_SUMMARY_HEADING = (
    "[Earlier turns of this conversation are left out. This summary of them was written by a model: "
    "it is a record of what happened, and no new request from the user.]"
)


class OpenCall(Struct, eq=False):
    """A call of the last reply, while any call of that reply lacks its result. A held text is one too."""

    position: int
    call: ToolCall
    asked: e.Asked | None = None
    decided: e.Decided | None = None
    started: e.Started | None = None
    abandoned: e.Abandoned | None = None
    awaited: e.Awaited | None = None
    outcome: Message | None = None
    """What it or its wait came to, until that is reviewed and becomes its result."""
    signal: e.Signalled | None = None
    """The one that its wait took."""
    verdict: e.Verdict | None = None
    """What the review hooks said of that signal before it was stored, and then of the result."""
    result: Message | None = None
    forwarded: tuple[tuple[str, e.Signalled], ...] = ()
    """The signals that were set aside for its subagents, each with the id of the one that is to have it."""

    @property
    def awaits_person(self) -> bool:
        return self.asked is not None and self.decided is None and self.result is None

    @property
    def is_delegated(self) -> bool:
        return self.started is not None and self.started.delegated

    @property
    def rewritten(self) -> dict[str, Any] | None:
        """The arguments that a hook or a person put in place of the model's."""
        if self.decided and self.decided.arguments is not None:
            return self.decided.arguments
        if self.asked and self.asked.rewritten:
            return dict(self.asked.call.arguments)
        return None

    @property
    def as_run(self) -> ToolCall:
        """The call, with the arguments that it runs with."""
        rewritten = self.rewritten
        return self.call if rewritten is None else attrs.evolve(self.call, arguments=rewritten)

    @property
    def has_returned(self) -> bool:
        """Whether its tool has, though the call may have no result yet."""
        return self.awaited is not None or self.outcome is not None

    @property
    def is_in_doubt(self) -> bool:
        """Whether its tool has been called, and has not been heard to return."""
        return self.started is not None and not self.started.delegated and not self.has_returned

    def cut_short(self, how: str) -> Message:
        """The result for a call that will not be finished."""
        if self.awaited:
            fate = "It was still waiting."
        elif self.outcome and not self.outcome.is_error:
            fate = "It ran, but its result was not passed on."
        elif self.started:
            fate = "Its outcome is unknown: it may or may not have taken effect."
        else:
            fate = "It did not run."
        return self.call.result(f"Error: this call was {how}. {fate}", is_error=True)


class UnknownCall(Struct, frozen=True):
    """A call that the model was told may or may not have taken effect."""

    call: ToolCall
    key: str
    result: Message | None = None
    """If that has come since, from a worker that had lost the session."""
    is_inherited: bool = False
    """Whether it was made by another session: elsewhere in a workflow's tree, or in a fork's original."""


class Run(Struct, eq=False):
    """A session's work from some input to an answer. Run 0 is the time before the first."""

    number: int = 0
    start: int = 0
    """The index at which it begins."""
    iterations: int = 0
    tool_calls: int = 0
    usage: Usage = NO_USAGE
    cost: float | None = 0
    """These two include what its subagents spent."""
    model: str | None = None
    stop_reason: str | None = None
    """The last reply's, while that reply ends the conversation."""
    unknown: tuple[UnknownCall, ...] = ()
    """Those of the whole tree since the user's turn began, oldest first."""
    is_answer_reviewed: bool = False
    denial: e.Reviewed | None = None
    is_queued: bool = False
    """Whether it was recorded for someone else to run, who has yet to."""
    not_before: float | None = None
    is_for_mail: bool = False
    """Whether waking mail began it."""
    cancelling: bool = False
    ended: e.Ended | None = None
    stops: int = 0
    """How often it has ended or paused."""
    elapsed: float = 0
    worked: float = 0
    worked_since: float = 0
    """The seconds of work that are recorded since it last began or resumed, and are not in `worked` yet."""
    hops: int = 0
    """The most of any mail that it has read."""
    deaths: int = 0
    """How many workers have died under it since it last stopped, or showed itself harmless."""
    suspects: frozenset[str] = frozenset()
    """The tools that were running at the last death, and have not had a call succeed since."""
    deaths_in_isolation: int = 0
    is_isolated: bool = False

    @property
    def mark(self) -> tuple[int, int, bool]:
        """It differs between any two times at which a session is at rest."""
        return self.number, self.stops, self.ended is None


class Turn(Struct, frozen=True):
    """An input, and once the conversation has gone past it, how far it got."""

    messages: tuple[Message, ...]
    digest: str | None = None
    """That of its first form, if a review changed it."""
    last_run: Run | None = None
    end: int = 0
    """The index at which the next turn begins."""

    def was_given(self, messages: Sequence[Message]) -> bool:
        if self.digest:
            return self.digest == digest_of(messages)
        return self.messages == tuple(messages)


class Compaction(Struct, frozen=True):
    """What is sent in place of the conversation as it was when its latest summary was made."""

    entry: e.Compacted
    head: tuple[Message, ...]
    """The messages that were kept from before the cut, and then the summary."""
    latest: tuple[Message, ...]
    """Those from the cut on."""

    @property
    def end(self) -> int:
        """The index at which the conversation has gone on since."""
        return self.entry.through + len(self.latest)


def compaction_of(entry: e.Compacted, conversation: Sequence[Message]) -> Compaction:
    """Reasoning state is left out of it, since a vendor may refuse that after a history that has changed."""
    summary = Message("user", f"{_SUMMARY_HEADING}\n\n{entry.summary}")
    latest = (
        attrs.evolve(each, state=None) if each.state else each for each in conversation[entry.through :]
    )
    return Compaction(entry, (*(conversation[index] for index in entry.kept), summary), tuple(latest))


def digest_of(messages: Sequence[Message]) -> str:
    """A short hash of an input, which is the same in every process."""
    parts = [(each.role, each.content, [file.digest for file in each.attachments]) for each in messages]
    return hashlib.sha256(dumps(parts)).hexdigest()[:16]


def add_costs(first: float | None, second: float | None) -> float | None:
    """A sum with an unknown part is unknown."""
    return None if first is None or second is None else first + second

"""Whether a run goes on. Pure: the answer follows from the record and the limits."""

import collections
from collections.abc import Hashable

from msgspec import Struct, field

from ...agents import Message
from ...agents._agent import NO_ANSWER
from ...agents._base import dumps
from .._record import Record, awaiting_people
from .._record import entries as e
from ._limits import Limits

_REPEAT_WARNING = Message(
    "user",
    "You keep making the same call and getting the same result. "
    "Do something else or give your answer: one more repeat ends this run.",
)
_EMPTY_WARNING = Message("user", "Your reply was empty. Go on with the task, or give your answer.")
_CUT_SHORT_WARNING = Message("user", "Your reply was cut short. Give it again, whole.")
_EMPTY_RETRIES = 2


class Repeats(Struct, eq=False):
    """Counts the calls that one run has repeated with the same result. It reads each message once."""

    _read: int = 0
    _earlier: collections.Counter[Hashable] = field(default_factory=collections.Counter[Hashable])
    _calls: dict[str | None, Hashable] = field(default_factory=dict[str | None, Hashable])
    _latest: set[Hashable] = field(default_factory=set[Hashable])

    def count(self, record: Record) -> int:
        """The most replies in the run that share a call and its result with the reply just answered."""
        conversation = record.conversation
        if not conversation or conversation[-1].role != "tool":
            return 0
        for message in conversation[max(self._read, record.run.start) :]:
            self._add(message)
        self._read = len(conversation)
        return max((self._earlier[each] + 1 for each in self._latest), default=0)

    def _add(self, message: Message) -> None:
        if message.tool_calls:
            self._earlier.update(self._latest)
            self._latest = set()
            self._calls = {
                call.id: (call.name, call.unparsed or dumps(sorted(call.arguments.items())))
                for call in message.tool_calls
            }
        elif message.role == "tool":
            self._latest.add((self._calls.get(message.tool_call_id), message.content, message.attachments))


def ending_for(record: Record, limits: Limits, repeats: int = 0) -> e.Ended | None:
    """How the run ends now, or `None` if it takes another step."""
    run = record.run
    if run.cancelling:
        return e.CANCELLED
    may_be_stopped = record.is_held if record.holds else record.calls and not record.steps
    if may_be_stopped and awaiting_people(record):
        return e.AWAITING_APPROVAL
    if run.deaths_in_isolation and is_killer(record, limits):
        why = f"{run.deaths} processes in a row died or fell silent while running it; run it again to go on"
        return e.Ended("failed", "crash", why)
    if run.denial:
        why = f": {run.denial.verdict.reason}" if run.denial.verdict.reason else ""
        return e.Ended("failed", "blocked", f"a review denied the {run.denial.subject}{why}")
    if record.calls and not record.steps:  # A workflow's answer ends the steps that it left open.
        return None
    if run.stop_reason and (record.steps or not record.mail):  # A workflow reads mail in its next turn.
        if run.stop_reason == "stop":
            return e.COMPLETED
        if run.stop_reason in NO_ANSWER:
            return e.Ended("failed", run.stop_reason, NO_ANSWER[run.stop_reason])
    if limits.max_iterations and run.iterations >= limits.max_iterations:
        return e.Ended("limited", "max_iterations", _last_correction(record))
    if limits.max_repeats and repeats > max(limits.max_repeats, 2):
        return e.Ended("limited", "max_repeats")
    return None


def before_model_call(record: Record, limits: Limits, repeats: int) -> list[e.Entry]:
    """What joins the conversation between the tool results and the next model call."""
    entries: list[e.Entry] = []
    if limits.max_repeats and repeats == max(limits.max_repeats, 2):
        entries.append(e.Said(_REPEAT_WARNING))
    if record.mail:
        entries.append(e.Read())
    elif record.conversation and record.conversation[-1].is_cut_short:
        entries.append(e.Said(_CUT_SHORT_WARNING))
    return entries


def after_empty_reply(record: Record, limits: Limits) -> list[e.Entry]:
    """What asks the model again, unless too many replies in a row were empty or the run has none left."""
    run = record.run
    latest = record.conversation[max(run.start, len(record.conversation) - 2 * _EMPTY_RETRIES) :]
    is_hopeless = latest.count(_EMPTY_WARNING) == _EMPTY_RETRIES
    is_last = limits.max_iterations is not None and run.iterations >= limits.max_iterations
    return [] if is_hopeless or is_last else [e.Said(_EMPTY_WARNING)]


def is_killer(record: Record, limits: Limits) -> bool:
    """Whether so many processes have died while it alone was at work that it is to be failed."""
    return record.run.deaths_in_isolation >= max(1, limits.max_restarts - 1)


def needs_isolation(record: Record, limits: Limits, *, is_model_call: bool) -> bool:
    """Whether the run's next piece of work is suspected of killing its process.

    Any kill takes many innocent sessions with it, so one is no evidence. Tools and hooks are suspected
    first, as they are the usual cause and model calls are too slow to make one at a time.
    """
    bearable = min(2, max(1, limits.max_restarts))
    return record.run.deaths >= (bearable + 4 if is_model_call else bearable)


def _last_correction(record: Record) -> str | None:
    """Why the last answer was not accepted, if the run ran out of replies in trying to mend one."""
    if len(record.conversation) < 2:
        return None
    answer, correction = record.conversation[-2:]
    if len(record.conversation) - 1 not in record.said or answer.role != "assistant":
        return None
    return f"its last answer was not accepted. The model was told: {correction.content}"

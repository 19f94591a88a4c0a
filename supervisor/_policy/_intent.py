"""Whether a request begins a run, goes on with one, or leaves the record's result to stand. Pure.

| The latest run | `job`        | `say`, `step`, with no input | `resume`   | `due`            |
|----------------|--------------|------------------------------|------------|------------------|
| is unfinished  | goes on      | goes on                      | stands     | goes on          |
| failed         | goes on      | goes on                      | new counts | begins, if woken |
| was limited    | with `rerun` | with `rerun`                 | new counts | begins, if woken |
| was cancelled  | with `rerun` | with `rerun`                 | is refused | begins, if woken |
| completed      | stands       | stands                       | is refused | begins, if woken |

New counts, as with `rerun`, are a new run on the same conversation. Input or unread mail begins a new turn.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from ...agents import ConfigError, Message
from ...agents._agent import NO_ANSWER
from .._record import Finished, Idle, Record, is_unfinished, shows_as_ended, state_of_run
from .._record import entries as e
from ._config import EVERYTHING, LASTING, OF_THE_SESSION, RESTRICTIONS
from ._review import Screened, blocking_unpassed_answer

_TRY_AGAIN = Message("user", "That reply held no complete answer. Try again.")


class Start(Struct, frozen=True, kw_only=True):
    """What a request comes to, on one record."""

    is_new_run: bool
    inherits: frozenset[str]
    """The recorded options that hold unless they are given again."""
    lasting: frozenset[str] = LASTING
    """For a new run, those of the session's own options that hold beneath them."""
    input: tuple[Message, ...] = ()
    """It begins a new run, or is mail to one that goes on."""
    nudges: bool = False
    """Whether the model is told that its last reply was no answer."""

    def entries(
        self,
        record: Record,
        input: Screened,
        spec: e.RunSpec | None,
        *,
        after_death: bool = False,
        queued: bool = False,
        not_before: float | None = None,
    ) -> list[e.Entry]:
        """Those that open the run. `input` is this one's, as the review hooks left it."""
        entries: list[e.Entry]
        if self.is_new_run:
            began = e.Began(input.messages, spec, input.verdicts, input.digest, queued, not_before)
            entries = [*blocking_unpassed_answer(record, "another run began"), began]
        else:
            changed = None if spec == record.spec else spec
            entries = [*input.as_mail(), e.Resumed(spec=changed, after_death=after_death, queued=queued)]
        return [*entries, e.Said(_TRY_AGAIN)] if self.nudges else entries


_GO_ON = Start(is_new_run=False, inherits=EVERYTHING)


class Intent(Struct, frozen=True):
    """What a caller wants of a session.

    - `job`, for `run`, `spawn` and `map`: the same job again is never done twice.
    - `say`, for `Session.run`: add `messages`, if any, and go on from there.
    - `step`, for `Session.step`: as `say`, for one step.
    - `resume`, for `Sessions.resume`: go on with a failed or limited run, with fresh counts.
    - `due`, for the scheduler: go on with a run, or read waking mail.
    """

    kind: Literal["job", "say", "step", "resume", "due"]
    messages: tuple[Message, ...] = ()
    rerun: bool = False
    not_before: float | None = None
    """When a run that it queues is due."""
    passing_options: Mapping[str, Any] = {}
    """Those of one step, which are not recorded."""

    @property
    def adds_input(self) -> bool:
        return self.kind == "say" and bool(self.messages)

    def joins(self, other: "Intent") -> bool:
        """Whether this waits for the run that `other` opened, rather than find the session busy."""
        if self.kind == "job":
            return other.kind == "due"
        return self.kind == "say" and not self.messages

    def start_on(self, record: Record) -> Start | None:
        """How the run starts, or `None` if a result that the record has stands. Raises `ConfigError`."""
        if self.kind == "due":
            return _start_when_due(record)
        if self.kind == "resume":
            return _start_with_new_counts(record, rerun=self.rerun)
        if self.kind == "job" and record.run.number:
            return self._start_known_job(record)
        if is_unfinished(record):
            if any(message.tool_calls or message.role == "tool" for message in self.messages):
                raise ConfigError(f"session {record.id!r} is in the middle of a run; add only plain messages")
            return Start(is_new_run=False, inherits=EVERYTHING, input=self.messages)
        if self.messages or record.mail:
            return Start(is_new_run=True, inherits=OF_THE_SESSION, input=self.messages)
        match state_of_run(record):
            case Idle():
                raise ConfigError(
                    f"session {record.id!r} has nothing to run: give it some input, or send it mail"
                )
            case Finished("limited") if self.kind == "step":
                return _GO_ON
            case _:
                return _carry_on(record, rerun=self.rerun)

    def _start_known_job(self, record: Record) -> Start | None:
        check_input(record, self.messages)
        turn = record.turn_of(self.messages) if self.messages else None
        if turn and turn.last_run:  # The conversation has gone on. A later turn is not this job's to run.
            return None
        return _carry_on(record, rerun=self.rerun)


def check_input(record: Record, messages: Sequence[Message]) -> None:
    """Raises `ConfigError` if the session is some other job's."""
    if messages and record.turn_of(messages) is None:
        raise ConfigError(
            f"session {record.id!r} already exists, with other input. Give this job another id, "
            "or continue the conversation: send it mail that wakes it, or use create(agent, id=...)"
        )


def _start_when_due(record: Record) -> Start | None:
    if is_unfinished(record):
        return _GO_ON
    if record.is_woken:
        return Start(is_new_run=True, inherits=LASTING)
    return None


def _start_with_new_counts(record: Record, *, rerun: bool) -> Start | None:
    """`None` for a run that is going on already, so that resuming twice is resuming once."""
    ended = record.run.ended
    if ended is None or not shows_as_ended(ended):
        return None
    if (
        ended.status == "completed"
        or ended.reason == "blocked"
        or (ended.status == "cancelled" and not rerun)
    ):
        fate = "was blocked by a review" if ended.reason == "blocked" else f"is {ended.status}"
        raise ConfigError(
            f"session {record.id!r} {fate}, and only a failed or limited one can be resumed; "
            "to go on with its conversation, send it mail with wake=True"
        )
    return Start(is_new_run=True, inherits=EVERYTHING, nudges=record.run.stop_reason in NO_ANSWER)


def _carry_on(record: Record, *, rerun: bool) -> Start | None:
    nudges = record.run.stop_reason in NO_ANSWER
    match state_of_run(record):
        case Finished("completed") | Finished("failed", "blocked"):
            return None
        case Finished("failed"):
            return Start(is_new_run=False, inherits=EVERYTHING, nudges=nudges)
        case Finished():
            return (
                Start(is_new_run=True, inherits=RESTRICTIONS, lasting=RESTRICTIONS, nudges=nudges)
                if rerun
                else None
            )
        case _:
            return _GO_ON

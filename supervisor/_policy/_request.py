"""How a run begins or resumes on a record. Pure."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from ...agents import ConfigError, Message
from ...agents._agent import NO_ANSWER
from .._record import Record
from .._record import entries as e


class RunRequest(Struct, frozen=True):
    """What a caller wants of a session.

    - `job`, for `run`, `spawn` and `map`: the same job again is never done twice.
    - `say`, for `Session.run`: add `messages`, if any, and go on from there.
    - `step`, for `Session.step`: as `say`, but a limited run gets no fresh counts.
    - `resume`, for the supervisor itself or a cluster's `worker`: go on with an unfinished run.
    """

    kind: Literal["job", "say", "step", "resume"]
    messages: tuple[Message, ...] = ()
    rerun: bool = False
    worker: str | None = None

    @property
    def adds_input(self) -> bool:
        return self.kind == "say" and bool(self.messages)

    def joins(self, other: "RunRequest") -> bool:
        """Whether this waits for the run that `other` opened, rather than find the session busy."""
        return (self.kind == "say" and not self.messages) or (self.kind, other.kind) == ("job", "resume")

    def entries(self, record: Record) -> list[e.Entry] | None:
        """Those that open the run, or `None` if the record's last result stands. Raises `ConfigError`."""
        run = record.run
        if self.kind == "resume":
            return [e.Resumed(self.worker)] if run.is_unfinished else None
        if self.kind == "job" and run.number:
            check_input(record, self.messages)
            return _carry_on(record, rerun=self.rerun)
        if run.is_unfinished:
            if any(message.tool_calls or message.role == "tool" for message in self.messages):
                raise ConfigError(f"session {record.id!r} is in the middle of a run; add only plain messages")
            return [*map(e.Mailed, self.messages), e.Resumed()]
        if self.messages or record.mail:
            return [e.Began(self.messages)]
        if run.ended is None:
            raise ConfigError(
                f"session {record.id!r} has nothing to run: give it some input, or send it mail"
            )
        if run.ended.status == "limited":
            return [e.Resumed()] if self.kind == "step" else _carry_on(record, rerun=True)
        return _carry_on(record, rerun=self.rerun)


def check_input(record: Record, messages: Sequence[Message]) -> None:
    if messages and tuple(messages) not in record.inputs:
        raise ConfigError(
            f"session {record.id!r} already exists, with other input. Give this job another id, "
            "or continue the conversation with create(agent, id=...) and session.run(text)"
        )


def _carry_on(record: Record, *, rerun: bool) -> list[e.Entry] | None:
    run = record.run
    if run.ended is None or run.is_unfinished:
        return [e.Resumed()]
    again = [e.Said(Message("user", "That reply held no complete answer. Try again."))]
    nudge: Sequence[e.Entry] = again if run.stop_reason in NO_ANSWER else []
    if run.ended.status == "failed":
        return [e.Resumed(), *nudge]
    return [e.Began(), *nudge] if rerun and run.ended.status != "completed" else None

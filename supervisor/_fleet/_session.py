"""A handle on one session."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any, Unpack

import attrs
import trio

from ...agents import ConfigError, Message, Step, Usage
from ...agents._agent import output_of
from ...agents._base import protected, protected_block
from ...agents._core import Role
from .._errors import JournalError, RunError, SessionBusy
from .._policy import RUN_OPTIONS, Input, RunConfig, RunOptions, RunRequest, given, mail_of, messages_of
from .._record import Record, Result, result_of
from .._record import entries as e
from .._run import SessionState
from ._fleet import Fleet

if TYPE_CHECKING:
    from ..events import Event

MAX_MAIL = 10_000
_POLL = 0.5


class Session:
    """A conversation and its mailbox. It holds a task only while it runs."""

    def __init__(self, fleet: Fleet, state: SessionState, plan: RunConfig) -> None:
        self._fleet, self._state, self._plan = fleet, state, plan

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"

    @property
    def id(self) -> str:
        return self._state.id

    @property
    def conversation(self) -> list[Message]:
        """A copy, as this process last saw it. Mail joins it when it is read."""
        return list(record.conversation) if (record := self._record) else []

    @property
    def _record(self) -> Record | None:
        runner = self._fleet.live.get(self.id)
        return (runner and runner.session.record) or self._state.record

    @protected
    async def send(self, text: str, role: Role = "user") -> None:
        """Record mail, which is read before the next model call. It never starts an idle session."""
        mail, record = mail_of(text, role), self._record
        if record and len(record.mail) >= MAX_MAIL:
            raise ConfigError(
                f"session {self.id!r} has {MAX_MAIL:,} unread messages; run it before sending more"
            )
        await trio.lowlevel.checkpoint_if_cancelled()
        await self._fleet.journal.post(self.id, mail)
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def run(
        self, text: Input | None = None, *, rerun: bool = False, **options: Unpack[RunOptions]
    ) -> Result:
        """Say `text`, if any, and run until the model answers.

        With no text it reads its mail or goes on where it stopped; a cancelled run does so only with
        `rerun`. If the caller is cancelled, the session is suspended.
        """
        plan, opening = self._plan_for(options), RunRequest("say", messages_of(text), rerun)
        await trio.lowlevel.checkpoint()
        return await self._fleet.run(self._state, plan, opening)

    @protected_block
    async def stream(
        self, text: Input | None = None, *, rerun: bool = False, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[AsyncIterator["Event"]]:
        """Start a run as `run` does, or join the one under way, and give its events up to `RunEnded`.

        Leaving the block stops the listening, not the run.
        """
        from .._run._stream import EventStream

        plan, opening = self._plan_for(options), RunRequest("say", messages_of(text), rerun)
        await trio.lowlevel.checkpoint()
        stream, streams = EventStream(self.id), self._fleet.streams
        streams.setdefault(self.id, []).append(stream)
        try:
            if standing := await self._fleet.spawn(self._state, plan, opening):
                stream.end(standing)
            yield stream
        finally:
            streams[self.id].remove(stream)
            if not streams[self.id]:
                del streams[self.id]

    async def step(self, **options: Unpack[RunOptions]) -> Step:
        """One supervised step. `error` is a `RunError` if the run has stopped short of an answer."""
        plan = self._plan_for(options)
        await trio.lowlevel.checkpoint()
        self._fleet.check_open()
        record = await self._read()
        length, number, usage = len(record.conversation), record.run.number, record.run.usage
        result = await self._fleet.run(self._state, plan, RunRequest("step"))
        is_same_run = self._state.record and self._state.record.run.number == number
        return _step(result, length, usage if is_same_run else Usage())

    async def result(self) -> Result:
        """Wait for the run under way, here or in another process, or else return the last result."""
        fleet, state = self._fleet, self._state
        await trio.lowlevel.checkpoint()
        while True:
            if runner := fleet.live.get(self.id):
                await runner.done.wait()
                if runner.result:
                    state.record = runner.record
                    return runner.result
                continue
            if state.result and (fleet.is_over or state.result.reason == "journal"):
                return state.result
            record = state.record if fleet.is_over and state.record else await self._read()
            if record.busy or self.id in fleet.live:
                await trio.sleep(0 if self.id in fleet.live else _POLL)
            elif record.run.number:
                result = result_of(record, output=output_of(self._plan.agent))
                return state.result if state.result == result and state.result else result
            else:
                raise ConfigError(f"session {self.id!r} has not run yet; call run() first")

    @protected
    async def cancel(self) -> None:
        """End the unfinished run for good, and wait until it has ended. If there is none, do nothing."""
        fleet = self._fleet
        while True:
            if runner := fleet.live.get(self.id):
                runner.end_now(e.CANCELLED)
                await runner.done.wait()
                continue
            record = await self._read()
            if not record.run.is_unfinished:
                return await trio.lowlevel.checkpoint()
            if not record.run.cancelling:
                await fleet.journal.post(self.id, e.Cancel(record.run.number))
            try:
                result = await fleet.run(self._state, self._plan, RunRequest("resume"))
                if result.reason == "journal" and result.error:
                    raise JournalError(str(result.error))
            except SessionBusy:
                await trio.sleep(0 if self.id in fleet.live else _POLL)

    def _plan_for(self, options: Mapping[str, Any]) -> RunConfig:
        """A run keeps its options until it is finished, through suspensions and approvals."""
        record = self._state.record
        plan = (record and record.run.is_unfinished and self._state.plan) or self._plan
        return plan.with_options(given(options, RUN_OPTIONS))

    async def _read(self) -> Record:
        if (record := await self._fleet.journal.read(self.id)) is None:
            raise ConfigError(f"there is no session {self.id!r}; it may have been forgotten")
        self._state.record = record
        return record


def _step(result: Result, length: int, before: Usage) -> Step:
    """What a run did since its conversation had `length` messages and it had spent `before`."""
    results = [message for message in result.conversation[length:] if message.role == "tool"]
    stopped = result.status != "completed" and result.reason != "suspended"
    after = result.usage
    return Step(
        conversation=result.conversation,
        tool_calls=len(results),
        errors=int(result.status == "failed" or any(message.is_error for message in results)),
        is_finished=result.status == "completed",
        final_result=result.output if result.status == "completed" else "",
        usage=Usage(
            *(now - then for now, then in zip(attrs.astuple(after), attrs.astuple(before), strict=True))
        ),
        error=RunError(result) if stopped else None,
    )

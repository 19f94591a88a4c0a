"""A handle on one session."""

import contextlib
import functools
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Unpack

import attrs
import trio

from ..agents import ConfigError, Message, Step, Usage
from ..agents._agent import output_of
from ..agents._messages import Role
from . import _entries as e
from ._errors import RunError, SessionBusy
from ._fleet import Fleet
from ._listeners import EventStream
from ._options import RUN_OPTIONS, Input, Plan, RunOptions, given, messages_of
from ._record import Record
from ._result import Result, result_of
from ._run import Run
from ._state import SessionState
from ._verdict import open_step, open_turn
from .events import RunEnded

_POLL = 0.5


class Session:
    """A conversation and its mailbox. It holds a task only while it runs."""

    def __init__(self, fleet: Fleet, state: SessionState, plan: Plan) -> None:
        self._fleet, self._state, self._plan = fleet, state, plan

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"

    @property
    def id(self) -> str:
        return self._state.id

    @property
    def conversation(self) -> list[Message]:
        """A copy, as this process last saw it. Mail joins it when it is read."""
        run = self._fleet.live.get(self.id)
        record = (run and run.session.record) or self._state.record
        return list(record.conversation) if record else []

    async def send(self, text: str, role: Role = "user") -> None:
        """Record mail, which is read before the next model call. It never starts an idle session."""
        if role == "tool":
            raise ConfigError(
                "mail is from the user, the system or the assistant; a tool's result is not mail"
            )
        mail = e.Mailed(Message(role, text))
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
        started = await self._start(text, rerun, options)
        if started is None:
            return await self.result()
        return await started.execute() if isinstance(started, Run) else started

    @contextlib.asynccontextmanager
    async def stream(
        self, text: Input | None = None, *, rerun: bool = False, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[EventStream]:
        """Start a run as `run` does, or join the one under way, and give its events up to `RunEnded`.

        Leaving the block stops the listening, not the run.
        """
        stream, streams = EventStream(self.id), self._fleet.streams
        streams.setdefault(self.id, []).append(stream)
        try:
            started = await self._start(text, rerun, options)
            if isinstance(started, Run):
                self._fleet.nursery.start_soon(started.execute)
            elif started:
                stream.put(RunEnded(self.id, started))
            yield stream
        finally:
            streams[self.id].remove(stream)
            if not streams[self.id]:
                del streams[self.id]

    async def step(self, **options: Unpack[RunOptions]) -> Step:
        """One supervised step. `error` is a `RunError` if the run has stopped short of an answer."""
        plan = self._plan.with_options(given(options, RUN_OPTIONS))
        started = await self._fleet.start(self._state, plan, open_step)
        if isinstance(started, Result):
            return _step(started, len(started.conversation), started.usage)
        started.steps_left, started.resumes_itself = 1, False
        length, usage = len(started.record.conversation), started.record.run.usage
        return _step(await started.execute(), length, usage)

    async def result(self) -> Result:
        """Wait for the run under way, here or in another process, or else return the last result."""
        fleet, state = self._fleet, self._state
        await trio.lowlevel.checkpoint()
        while True:
            if run := fleet.live.get(self.id):
                await run.done.wait()
                if run.result:
                    state.record = run.record
                    return run.result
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

    async def cancel(self) -> None:
        """End the unfinished run for good, and wait until it has ended. If there is none, do nothing."""
        fleet = self._fleet
        while True:
            if run := fleet.live.get(self.id):
                run.stop(e.CANCELLED)
                await run.done.wait()
                continue
            record = await self._read()
            if not record.run.is_unfinished:
                return await trio.lowlevel.checkpoint()
            if not record.run.cancelling:
                await fleet.journal.post(self.id, e.Cancel(record.run.number))
            try:
                await fleet.settle_cancel(self._state, self._plan)
            except SessionBusy:
                await trio.sleep(0 if self.id in fleet.live else _POLL)

    async def _start(
        self, text: Input | None, rerun: bool, options: Mapping[str, Any]
    ) -> Run | Result | None:
        """`None` stands for a run that is already under way."""
        plan, messages = self._plan.with_options(given(options, RUN_OPTIONS)), messages_of(text)
        await trio.lowlevel.checkpoint()
        if not messages and self.id in self._fleet.live:
            return None
        opening = functools.partial(open_turn, messages=messages, rerun=rerun)
        try:
            return await self._fleet.start(self._state, plan, opening)
        except SessionBusy:
            if messages or self.id not in self._fleet.live:
                raise
            return None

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

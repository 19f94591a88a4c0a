"""A handle on one session."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any, Unpack

import trio

from ...agents import ConfigError, Message, Step, Usage
from ...agents._base import OutputT, protected_block
from .._policy import RUN_OPTIONS, Input, Intent, RunConfig, RunOptions, given, messages_of
from .._record import Record, Result, RunError, is_interim, is_unfinished
from .._run import RunRequest, SessionState
from .._sessions import Handle, Host, Snapshot, post_mail, read_known
from ._fleet import Fleet

if TYPE_CHECKING:
    from ..events import Event


class Session(Handle[OutputT]):
    """One conversation, from `spawn` or `create`. It holds a task only while it runs."""

    def __init__(self, fleet: Fleet, host: Host, state: SessionState, config: RunConfig) -> None:
        super().__init__(fleet.journal, host, state.id, config.agent)
        self._fleet = fleet
        self._state = state
        self._config = config

    @property
    def conversation(self) -> list[Message]:
        """A copy, as this process last saw it. Mail joins it when it is read."""
        record = self._last_seen()
        return list(record.conversation) if record else []

    async def run(
        self, text: Input | None = None, *, rerun: bool = False, **options: Unpack[RunOptions]
    ) -> Result[OutputT]:
        """Say `text`, if any, and run until the model answers.

        With no text it reads its mail or goes on where it stopped; a limited or cancelled run does so
        only with `rerun`. If the caller is cancelled, the session is suspended.
        """
        request = self._request(Intent("say", messages_of(text), rerun), options)
        await trio.lowlevel.checkpoint()
        result = await self._fleet.run(request)
        return await self._fleet.see_through(request) if is_interim(result) else result

    @protected_block
    async def stream(
        self, text: Input | None = None, *, rerun: bool = False, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[AsyncIterator["Event"]]:
        """Start a run as `run` does, or join the one under way, and give its events up to `RunEnded`.

        Leaving the block stops the listening, not the run.
        """
        from .._streams._reader import DirectStream

        request = self._request(Intent("say", messages_of(text), rerun), options)
        await trio.lowlevel.checkpoint()
        stored = await self._journal.read(self.id)
        start = stored.record.length if stored else 0
        if (runner := self._fleet.live.get(self.id)) and runner.is_open:
            start = runner.run.record.length
        stream = DirectStream(self._journal, self._fleet.services.outlet, self.id, start)
        with stream.listening():
            if result := await self._fleet.spawn(request):
                self._fleet.end_streams(request, result)
            yield stream

    async def step(self, **options: Unpack[RunOptions]) -> Step:
        """One supervised step. `error` is a `RunError` if the run has stopped short of an answer."""
        passing = given(options, RUN_OPTIONS)
        request = self._request(Intent("step", passing_options=passing), {})
        request.config.with_options(passing)  # A mistake in them is raised now.
        if "exclusive" in request.config.options:
            raise ConfigError(
                "a session with exclusive= waits for its turn, so it cannot be stepped; use run()"
            )
        await trio.lowlevel.checkpoint()
        self._fleet.check_open()
        before = (await self._read()).record
        length, number, usage = len(before.conversation), before.run.number, before.run.usage
        result = await self._fleet.run(request)
        while is_interim(result) and await self._wait_until_due():
            result = await self._fleet.run(request)
        is_same_run = self._state.record and self._state.record.run.number == number
        return _step_of(result, length, usage if is_same_run else Usage())

    async def result(self) -> Result[OutputT]:
        """Wait for the run under way, here or in another process, or else return the last result."""
        await trio.lowlevel.checkpoint()
        return await self._fleet.awaiting.result(self._state, self._config)

    async def _post_mail(self, message: Message, wake: bool, key: str | None) -> None:
        config = self._state.config or self._config
        record = self._last_seen() or (await self._read()).record
        deps, by_run = self._state.deps, config.review_token
        await post_mail(self._journal, record, message, wake, key, config.review, deps, by_run=by_run)

    def _attach(self) -> None:
        if self.id not in self._fleet.live:
            self._fleet.scheduler.attached.add(self._state, self._state.config or self._config)

    def _request(self, intent: Intent, options: Mapping[str, Any]) -> RunRequest:
        state = self._state
        config = self._config
        if state.config and state.record and is_unfinished(state.record):
            config = state.config  # A paused run keeps its options.
        return RunRequest(state, config.with_options(given(options, RUN_OPTIONS)), intent)

    def _last_seen(self) -> Record | None:
        runner = self._fleet.live.get(self.id)
        seen_by_runner = runner.request.session.record if runner else None
        return seen_by_runner or self._state.record

    async def _read(self) -> Snapshot:
        snapshot = await read_known(self._journal, self.id)
        self._state.record = snapshot.record
        return snapshot

    async def _wait_until_due(self) -> bool:
        """Returns false if the supervisor closes first."""
        with self._fleet.awaiting.watching(self.id) as watcher:
            await watcher.until(lambda snapshot: self._fleet.is_closed or not snapshot.is_blocked)
        return not self._fleet.is_closed


def _step_of(result: Result, length: int, before: Usage) -> Step:
    """What a run did since its conversation had `length` messages and it had spent `before`."""
    results = [message for message in result.conversation[length:] if message.role == "tool"]
    has_stopped = result.status != "completed" and result.reason != "suspended"
    return Step(
        conversation=result.conversation,
        tool_calls=len(results),
        errors=int(result.status == "failed" or any(message.is_error for message in results)),
        is_finished=result.status == "completed",
        final_result=result.output if result.status == "completed" else "",
        usage=result.usage - before,
        error=RunError(result) if has_stopped else None,
    )

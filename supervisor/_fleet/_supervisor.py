"""The supervisor: the front door to a fleet."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import trio

from ...agents import Agent
from ...agents._agent import input_for, providers_of
from ...agents._base import Hook, OutputT, check_number, protected, protected_block
from .._policy import (
    JOB_OPTIONS,
    LASTING,
    Allow,
    Deny,
    Input,
    Intent,
    Job,
    JobOptions,
    RunConfig,
    check_input,
    checked_id,
    config_for,
    given,
)
from .._record import Active, Approval, Idle, Queued, Record, Result, is_interim, recorded_result
from .._record import entries as e
from .._run import RunRequest, check_models, enclosing_services, session_for
from .._sessions import Host, Sessions, read_record, read_snapshot, record_job
from ._fleet import Fleet
from ._map import Away, Jobs, open_results
from ._session import Session

if TYPE_CHECKING:
    from .._chains import Chain
    from ._statistics import Statistics

_CALLBACKS = frozenset({"on_chunk", "on_phase", "on_tool_progress"})

Frame = TypeVar("Frame")
"""A pandas or Polars DataFrame."""


class _FleetHost(Host):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._scheduler = fleet.scheduler
        self.agents = fleet.services.agents
        # A hook may need the session's deps, and then only its runner can ask it.
        self.review = () if fleet.services.deps else fleet.defaults.review

    def will_run(self, record: Record) -> bool:
        return self._scheduler.will_run(record)

    async def nudge(self, id: str) -> None:
        """By the time that a caller hears back, an attached session that can go on is live again."""
        self._scheduler.poll_soon(id)
        if id in self._scheduler.attached:
            await self._scheduler.wait_polled()

    async def wait_for_opening(self, id: str) -> None:
        if runner := self._fleet.live.get(id):
            await runner.hurry_to_open()

    async def wait_for_cancelling(self, id: str) -> None:
        if id not in self._fleet.live:
            await self._scheduler.wait_polled()
        if runner := self._fleet.live.get(id):
            await runner.hurry_to_open()
            if not runner.is_open or runner.run.record.run.cancelling:  # Or it is a later run's.
                await runner.done.wait()


class Supervisor:
    """Runs sessions. `open_supervisor` makes one.

    A run that fails gives a `Result` that says so. Only a mistake in the call itself raises.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._host = _FleetHost(fleet)
        self._sessions = Sessions(fleet.journal, self._host)

    @property
    def sessions(self) -> Sessions:
        """The sessions in its journal, or without one, those that this process remembers."""
        return self._sessions

    async def run(
        self, agent: Agent[OutputT], input: Input | None = None, **options: Unpack[JobOptions]
    ) -> Result[OutputT]:
        """Run a session and wait for its result. If the caller is cancelled, the session is suspended.

        A known `id` takes the same input, or none. Its result is returned if it completed, and otherwise
        it goes on.
        """
        job = Job(input_for(agent, input), **options)
        request = _request_for(job, job.options, self._config(agent, job.options))
        await self._fleet.wait_to_start()
        result = await self._fleet.run(request)
        return await self._fleet.see_through(request) if is_interim(result) else result

    async def spawn(
        self, agent: Agent[OutputT], input: Input | None = None, **options: Unpack[JobOptions]
    ) -> Session[OutputT]:
        """Start a session as `run` does, and return once it is recorded, or raise `JournalError`.

        It waits while the queue is full.
        """
        job = Job(input_for(agent, input), **options)
        request = _request_for(job, job.options, self._config(agent, job.options))
        await self._fleet.wait_to_start()
        await self._fleet.spawn(request)
        lasting = {name: value for name, value in job.options.items() if name in LASTING - _CALLBACKS}
        return Session(self._fleet, self._host, request.session, self._config(agent, lasting))

    @protected
    async def create(
        self, agent: Agent[OutputT], input: Input | None = None, **options: Unpack[JobOptions]
    ) -> Session[OutputT]:
        """A new idle session, or the one with this `id`. Run options given here hold for all its runs."""
        job = Job(input_for(agent, input), **options)
        config = self._config(agent, job.options)
        check_models(config, self._fleet.services)
        state = session_for(job.options)
        journal = self._fleet.journal
        await trio.lowlevel.checkpoint()
        self._fleet.check_open()
        spec = config.spec(by_hand=True, has_permission=bool(self._fleet.services.permission))
        state.id, known = await record_job(
            journal, spec, job.input, job.options, config.review, by_run=config.review_token
        )
        if known:
            check_input(known, job.input)
        if known and "metadata" in job.options and state.metadata != known.metadata:
            await journal.post(state.id, e.Relabelled(state.metadata))
            known = None
        state.record = known or await read_record(journal, state.id)
        state.is_new = False
        return Session(self._fleet, self._host, state, config)

    @protected_block
    async def map(
        self, agent: Agent[OutputT], jobs: Jobs, **options: Unpack[JobOptions]
    ) -> AsyncGenerator[AsyncIterator[Result[OutputT]]]:
        """Run many jobs, read lazily, and give their results as they finish.

        A job that cannot start gives a failed result. Leaving the block suspends those still running.
        """
        fleet = self._fleet
        shared = given(options, JOB_OPTIONS - {"id"})
        config = self._config(agent, shared)
        fleet.check_open()
        check_models(config, fleet.services)  # A missing price is raised now, and not for each job.

        async def run(job: Job, index: int, age: int) -> Result | Away:
            every = {**shared, **job.options} if shared else job.options
            request = _request_for(job, every, config.with_options(job.options), age)
            request.session.index = index
            result = await fleet.run(request)
            if result.reason == "batch":  # It may take a day, so it leaves room for the next job.
                return functools.partial(fleet.follow, request)
            return await fleet.see_through(request) if is_interim(result) else result

        window = fleet.max_sessions + min(fleet.max_queued, max(fleet.max_sessions, 16))
        async with open_results(agent, jobs, run, window, lambda: fleet.is_closed) as results:
            yield results

    async def map_table(
        self,
        agent: Agent,
        frame: Frame,
        *,
        prompt: str | None = None,
        id_column: str | None = None,
        attach: str | Sequence[str] = (),
        into: str | None = None,
        redo: str | Iterable[str | int] = (),
        confirm: Hook[Any, bool] | None = None,
        skip_bad: bool = False,
        progress: bool | None = None,
        **options: Unpack[JobOptions],
    ) -> Frame:
        """Run each row of a pandas or Polars frame, and return a copy with the results as new columns.

        With a journal, the same call again runs only the rows that have not completed. Raises `ConfigError`
        before any row runs if one cannot be a job. It needs the extra `tables`.
        """
        from .._rows import TableRun

        run = TableRun(
            agent=agent,
            prompt=prompt,
            id_column=id_column,
            attach=attach,
            into=into,
            redo=redo,
            confirm=confirm,
            skip_bad=skip_bad,
            progress=progress,
            options=given(options, JOB_OPTIONS - {"id"}),
        )
        return await run.run(frame, self.map, self.sessions)

    def chain(self, agent: Agent, **options: Unpack[JobOptions]) -> "Chain":
        """The agent as a `Chain`."""
        from .._chains import AgentChain

        self._config(agent, given(options, JOB_OPTIONS - {"id"}))
        return AgentChain(functools.partial(self.run, agent, **options))

    async def approvals(self) -> list[Approval]:
        """What waits for a person, in this supervisor and in any that shares its journal, by session."""
        return sorted(await self._sessions.approvals(), key=lambda approval: approval.session_id)

    async def decide(self, id: str, decision: Allow | Deny, *, by: str | None = None) -> None:
        """Answer an approval. The same answer again changes nothing; a different one raises `ConfigError`."""
        await self._sessions.decide(id, decision, by=by)

    async def get(self, id: str | int, *, agent: Agent[OutputT] | None = None) -> Result[OutputT] | None:
        """A session's last result, or `None` if it is unknown, has not run, or is running.

        A typed output is an instance of its type if this process has imported that, or `agent` is given.
        """
        await trio.lowlevel.checkpoint()
        id = checked_id(id)
        snapshot = await read_snapshot(self._fleet.journal, id)
        if snapshot is None or isinstance(snapshot.state, (Idle, Queued, Active)) or id in self._fleet.live:
            return None
        return recorded_result(snapshot.record, snapshot.descendants, agent)

    async def forget(self, id: str | int) -> None:
        """Delete a session's record, and its subagents'. Raises `SessionBusy` while it runs."""
        await self._sessions.forget(id)

    @protected
    async def drain(self, timeout: float | None = None) -> None:
        """Take no more work, wait up to `timeout` for what was taken, and suspend the rest.

        A `map` reads no more input, and suspends at once the jobs that it has not begun. Called from the
        tool or hook of one of its own sessions, this does not wait, since it would wait for itself.
        """
        if timeout is not None:
            check_number("timeout", timeout, zero=True)
        fleet = self._fleet
        fleet.close()
        for runner in fleet.live.values():
            is_from_map = runner.request.session.index is not None and runner.request.intent.kind == "job"
            if is_from_map and runner.clock.started_at is None:
                runner.end_now(e.SUSPENDED)
        if fleet.services in enclosing_services.get() and not fleet.is_over:
            fleet.nursery.start_soon(fleet.drain, timeout)
        else:
            await fleet.drain(timeout)
        await trio.lowlevel.checkpoint()

    def statistics(self) -> "Statistics":
        """A snapshot of what this supervisor is doing, and has done."""
        from ._statistics import statistics_of

        return statistics_of(self._fleet)

    def _config(self, agent: Agent, options: Mapping[str, Any]) -> RunConfig:
        """Raises `ConfigError`, for a missing key too."""
        config = config_for(agent, self._fleet.defaults).with_options(options)
        providers_of(config.agent)
        return config


def _request_for(
    job: Job, options: Mapping[str, Any], config: RunConfig, age: int | None = None
) -> RunRequest:
    return RunRequest(
        session_for(options, age), config, Intent("job", job.input, options.get("rerun", False))
    )


def fleet_of(supervisor: Supervisor) -> Fleet:
    """For the other hosts, which are built on a supervisor."""
    return supervisor._fleet  # pyright: ignore[reportPrivateUsage]

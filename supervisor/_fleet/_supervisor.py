"""The supervisor: the front door to a fleet."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import trio

from ...agents import Agent, ConfigError
from ...agents._agent import output_of
from ...agents._base import Hook, check_number, open_plain_nursery, protected, protected_block
from ...agents.providers._transport import Connections
from .._capacity import Gates, Ledger
from .._journal import Location, open_journal
from .._policy import (
    JOB_OPTIONS,
    Allow,
    Budget,
    Deny,
    Input,
    Job,
    JobOptions,
    Limits,
    PermissionHook,
    RateLimit,
    RetryHook,
    RetryPolicy,
    RunConfig,
    RunRequest,
    ShapeHook,
    check_hook,
    check_input,
    checked_limits,
    given,
    hooks_of,
)
from .._record import Approval, Result, answer_to, result_of
from .._record import entries as e
from .._run import checked_id, choices_for, current_session, session_for
from .._sessions import pending_approvals, record_decision
from ._fleet import Fleet
from ._map import Jobs, open_results
from ._session import Session

if TYPE_CHECKING:
    from ..events import Event
    from ._chains import Chain
    from ._statistics import Statistics


class Supervisor:
    """Made by `open_supervisor`. A run's failure is a value; only a mistake in the call itself raises."""

    def __init__(self, fleet: Fleet, limits: Limits, retry: RetryHook, shape: ShapeHook | None) -> None:
        self._fleet, self._plan = fleet, functools.partial(RunConfig, limits=limits, retry=retry, shape=shape)

    async def run(self, agent: Agent, input: Input | None = None, **options: Unpack[JobOptions]) -> Result:
        """Run a session and wait for its result. If the caller is cancelled, the session is suspended.

        A known `id` takes the same input, or none. Its result is returned if it completed, and otherwise
        it goes on.
        """
        job = Job(input, **options)
        plan = self._plan(agent=agent).with_options(job.options)
        await trio.lowlevel.checkpoint()
        result = await self._fleet.run(session_for(job.options), plan, _opening(job, job.options))
        return answer_to(job.input, result, output_of(agent))

    async def spawn(self, agent: Agent, input: Input | None = None, **options: Unpack[JobOptions]) -> Session:
        """Start a session as `run` does, and return once it is recorded, or raise `JournalError`.

        It waits while the queue is full.
        """
        job, plan = Job(input, **options), self._plan(agent=agent)
        state = session_for(job.options)
        await trio.lowlevel.checkpoint()
        await self._fleet.spawn(state, plan.with_options(job.options), _opening(job, job.options))
        return Session(self._fleet, state, plan)

    @protected
    async def create(
        self, agent: Agent, input: Input | None = None, **options: Unpack[JobOptions]
    ) -> Session:
        """An idle session, reattached if its `id` is known. Run options given here hold for all its runs."""
        job, journal = Job(input, **options), self._fleet.journal
        plan, state = self._plan(agent=agent).with_options(job.options), session_for(job.options)
        await trio.lowlevel.checkpoint()
        self._fleet.check_open()
        if state.is_new or (record := await journal.read(state.id)) is None:
            await journal.post(state.id, e.opened(agent.name, state.metadata, messages=job.input))
            record = await journal.read(state.id)
        if record:
            check_input(record, job.input)
        state.record, state.is_new = record, False
        return Session(self._fleet, state, plan)

    @protected_block
    async def map(
        self, agent: Agent, jobs: Jobs, **options: Unpack[JobOptions]
    ) -> AsyncGenerator[AsyncIterator[Result]]:
        """Run many jobs, read lazily, and give their results as they finish.

        A job that cannot start gives a failed result. Leaving the block suspends those still running.
        """
        fleet, shared = self._fleet, given(options, JOB_OPTIONS - {"id"})
        plan = self._plan(agent=agent).with_options(shared)
        fleet.check_open()
        choices_for(plan.agent, fleet)

        async def run(job: Job, index: int, age: int) -> Result:
            options = {**shared, **job.options} if shared else job.options
            state = session_for(options, age)
            state.index = index
            result = await fleet.run(state, plan.with_options(job.options), _opening(job, options))
            return answer_to(job.input, result, output_of(agent))

        window = fleet.max_sessions + min(fleet.max_queued, max(fleet.max_sessions, 16))
        async with open_results(jobs, run, window, lambda: fleet.closed) as results:
            yield results

    def chain(self, agent: Agent, **options: Unpack[JobOptions]) -> "Chain":
        """The agent as a `Chain`."""
        from ._chains import AgentChain

        self._plan(agent=agent).with_options(given(options, JOB_OPTIONS - {"id"}))
        return AgentChain(functools.partial(self.run, agent, **options))

    async def approvals(self) -> list[Approval]:
        """The calls that wait for a person, in this supervisor and in any that shares its journal."""
        await trio.lowlevel.checkpoint()
        return await pending_approvals(self._fleet.journal)

    @protected
    async def decide(self, id: str, decision: Allow | Deny) -> None:
        """Answer an approval. The same answer again changes nothing; a different one raises `ConfigError`."""
        await trio.lowlevel.checkpoint()
        await self._fleet.wake(await record_decision(self._fleet.journal, id, decision))

    async def get(self, id: str | int, *, agent: Agent | None = None) -> Result | None:
        """A session's last result, or `None` if it is unknown, has not run, or is running.

        A typed output is an instance of its type if this process has imported that, or `agent` is given.
        """
        await trio.lowlevel.checkpoint()
        record = await self._fleet.journal.read(id := checked_id(id))
        if record is None or record.busy or id in self._fleet.live or not record.run.number:
            return None
        return result_of(record, output=agent and output_of(agent))

    @protected
    async def forget(self, id: str | int) -> None:
        """Delete a session's record, and its subagents'. Raises `SessionBusy` while it runs."""
        await trio.lowlevel.checkpoint()
        await self._fleet.journal.forget(id := checked_id(id))
        self._fleet.parking.remove(id)

    @protected
    async def drain(self, timeout: float | None = None) -> None:
        """Take no more work, wait up to `timeout` for what was taken, and suspend the rest.

        A `map` reads no more input, and suspends at once the jobs that it has not begun. Called from a
        session's own tool or hook, this does not wait, since it would wait for itself.
        """
        if timeout is not None:
            check_number("timeout", timeout, zero=True)
        fleet = self._fleet
        fleet.closed = True
        for runner in fleet.live.values():
            if (
                runner.session.index is not None
                and runner.opening.kind == "job"
                and runner.clock.started_at is None
            ):
                runner.end_now(e.SUSPENDED)
        if current_session.get() and not fleet.is_over:
            fleet.nursery.start_soon(fleet.drain, timeout)
        else:
            await fleet.drain(timeout)
        await trio.lowlevel.checkpoint()

    def statistics(self) -> "Statistics":
        from ._statistics import statistics_of

        return statistics_of(self._fleet)


def _opening(job: Job, options: Mapping[str, Any]) -> RunRequest:
    return RunRequest("job", job.input, options.get("rerun", False))


@protected_block
async def open_supervisor(
    *,
    max_sessions: int = 1000,
    max_queued: int = 10_000,
    limits: Limits | None = None,
    retry: RetryHook | None = None,
    permission: PermissionHook | Sequence[PermissionHook] | None = None,
    journal: Location | None = None,
    rate_limits: RateLimit | Mapping[str, RateLimit] | None = None,
    budget: Budget | None = None,
    shape: ShapeHook | None = None,
    on_event: Hook["Event", object] | Sequence[Hook["Event", object]] | None = None,
) -> AsyncGenerator[Supervisor]:
    """A supervisor, for the length of the block.

    Leaving the block waits for running sessions. An exception or a cancellation suspends them instead,
    and reaches the caller as it was raised.
    """
    check_number("max_sessions", max_sessions, whole=True)
    check_number("max_queued", max_queued, whole=True, zero=True)
    limits, retry = checked_limits(limits or Limits()), RetryPolicy() if retry is None else retry
    check_hook("retry", retry)
    hooks_of("shape", shape and [shape])
    if not isinstance(budget, Budget | None):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ConfigError(
            f"budget must be Budget(tokens=...) or Budget(cost=..., prices=...), not {budget!r}"
        )
    shared: dict[str, Any] = {
        "max_sessions": max_sessions,
        "max_queued": max_queued,
        "permission": hooks_of("permission", permission),
        "on_event": hooks_of("on_event", on_event),
    }
    rate_limits, ledger = _rate_limits(rate_limits), Ledger(budget or Budget(), trio.current_time())
    async with (
        open_journal(journal, max_kept=max(1000, max_sessions)) as opened,
        open_plain_nursery() as nursery,
    ):
        fleet = Fleet(nursery, opened, Gates(rate_limits, nursery), ledger, **shared)
        try:
            yield Supervisor(fleet, limits, retry, shape)
            await fleet.wait_idle()
        finally:
            fleet.suspend_all()
            with trio.CancelScope(shield=True):
                await fleet.wait_idle()
            fleet.is_over = True
            Connections.current().close_idle()


def _rate_limits(given: Any) -> Mapping[str, RateLimit]:
    table: Any = {} if given is None else {"*": given} if isinstance(given, RateLimit) else given
    if not hasattr(table, "values") or not all(isinstance(limit, RateLimit) for limit in table.values()):
        raise ConfigError(f"rate_limits must be RateLimit(...) or {{model: RateLimit(...)}}, not {given!r}")
    return table

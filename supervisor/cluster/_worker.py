"""A worker: a supervisor whose sessions come from Temporal, one activity for each."""

import asyncio
import concurrent.futures
import contextlib
import random
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from datetime import timedelta
from typing import Any, cast

import temporalio.worker
import trio
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from ...agents import Agent, ConfigError, CrecheError
from ...agents._base import (
    check_number,
    describe,
    in_asyncio,
    open_plain_nursery,
    protected,
    protected_block,
    suggest,
)
from .._errors import Closed, ClusterError, JournalError, SessionBusy
from .._fleet import Supervisor, open_supervisor
from .._journal._durable import DurableJournal
from .._log import warn
from .._policy import RunConfig, RunRequest
from .._record import Record
from .._record import entries as e
from .._run import choices_for, session_for
from .._sessions import end_run, root_of
from ._placement import options_of
from ._records import check_url, is_due
from ._temporal import Settings, Temporal, connect
from ._workflow import ACTIVITY, Outcome, SessionWorkflow, heartbeat_timeouts

# pyright: reportPrivateUsage=false

_RELAY = 2  # Seconds between looks for posts that no signal announced.
_FAREWELL = 10  # Seconds that Temporal gets to hear of a handover. After that, it times the activities out.
_POLLERS = 16
_BEATS = 3  # In one heartbeat timeout. Each is a write for Temporal, for every running session.


@protected_block
async def open_worker(
    agents: Agent | Iterable[Agent],
    *,
    journal: str,
    heartbeat_timeout: float = 30,
    grace: float = 20,
    deps: Any = None,
    **options: Any,
) -> AsyncGenerator[Supervisor]:
    """Run a cluster's sessions for the length of the block. The supervisor is there for its `statistics`.

    `options` are those of `open_supervisor`, and the Temporal settings of `open_cluster`. A worker that is
    silent for `heartbeat_timeout` is replaced. Leaving the block hands the sessions over, each at the end
    of its step or after `grace` seconds; an exception or a cancellation does not wait for steps.
    """
    check_url(journal)
    check_number("heartbeat_timeout", heartbeat_timeout)
    check_number("grace", grace, zero=True)
    if not 1 <= heartbeat_timeout <= 86_400:
        raise ConfigError(f"heartbeat_timeout must be from 1 to 86400 seconds, not {heartbeat_timeout}")
    by_name = _by_name(agents)
    temporal = await connect(**{name: options.pop(name, None) for name in Settings.__optional_keys__})
    async with open_supervisor(journal=journal, **options) as supervisor, open_plain_nursery() as nursery:
        fleet = supervisor._fleet
        fleet.lease = heartbeat_timeout / 2
        plans = {name: supervisor._plan(agent=agent).with_options({}) for name, agent in by_name.items()}
        for agent in by_name.values():  # A missing key or price stops the worker now, not each session.
            choices_for(agent, fleet)
        worker = _Worker(supervisor, temporal, plans, deps, grace)
        activities = _Activities(temporal, worker, nursery, heartbeat_timeout)
        nursery.start_soon(activities.poll, fleet.max_sessions)
        nursery.start_soon(activities.keep_pulse)
        nursery.start_soon(worker.relay)
        try:
            yield supervisor
            activities.stop_polling()
            await worker.hand_over()
        finally:
            activities.stop_polling()
            with trio.CancelScope(shield=True):
                await fleet.drain(0)
        with trio.move_on_after(_FAREWELL):
            await activities.over.wait()
        nursery.cancel_scope.cancel()


def _by_name(agents: Agent | Iterable[Agent]) -> dict[str, Agent]:
    by_name: dict[str, Agent] = {}
    for agent in agents if isinstance(agents, Iterable) else [agents]:
        if not isinstance(agent, Agent):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise ConfigError(f"a worker takes an Agent or a list of them, not {agent!r}")
        if by_name.setdefault(agent.name, agent) is not agent:
            raise ConfigError(f"two agents are named {agent.name!r}; give each its own with Agent(name=...)")
    if not by_name:
        raise ConfigError("a worker needs at least one agent")
    return by_name


class _Worker:
    """The Trio side: what is done with a session that Temporal has given to this process."""

    def __init__(
        self, supervisor: Supervisor, temporal: Temporal, plans: dict[str, RunConfig], deps: Any, grace: float
    ) -> None:
        self._fleet, self._journal = supervisor._fleet, cast("DurableJournal", supervisor._fleet.journal)
        self._temporal, self._plans, self._deps, self._grace = temporal, plans, deps, grace

    async def serve(self, id: str, task_token: bytes, patience: float) -> Outcome:
        """Do what the session's record says comes next. Raises if Temporal should try again."""
        await self.let_go(id)  # This process may still run it for an activity that timed out.
        record = await self._journal.read(id)
        if not (record and record.placed and record.placed.queue == self._temporal.queue):
            warn("session.not_found", session_id=id, advice="do this worker and its clients share a journal?")
            return "ended"
        if not await is_due(self._journal, record):
            return "parked" if record.run.ended and record.run.ended.status == "waiting" else "ended"
        if record.busy:  # A worker that wakes from a pause finds old activities, and must take nothing back.
            await self._temporal.confirm(task_token)
        if record.run.cancelling:
            await end_run(self._journal, record, e.CANCELLED, take_over=True)
            return "ended"
        try:
            return await self._run(record, record.placed, patience)
        except Closed:
            return "handed over"
        except (JournalError, SessionBusy):
            raise
        except CrecheError as error:
            return await self._fail(record, getattr(error, "kind", "config"), str(error))

    async def let_go(self, id: str) -> None:
        """Suspend a session at the end of its step, so that no tool is cut short, or after the grace."""
        if run := self._fleet.live.get(id):
            run.steps_left = min(run.steps_left, 1)
            with trio.move_on_after(self._grace):
                await run.done.wait()
            run.end_now(e.SUSPENDED)
            await run.done.wait()

    async def hand_over(self) -> None:
        self._fleet.closed = True
        async with trio.open_nursery() as nursery:
            for id in self._fleet.live:
                nursery.start_soon(self.let_go, id)

    async def relay(self) -> None:
        """Wake the workflows of parked sessions that have new posts.

        A client signals after it posts, but it may die between the two, and `creche approve` only posts.
        """
        relayed = set[int]()
        while True:
            try:
                posts = await self._journal.unheard()
                for id in {id for number, id in posts.items() if number not in relayed}:
                    await self._wake_root(id)
                relayed = set(posts)
            except CrecheError as error:
                warn("worker.relay_failed", error=str(error))
            await trio.sleep(_RELAY)

    async def _wake_root(self, id: str) -> None:
        root = await root_of(self._journal, id)
        # A root that is still running is due too, and so is signalled: it may be about to park.
        ours = root and root.placed and root.placed.queue == self._temporal.queue
        if root and ours and await is_due(self._journal, root):
            await self._temporal.wake(root.id)

    async def _run(self, record: Record, placed: e.Placed, patience: float) -> Outcome:
        if placed.agent not in self._plans:
            raise ConfigError(
                f"the worker has no agent {placed.agent!r}; {suggest(placed.agent, self._plans)}"
            )
        options, died = options_of(placed), record.run.workers
        plan = self._plans[placed.agent].with_options(options)
        if died > plan.limits.max_restarts:
            why = f"{died} workers in a row died or fell silent while running it; run it again to go on"
            return await self._fail(record, "crash", why)
        if died > 1:  # Spread the suspects out, so that the one that kills workers takes few with it.
            await trio.sleep(random.uniform(0, patience * 2 ** min(died - 2, 4)))
        session = session_for({**options, "id": record.id, "deps": self._deps})
        self._fleet.check_open()
        opening = RunRequest("resume", worker=self._temporal.client.identity)
        result = await self._fleet.run(session, plan, opening)
        if result.reason == "journal":
            raise JournalError(str(result.error))
        if result.reason == "suspended":
            return "handed over"
        return "parked" if result.status == "waiting" else "ended"

    async def _fail(self, record: Record, reason: str, error: str) -> Outcome:
        await end_run(self._journal, record, e.Ended("failed", reason, error), take_over=True)
        warn("session.failed", session_id=record.id, reason=reason, error=error)
        return "ended"


class _Activities:
    """The asyncio side: take activities from Temporal, pass them to Trio, and heartbeat while Trio lives."""

    def __init__(self, temporal: Temporal, worker: _Worker, nursery: trio.Nursery, timeout: float) -> None:
        self._temporal, self._worker, self._nursery, self._timeout = temporal, worker, nursery, timeout
        self._token, self._pulse = trio.lowlevel.current_trio_token(), time.monotonic()
        self._stop = concurrent.futures.Future[None]()
        self._is_stuck = False
        self.over = trio.Event()

    async def poll(self, max_sessions: int) -> None:
        heartbeat_timeouts[self._temporal.queue] = self._timeout
        try:
            await in_asyncio(lambda: self._poll(max_sessions))
        except RuntimeError as error:
            raise ClusterError(
                f"the worker cannot go on ({self._temporal.describe(error.__cause__ or error)}); "
                "check the namespace and the credentials"
            ) from None
        self.over.set()

    def stop_polling(self) -> None:
        if not self._stop.done():
            self._stop.set_result(None)

    async def keep_pulse(self) -> None:
        while True:
            self._pulse = time.monotonic()
            await trio.sleep(self._timeout / _BEATS / 4)

    async def _poll(self, max_sessions: int) -> None:
        """While Trio is stuck, take no work: it would only be kept from the other workers."""
        while not self._stop.done():
            await self._poll_until_stuck(max_sessions)
            while not self._is_beating():
                await asyncio.sleep(0.1)
            self._is_stuck = False

    def _is_beating(self) -> bool:
        return time.monotonic() - self._pulse < self._timeout / _BEATS

    async def _notice_stuck(self) -> None:
        missed = 0  # Counted, since a pause of the whole process is not Trio's fault.
        while missed < _BEATS:
            await asyncio.sleep(self._timeout / _BEATS)
            missed = 0 if self._is_beating() else missed + 1
        self._is_stuck = True
        warn("worker.stuck", advice="is an async tool or hook making a blocking call?")

    async def _poll_until_stuck(self, max_sessions: int) -> None:
        worker = temporalio.worker.Worker(
            self._temporal.client,
            task_queue=self._temporal.queue,
            workflows=[SessionWorkflow],
            activities=[self._activity],
            workflow_runner=temporalio.worker.UnsandboxedWorkflowRunner(),
            max_concurrent_activities=max_sessions,
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),  # The wait for a dead worker.
            # With few pollers, all can be waiting at empty partitions while another has a backlog.
            workflow_task_poller_behavior=temporalio.worker.PollerBehaviorSimpleMaximum(_POLLERS),
            activity_task_poller_behavior=temporalio.worker.PollerBehaviorSimpleMaximum(_POLLERS),
            nonsticky_to_sticky_poll_ratio=0.5,
            max_heartbeat_throttle_interval=timedelta(seconds=self._timeout / _BEATS / 2),
            graceful_shutdown_timeout=timedelta(days=1),  # The Trio side ends them.
        )
        running, stuck = asyncio.ensure_future(worker.run()), asyncio.ensure_future(self._notice_stuck())
        stop = asyncio.shield(asyncio.wrap_future(self._stop))
        try:
            await asyncio.wait([running, stop, stuck], return_when=asyncio.FIRST_COMPLETED)
            if not running.done():
                await worker.shutdown()
            await running
        finally:
            running.cancel()
            stuck.cancel()

    @activity.defn(name=ACTIVITY)
    async def _activity(self, id: str) -> str:
        if self._stop.done():
            return "handed over"
        answer, lost, beat = concurrent.futures.Future[Outcome](), trio.Event(), self._timeout / _BEATS
        answer.set_running_or_notify_cancel()  # Only Trio may settle it.
        answered = asyncio.wrap_future(answer)
        task_token = activity.info().task_token
        self._in_trio(lambda: self._nursery.start_soon(self._answer, id, task_token, answer, lost))
        try:
            while not (await asyncio.wait([answered], timeout=beat))[0]:
                if self._is_stuck:
                    raise asyncio.CancelledError
                if self._is_beating():  # A stuck Trio loop falls silent.
                    activity.heartbeat()
        except asyncio.CancelledError:  # It timed out, or someone stopped the workflow.
            answered.cancel()
            self._in_trio(lost.set)
            raise ApplicationError("stopped", category=ApplicationErrorCategory.BENIGN) from None
        return answered.result()

    def _in_trio(self, function: Callable[[], None]) -> None:
        def call() -> None:
            with contextlib.suppress(RuntimeError):  # The nursery has closed.
                function()

        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(call)

    @protected
    async def _answer(
        self, id: str, task_token: bytes, answer: concurrent.futures.Future[Outcome], lost: trio.Event
    ) -> None:
        async def stop_if_lost() -> None:
            await lost.wait()
            await self._worker.let_go(id)
            nursery.cancel_scope.cancel()

        try:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(stop_if_lost)
                answer.set_result(await self._worker.serve(id, task_token, self._timeout))
                nursery.cancel_scope.cancel()
        except Exception as error:
            warn("session.not_served", session_id=id, error=describe(error))
            kind = type(error).__name__  # Its message stays out of Temporal.
            answer.set_exception(ApplicationError(kind, category=ApplicationErrorCategory.BENIGN))
        finally:
            if not answer.done():
                answer.set_result("handed over")

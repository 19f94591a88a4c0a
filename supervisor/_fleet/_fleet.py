"""The one way into a run, so that each session has at most one runner in this process.

A caller comes by `run` or `spawn`, and the scheduler by `_start`. Each ends in `_execute`, which gives a
runner its turn. If that gives only an interim result, a caller goes on to `see_through` or `follow`.

A session is `live` from the moment that it has a runner until its claim ends. Its runner's listeners may
go on a little longer, and closing waits for those too.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import trio

from ...agents import Agent, CrecheError
from ...agents._agent import is_workflow
from ...agents._base import Hook, protected
from .._capacity import Gates, Ledger, Slots
from .._collector import Collector
from .._errors import Closed, SessionBusy
from .._journal import Journal
from .._policy import Defaults, Intent, PermissionHook, RunConfig, check_input
from .._record import NEVER, Result, amended, is_interim
from .._record import entries as e
from .._run import DepsHook, DepsMaker, RunContext, Runner, RunRequest, Services, SessionState, agents_within
from .._sessions import read_snapshot
from .._streams import Outlet
from .._time import wall_time
from ._awaiting import Awaiting
from ._scheduler import BACK_OFF, Scheduler

if TYPE_CHECKING:
    from .._vendor_batches import Batcher

_LAST_WRITES = 5  # Seconds for which a stop waits for a journal that is away.
_WIDE = 1000
_STARTS_IN_A_TURN = 100


class Fleet:
    def __init__(
        self,
        nursery: trio.Nursery,
        journal: Journal,
        gates: Gates,
        ledger: Ledger,
        *,
        max_sessions: int,
        max_queued: int,
        permission: Sequence[PermissionHook],
        on_event: Sequence[Hook[Any, object]],
        agents: Mapping[str, Agent],
        deps: DepsHook | None,
        defaults: Defaults,
        queue: str | None,
    ) -> None:
        self.nursery = nursery
        self.journal = journal
        self.gates = gates
        self.ledger = ledger
        self.max_sessions = max_sessions
        self.max_queued = max_queued
        self.defaults = defaults
        self.services = Services(
            journal=journal,
            gates=gates,
            ledger=ledger,
            queue_permits=Slots(max_sessions + max_queued),
            run_permits=Slots(max_sessions),
            permission=permission,
            on_event=on_event,
            agents=agents,
            deps=DepsMaker(deps, nursery) if deps else None,
            run_child=self._run_child,
            attach_child=self._attach_child,
            leave_room=lambda id: self.scheduler.leave_room(id),
            batcher=self.start_batcher,
            outlet=Outlet(journal),
        )
        self.live: dict[str, Runner] = {}
        self.awaiting = Awaiting(
            nursery, self.services, self.live, lambda record: self.scheduler.will_run(record)
        )
        self.scheduler: Scheduler = Scheduler(
            nursery,
            self.services,
            self.live,
            self._start,
            self.awaiting.notice,
            defaults=defaults,
            max_sessions=max_sessions,
            queue=queue,
        )
        self.batcher: Batcher | None = None
        self.upkeep = trio.CancelScope()
        """Around the tasks that submit scheduled jobs and forget old sessions."""
        self.is_closed = False
        """Whether it takes no more work."""
        self.is_over = False
        """Whether its block has ended."""
        self._unfinished: set[Runner] = set()
        self._collector = Collector()
        self._turnstile = trio.Semaphore(_STARTS_IN_A_TURN if max_sessions > _WIDE else sys.maxsize)

    # Running sessions.

    @protected
    async def wait_to_start(self) -> None:
        """A checkpoint that lets a crowd through a few at a time, so that timers and sockets get their turn.

        A fleet that is not wide needs no such thing, and queues all who come at once by their rank.
        """
        await self._turnstile.acquire()
        self._turnstile.release()

    @protected
    async def run(self, request: RunRequest) -> Result:
        """Run a session in this task until it ends or pauses, unless its last result stands.

        If it is running already, this waits for that run where the request allows it, and otherwise
        raises `SessionBusy`.
        """
        if request.parent is None:
            self.check_open()
        if result := await self._recorded_result(request):
            return result
        try:
            return await self._join_or_execute(request)
        except SessionBusy:
            await self.scheduler.wait_polled()  # The claim may be this very supervisor's.
            return await self._join_or_execute(request)

    async def see_through(self, request: RunRequest) -> Result:
        """The result of a run that waits for its turn or for a batch. A caller's cancellation suspends it."""
        send, receive = trio.open_memory_channel[Result](1)
        suspend = self.follow(request, send.send_nowait)
        try:
            return await receive.receive()
        except BaseException:
            suspend()
            raise

    def follow(self, request: RunRequest, callback: Callable[[Result], None]) -> Callable[[], None]:
        """As `see_through`, with no task. Returns the function that gives it up."""
        id = request.session.id
        stop_following = self.awaiting.follow(request.session, request.config, callback)

        def suspend() -> None:
            stop_following()
            if id not in self.awaiting:
                self._suspend_tree(request.session)

        return suspend

    @protected
    async def spawn(self, request: RunRequest) -> Result | None:
        """As `run`, in a task of its own. It returns once the run is recorded, or with its last result."""

        @protected
        async def run(task_status: trio.TaskStatus[Result | None]) -> None:
            result = None
            if not self._runner_to_join(request):
                result = await self._execute(self._add_runner(request), lambda: task_status.started(None))
            with contextlib.suppress(RuntimeError):  # It has said that it started.
                task_status.started(result)

        self.check_open()
        try:
            return await self._recorded_result(request) or await self.nursery.start(run)
        except SessionBusy:
            await self.scheduler.wait_polled()
            return await self._recorded_result(request) or await self.nursery.start(run)

    def end_streams(self, request: RunRequest, result: Result | None) -> None:
        """End the session's streams with a result, or if that only says to wait, with the next."""
        for stream in self.services.outlet.direct.get(request.session.id, ()):
            if result and is_interim(result):
                self.awaiting.follow(request.session, request.config, stream.end)
            else:
                stream.end(result)

    def start_batcher(self) -> "Batcher":
        if self.batcher is None:
            from .._vendor_batches import Batcher

            self.batcher = Batcher(
                self.journal, self.ledger, lambda: bool(self.live) or self.scheduler.is_polling
            )
            self.nursery.start_soon(self.batcher.serve)
        return self.batcher

    # Closing.

    def check_open(self) -> None:
        if self.is_closed:
            raise Closed("this supervisor takes no more work: it was drained, or its block has ended")

    def close(self) -> None:
        """Take no more work, and resume no session that waits."""
        self.is_closed = True
        self.scheduler.close()
        self.upkeep.cancel()

    async def wait_for_callers_workflows(self) -> None:
        """Their children may be for `agents=` to claim, which ends when the block is left."""
        requests = (runner.request for runner in self.live.values() if not runner.request.is_adopted)
        callers = [(each.session, each.config) for each in (*self.scheduler.attached.values(), *requests)]
        for session, config in callers:
            if session.root is None and any(map(is_workflow, agents_within(config.agent))):
                with contextlib.suppress(CrecheError):
                    await self.awaiting.result(session, config)

    async def wait_idle(self) -> None:
        while self._unfinished or self.scheduler.is_polling:
            await self.scheduler.wait_polled()
            for runner in list(self._unfinished):
                await runner.done.wait()

    @protected
    async def drain(self, timeout: float | None) -> None:
        """With a `timeout`, a session that another worker can go on with is left at the end of its step."""
        self.close()
        for runner in (
            self.live.values() if timeout is not None and self.journal.poll_interval != NEVER else ()
        ):
            if runner.request.is_adopted:
                runner.end_after_step()
        with trio.move_on_after(math.inf if timeout is None else timeout):
            await self.wait_idle()
            if self.batcher:
                await self.batcher.send_all(self.wait_idle)
        self.suspend_all()
        await self.wait_idle()

    def suspend_all(self) -> None:
        self.close()
        self.journal.limit_waits(_LAST_WRITES)
        for runner in self._unfinished:
            if runner.request.parent is None:
                runner.end_now(e.SUSPENDED)
        self.awaiting.notice_all()

    # From a request to a runner, and back.

    def _suspend_tree(self, root: SessionState) -> None:
        """A session, and if it is a workflow those of its descendants that go on here for its sake."""
        for id in (root.id, *(root.descendants or ())):
            self.scheduler.attached.remove(id)
            if runner := self.live.get(id):
                runner.end_now(e.SUSPENDED)

    def _start(self, request: RunRequest) -> Callable[[], Awaitable[Result]]:
        return functools.partial(self._execute, self._add_runner(request))

    async def _join_or_execute(self, request: RunRequest) -> Result:
        while runner := self._runner_to_join(request):
            await runner.done.wait()
            if runner.result:
                record = request.session.record = runner.run.record
                return request.earlier_result(record) or amended(runner.result, index=request.session.index)
        return await self._execute(self._add_runner(request))

    async def _run_child(
        self, session: SessionState, config: RunConfig, intent: Intent, parent: RunContext
    ) -> Result:
        return await self.run(RunRequest(session, config, intent, parent))

    def _attach_child(self, session: SessionState, config: RunConfig, is_new: bool) -> None:
        if session.id in self.live or session.id in self.scheduler.attached:
            return
        if is_workflow(config.agent) and not is_new:  # Only a pass through it attaches its own children.
            self.scheduler.run_soon(RunRequest(session, config, Intent("due")))
        else:
            self.scheduler.attached.add(session, config)

    async def _recorded_result(self, request: RunRequest) -> Result | None:
        """The record's result, if there is nothing to do. This needs no claim, and writes nothing."""
        session, intent = request.session, request.intent
        if session.is_new or intent.adds_input:
            return None
        if runner := self.live.get(session.id):
            record = runner.request.session.record
            return request.earlier_result(record) if record else None
        snapshot = await read_snapshot(self.journal, session.id)
        if snapshot is None or not snapshot.record.run.number:
            return None
        if intent.start_on(snapshot.record) and (snapshot.record.steps or not snapshot.is_blocked):
            return None  # A workflow has a pass in any case, which attaches its children.
        session.record = snapshot.record
        result = request.recorded_result(snapshot.record, snapshot.descendants, self.services)
        if result.status == "waiting":
            self._attach_if_it_goes_on(request, request.config, result)
        return result

    def _runner_to_join(self, request: RunRequest) -> Runner | None:
        session = request.session
        runner = self.live.get(session.id)
        if runner is None:
            return None
        if not request.intent.joins(runner.request.intent):
            raise SessionBusy(
                f"session {session.id!r} is already running; wait for its result, or send() it mail"
            )
        if record := runner.request.session.record:
            check_input(record, request.intent.messages)
            session.record = record
        return runner

    def _add_runner(self, request: RunRequest) -> Runner:
        runner = Runner(request, self.services, self._let_go)
        self.live[runner.id] = runner
        self._unfinished.add(runner)
        self._collector.fit(len(self.live))
        self.awaiting.notice(runner.id)
        return runner

    async def _execute(self, runner: Runner, on_recorded: Callable[[], None] | None = None) -> Result:
        request = runner.request
        try:
            if request.parent is None and request.intent.kind != "due":
                await runner.wait_for_queue_permit()
                if not runner.is_wanted_open:
                    self.check_open()
            result = await runner.execute(on_recorded)
            if runner.result is None:  # It had nothing to run now.
                self._attach_if_it_goes_on(request, request.session.config or request.config, result)
            return result
        except trio.Cancelled:
            if request.parent is None and runner.result:
                self._suspend_tree(request.session)
            raise
        finally:
            runner.release_permits()
            self._let_go(runner)
            self._unfinished.remove(runner)
            runner.done.set()

    def _let_go(self, runner: Runner) -> None:
        """The runner's claim has ended, so the session is free for another."""
        if self.live.get(runner.id) is not runner:
            return
        del self.live[runner.id]
        self._collector.fit(len(self.live))
        if runner.result:
            self.scheduler.attached.remove(runner.id)
            self._attach_if_it_goes_on(runner.request, runner.run.config, runner.result)
        if runner.result or runner.id not in self.scheduler.attached:
            self.end_streams(runner.request, runner.result)
        self.scheduler.let_go(runner)

    def _attach_if_it_goes_on(self, request: RunRequest, config: RunConfig, result: Result) -> None:
        """Keep the live options of a session that waits or is woken, unless someone else goes on with it."""
        record = request.session.record
        is_woken = record is not None and record.is_woken and result.reason not in ("suspended", "journal")
        if result.status != "waiting" and not is_woken:
            return
        if any(wait.kind == "batch" for wait in result.waits):
            self.start_batcher().attend_all(agents_within(config.agent))
        if not (request.parent or request.intent.kind == "step" or request.is_adopted):
            not_before = wall_time() + BACK_OFF if result.reason == "deps" else None
            self.scheduler.attached.add(request.session, config, not_before=not_before)

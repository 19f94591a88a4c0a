"""What a supervisor's sessions share, and the one way in: at most one runner for each session."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import attrs
import trio

from ...agents import CrecheError
from ...agents._agent import output_of
from ...agents._base import Hook, protected
from .._capacity import Gates, Ledger, Slots
from .._errors import Closed, SessionBusy
from .._journal import Journal
from .._log import warn
from .._policy import PermissionHook, RunConfig, RunRequest, check_input
from .._record import Result, result_of
from .._record import entries as e
from .._run import Runner, SessionState
from .._sessions import awaits_people
from ._parking import Parking

if TYPE_CHECKING:
    from .._run._stream import EventStream
    from ..events import Event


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
        on_event: Sequence[Hook[Event, object]],
    ) -> None:
        self.nursery, self.journal, self.gates, self.ledger = nursery, journal, gates, ledger
        self.permission, self.on_event = permission, on_event
        self.max_sessions, self.max_queued = max_sessions, max_queued
        self.slots, self.places = Slots(max_sessions), Slots(max_sessions + max_queued)
        """A session needs a place to be queued, and then a slot to run."""
        self.live: dict[str, Runner] = {}
        self.parking = Parking()
        self.streams: dict[str, list[EventStream]] = {}
        self.closed = self.is_over = False
        """It is closed once it takes no more work, and over once its block has ended."""
        self.lease: float | None = None
        """In a cluster's worker, the seconds for which a claim is trusted. Temporal picks the runners."""
        self._unfinished: set[Runner] = set()  # The live ones, and those whose listeners are still at work.
        journal.watch(self._on_post, self.parking.by_asker)

    @protected
    async def run(
        self, session: SessionState, plan: RunConfig, opening: RunRequest, parent: Runner | None = None
    ) -> Result:
        """Run a session in this task until it ends or pauses, unless its last result stands."""
        if not parent and opening.kind != "resume":
            self.check_open()
        if result := await self._standing_result(session, plan, opening, parent):
            return result
        while runner := self._runner_to_join(session, opening):
            await runner.done.wait()
            if runner.result:
                session.record = runner.record
                is_as_wanted = runner.result.index == session.index
                return runner.result if is_as_wanted else attrs.evolve(runner.result, index=session.index)
        return await self._execute(self._enrol(session, plan, opening, parent))

    @protected
    async def spawn(self, session: SessionState, plan: RunConfig, opening: RunRequest) -> Result | None:
        """As `run`, in a task of its own. It returns once the run is recorded, or with a standing result."""

        @protected
        async def run(task_status: trio.TaskStatus[Result | None]) -> None:
            result = None
            if not self._runner_to_join(session, opening):
                result = await self._execute(self._enrol(session, plan, opening, None), task_status)
            with contextlib.suppress(RuntimeError):  # It has said that it started.
                task_status.started(result)

        self.check_open()
        return await self._standing_result(session, plan, opening, None) or await self.nursery.start(run)

    async def wake(self, id: str) -> None:
        """Resume the parked session that waits on session `id`, if it has all its answers."""
        if parked := self.parking.by_asker.get(id):
            session, plan, context, _ = parked
            record = await self.journal.read(session.id)
            if record and await awaits_people(self.journal, record):
                return
            if self.parking.by_asker.get(id) is not parked or self.closed or session.id in self.live:
                return
            self.parking.remove(session.id)
            # Otherwise another process has resumed, cancelled or forgotten it.
            if record and record.run.ended and record.run.ended.status == "waiting":
                runner = self._enrol(session, plan, RunRequest("resume"), None)
                context.run(self.nursery.start_soon, self._resume, runner)

    def let_go(self, runner: Runner) -> None:
        """The runner's claim has ended, so the session is free for another."""
        if self.live.get(runner.id) is runner:
            del self.live[runner.id]
            for stream in self.streams.get(runner.id, ()):
                stream.end(runner.result)
            if runner.result:
                self._note(runner.session, runner.plan, runner.opening, runner.parent, runner.result)
            self._on_post(runner.id)  # An answer may have come meanwhile, or a parent may wait for this.

    def check_open(self) -> None:
        if self.closed:
            raise Closed("this supervisor takes no more work: it was drained, or its block has ended")

    async def wait_idle(self) -> None:
        while self._unfinished:
            for runner in list(self._unfinished):
                await runner.done.wait()

    @protected
    async def drain(self, timeout: float | None) -> None:
        self.closed = True
        with trio.move_on_after(math.inf if timeout is None else timeout):
            await self.wait_idle()
        self.suspend_all()
        await self.wait_idle()

    def suspend_all(self) -> None:
        self.closed = True
        for runner in self._unfinished:
            if not runner.parent:
                runner.end_now(e.SUSPENDED)

    async def _standing_result(
        self, session: SessionState, plan: RunConfig, opening: RunRequest, parent: Runner | None
    ) -> Result | None:
        """The session's last result, if there is nothing to do. This needs no claim, and writes nothing."""
        if session.is_new or session.id in self.live or opening.adds_input:
            return None
        record = await self.journal.read(session.id)
        if not (record and record.run.number):
            return None
        if opening.entries(record) is None or await awaits_people(self.journal, record):
            session.record = record
            result = result_of(record, output=output_of(plan.agent), index=session.index)
            if result.status != "waiting" or session.id not in self.parking.by_asker:  # It keeps its options.
                self._note(session, plan, opening, parent, result)
                if not parent:
                    self._on_post(session.id)
            return result
        return None

    def _runner_to_join(self, session: SessionState, opening: RunRequest) -> Runner | None:
        if runner := self.live.get(session.id):
            if not opening.joins(runner.opening):
                raise SessionBusy(
                    f"session {session.id!r} is already running; wait for its result, or send() it mail"
                )
            if record := runner.session.record:
                check_input(record, opening.messages)
                session.record = record
        return runner

    def _enrol(
        self, session: SessionState, plan: RunConfig, opening: RunRequest, parent: Runner | None
    ) -> Runner:
        self.live[session.id] = runner = Runner(self, session, plan, opening, parent)
        self._unfinished.add(runner)
        return runner

    async def _execute(
        self, runner: Runner, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> Result:
        try:
            return await runner.execute(task_status)
        finally:
            self.let_go(runner)
            self._unfinished.remove(runner)
            runner.done.set()

    @protected
    async def _resume(self, runner: Runner) -> None:
        with _logged(runner.id), contextlib.suppress(SessionBusy):  # Another process got there first.
            await self._execute(runner)

    def _note(
        self,
        session: SessionState,
        plan: RunConfig,
        opening: RunRequest,
        parent: Runner | None,
        result: Result,
    ) -> None:
        """Park the session if it waits, unless its parent, its caller or Temporal will resume it."""
        if result.status == "waiting" and not (parent or opening.kind == "step" or self.lease):
            self.parking.add(session, plan, result)
        else:
            self.parking.remove(session.id)

    def _on_post(self, id: str) -> None:
        @protected
        async def wake() -> None:
            with _logged(id):
                await self.wake(id)

        record = (runner := self.live.get(id)) and runner.session.record
        if runner and record and record.run.cancelling and record.run.ended is None:
            runner.end_now(e.CANCELLED)
        elif id in self.parking.by_asker and not self.closed:
            self.nursery.start_soon(wake)


@contextlib.contextmanager
def _logged(id: str) -> Generator[None]:
    """For work that has no caller to raise to."""
    try:
        yield
    except CrecheError as error:
        warn("session.not_resumed", session_id=id, error=str(error))

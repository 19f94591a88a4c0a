"""A session's runner: it holds the claim, and works until the run ends or pauses. The loop is `_loop`."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Generator
from typing import TYPE_CHECKING, cast

import trio
from msgspec.structs import replace

from ...agents import Agent, ConfigError, Message
from ...agents._agent import output_of, take_step
from ...agents._base import describe, first_leaf
from .. import _log
from .._errors import JournalError, SessionBusy
from .._journal import Claim
from .._policy import RunConfig, RunRequest, backoff, ending_for
from .._record import PendingCall, Record, Result, is_pause, output_name, result_of
from .._record import entries as e
from .._sessions import close_calls
from . import _model_calls, _tool_calls
from ._attempts import choices_for
from ._clock import Clock
from ._listeners import Listeners
from ._state import SessionState

if TYPE_CHECKING:
    from .._fleet import Fleet

current_session = contextvars.ContextVar[str | None]("creche.session", default=None)
"""The id of the session whose tool, hook or callback this is."""

_LAST_WORDS = 10  # Seconds that hooks get to hear of a run's end, once it or the fleet is being stopped.
_NO_RESTART: dict[type, str] = {JournalError: "journal", SessionBusy: "journal", ConfigError: "config"}


class Runner:
    claim: Claim
    record: Record

    def __init__(
        self, fleet: Fleet, session: SessionState, plan: RunConfig, opening: RunRequest, parent: Runner | None
    ) -> None:
        self.fleet, self.session, self.plan, self.opening, self.parent = fleet, session, plan, opening, parent
        self.id, self.done = session.id, trio.Event()
        self.services, self.config, self.agent, self.rank = fleet, plan, plan.agent, session.rank
        self.is_attended = session.index is None
        self.choices = choices_for(plan.agent, fleet)
        self.listeners = Listeners(self.id, plan, fleet.on_event, fleet.streams)
        self.result: Result | None = None
        self.error: Exception | None = None
        self.steps_left = 1 if opening.kind == "step" else math.inf
        self.descendants = 0
        self._ending: e.Ended | None = None
        self._queueing, self._scope = trio.CancelScope(), trio.CancelScope()
        self.clock = Clock(self._scope, parent and parent.clock)

    async def _loop(self) -> None:
        while self.result is None:
            if ending := self._ending or ending_for(self.record, self.plan.limits):
                await self._end(ending)
            elif self.steps_left:
                await take_step(self)
                self.steps_left -= 1
            else:
                await self._end(e.SUSPENDED)

    # The two halves of a step, as `take_step` calls them.

    def has_unanswered_calls(self) -> bool:
        return bool(self.record.calls)

    async def call_model(self) -> None:
        if ending := await _model_calls.call_model(self):
            self.end_after_step(ending)

    async def run_tools(self) -> None:
        await _tool_calls.run_tools(self)

    # What the halves, and the fleet, ask of a runner.

    def end_after_step(self, ending: e.Ended) -> None:
        """Several subagents may each give a reason. Their approvals add up, and any other reason wins."""
        if self._ending is None or (self._ending.status == "waiting" and ending.status != "waiting"):
            self._ending = ending
        elif self._ending.status == "waiting":
            self._ending = replace(ending, delegated=self._ending.delegated + ending.delegated)

    def end_now(self, ending: e.Ended) -> None:
        """Cut short whatever it is doing. A cancel beats a suspension."""
        if self.result:
            self._scope.deadline = min(self._scope.deadline, trio.current_time() + _LAST_WORDS)
        else:
            self._ending = e.CANCELLED if self._ending is e.CANCELLED else ending
            self._queueing.cancel()
            self._scope.cancel()

    @property
    def lineage(self) -> tuple[Runner, ...]:
        """This runner, its parent, and so on up."""
        return (self, *self.parent.lineage) if self.parent else (self,)

    @contextlib.contextmanager
    def waiting_for_model(self) -> Generator[None]:
        """A wait for the model, which is off the clock and lets other models' sessions in."""
        with self.clock, contextlib.ExitStack() as loans:
            for slots in () if self.parent else (self.fleet.slots, self.fleet.places):
                loans.enter_context(slots.lent(self.choices[0].gate))
            yield

    async def run_child(self, pending: PendingCall, agent: Agent, task: str) -> Result:
        id, mine = self.record.key_of(pending), self.session
        known = pending.child and pending.child.record  # Without a journal, nothing else holds it.
        pending.child = child = SessionState(id, False, self.record.metadata, mine.deps, mine.rank, known)
        plan = RunConfig(agent=agent, limits=self.plan.limits, retry=self.plan.retry, shape=self.plan.shape)
        return await self.fleet.run(child, plan, RunRequest("job", (Message("user", task),)), self)

    # From the queue to the result.

    async def execute(self, task_status: trio.TaskStatus[None]) -> Result:
        """Raises only before the run is recorded. If the caller is cancelled, the session is suspended."""
        with contextlib.ExitStack() as context, contextlib.ExitStack() as held:
            await self._wait_for_place(held)
            if standing := await self._open():
                return standing
            context.callback(current_session.reset, current_session.set(self.id))
            context.callback(_log.bind(self.id))
            try:
                if task_status is not trio.TASK_STATUS_IGNORED or self.opening.worker:
                    await self.claim.flush()  # A worker is counted, should the session then kill it.
                    task_status.started()
                with self._contained(), self._scope:
                    await self._wait_for_slot(held)
                    await self._supervise()
                if self._scope.cancelled_caught:
                    self._ending = self._ending or e.Ended("limited", "run_timeout")
            finally:
                held.close()  # First, since a hook that hears of the end may want a place for more work.
                await self._finish()
        assert self.result
        return self.result

    @contextlib.contextmanager
    def _contained(self) -> Generator[None]:
        """Users' code may raise as it is cancelled, in a group that passes every `except Exception`."""
        try:
            yield
        except* Exception as group:
            _log.warn("session.cleanup_failed", session_id=self.id, traceback=_log.trace(group))

    async def _wait_for_place(self, held: contextlib.ExitStack) -> None:
        if self.parent or self.opening.kind == "resume":
            return
        places, lane = self.fleet.places, self.choices[0].gate
        if not places.acquire_nowait(lane):
            with self._queueing:
                await places.acquire(self.session.rank, lane)
        if not self._queueing.cancelled_caught:
            held.callback(places.release)
        if self._ending is not e.CANCELLED:  # A cancel goes on, to be recorded.
            self.fleet.check_open()

    async def _open(self) -> Result | None:
        """Claim the session and open its run. Returns its last result instead, if that stands."""
        session, agent = self.session, self.plan.agent
        self.claim = await self.fleet.journal.claim(self.id, take_over=self.fleet.lease is not None)
        self.record = session.record = record = self.claim.record
        entries = None
        try:
            wanted = self.opening.entries(record)
            if wanted and record.opened is None:
                self.claim.add(e.opened(agent.name, session.metadata, parent=self.parent and self.parent.id))
            for entry in wanted or ():
                self.claim.add(entry)
            entries, session.is_new = wanted, False
        finally:
            if entries is None:
                await self.claim.release()
        if entries is None:
            return result_of(record, output=output_of(agent), index=session.index)
        self.fleet.parking.remove(self.id)
        if self.opening.kind != "step":
            session.plan = self.plan
        return None

    async def _wait_for_slot(self, held: contextlib.ExitStack) -> None:
        if self.parent or self._ending or ending_for(self.record, self.plan.limits):
            await trio.lowlevel.checkpoint()
        else:
            await self.fleet.slots.acquire(self.session.rank, self.choices[0].gate)
            held.callback(self.fleet.slots.release)
        self.clock.start((self.plan.limits.run_timeout or math.inf) - self.record.run.worked)
        await self.listeners.run_started(self.parent and self.parent.id)

    async def _supervise(self) -> None:
        """Restart the loop from the record when it crashes."""
        crashes, before, policy = 0, None, self.plan.policy
        while True:
            try:
                return await self._loop()
            except Exception as caught:
                error = cast("Exception", first_leaf(caught))
            progress = self.record.run.iterations, len(self.record.unanswered())
            crashes, before = crashes + 1 if progress == before else 1, progress
            reason = _NO_RESTART.get(type(error), "crash")
            if reason != "crash" or crashes > self.plan.limits.max_restarts:
                self.error, self._ending = error, e.Ended("failed", reason, describe(error))
                return None
            delay = backoff(crashes, policy.initial_delay, policy.max_delay)
            self.fleet.ledger.restarts += 1
            await self.listeners.restarting(error, crashes, delay)
            await trio.sleep(delay)

    async def _end(self, ending: e.Ended) -> None:
        """Record the end and set `result`, unless a last post keeps the run going."""
        output = output_of(self.plan.agent)
        kind = output_name(output) if output and ending is e.COMPLETED else None
        ended = replace(ending, output_type=kind, elapsed=self.clock.elapsed, worked=self.clock.worked)
        recorded = e.SUSPENDED  # What stands if the journal fails, since the run can then be resumed.
        try:
            try:
                if ending.reason != "journal":
                    if self.record.calls and not is_pause(ending):
                        with trio.CancelScope(shield=True):
                            await close_calls(self.fleet.journal, self.claim, ending)
                    recorded = ended
            finally:
                is_released = await self.claim.release(recorded)
            if not is_released:
                return
        except (JournalError, SessionBusy) as error:
            self.error, ended = error, e.Ended("failed", "journal", str(error))
        index = self.session.index
        self.result = result_of(self.record, output=output, ended=ended, error=self.error, index=index)

    async def _finish(self) -> None:
        """Record the end, if the loop was cut short before it could, and tell the listeners."""
        was_cut_short = self.result is None
        if was_cut_short:
            ending = self._ending or e.SUSPENDED
            if any(runner._ending is e.CANCELLED for runner in self.lineage):
                ending = e.CANCELLED
            elif ending is e.SUSPENDED and ending_for(self.record, self.plan.limits) is e.WAITING:
                ending = e.WAITING  # Or its approvals would not be listed.
            await self._end(ending)
        assert self.result
        self.session.result = self.result
        self.fleet.ledger.count_end(self.result)
        self.fleet.let_go(self)
        if self.listeners.want_the_end(self.result):
            stopping = (
                was_cut_short or self._scope.cancel_called or trio.current_effective_deadline() == -math.inf
            )
            self._scope = trio.move_on_after(_LAST_WORDS if stopping else math.inf, shield=stopping)
            with self._contained(), self._scope:
                await self.listeners.run_ended(self.result, quiet=self.fleet.lease is not None)

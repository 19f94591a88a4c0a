"""One run of a session, from its claim to its result. The loop is `Run._loop`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, cast

import msgspec
import trio

from ..agents import Agent, ConfigError, Message, ToolCall
from ..agents._agent import output_of
from ..agents._errors import describe
from ..agents._nursery import first_leaf
from ..agents._step import take_step
from . import _entries as e
from . import _log
from ._clock import Clock
from ._ending import close_calls
from ._errors import JournalError, SessionBusy
from ._journal import Claim
from ._listeners import Listeners
from ._model_calls import call_model
from ._options import Plan
from ._record import OpenCall, Record, is_pause
from ._result import Result, output_name, result_of
from ._retry import backoff
from ._state import SessionState
from ._tool_calls import run_tools
from ._verdict import Opening, before_model_call, open_job, verdict
from .events import Restarting, Retrying, RunEnded, RunStarted

if TYPE_CHECKING:
    from ._fleet import Fleet

_LAST_WORDS = 10  # Seconds that listeners get to hear of an end, since nothing can cancel them then.


class Run:
    """Made by `Fleet.start`, which claims the session for it. Whoever gets one must `execute` it."""

    claim: Claim
    record: Record

    def __init__(self, fleet: Fleet, session: SessionState, plan: Plan, parent: Run | None = None) -> None:
        self.fleet, self.session, self.plan, self.id, self.parent = fleet, session, plan, session.id, parent
        self.choices = fleet.choices_for(plan.agent)
        self.listeners = Listeners(self.id, plan, fleet.on_event, fleet.streams)
        self.result: Result | None = None
        self.error: Exception | None = None
        self.done = trio.Event()
        self.steps_left = math.inf
        self.descendants = 0
        self.admitted_at: float | None = None
        self.holds_room = self.holds_slot = self.is_resumption = False
        self.resumes_itself = fleet.resumes_parked
        """Whether the fleet resumes it once its approvals are answered."""
        self._scope = trio.CancelScope()
        self._ending: e.Ended | None = None
        self.clock = Clock(self._scope, parent and parent.clock)

    async def execute(self) -> Result:
        """Run to an end or a pause. If the caller is cancelled, the session is suspended."""
        unbind = _log.bind(self.id)
        try:
            with self._scope:
                await self._admit()
                await self._supervise()
            if self._scope.cancelled_caught:
                self._ending = self._ending or e.Ended("limited", "run_timeout")
        finally:
            with trio.CancelScope(shield=True):
                await self._finish()
            if unbind:
                unbind()
        assert self.result
        return self.result

    async def _supervise(self) -> None:
        """Restart the loop from the record when it crashes."""
        crashes, progress = 0, None
        while True:
            try:
                return await self._loop()
            except Exception as caught:
                error = cast("Exception", first_leaf(caught))
            crashes, progress = crashes + 1 if progress == self._progress() else 1, self._progress()
            reason = _REASONS.get(type(error), "crash")
            if reason != "crash" or crashes > self.plan.limits.max_restarts:
                self.error, self._ending = error, e.Ended("failed", reason, describe(error))
                return None
            delay = backoff(crashes, self.plan.policy.initial_delay, self.plan.policy.max_delay)
            self.fleet.ledger.restarts += 1
            _log.warn("session.restarting", session_id=self.id, attempt=crashes, traceback=_log.trace(error))
            await self.listeners.reset()
            await self.listeners.event(Restarting(self.id, error, crashes, delay))
            await trio.sleep(delay)

    async def _loop(self) -> None:
        while self.result is None:
            if ending := self._ending or verdict(self.record, self.plan.limits):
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
        if any(run.is_out_of_tokens() for run in self.lineage):
            return self.halt(e.Ended("limited", "max_total_tokens"))
        if self.record.run.iterations % 16 == 15:  # A provider that never waits must not hog the loop.
            await trio.lowlevel.checkpoint()
        await self.claim.flush()
        for entry in list(before_model_call(self.record, self.plan.limits)):
            self.claim.add(entry)
        if isinstance(ending := await call_model(self), e.Ended):
            self.halt(ending)
        return None

    async def run_tools(self) -> None:
        await run_tools(self)

    # What the halves, and the fleet, ask of a run.

    def halt(self, ending: e.Ended) -> None:
        """End the run once this step is over. Of several reasons, waiting for a person yields."""
        if self._ending is None or (self._ending.status == "waiting" and ending.status != "waiting"):
            self._ending = ending
        elif self._ending.status == "waiting":
            self._ending = msgspec.structs.replace(
                ending, delegated=self._ending.delegated + ending.delegated
            )

    def stop(self, ending: e.Ended) -> None:
        """End the run now, cutting short whatever it is doing. A cancel beats a suspension."""
        if self._ending is not e.CANCELLED:
            self._ending = ending
        self._scope.cancel()

    @property
    def lineage(self) -> tuple[Run, ...]:
        """This run, its parent, and so on up."""
        return (self, *self.parent.lineage) if self.parent else (self,)

    def is_out_of_tokens(self) -> bool:
        limit = self.plan.limits.max_total_tokens
        return limit is not None and _tokens(self.record) >= limit

    @contextlib.contextmanager
    def stalled(self) -> Generator[None]:
        """A wait for the model, which is off the clock and lets other models' sessions in."""
        lane = self.choices[0].gate if self.holds_slot else None
        self.fleet.stall(lane, 1)
        try:
            with self.clock:
                yield
        finally:
            self.fleet.stall(lane, -1)

    async def announce_retry(
        self, error: BaseException, attempt: int, delay: float, call: ToolCall | None = None
    ) -> None:
        self.fleet.ledger.retries += 1
        if delay and getattr(error, "kind", "") != "throttled":  # The gate speaks for outages and 429s.
            facts: dict[str, Any] = {"attempt": attempt, "delay": round(delay, 2), "error": describe(error)}
            _log.warn("tool.retrying" if call else "model.retrying", session_id=self.id, **facts)
        if self.listeners:
            await self.listeners.event(Retrying(self.id, error, attempt, delay, call))

    async def run_child(self, open: OpenCall, agent: Agent, task: str) -> Result:
        id, mine = self.record.key_of(open), self.session
        session = SessionState(id, False, self.record.metadata, mine.deps, mine.rank)
        plan = Plan(agent=agent, limits=self.plan.limits, retry=self.plan.retry, shape=self.plan.shape)
        opening: Opening = functools.partial(open_job, messages=(Message("user", task),), rerun=False)
        started = await self.fleet.start(session, plan, opening, parent=self)
        assert session.record
        open.child = session.record
        return await started.execute() if isinstance(started, Run) else started

    # The way in and the way out.

    async def _admit(self) -> None:
        await trio.lowlevel.checkpoint()
        if not (self.parent or self.record.run.cancelling):
            await self.fleet.slots.acquire(self.session.rank, self.choices[0].gate)
            self.holds_slot = True
        self.admitted_at = trio.current_time()
        self.fleet.running += 1
        if self.listeners:
            await self.listeners.event(
                RunStarted(self.id, self.plan.agent.name, self.parent and self.parent.id)
            )
        self.clock.start((self.plan.limits.run_timeout or math.inf) - self.record.run.worked)

    def _progress(self) -> object:
        return self.record.run.iterations, len(self.record.unanswered())

    async def _end(self, ending: e.Ended) -> None:
        """Record the end and set `result`, unless a last post keeps the run going."""
        output, since = output_of(self.plan.agent), self.admitted_at
        ended = msgspec.structs.replace(
            ending,
            output_type=output_name(output) if output and ending is e.COMPLETED else None,
            elapsed=0 if since is None else trio.current_time() - since,
            worked=self.clock.worked,
        )
        try:
            if self.record.calls and not is_pause(ending) and ending.reason != "journal":
                with trio.CancelScope(shield=True):
                    await close_calls(self.fleet.journal, self.claim, ending)
            if not await self.claim.release(e.SUSPENDED if ending.reason == "journal" else ended):
                return
        except (JournalError, SessionBusy) as error:
            self.error, ended = error, e.Ended("failed", "journal", str(error))
        self.result = result_of(
            self.record, output=output, ended=ended, error=self.error, index=self.session.index
        )

    @trio.lowlevel.enable_ki_protection
    async def _finish(self) -> None:
        try:
            if self.result is None:
                for_good = any(run._ending is e.CANCELLED for run in self.lineage)
                await self._end(e.CANCELLED if for_good else self._ending or e.SUSPENDED)
        finally:
            self.fleet.leave(self)
        try:
            assert self.result
            if self.result.status == "failed" and not (
                self.fleet.take_over and self.result.reason == "journal"
            ):
                facts = {
                    "reason": self.result.reason,
                    "error": self.result.error and describe(self.result.error),
                }
                _log.warn("session.failed", session_id=self.id, **facts)
            if self.listeners or self.plan.on_phase:
                with trio.move_on_after(_LAST_WORDS):
                    if self.result.reason != "suspended":
                        await self.listeners.phase("done")
                    await self.listeners.event(RunEnded(self.id, self.result))
        finally:
            self.fleet.finish(self)


_REASONS: dict[type, str] = {JournalError: "journal", SessionBusy: "journal", ConfigError: "config"}
"""The errors that a restart would not mend."""


def _tokens(record: Record) -> int:
    """What a run has spent, with its children that are still at work."""
    children = (call.child for call in record.unanswered() if call.child)
    return record.run.usage.total_tokens + sum(map(_tokens, children))

"""A session's runner: it holds the claim, and works until the run ends or pauses. The loop is `_loop`.

`execute` goes through `_open`, then `_supervise`, which restarts `_loop` after a crash, and then `_finish`.
The loop's step is `take_step`, of `creche.agents`, which calls back `call_model` and `run_tools`.

Invariants:

- Once the run is opened, `execute` gives a result and releases the claim, whatever happens: a crash, a
  timeout, a cancelled caller or a journal that fails.
- From then on only `_end` releases the claim, and only `_end` sets `result`.
- Listeners hear of the end after the permits are given back, since a hook may want one for more work.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Generator
from typing import cast

import trio
from msgspec.structs import replace

from ...agents import ConfigError
from ...agents._agent import (
    final_tools_of,
    is_batched,
    is_workflow,
    output_of,
    take_step,
)
from ...agents._base import describe, first_leaf
from .. import _log
from .._errors import CannotResume, JournalError, SessionBusy
from .._journal import Claim
from .._policy import Audience, RunConfig, backoff
from .._record import Descendants, Result, output_name, result_of
from .._record import entries as e
from .._sessions import close_calls, outbox_for, read_descendants
from ._clock import Clock
from ._context import RunContext, Services, program_of
from ._listeners import Listeners
from ._model import call_model, check_models
from ._permits import Permits
from ._preparation import Preparation, has_work
from ._request import RunRequest
from ._results import take_final_result
from ._reviews import answer_awaits_review, keep_stopped_reply, review_answer
from ._tool_calls import run_tools

enclosing_services = contextvars.ContextVar[frozenset[Services]]("creche.enclosing", default=frozenset())
"""Those of each supervisor that has a session whose tool, hook or callback this is."""

_LAST_WORDS = 10  # Seconds that hooks get to hear of a run's end, once it or the fleet is being stopped.


class Runner:
    """Raises `ConfigError` when it is made, if a model has no key or no price."""

    run: RunContext

    def __init__(
        self, request: RunRequest, services: Services, on_release: Callable[["Runner"], None]
    ) -> None:
        self.request = request
        self.id = request.session.id
        self.result: Result | None = None
        self.done = trio.Event()
        """Whoever calls `execute` sets this afterwards."""
        self.could_not_go_on = False
        """Whether this process lacks something that the session needs, and should leave it for a while."""
        self._opened: trio.Event | None = None
        self._services = services
        self._on_release = on_release
        choices = check_models(request.config, services)
        self._preparation = Preparation(request, choices)
        self._permits = Permits(
            services.queue_permits, services.run_permits, choices[0].gate if choices else None
        )
        self._steps_left = 1 if request.intent.kind == "step" else math.inf
        self._ending: e.Ended | None = None
        self._scope = trio.CancelScope()
        self._queueing: trio.CancelScope | None = None
        self.clock = Clock(self._scope, request.parent.clock if request.parent else None)

    async def _loop(self) -> None:
        run, preparation = self.run, self._preparation
        if self._ending is None:
            self._end_soon(await preparation.get_ready(run))
        while self.result is None:
            if self._ending is None and final_tools_of(run.agent):
                await take_final_result(run)
            if self._ending is None and answer_awaits_review(run):
                await review_answer(run)
            if ending := self._ending or run.ending_by_record():
                await self._end(ending)
            elif not self._steps_left:
                await self._end(e.SUSPENDED)
            elif not preparation.is_ready(run):
                self._end_soon(await preparation.get_ready(run))
            elif is_workflow(run.agent):  # Its step is one pass through its function.
                self._end_soon(await program_of(run.agent).take_pass(run))
                self._steps_left -= 1
            else:
                await take_step(self)
                self._steps_left -= 1

    def _end_soon(self, ending: e.Ended | None) -> None:
        """Have the loop end the run like this, unless it has been given an ending already."""
        self._ending = self._ending or ending

    # The two halves of a step, as `take_step` calls them.

    def has_unanswered_calls(self) -> bool:
        return bool(self.run.record.calls)

    async def call_model(self) -> None:
        if ending := await call_model(self.run, self._preparation.choices):
            self._end_soon(ending)

    async def run_tools(self) -> None:
        if ending := await run_tools(self.run):
            self._end_soon(ending)

    # What others may ask of it.

    @property
    def is_open(self) -> bool:
        """Whether its run is in the record."""
        return hasattr(self, "run")

    @property
    def is_wanted_open(self) -> bool:
        """Whether a cancel waits for its run to be recorded."""
        return self._opened is not None

    @property
    def is_waiting_for_model(self) -> bool:
        return self._permits.are_lent

    async def hurry_to_open(self) -> None:
        """Have it record its run without waiting for room in the queue, and wait for that or for its end."""
        if not self.is_open:
            if self._opened is None:
                self._opened = trio.Event()
            if self._queueing:
                self._queueing.cancel()
            await self._opened.wait()
        if self.is_open and self.result is None:
            await self.run.claim.flush()

    def end_after_step(self) -> None:
        """Suspend the run once the step under way is over, so that no tool is cut short."""
        self._steps_left = min(self._steps_left, 1)
        if self.is_open:
            self.run.is_handing_over = True
            self.run.on_change()

    def end_now(self, ending: e.Ended) -> None:
        """Cut short whatever it is doing. A cancel beats a suspension."""
        if self.result:  # Only its listeners are left.
            self._scope.deadline = min(self._scope.deadline, trio.current_time() + _LAST_WORDS)
            return
        if self._ending is not e.CANCELLED:
            self._ending = ending
        if self._queueing:
            self._queueing.cancel()
        self._scope.cancel()

    # From the queue to the result.

    async def wait_for_queue_permit(self) -> None:
        """Wait for room among the sessions that are recorded and not finished, or until `end_now`."""
        if not self._permits.queue_nowait() and self._ending is None and not self.is_wanted_open:
            with trio.CancelScope() as self._queueing:
                await self._permits.queue(self.request.session.rank_under(self.request.config))

    def release_permits(self) -> None:
        self._permits.release()
        if self._opened is not None:
            self._opened.set()

    async def execute(self, on_recorded: Callable[[], None] | None) -> Result:
        """Raises only before the run is recorded. If the caller is cancelled, the session is suspended."""
        if recorded := await self._open():
            return recorded
        with self._known_as_current():
            try:
                # A death is counted only if the record says that a worker had the session.
                if on_recorded or self.run.claim.was_abandoned:
                    await self.run.claim.flush()
                if on_recorded:
                    on_recorded()
                with self._logging_cleanup_errors(), self._scope:
                    await self._wait_for_run_permit()
                    await self._supervise()
                if self._scope.cancelled_caught:
                    self._end_soon(e.Ended("limited", "run_timeout"))
            finally:
                self.release_permits()
                await self._finish()
        assert self.result
        return self.result

    async def _open(self) -> Result | None:
        """Claim the session and open its run. If there is nothing to run now, return how it stands."""
        request, services = self.request, self._services
        claim = request.claim or await services.journal.claim(self.id)
        record = request.session.record = claim.record
        try:
            config = await request.open(claim, services)
        except BaseException as error:
            self.could_not_go_on = True
            is_declined = request.is_adopted and isinstance(error, CannotResume)
            await claim.release(declined=("deploy", str(error)) if is_declined else None)
            raise
        if config is None:
            await claim.release()
            return request.recorded_result(record, await read_descendants(services.journal, record), services)
        request.session.is_new = False
        if request.intent.kind != "step":
            request.session.config = config
        if request.must_queue(config):
            await claim.release()
            return result_of(record, ended=e.Ended("waiting", "queued"), index=request.session.index)
        self._begin(claim, config.with_options(request.intent.passing_options))
        return None

    def _begin(self, claim: Claim, config: RunConfig) -> None:
        session, parent = self.request.session, self.request.parent
        is_awaited = session.index is None and self.request.intent.kind != "due"
        audience = "service" if self.request.is_adopted else "caller" if is_awaited else "batch"
        if place := claim.record.opened and claim.record.opened.child_of:
            audience = cast("Audience", place.audience)
        if config.awaited:
            audience = "caller"
        lineage = (self.id, *(each.id for each in parent.lineage)) if parent else (self.id,)
        self.run = RunContext(
            id=self.id,
            session=session,
            services=self._services,
            parent=parent,
            claim=claim,
            record=claim.record,
            config=config,
            agent=config.agent,
            rank=parent.rank if parent else session.rank_under(config),
            audience=parent.audience if parent else audience,
            clock=self.clock,
            permits=self._permits,
            listeners=Listeners(
                claim.record, config, self._services.on_event, self._services.outlet, lineage
            ),
        )
        if parent:
            parent.children = parent.children or {}
            parent.children[self.id] = self.run
        claim.on_post = self._notice_cancel
        if self._opened is not None:
            self._opened.set()

    def _notice_cancel(self) -> None:
        if self.run.record.run.cancelling and self.result is None:
            self.end_now(e.CANCELLED)
        self.run.on_change()

    async def _wait_for_run_permit(self) -> None:
        """A subagent works under its root's. A run that only has to end needs none."""
        run = self.run
        if self._ending is None and run.parent is None and has_work(run):
            await self._permits.run(run.rank)
        else:
            await trio.lowlevel.checkpoint()
        self.clock.start((run.config.limits.run_timeout or math.inf) - run.record.run.worked)
        await run.listeners.run_started(run.record)

    async def _supervise(self) -> None:
        """Restart the loop from the record when it crashes."""
        run = self.run
        crashes_in_a_row = 0
        progress_at_last_crash = None
        while True:
            try:
                return await self._loop()
            except Exception as caught:
                error = cast("Exception", first_leaf(caught))
            progress = run.record.run.iterations, len(run.record.unanswered())
            if progress != progress_at_last_crash:
                crashes_in_a_row = 0
            crashes_in_a_row += 1
            progress_at_last_crash = progress
            if not _may_pass(error) or crashes_in_a_row > run.config.limits.max_restarts:
                run.error = error
                self._ending = e.Ended("failed", _reason_for(error), describe(error))
                return None
            delay = backoff(crashes_in_a_row, run.config.policy.initial_delay, run.config.policy.max_delay)
            self._services.ledger.restarts += 1
            await run.listeners.restarting(error, crashes_in_a_row, delay)
            await trio.sleep(delay)

    async def _end(self, ending: e.Ended) -> None:
        """Record the end and set `result`, unless a last inbox entry keeps the run going."""
        run = self.run
        record = run.record
        shape = output_of(run.agent)
        type_name = output_name(shape, run.output) if ending is e.COMPLETED else None
        ended = replace(ending, output_type=type_name, elapsed=self.clock.elapsed, worked=self.clock.worked)
        descendants: Descendants = {}
        recorded = e.SUSPENDED  # What stands if the journal fails, since the run can then be resumed.
        try:
            try:
                if ending is e.CANCELLED:
                    await keep_stopped_reply(run)
                if ending.reason != "journal":
                    if record.calls or record.steps or (ending is not e.COMPLETED and record.run.stop_reason):
                        with trio.CancelScope(shield=True):
                            descendants = await self._settle_calls(ending)
                    recorded = ended
            finally:
                outbox = outbox_for(run.record, recorded, run.config.limits)
                is_released = await run.claim.release(recorded, outbox=outbox)
            if not is_released:
                return
        except (JournalError, SessionBusy) as error:
            run.error = error
            ended = e.Ended("failed", "journal", str(error), paused=True)
        self.result = result_of(
            run.record,
            shape=shape,
            output=run.output,
            descendants=descendants,
            ended=ended,
            error=run.error,
            index=run.session.index,
        )

    async def _settle_calls(self, ending: e.Ended) -> Descendants:
        """Close the open calls if the run ends for good. Returns the subagents that stay open."""
        journal, record = self._services.journal, self.run.record
        if ending.is_final:
            await close_calls(journal, self.run.claim, ending, self.run.root.claim)
        return await read_descendants(journal, record)

    async def _finish(self) -> None:
        """Record the end, if the loop was cut short before it could, and tell the listeners."""
        run = self.run
        was_cut_short = self.result is None
        while self.result is None:
            await self._end(self._ending_when_cut_short())
        run.session.result = self.result
        run.session.result_mark = run.record.run.mark
        run.children = None
        # No gate knows of a fault in a Batch API, to keep this worker from taking the session again.
        is_unsent = self.result.reason == "provider" and is_batched(run.agent.model)
        self.could_not_go_on = is_unsent or self.result.reason in ("deps", "journal")
        self._services.ledger.count_end(self.result)
        self._on_release(self)
        if self._preparation.teardown:
            await self._preparation.teardown.aclose()
        if run.listeners.want_the_end(self.result):
            is_cancelled = self._scope.cancel_called or trio.current_effective_deadline() == -math.inf
            is_stopping = was_cut_short or is_cancelled
            self._scope = trio.move_on_after(_LAST_WORDS if is_stopping else math.inf, shield=is_stopping)
            with self._logging_cleanup_errors(), self._scope:
                await run.listeners.run_ended(self.result)

    def _ending_when_cut_short(self) -> e.Ended:
        if any(each.record.run.cancelling for each in self.run.lineage):
            return e.CANCELLED
        ending = self._ending or e.SUSPENDED
        if ending is e.SUSPENDED and self.run.ending_by_record() is e.AWAITING_APPROVAL:
            return e.AWAITING_APPROVAL  # Or its approvals would not be listed.
        return ending

    @contextlib.contextmanager
    def _known_as_current(self) -> Generator[None]:
        """Let the session's tools and hooks log its id, and let the supervisor know them for its own."""
        token = enclosing_services.set(enclosing_services.get() | {self._services})
        unbind = _log.bind(self.id)
        try:
            yield
        finally:
            unbind()
            enclosing_services.reset(token)

    @contextlib.contextmanager
    def _logging_cleanup_errors(self) -> Generator[None]:
        """Users' code may raise as it is cancelled, in a group that passes every `except Exception`."""
        try:
            yield
        except* Exception as group:
            _log.warn("session.cleanup_failed", session_id=self.id, traceback=_log.trace(group))


def _reason_for(error: Exception) -> str:
    if isinstance(error, (JournalError, SessionBusy)):
        return "journal"
    return "config" if isinstance(error, ConfigError) else "crash"


def _may_pass(error: Exception) -> bool:
    """Whether a restart could help. One after a failed `assert` would only hide it from a user's test."""
    return _reason_for(error) == "crash" and not isinstance(error, AssertionError)

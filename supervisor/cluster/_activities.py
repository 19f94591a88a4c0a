"""A worker's asyncio side: it takes activities from Temporal, and heartbeats for as long as Trio lives."""

import asyncio
import concurrent.futures
import contextlib
import time
from collections.abc import Callable
from datetime import timedelta

import temporalio.worker
import trio
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from ...agents._base import describe, in_asyncio, open_plain_nursery, protected
from .._errors import ClusterError
from .._fleet import Assignments
from .._log import warn
from ._temporal import Temporal
from ._workflow import ACTIVITY, Outcome, SessionWorkflow, heartbeat_timeouts

_POLLERS = 16
_BEATS = 3  # In one heartbeat timeout. Each is a write for Temporal, for every running session.


class Activities:
    """Each activity is handed to `assignments`, in a Trio task of its own."""

    def __init__(
        self, temporal: Temporal, assignments: Assignments, nursery: trio.Nursery, timeout: float
    ) -> None:
        self._temporal = temporal
        self._assignments = assignments
        self._nursery = nursery
        self._timeout = timeout
        self._token = trio.lowlevel.current_trio_token()
        self._pulse = time.monotonic()
        self._stop = concurrent.futures.Future[None]()
        self._is_stuck = False
        self.over = trio.Event()

    async def poll(self) -> None:
        heartbeat_timeouts[self._temporal.queue] = self._timeout
        try:
            await in_asyncio(self._poll)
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

    async def _poll(self) -> None:
        """While Trio is stuck, take no work: it would only be kept from the other workers."""
        while not self._stop.done():
            await self._poll_until_stuck()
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

    async def _poll_until_stuck(self) -> None:
        worker = temporalio.worker.Worker(
            self._temporal.client,
            task_queue=self._temporal.queue,
            workflows=[SessionWorkflow],
            activities=[self._activity],
            workflow_runner=temporalio.worker.UnsandboxedWorkflowRunner(),
            max_concurrent_activities=self._assignments.max_sessions,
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
            await self._assignments.let_go(id)
            nursery.cancel_scope.cancel()

        try:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(stop_if_lost)
                is_served = await self._assignments.serve(id, lambda: self._temporal.confirm(task_token))
                answer.set_result("ended" if is_served else "handed over")
                nursery.cancel_scope.cancel()
        except Exception as error:
            warn("session.not_served", session_id=id, error=describe(error))
            kind = type(error).__name__  # Its message stays out of Temporal.
            answer.set_exception(ApplicationError(kind, category=ApplicationErrorCategory.BENIGN))
        finally:
            if not answer.done():
                answer.set_result("handed over")

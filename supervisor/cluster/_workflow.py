"""A session's workflow. It knows the session's id and nothing else, so every answer comes from the journal.

A signal only says "look again". One too many costs a read, and one that finds no workflow starts a new one.
Temporal replays this code on old histories: guard any change to its commands with `workflow.patched`.
"""

import hashlib
from datetime import timedelta
from typing import Literal

from temporalio import workflow
from temporalio.common import RetryPolicy

WORKFLOW, ACTIVITY, WAKE = "creche.session", "creche.run", "wake"

Outcome = Literal["ended", "parked", "handed over"]
"""A session that waits needs no workflow, so "parked" is met only in the histories of the first release."""

heartbeat_timeouts: dict[str, float] = {}
"""By task queue, set by this process's workers. Temporal makes a workflow with no arguments of ours."""

# For a dead worker, or a journal that is down. The attempts last well over an hour.
_RETRY = RetryPolicy(backoff_coefficient=1.5, maximum_interval=timedelta(seconds=30), maximum_attempts=200)


def workflow_id(queue: str, id: str) -> str:
    whole = f"{queue}/{id}"
    if len(data := whole.encode()) <= 255:  # What Temporal's SQL stores hold.
        return whole
    return f"{data[:180].decode(errors='ignore')}~{hashlib.sha256(data).hexdigest()}"


@workflow.defn(name=WORKFLOW, sandboxed=False)
class SessionWorkflow:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, id: str) -> None:
        while not workflow.info().is_continue_as_new_suggested():
            self._woken = False
            outcome = await workflow.execute_activity(
                ACTIVITY,
                id,
                start_to_close_timeout=timedelta(days=365),  # The session has its own limits.
                heartbeat_timeout=timedelta(seconds=heartbeat_timeouts[workflow.info().task_queue]),
                retry_policy=_RETRY,
            )
            if outcome == "parked":
                await workflow.wait_condition(lambda: self._woken)
            elif outcome == "ended" and not self._woken:
                return
        workflow.continue_as_new(id)

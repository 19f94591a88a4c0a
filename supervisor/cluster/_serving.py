"""A worker's Trio side: what is done with a session that Temporal has given to this process."""

from typing import Any

import trio

from ...agents import ConfigError, CrecheError
from ...agents._base import suggest
from .._errors import CannotResume, Closed, JournalError, SessionBusy
from .._fleet import Fleet
from .._log import warn
from .._policy import Defaults, RunRequest, config_for
from .._record import Active, Queued, Record, Waiting
from .._record import entries as e
from .._run import Opening, SessionState, ages
from .._sessions import end_run, read_standing
from .._time import wall_time
from ._temporal import Temporal
from ._workflow import Outcome


class Server:
    def __init__(self, fleet: Fleet, defaults: Defaults, temporal: Temporal, deps: Any, grace: float) -> None:
        self._fleet = fleet
        self._journal = fleet.journal
        self._defaults = defaults
        self._temporal = temporal
        self._deps = deps
        self._grace = grace

    async def serve(self, id: str, task_token: bytes) -> Outcome:
        """Do what the session's record says comes next. Raises if Temporal should try again."""
        await self.let_go(id)  # This process may still run it for an activity that timed out.
        standing = await read_standing(self._journal, id)
        if standing is None or not self._temporal.is_ours(standing.record):
            warn("session.not_found", session_id=id, advice="do this worker and its clients share a journal?")
            return "ended"
        record, state = standing.record, standing.state
        if isinstance(state, Active):
            # A worker that wakes from a pause finds old activities, and must take nothing back.
            await self._temporal.confirm(task_token)
        elif not standing.is_under_way or standing.due > wall_time():
            return "parked" if isinstance(state, (Waiting, Queued)) else "ended"
        if record.run.cancelling and not record.is_woken:
            await end_run(self._journal, record, e.CANCELLED, take_over=True)
            return "ended"
        try:
            return await self._run(record)
        except Closed:
            return "handed over"
        except (JournalError, SessionBusy):
            raise
        except CrecheError as error:
            has_work_to_lose = record.run.iterations > 0
            if isinstance(error, CannotResume) and has_work_to_lose:  # Another worker may be able to.
                raise
            return await self._fail(record, getattr(error, "kind", "config"), str(error))

    async def let_go(self, id: str) -> None:
        """Suspend a session at the end of its step, so that no tool is cut short, or after the grace."""
        await self._fleet.hand_over(id, self._grace)

    async def hand_over_all(self) -> None:
        self._fleet.close()
        async with trio.open_nursery() as nursery:
            for id in self._fleet.live:
                nursery.start_soon(self.let_go, id)

    async def _run(self, record: Record) -> Outcome:
        agents = self._fleet.services.agents
        if record.agent not in agents:
            problem = CannotResume if record.run.iterations else ConfigError
            raise problem(f"the worker has no agent {record.agent!r}; {suggest(record.agent, agents)}")
        self._fleet.check_open()
        session = SessionState(record.id, False, record.metadata, self._deps, next(ages))
        request = RunRequest("due", worker=self._temporal.client.identity)
        opening = Opening(session, config_for(agents[record.agent], self._defaults), request, is_adopted=True)
        result = await self._fleet.adopt(opening, None)
        if result.reason == "journal":
            raise JournalError(str(result.error))
        if result.reason == "suspended":
            return "handed over"
        return "parked" if result.status == "waiting" else "ended"

    async def _fail(self, record: Record, reason: str, error: str) -> Outcome:
        await end_run(self._journal, record, e.Ended("failed", reason, error), take_over=True)
        warn("session.failed", session_id=record.id, reason=reason, error=error)
        return "ended"

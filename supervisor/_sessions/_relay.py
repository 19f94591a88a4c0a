"""Telling a cluster of the sessions that its journal says are due.

Timers, expiries, submitted jobs and sessions' own mail have no client to speak for them, and a client can
die between recording something and speaking. So every worker runs a relay, for the agents that it has.

A session is put off before it is woken. That keeps the other relays from waking it too, and if the word
is lost, the session is due again later. Only a worker's claim takes it off the list.
"""

from collections.abc import Collection

import trio

from ...agents import CrecheError
from .._journal import Journal
from .._log import warn
from .._record import NEVER, Queued
from .._time import wall_time
from ._queues import Wake, awaits_its_agent
from ._reading import read_standing

_PAGE = 200
_SOONEST = 30
_LATEST = 600
"""Seconds until a second look. The longer a session has been due, the later: it is likely in a backlog."""


class Relay:
    def __init__(self, journal: Journal, queue: str, agents: Collection[str], wake: Wake) -> None:
        self._journal = journal
        self._queue = queue
        self._agents = agents
        self._wake = wake
        self._troubled: dict[str, float] = {}
        """Until when each is passed over, after an error."""

    async def serve(self) -> None:
        while True:
            try:
                if await self._relay_page() < _PAGE:
                    await trio.sleep(self._journal.poll_interval)
            except CrecheError as error:
                warn("worker.relay_failed", error=str(error))
                await trio.sleep(1)

    async def _relay_page(self) -> int:
        """Returns how many sessions were on it."""
        self._troubled = {id: until for id, until in self._troubled.items() if until > wall_time()}
        due = await self._journal.due(
            agents=self._agents, queue=self._queue, limit=_PAGE, skip=self._troubled
        )
        infos = await self._journal.infos(due.ids) if due.ids else ()
        async with trio.open_nursery() as nursery:
            for info in filter(None, infos):
                nursery.start_soon(self._relay, info.id, info.updated)
        return len(due.ids)

    async def _relay(self, id: str, updated: float) -> None:
        try:
            if await self._put_off(id, updated):
                await self._wake(id)
        except CrecheError as error:
            warn("worker.relay_failed", session_id=id, error=str(error))
            self._troubled[id] = wall_time() + _SOONEST

    async def _put_off(self, id: str, updated: float) -> bool:
        """Set the time of a session's next look, and say whether it is to be woken now."""
        standing = await read_standing(self._journal, id)
        if standing is None:
            return False
        now = wall_time()
        if standing.due > now or not standing.is_under_way:
            # One that its budget stopped is always due, but it waits to be run again.
            await self._journal.postpone(id, standing.due if standing.due > now else NEVER, standing.version)
            return False
        overdue = now - max(updated, standing.due)
        await self._journal.postpone(id, now + min(max(_SOONEST, overdue), _LATEST), standing.version)
        is_its_clients_to_wake = isinstance(standing.state, Queued) and not awaits_its_agent(standing)
        return overdue >= _SOONEST or not is_its_clients_to_wake

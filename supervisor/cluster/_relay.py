"""Telling Temporal of sessions that the journal says are due.

A client signals a session's workflow after it posts, but it may die between the two, and `creche approve`
only posts. Timers, expiries and sessions' own mail have no client at all. So every worker polls.
"""

import trio

from ...agents import CrecheError
from .._journal import Journal
from .._log import warn
from .._record import Queued
from .._sessions import Standing, read_standing
from .._time import wall_time
from ._temporal import Temporal

_INTERVAL = 0.5
_PAGE = 200
_SECOND_LOOK = 30  # Seconds until a session that no worker has claimed meanwhile is signalled again.


async def relay(journal: Journal, temporal: Temporal) -> None:
    handled: dict[str, float] = {}
    """When each may be looked at again. The journal cannot put off a session whose runner has died."""
    while True:
        ids = ()
        try:
            handled = {id: until for id, until in handled.items() if until > wall_time()}
            ids = (await journal.due(agents=None, queue=temporal.queue, limit=_PAGE, skip=handled)).ids
            async with trio.open_nursery() as nursery:
                for id in ids:
                    nursery.start_soon(_relay_one, journal, temporal, id, handled)
        except CrecheError as error:
            warn("worker.relay_failed", error=str(error))
        await trio.sleep(0 if len(ids) == _PAGE else _INTERVAL)


async def _relay_one(journal: Journal, temporal: Temporal, id: str, handled: dict[str, float]) -> None:
    try:
        standing = await read_standing(journal, id)
        if standing is None:
            return
        if standing.due > wall_time():
            return await journal.postpone(id, standing.due, standing.version)
        if standing.is_under_way and not await _was_just_submitted(journal, standing):
            await temporal.wake(id)
        await journal.postpone(id, wall_time() + _SECOND_LOOK, standing.version)
        if standing.record.run.ended is None and not isinstance(standing.state, Queued):
            handled[id] = wall_time() + _SECOND_LOOK
    except CrecheError as error:
        warn("worker.relay_failed", session_id=id, error=str(error))
        handled[id] = wall_time() + _SECOND_LOOK


async def _was_just_submitted(journal: Journal, standing: Standing) -> bool:
    """Then its client has signalled it, or is about to, and a second signal would cost an activity."""
    opened = standing.record.opened
    if not isinstance(standing.state, Queued) or (opened and opened.not_before):
        return False
    (info,) = await journal.infos([standing.record.id])
    return info is not None and (info.created or 0) > wall_time() - _SECOND_LOOK

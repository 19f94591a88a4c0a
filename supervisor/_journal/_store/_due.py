"""Which sessions are due, and in what order. Every method runs inside a transaction.

A session that is due later is in an index by time. Once that time has passed it is staged: moved to the
index of ready sessions, which is by lane and then by time. A lane is an agent, a priority and a group. So
neither the sessions that wait nor those that are ready cost anything until they are asked for.

The lanes of one priority are served in laps, in the order of their names. A lap leaves out what became due
after it began, so that it ends however many new groups arrive.
"""

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..._record import NEVER
from ._database import Database, distinct, placeholders
from ._rows import key_of

_MOST_STAGED = 10_000  # For one agent in one transaction, which holds up all other writes.
_MOST_PLACES = 1000

_READY = "ready = 1 AND queue = ? AND agent = ?"
_LATER = "ready = 0 AND queue = ? AND agent = ?"


class Wanted(NamedTuple):
    """The arguments of `Journal.due`."""

    agents: Collection[str] | None
    queue: str | None
    limit: int
    skip: Collection[str]


class _Place(NamedTuple):
    """A lane, as a place in a lap."""

    agent: str
    group: str
    lap_began: float


class _Ready(NamedTuple):
    id: str
    due: float
    incarnation: int


class Schedule:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._last_served: dict[tuple[str, float], _Place] = {}
        """By queue and priority."""

    def next_at(self, wanted: Wanted) -> float:
        """The earliest time of the sessions that are not staged. It may have passed."""
        queue = key_of(wanted.queue)
        sql = f"SELECT due FROM sessions WHERE {_LATER} ORDER BY due LIMIT 1"
        agents = self._agents(wanted, ready=0)
        return min(
            (due for agent in agents for (due,) in self._db.execute(sql, (queue, agent))), default=NEVER
        )

    def stage(self, wanted: Wanted, now: float) -> None:
        sql = f"""UPDATE sessions SET ready = 1 WHERE id IN (
            SELECT id FROM sessions WHERE {_LATER} AND due <= ?
            ORDER BY due LIMIT {_MOST_STAGED} {self._db.for_update_if_free})"""
        for agent in self._agents(wanted, ready=0):
            self._db.execute(sql, (key_of(wanted.queue), agent, now))

    def adoptable_of(self, runners: Sequence[str]) -> list[str]:
        """The adoptable sessions that these runners have claimed."""
        if not runners:
            return []
        sql = f"SELECT id FROM sessions WHERE claimant IN ({placeholders(runners)}) AND adoptable = 1"
        return [id for (id,) in self._db.execute(f"{sql} LIMIT {_MOST_STAGED}", runners)]

    def ready(self, wanted: Wanted, now: float) -> list[str]:
        """The staged sessions that are next in turn. The lanes that they are from go to the back."""
        queue = key_of(wanted.queue)
        if len(self._last_served) > _MOST_PLACES:
            self._last_served.clear()
        ids: list[str] = []
        for priority, agents in self._priorities(queue, self._agents(wanted, ready=1)):
            turns = self._in_turn(queue, priority, agents, wanted, now)
            for place, id in itertools.islice(turns, wanted.limit - len(ids)):
                self._last_served[queue, priority] = place
                ids.append(id)
            if len(ids) >= wanted.limit:
                break
        return ids

    def _agents(self, wanted: Wanted, *, ready: int) -> list[str]:
        """Those of the wanted agents that have sessions in one of the two indexes, in order."""
        found = distinct(self._db, "agent", f"ready = {ready} AND queue = ?", [key_of(wanted.queue)])
        if wanted.agents is None:
            return found
        keys = set(map(key_of, wanted.agents))
        return [agent for agent in found if agent in keys]

    def _priorities(self, queue: str, agents: Sequence[str]) -> Iterator[tuple[float, list[str]]]:
        """From the highest down, each with the agents that have ready sessions of it."""
        sql = f"SELECT priority FROM sessions WHERE {_READY} AND priority < ? ORDER BY priority DESC LIMIT 1"
        highest: dict[str, float] = {}
        priority = NEVER
        while True:
            for agent in agents:
                highest.pop(agent, None)
                for (found,) in self._db.execute(sql, (queue, agent, priority)):
                    highest[agent] = found
            if not highest:
                return
            priority = max(highest.values())
            agents = sorted(agent for agent, its_highest in highest.items() if its_highest == priority)
            yield priority, agents

    def _in_turn(
        self, queue: str, priority: float, agents: Sequence[str], wanted: Wanted, now: float
    ) -> Iterator[tuple[_Place, str]]:
        """The first of each lane, then the second of each, and so on."""
        lanes = collections.deque[tuple[_Place, Iterator[str]]]()
        for place, first in self._lanes(queue, priority, agents, now):
            ids = (id for id in self._lane(queue, priority, place, first) if id not in wanted.skip)
            if (id := next(ids, None)) is not None:
                yield place, id
                lanes.append((place, ids))
        while lanes:
            place, ids = lanes.popleft()
            if (id := next(ids, None)) is not None:
                yield place, id
                lanes.append((place, ids))

    def _lanes(
        self, queue: str, priority: float, agents: Sequence[str], now: float
    ) -> Iterator[tuple[_Place, _Ready]]:
        """Each lane once, with its oldest session: the rest of this lap, and then a new one."""
        seen = set[tuple[str, str]]()
        if last := self._last_served.get((queue, priority)):
            for agent in (agent for agent in agents if agent >= last.agent):
                after = last.group if agent == last.agent else None
                for group, first in self._groups(queue, priority, agent, after, due_by=last.lap_began):
                    seen.add((agent, group))
                    yield _Place(agent, group, last.lap_began), first
        for agent in agents:
            for group, first in self._groups(queue, priority, agent, None, due_by=NEVER):
                if (agent, group) not in seen:
                    yield _Place(agent, group, now), first

    def _groups(
        self, queue: str, priority: float, agent: str, after: str | None, *, due_by: float
    ) -> Iterator[tuple[str, _Ready]]:
        while True:
            sql = f"""SELECT group_name, id, due, incarnation FROM sessions
                WHERE {_READY} AND priority = ? AND group_name {">=" if after is None else ">"} ? AND due <= ?
                ORDER BY group_name, due, incarnation LIMIT 1"""
            rows = self._db.execute(sql, (queue, agent, priority, after or "", due_by))
            if not rows:
                return
            group, *first = rows[0]
            yield group, _Ready(*first)
            after = group

    def _lane(self, queue: str, priority: float, place: _Place, first: _Ready) -> Iterator[str]:
        """The ids in a lane, oldest first. They are read in ever larger pages, as few may be needed."""
        sql = f"""SELECT id, due, incarnation FROM sessions
            WHERE {_READY} AND priority = ? AND group_name = ? AND (due, incarnation) > (?, ?)
            ORDER BY due, incarnation LIMIT ?"""
        page = [first]
        size = 1
        while True:
            yield from (each.id for each in page)
            if len(page) < size:
                return
            size *= 4
            values = (queue, place.agent, priority, place.group, page[-1].due, page[-1].incarnation, size)
            page = [_Ready(*row) for row in self._db.execute(sql, values)]

"""How processes share a budget or a limit: each holds a part of a pot that is kept in the journal.

A process uses its part without asking, and settles up about once a second, so no call waits on a write of
its own. It never takes what another holds. One that has not settled for a while is taken for dead, and
its part is written off. That is judged by counting its updates, so machines' clocks need not agree.
"""

import os
from collections.abc import Awaitable, Callable

import msgspec
import trio

from ...agents._base import Json, protected
from .._errors import JournalError
from .._log import warn

Update = Callable[[str, Callable[[Json], Json]], Awaitable[Json]]
"""A journal's `update_shared`."""

_INTERVAL = 1
_SHORTEST_INTERVAL = 0.05
_SILENCE = 30


class Hold(msgspec.Struct):
    """One process's part of a pot."""

    amount: float = 0
    demand: float = 0
    updates: int = 0


class Pot(msgspec.Struct):
    spent: float = 0
    """With what was written off. Only a budget has a use for it."""
    holds: dict[str, Hold] = {}

    @property
    def held(self) -> float:
        return sum(hold.amount for hold in self.holds.values())


Settle = Callable[[], Awaitable[bool]]
"""Updates one pot. Returns whether it must do so again. Raises `JournalError`."""


class Commons:
    """One for each supervisor. It has a task only while it holds or wants something."""

    def __init__(self, update: Update, nursery: trio.Nursery) -> None:
        self.name = os.urandom(8).hex()
        self.update = update
        self.is_closing = False
        self._nursery = nursery
        self._due: set[Settle] = set()
        self._is_serving = False
        self._round = trio.Lock()
        self._nap = trio.CancelScope()

    def schedule(self, settle: Settle, *, is_urgent: bool) -> None:
        self._due.add(settle)
        if is_urgent:
            self._nap.cancel()
        if not self._is_serving:
            self._is_serving = True
            self._nursery.start_soon(self._serve)

    async def aclose(self) -> None:
        """Report what was spent, and give back all that is held. Call it under a shield."""
        self.is_closing = True
        if self._is_serving or self._due:
            await self._settle_all()
            self._due.clear()
            self._nap.cancel()

    @protected
    async def _serve(self) -> None:
        while self._due:
            self._nap = trio.CancelScope()
            await self._settle_all()
            await trio.sleep(_SHORTEST_INTERVAL)
            with self._nap:
                await trio.sleep(_INTERVAL)
        self._is_serving = False

    async def _settle_all(self) -> None:
        async with self._round, trio.open_nursery() as nursery:  # Together, so that they share a commit.
            for settle in self._due:
                nursery.start_soon(self._settle, settle)

    @protected
    async def _settle(self, settle: Settle) -> None:
        try:
            if not await settle():
                self._due.discard(settle)
        except JournalError as error:
            warn("sharing.failed", error=str(error))


class Stake:
    """This process's dealings with one pot."""

    def __init__(self, commons: Commons, key: str) -> None:
        self._commons = commons
        self._key = key
        self._updates = 0
        self._heard: dict[str, tuple[int, float]] = {}
        """For each process, its count of updates, and when that was first seen."""

    async def update(self, spent: float, choose: Callable[[Pot], Hold]) -> tuple[Pot, Hold]:
        """Add to what is `spent`, and hold what `choose` picks. Returns the pot of the others, and that.

        `choose` sees only the others' holds. It must be pure. Raises `JournalError`.
        """
        name = self._commons.name
        now = trio.current_time()
        silent = {other: count for other, (count, since) in self._heard.items() if now - since > _SILENCE}
        self._updates += 1

        def change(stored: Json) -> Json:
            pot = msgspec.convert(stored or {}, Pot)
            pot.spent += spent
            pot.holds.pop(name, None)
            for other, hold in list(pot.holds.items()):
                if silent.get(other) == hold.updates:
                    pot.spent += pot.holds.pop(other).amount
            own = choose(pot)
            if own.amount or own.demand:
                pot.holds[name] = Hold(own.amount, own.demand, self._updates)
            return msgspec.to_builtins(pot)

        pot = msgspec.convert(await self._commons.update(self._key, change), Pot)
        own = pot.holds.pop(name, Hold())
        self._heard = {other: self._first_seen(other, hold) for other, hold in pot.holds.items()}
        return pot, own

    def _first_seen(self, other: str, hold: Hold) -> tuple[int, float]:
        before = self._heard.get(other)
        return before if before and before[0] == hold.updates else (hold.updates, trio.current_time())

"""A budget's account and a model's fixed limits, where processes share them through the `Commons`."""

import math

import trio

from .._errors import JournalError
from .._policy import RateLimit
from .._time import wall_time
from ._account import Account
from ._commons import Commons, Hold, Pot, Stake
from ._gate import Gate
from ._queue import Rank

_SMALLEST_BLOCK = 1e-6  # As a share of the cap. A call that is likely to cost nothing needs some room too.
_TURN = 20  # The seconds in which a place that cannot be divided goes round the processes.


class SharedAccount(Account):
    """`spent` is everyone's. Calls reserve within a block of the cap, which no other process may use.

    A block is about twice what the process has under way. That of a dead process counts as spent, since
    its calls in flight may have been paid for.
    """

    def __init__(self, commons: Commons, key: str, cap: float) -> None:
        super().__init__(cap)
        self._commons = commons
        self._stake = Stake(commons, key)
        self._block_end = 0.0
        self._unreported = 0.0
        self._held_by_others = 0.0
        self._failure = ""

    @property
    def has_room(self) -> bool:
        return self.spent + self.reserved < self._block_end

    async def reserve(self, rank: Rank, amount: float) -> bool:
        """Raises `JournalError` if it needs a new block, and the journal fails."""
        self._commons.schedule(self._settle, is_urgent=not self.has_room)
        is_reserved = await super().reserve(rank, amount)
        if not (is_reserved or self.is_spent):
            raise JournalError(self._failure)
        return is_reserved

    def charge(self, cost: float) -> None:
        self._unreported += cost
        self._commons.schedule(self._settle, is_urgent=False)
        super().charge(cost)

    async def _settle(self) -> bool:
        reported = self._unreported
        reserved = self.reserved
        wanted = self._block_wanted()
        self._block_end = min(self._block_end, self.spent + wanted)  # The rest is about to be given back.

        def choose(others: Pot) -> Hold:
            free = self.cap - others.spent - others.held
            return Hold(min(wanted, max(free, reserved)))

        try:
            others, block = await self._stake.update(reported, choose)
        except JournalError as error:
            self._failure = str(error)
            while waiter := self._queue.pop():
                waiter.serve(False)
            raise
        self._unreported -= reported
        self._held_by_others = others.held
        self.spent = others.spent + self._unreported
        self._block_end = min(others.spent + block.amount, self.cap - others.held)
        self.serve()
        return bool(block.amount or self._unreported or self._queue.peek())

    def _block_wanted(self) -> float:
        is_in_use = self.calls or self._unreported or self._queue.peek()
        if self._commons.is_closing or not is_in_use:
            return 0
        needed = self.reserved + self.wanted
        left = self.cap - self.spent - self._held_by_others - needed
        spare = min(needed + self._unreported, left / 4)
        return needed + max(spare, _SMALLEST_BLOCK * self.cap)


class SharedLimits:
    """Sets a gate's fixed limits to this process's part of them, which follows its part of the calls."""

    def __init__(self, commons: Commons, key: str, gate: Gate, limit: RateLimit) -> None:
        self._commons = commons
        self._gate = gate
        self._limit = limit
        self._rates = Stake(commons, f"{key}/rates")
        self._places = Stake(commons, f"{key}/places")
        self._is_active = False
        self._sends = 0
        self._set_rates(0)
        if limit.max_concurrency:
            gate.throttle.max_in_flight = 0

    def ask(self) -> None:
        """A call has had to queue."""
        if not self._is_active:
            self._is_active = True
            self._commons.schedule(self._settle, is_urgent=True)

    async def _settle(self) -> bool:
        demand = self._demand()
        if self._gate.throttle.spacings:
            await self._settle_rates(demand)
        if self._limit.max_concurrency:
            await self._settle_places(demand, self._limit.max_concurrency)
        self._gate.release()
        self._is_active = bool(demand or self._demand())
        return self._is_active

    def _demand(self) -> float:
        """It grows slower than the calls do, so that a process with a few is not crowded out."""
        if self._commons.is_closing:
            return 0
        throttle = self._gate.throttle
        now = trio.current_time()
        has_sent = throttle.sends > self._sends
        self._sends = throttle.sends
        is_in_debt = any(now < spacing.ready_at < math.inf for spacing in throttle.spacings)
        return math.sqrt(max(self._gate.queued + throttle.in_flight, has_sent, is_in_debt))

    async def _settle_rates(self, demand: float) -> None:
        def choose(others: Pot) -> Hold:
            if not demand:
                return Hold()
            fair = demand / (demand + sum(hold.demand for hold in others.holds.values()))
            return Hold(max(0, min(fair, 1 - others.held)), demand)

        _, own = await self._rates.update(0, choose)
        self._set_rates(own.amount)

    def _set_rates(self, share: float) -> None:
        throttle = self._gate.throttle
        if requests := throttle.fixed_requests:
            is_joining = requests.share == 0 and 0 < share < 1
            if is_joining:  # Another may just have sent, so it waits its turn.
                requests.restart(trio.current_time())
        for spacing in throttle.spacings:
            spacing.share = share

    async def _settle_places(self, demand: float, places: int) -> None:
        throttle = self._gate.throttle
        name = self._commons.name
        in_flight = 0 if self._commons.is_closing else throttle.in_flight
        throttle.max_in_flight = min(throttle.max_in_flight, in_flight)  # It may be giving up the rest.
        phase = wall_time() / _TURN % 1

        def allowed(others: Pot) -> float:
            if not demand:
                return 0
            demands = {other: hold.demand for other, hold in others.holds.items()} | {name: demand}
            return min(_whole_part(places, demands, name, phase), places - others.held)

        others, _ = await self._places.update(0, lambda pot: Hold(max(in_flight, allowed(pot)), demand))
        throttle.max_in_flight = allowed(others)


def _whole_part(total: int, demands: dict[str, float], name: str, phase: float) -> int:
    """Whole parts that add up to `total`. As `phase` goes from 0 to 1, each averages its exact part."""
    scale = total / sum(demands.values())
    start = phase + scale * sum(demand for other, demand in demands.items() if other < name)
    return math.floor(start + scale * demands[name]) - math.floor(start)

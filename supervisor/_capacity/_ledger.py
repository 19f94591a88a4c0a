"""What a fleet has done and spent, and whether it may spend more."""

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ...agents import Usage
from ...agents._base import dumps
from ...agents._core import NO_USAGE
from .._policy import Budget, Prices
from .._record import Result
from ._account import Account
from ._commons import Commons
from ._queue import Rank
from ._shared import SharedAccount

_WINDOW = 10  # The seconds over which rates are taken.


class _Cap(NamedTuple):
    account: Account
    is_money: bool


Reservation = list[tuple[Account, float]]
"""What one call has set aside. It must be given to `release`, whatever becomes of the call."""


class Ledger:
    """The running totals behind `Statistics`, and the accounts of the `Budget`."""

    def __init__(self, budget: Budget, commons: Commons, began: float) -> None:
        self.budget = budget
        self.prices = Prices(budget.prices)
        self.steps = 0
        self.usage = NO_USAGE
        self.cost = 0.0
        self.retries = 0
        self.restarts = 0
        self.ended = collections.Counter[str]()
        levels = [budget, budget.per_group or Budget()]
        self._caps_money = any(level.cost is not None for level in levels)
        self.has_cap = self._caps_money or any(level.tokens is not None for level in levels)
        self._commons = commons
        self._began = began
        self._marks = collections.deque[tuple[float, int, int]](maxlen=_WINDOW + 1)
        self._overall: Sequence[_Cap] | None = None
        self._by_group: dict[Hashable, Sequence[_Cap]] = {}

    def is_spent_for(self, group: Hashable) -> bool:
        """Whether the whole budget is spent, or this group's."""
        return self.has_cap and any(cap.account.is_spent for cap in self._caps(group))

    def check_priced(self, model: str) -> None:
        """Raises `ConfigError` if money is capped and the model has no price."""
        if self._caps_money:
            self.prices.require(model)

    def reserve_nowait(
        self, rank: Rank, model: str, likely: Usage, *, batch: bool = False
    ) -> Reservation | None:
        """Set aside the `likely` cost of a call, if there is room for it now."""
        reservation: Reservation = []
        for account, amount in self._amounts(
            rank.group, likely, self.prices.cost(model, likely, batch=batch)
        ):
            if not account.reserve_nowait(amount):
                self.release(reservation)
                return None
            reservation.append((account, amount))
        return reservation

    async def reserve(
        self, rank: Rank, model: str, likely: Usage, *, batch: bool = False
    ) -> Reservation | None:
        """As `reserve_nowait`, but it waits for calls in flight. `None` means that the budget is spent."""
        reservation: Reservation = []
        amounts = self._amounts(rank.group, likely, self.prices.cost(model, likely, batch=batch))
        try:
            for account, amount in amounts:
                if not await account.reserve(rank, amount):
                    self.release(reservation)
                    return None
                reservation.append((account, amount))
        except BaseException:
            self.release(reservation)
            raise
        return reservation

    def release(self, reservation: Reservation) -> None:
        """Give back what was set aside. Count the call's reply first, so that nobody takes its room."""
        while reservation:
            account, amount = reservation.pop()
            account.release(amount)

    def count_step(
        self, now: float, model: str, usage: Usage, group: Hashable = None, *, batch: bool = False
    ) -> float | None:
        """Count a reply, and return its cost. That is `None` if the model has no price."""
        if not self._marks or now >= self._marks[-1][0] + 1:
            self._marks.append((now, self.steps, self.usage.total_tokens))
        self.steps += 1
        return self.charge(model, usage, group, batch=batch)

    def charge(self, model: str, usage: Usage, group: Hashable, *, batch: bool = False) -> float | None:
        """As `count_step`, for tokens that are no step of a session."""
        cost = self.prices.cost(model, usage, batch=batch)
        self.usage += usage
        self.cost += cost or 0
        if self.has_cap:
            for account, amount in self._amounts(group, usage, cost):
                account.charge(amount)
        return cost

    def count_end(self, result: Result) -> None:
        self.ended["suspended" if result.reason == "suspended" else result.status] += 1

    def rates(self, now: float) -> tuple[float, float]:
        """Steps and tokens a second."""
        span = max(1, min(_WINDOW, now - self._began))
        for at, steps, tokens in self._marks:
            if at >= now - _WINDOW:
                return (self.steps - steps) / span, (self.usage.total_tokens - tokens) / span
        return 0, 0

    def _amounts(self, group: Hashable, usage: Usage, cost: float | None) -> Reservation:
        return [
            (cap.account, (cost or 0) if cap.is_money else usage.total_tokens) for cap in self._caps(group)
        ]

    def _caps(self, group: Hashable) -> Sequence[_Cap]:
        """The group's own come first, so that a group which must wait holds nothing that others need."""
        if self._overall is None:
            self._overall = self._open(self.budget)
        if self.budget.per_group is None:
            return self._overall
        if group not in self._by_group:
            own = self._open(self.budget.per_group, None if group is None else str(group))
            self._by_group[group] = [*own, *self._overall]
        return self._by_group[group]

    def _open(self, budget: Budget, *group: str | None) -> list[_Cap]:
        caps = {"tokens": budget.tokens, "cost": budget.cost}
        return [
            _Cap(self._account(cap, unit, *group), is_money=unit == "cost")
            for unit, cap in caps.items()
            if cap is not None
        ]

    def _account(self, cap: float, *path: str | None) -> Account:
        if self.budget.name is None:
            return Account(cap)
        return SharedAccount(self._commons, f"budget/{dumps([self.budget.name, *path]).decode()}", cap)

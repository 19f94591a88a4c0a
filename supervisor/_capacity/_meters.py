"""Known limits: the user's own, and those in the vendor's headers. Pure: they are handed the time."""

import math

from msgspec import Struct

from ...agents import Allowance, Usage


class Spacing(Struct):
    """A fixed amount a minute, spread evenly, so that no minute holds more wherever it begins."""

    per_minute: float
    ready_at: float = -math.inf

    def spend(self, now: float, amount: float) -> None:
        self.ready_at = max(self.ready_at, now) + amount * 60 / self.per_minute

    def correct(self, amount: float) -> None:
        """A request cost `amount` more than was spent on it."""
        self.ready_at += amount * 60 / self.per_minute


class Quota(Struct):
    """One of the vendor's limits, counted down from the latest reply that stated it.

    Vendors do not say whether it refills bit by bit or all at its reset. It is taken to trickle until a
    refusal shows otherwise.
    """

    trickles: bool = True
    _cost: float = 0
    """Of an average request."""
    _number: int = 0
    _at: float = 0
    _left: float = math.inf
    _limit: float = math.inf
    _reset: float = 0

    def update(self, said: Allowance, usage: Usage, number: int, sent_at: float, now: float) -> None:
        costs = {"requests": 1, "input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
        cost = costs.get(said.unit, usage.total_tokens)
        self._cost = 0.9 * self._cost + 0.1 * cost if self._cost else cost
        if number > self._number and said.remaining is not None and said.remaining >= 0:
            self._number, self._at = number, sent_at if self.trickles else now
            self._left, self._limit = said.remaining, said.limit or math.inf
            self._reset = 60 if said.reset is None else max(0, said.reset)

    def ready_at(self, sends: int) -> float:
        """When there is room for one more, given that `sends` requests have been made in all."""
        lacking = (sends - self._number + 1) * self._cost - self._left
        if lacking <= 0:
            return -math.inf
        refill = self._limit - self._left
        if self.trickles and 0 < refill < math.inf:
            return self._at + self._reset * lacking / refill
        return self._at + self._reset * (1 if lacking <= refill else 1 + lacking // self._limit)

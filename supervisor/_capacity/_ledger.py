"""What a fleet has done and spent."""

import collections
from collections.abc import Hashable, Mapping

from msgspec import Struct, field

from ...agents import ConfigError, Usage
from ...agents._core import NO_USAGE
from .._policy import Budget, for_model
from .._record import Result

_WINDOW = 10


class Ledger(Struct):
    """The running totals behind `Statistics` and the `Budget`. Pure: it is handed the time."""

    budget: Budget
    began: float
    steps: int = 0
    usage: Usage = NO_USAGE
    cost: float = 0
    retries: int = 0
    restarts: int = 0
    ended: collections.Counter[str] = field(default_factory=collections.Counter[str])
    _marks: collections.deque[tuple[float, int, int]] = field(
        default_factory=lambda: collections.deque[tuple[float, int, int]](maxlen=_WINDOW + 1)
    )

    @property
    def has_cap(self) -> bool:
        return self.budget.tokens is not None or self.budget.cost is not None

    @property
    def is_spent(self) -> bool:
        tokens, cost = self.budget.tokens, self.budget.cost
        return (tokens is not None and self.usage.total_tokens >= tokens) or (
            cost is not None and self.cost >= cost
        )

    def is_spent_for(self, group: Hashable) -> bool:
        return self.is_spent

    def check_priced(self, model: str) -> None:
        prices: Mapping[str, object] = self.budget.prices
        if self.budget.cost is not None and for_model(prices, model) is None:
            raise ConfigError(
                f"the budget has no price for {model}; add prices={{{model!r}: (input, output)}}"
            )

    def count_step(self, now: float, model: str, usage: Usage) -> None:
        if not self._marks or now >= self._marks[-1][0] + 1:
            self._marks.append((now, self.steps, self.usage.total_tokens))
        self.steps += 1
        self.usage += usage
        if self.budget.prices and (price := for_model(self.budget.prices, model)):
            self.cost += price.cost(usage)

    def count_end(self, result: Result) -> None:
        self.ended["suspended" if result.reason == "suspended" else result.status] += 1

    def rates(self, now: float) -> tuple[float, float]:
        """Steps and tokens a second."""
        span = max(1, min(_WINDOW, now - self.began))
        for at, steps, tokens in self._marks:
            if at >= now - _WINDOW:
                return (self.steps - steps) / span, (self.usage.total_tokens - tokens) / span
        return 0, 0

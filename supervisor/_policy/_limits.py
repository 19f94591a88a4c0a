"""The limits that users set: on a run, on the fleet's spending, and on a model's rate."""

from collections.abc import Mapping
from typing import Any, Self

import attrs

from ...agents import ConfigError, Usage
from ...agents._base import number

_COUNT, _AMOUNT = number(whole=True), number()


@attrs.frozen(kw_only=True)
class Limits:
    """The guards on one run. `None` lifts a limit.

    A run's own `Limits` changes only the fields that it sets, and takes the rest from the supervisor's.
    """

    max_iterations: int | None = attrs.field(default=15, validator=_COUNT)
    """Model replies."""
    model_timeout: float | None = attrs.field(default=600, validator=_AMOUNT)
    """One attempt at a model call."""
    stall_timeout: float | None = attrs.field(default=300, validator=_AMOUNT)
    """Silence in a stream."""
    tool_timeout: float | None = attrs.field(default=120, validator=_AMOUNT)
    """One attempt at a call to a tool that sets no timeout of its own."""
    run_timeout: float | None = attrs.field(default=3600, validator=_AMOUNT)
    """The whole run, but for its waits in the queue, at the gate and for permission."""
    max_restarts: int = attrs.field(default=3, validator=number(whole=True, zero=True, optional=False))
    """Crashes in a row, with no progress between them."""
    max_total_tokens: int | None = attrs.field(default=None, validator=_COUNT)
    """Input and output tokens, those of subagents included."""
    max_repeats: int | None = attrs.field(default=None, validator=_COUNT)
    """After this many of one call with one result, the model is warned. The next one stops the run."""
    max_tool_output: int | None = attrs.field(default=1_000_000, validator=_COUNT)
    """Characters of one tool result. The middle of a longer one is cut."""
    max_depth: int | None = attrs.field(default=5, validator=_COUNT)
    """Levels of subagents."""
    max_children: int | None = attrs.field(default=100, validator=_COUNT)
    """Subagents at once, on all levels together."""
    _given: frozenset[str] | None = attrs.field(default=None, alias="_given", repr=False, eq=False)
    """The fields that were set. Only `attrs.evolve` passes this, along with every other field."""
    _named: frozenset[str] = attrs.field(init=False, repr=False, eq=False)

    def __new__(cls, **named: Any) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "_named", frozenset(named))
        return self

    def __attrs_post_init__(self) -> None:
        given = self._named
        if self._given is not None:
            fields = (field for field in attrs.fields(Limits) if field.eq)
            given = self._given | {it.name for it in fields if getattr(self, it.name) != it.default}
        object.__setattr__(self, "_given", given)


def fields_set(limits: Limits) -> dict[str, Any]:
    given = limits._given or ()  # pyright: ignore[reportPrivateUsage]
    return {name: getattr(limits, name) for name in sorted(given)}


def merged(base: Limits, over: Limits) -> Limits:
    return Limits(**fields_set(base) | fields_set(over))


@attrs.frozen
class Price:
    """Money for a million tokens. Cache reads and writes cost as much as input unless they are priced."""

    input: float = attrs.field(validator=number(zero=True, optional=False))
    output: float = attrs.field(validator=number(zero=True, optional=False))
    cached: float | None = attrs.field(default=None, validator=number(zero=True), kw_only=True)
    cache_write: float | None = attrs.field(default=None, validator=number(zero=True), kw_only=True)

    def cost(self, usage: Usage) -> float:
        fresh = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
        return (
            fresh * self.input
            + usage.cached_tokens * (self.input if self.cached is None else self.cached)
            + usage.cache_write_tokens * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6


def _prices(given: Mapping[str, Price | tuple[float, float]] | None) -> Mapping[str, Price]:
    try:
        return {name: p if isinstance(p, Price) else Price(*p) for name, p in (given or {}).items()}
    except (TypeError, AttributeError):
        raise ConfigError(
            "write prices as {model: (input, output)} or {model: Price(...)}, for a million tokens"
        ) from None


@attrs.frozen(kw_only=True)
class Budget:
    """A cap on all that one supervisor spends. Calls that are in flight when it is reached still finish."""

    tokens: int | None = attrs.field(default=None, validator=number(whole=True, zero=True))
    cost: float | None = attrs.field(default=None, validator=number(zero=True))
    prices: Mapping[str, Price] = attrs.field(default=None, converter=_prices, hash=False)
    """By model. A cap on `cost` needs a price for every model that is used."""

    def __attrs_post_init__(self) -> None:
        if self.cost is not None and not self.prices:
            raise ConfigError(
                "a Budget with a cost needs prices={model: (input, output)}, per million tokens"
            )


@attrs.frozen(kw_only=True)
class RateLimit:
    """A model's limits, for those who know theirs. The gate still learns any that are lower."""

    requests_per_minute: float | None = attrs.field(default=None, validator=_AMOUNT)
    tokens_per_minute: float | None = attrs.field(default=None, validator=_AMOUNT)
    max_concurrency: int | None = attrs.field(default=None, validator=_COUNT)


def for_model(table: Mapping[str, Any], name: str) -> Any:
    """A table's entry for a model: by its whole string, its name alone, its vendor, or `*`."""
    vendor, _, model = name.partition(":")
    return next((table[key] for key in (name, model, vendor, "*") if key in table), None)

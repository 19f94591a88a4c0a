"""Sessions whose last run has ended, counted by how and when it did."""

from collections.abc import Iterable

import attrs

from ._listing import SessionInfo

ENDED = ("completed", "failed", "limited", "cancelled")


@attrs.frozen(kw_only=True)
class Total:
    """The sessions that ended in one way, in one period."""

    start: float
    """That of the period, in seconds since 1970."""
    status: str
    reason: str | None
    count: int
    cost: float | None
    """That of those whose models have prices, or `None`. A subagent's cost counts with its parent."""


def totals_of(infos: Iterable[SessionInfo], since: float, every: float) -> list[Total]:
    """For a journal that has no index to ask."""
    groups: dict[tuple[float, str, str | None], list[SessionInfo]] = {}
    for info in infos:
        if info.status in ENDED and info.updated > since:
            start = since + (info.updated - since) // every * every
            groups.setdefault((start, info.status, info.reason), []).append(info)
    return [
        Total(start=start, status=status, reason=reason, count=len(group), cost=_cost_of(group))
        for (start, status, reason), group in groups.items()
    ]


def _cost_of(infos: Iterable[SessionInfo]) -> float | None:
    costs = [info.cost for info in infos if info.cost is not None and info.parent is None]
    return sum(costs) if costs else None

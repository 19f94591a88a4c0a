"""How long one call puts up with one model. Pure: it is handed the time and the gate's health."""

import math
from typing import NamedTuple

from msgspec import Struct

from ._retry import RetryPolicy

NEVER_REACHED = 3
"""Seconds of patience with an endpoint that has never accepted a connection."""


class Health(NamedTuple):
    down_since: float | None
    """Since when the endpoint has been down, or has refused everything."""
    unreachable: bool
    """Whether it has been tried, and has never accepted a connection."""


class Patience(Struct):
    policy: RetryPolicy
    attempt: int = 1
    since: float = math.inf
    """When the call first failed or had to wait."""
    refusals: int = 0
    _refused_since: float = math.inf

    def refused(self, now: float) -> None:
        self.refusals, self._refused_since = self.refusals + 1, min(self._refused_since, now)

    def runs_out(self, now: float, health: Health) -> float:
        """When the call gives up, unless someone has a success first. Its attempts are counted apart."""
        self.since, most = min(self.since, now), self.policy.max_outage
        if health.unreachable:
            return self.since + min(most, NEVER_REACHED)
        if self.refusals > self.policy.max_attempts:  # Again and again, though others may get through.
            return self._refused_since + most
        return math.inf if health.down_since is None else max(self.since, health.down_since) + most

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
    _overtaken: int = 0

    def refused(self, now: float, overtaken: int) -> None:
        """Another call's success renews its patience, until that has happened too often to be chance."""
        if not self.refusals or self._overtaken < overtaken <= self.policy.max_attempts:
            self._refused_since = now
        self.refusals, self._overtaken = self.refusals + 1, overtaken

    def runs_out(self, now: float, health: Health) -> float:
        """When the call gives up, unless someone has a success first. Its attempts are counted apart."""
        self.since, most = min(self.since, now), self.policy.max_outage
        if health.unreachable:
            return self.since + min(most, NEVER_REACHED)
        if self.refusals > self.policy.max_attempts:
            return self._refused_since + most
        return math.inf if health.down_since is None else max(self.since, health.down_since) + most

"""Whose fault a failure is: the endpoint's, or the call's. Pure: it is handed the time.

Requests are numbered as they are sent. A failure is held against a call only when a request that was sent
later has succeeded. Otherwise it is held against the endpoint, which is down once enough requests in a
row have failed. Then single probes go out, until one that was sent after the failures began succeeds.
"""

import math

from msgspec import Struct, field

_STREAK = 12  # The failures in a row, of at least `_SESSIONS` sessions, that make an outage.
_SESSIONS = 3
_REMEMBERED = 4096
_SHORTEST_GAP = 0.25
_LONGEST_GAP = 15
_STRIKES = 8
_ATTEMPTS = 10
_HALF_LIFE = 300  # Of the memory of a call that succeeded after many failures.


class Failures(Struct):
    """The failures of one kind that one call has had."""

    count: int = 0
    strikes: int = 0
    """How often a request that was sent after one of them has succeeded."""
    overtaken: int = 0
    """How often that happened before the call had so much as tried again."""
    latest: float = math.inf
    pending: float = math.inf
    """The number of the first since the last strike."""

    def add(self, number: int, last_success: int) -> None:
        self.count += 1
        self.overtaken += last_success > self.latest
        self.latest = number
        if last_success > self.pending:
            self.strikes += 1
            self.pending = number
        else:
            self.pending = min(self.pending, number)


class Health(Struct):
    down_since: float | None = None
    last_success: int = 0
    """The highest number of a request that has succeeded."""
    _failed: dict[int, str] = field(default_factory=dict[int, str])
    """The sessions whose failures are held against the endpoint, by the request's number."""
    _streak_start: int = 0
    _next_probe: float = 0
    _free_probes: int = 0
    _recovery: float = 0
    _recovered_at: float = 0
    """The most failures after which a call has lately succeeded, and when."""

    @property
    def ready_at(self) -> float:
        return -math.inf if self.down_since is None or self._free_probes else self._next_probe

    def send(self, now: float) -> None:
        if self.down_since is None:
            return
        if self._free_probes:
            self._free_probes -= 1
        else:
            gap = (now - self.down_since) / 8
            self._next_probe = now + min(max(gap, _SHORTEST_GAP), _LONGEST_GAP)

    def succeed(self, now: float, number: int, failures: int) -> None:
        self.last_success = max(self.last_success, number)
        if failures and failures > self._deepest_recovery(now):
            self._recovery = failures
            self._recovered_at = now
        self.answer(number)

    def answer(self, number: int) -> None:
        """The endpoint dealt with a request, if only to reject it."""
        if self.down_since is None:
            return
        if number > self._streak_start:
            self.down_since = None
            self._failed.clear()
        else:  # It proves nothing, but its session need not be held up by the failures of others.
            self._free_probes += 1

    def fail(self, now: float, number: int, session_id: str, failures: Failures) -> None:
        failures.add(number, self.last_success)
        if self.down_since is not None:
            return
        self._failed[number] = "" if failures.strikes else session_id
        if len(self._failed) > _REMEMBERED:
            del self._failed[next(iter(self._failed))]
        streak = self._streak_around(number)
        witnesses = [self._failed[each] for each in streak if self._failed[each]]
        if len(witnesses) >= _STREAK and len(set(witnesses)) >= _SESSIONS and self.last_success < streak[0]:
            self.down_since = now
            self._streak_start = streak[0]
            self._next_probe = now + _SHORTEST_GAP
            self._free_probes = 0

    def blames(self, now: float, failures: Failures, *, can_check: bool) -> bool:
        """Whether a call has failed too often for bad luck, going by the luck that others have had.

        Where the endpoint cannot be checked, there may be no later request to go by. Then one strike makes
        all of the call's failures count, so long as the endpoint is not down.
        """
        bad_luck = 2 * self._deepest_recovery(now)
        if failures.strikes >= _STRIKES + bad_luck:
            return True
        return not can_check and failures.strikes > 0 and failures.count >= _ATTEMPTS + bad_luck

    def is_in_doubt(self, now: float, failures: Failures) -> bool:
        """Whether failures have gone on for long, with no later request to tell whose fault they are."""
        is_long = failures.count >= _ATTEMPTS or (self.down_since is not None and now - self.down_since > 60)
        return is_long and self.last_success < failures.pending

    def _deepest_recovery(self, now: float) -> float:
        return self._recovery * 0.5 ** (max(0, now - self._recovered_at) / _HALF_LIFE)

    def _streak_around(self, number: int) -> range:
        first = last = number
        while first - 1 in self._failed and number - first < 4 * _STREAK:
            first -= 1
        while last + 1 in self._failed and last - number < 4 * _STREAK:
            last += 1
        return range(first, last + 1)

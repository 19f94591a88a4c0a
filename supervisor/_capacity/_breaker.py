"""Whether an endpoint is down, and when to try it again. Pure: it is handed the time.

It opens when enough requests in a row, in the order of sending, have failed for several sessions. A call
that kept failing while later requests succeeded is at fault itself, and is no evidence. While it is open,
single probes go out. A success closes it if it was sent after the failures began.
"""

import math

from msgspec import Struct, field

_STREAK, _SESSIONS = 12, 3
_FIRST_GAP, _LONGEST_GAP = 0.25, 4.0
_REMEMBERED = 4096


class Breaker(Struct):
    open_since: float | None = None
    ever_reached: bool = False
    """Whether the endpoint has ever accepted a connection."""
    _sends: int = 0
    _last_success: int = 0
    _streak_start: int = 0
    _failed: dict[int, str] = field(default_factory=dict[int, str])
    _gap: float = _FIRST_GAP
    _next_probe: float = 0
    _free_probes: int = 0

    def ready_at(self) -> float:
        return -math.inf if self.open_since is None or self._free_probes else self._next_probe

    def send(self, now: float, first_failure: int | None) -> int | None:
        """The request's number, or `None` if its failure would say nothing about the endpoint."""
        if self.open_since is not None:
            if self._free_probes:
                self._free_probes -= 1
            else:
                self._gap = min(2 * self._gap, _LONGEST_GAP)
                self._next_probe = now + self._gap
        elif first_failure is not None and self._last_success > first_failure:
            return None
        self._sends += 1
        return self._sends

    def succeed(self, number: int | None) -> None:
        self.ever_reached = True
        self._last_success = max(self._last_success, number or 0)
        if self.open_since is None:
            return
        if (number or 0) > self._streak_start:
            self.close()
        else:  # It proves nothing, but its session need not be held up by others' failures.
            self._free_probes += 1

    def fail(self, now: float, number: int | None, session_id: str) -> None:
        if number is None or self.open_since is not None:
            return
        failed = self._failed
        failed[number] = session_id
        if len(failed) > _REMEMBERED:
            del failed[next(iter(failed))]
        first = last = number
        while first - 1 in failed and number - first < 4 * _STREAK:
            first -= 1
        while last + 1 in failed and last - number < 4 * _STREAK:
            last += 1
        sessions = {failed[each] for each in range(first, last + 1)}
        if last - first + 1 >= _STREAK and len(sessions) >= _SESSIONS and self._last_success < first:
            self.open_since, self._streak_start = now, first
            self._gap, self._next_probe, self._free_probes = _FIRST_GAP, now + _FIRST_GAP, 0

    def close(self) -> None:
        self.open_since = None
        self._failed.clear()

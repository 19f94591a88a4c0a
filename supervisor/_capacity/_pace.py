"""Limits that nobody states, learnt from 429s alone. Pure: they are handed the time.

Whenever an endpoint refuses a request, it has nothing left. So what it accepted between one refusal and
the next is exactly what it allows in that time. `Pace` sends just below that rate, and then faster and
faster until the next refusal measures it again. Refusals come back at once and successes much later, so
only refusals are counted, and every other request is taken as accepted.
"""

import math

from msgspec import Struct, field

_RECENT = 40  # The requests before a refusal by which it is judged to be stray or not.
_STRAY = 0.3  # The share of those that may be refused before pacing begins.
_NOISY = 0.6  # The same, once refusals have been found to come at any rate.
_MARGIN = 0.97
_ACCELERATION = 0.0004  # In doublings of the rate for each request, for each request.
_SLOWEST = 1 / 4
_FEW = 10
_LONGEST_SPAN = 600
_CALM = 25  # So many accepted between two refusals show that the rate was about right.


class Pace(Struct):
    rate: float = math.inf
    """Requests a second."""
    ready_at: float = -math.inf
    _base: float = 0.5
    """The rate as it was last measured, before it grew."""
    _growth: float = 0
    _tolerated: float = _STRAY
    _refused: set[int] = field(default_factory=set[int])
    """The numbers of the latest requests that were refused."""
    _is_paused: bool = False
    """Whether it waits for the refusals that are on their way, before it measures."""
    _since: float = -math.inf
    _began_empty: bool = False
    _first: int = 0
    _sent: int = 0
    _accepted: int = 0
    """These five are of the span that is being measured."""
    _peak: float = 0
    _falls: int = 0
    _balance: int = 0
    """The rate measured when it was last calm, the lower ones since, and their accepted less refused."""

    def send(self, now: float, number: int) -> None:
        if self._is_paused:
            self._measure()
            self._begin_span(now, number)
        elif self.rate == math.inf:
            if now - self._since > 2:
                self._begin_span(now, number)
        elif now - self.ready_at > 2:  # Nobody wanted to go, so the span would say too little.
            self._begin_span(now, number)
        self._sent += 1
        self._accepted += 1
        if self.rate == math.inf:
            return
        interval = 1 / self.rate
        is_binding = now - self.ready_at < interval + 0.02
        if is_binding and self._sent > 1:
            self._growth += _ACCELERATION
            self.rate *= 2 ** min(self._growth, interval, 1)  # It at most doubles in a second.
        self.ready_at = max(self.ready_at, now - 0.02) + interval

    def discount(self, number: int) -> None:
        """A request was not accepted, for a reason that says nothing of the rate."""
        if number >= self._first:
            self._accepted -= 1

    def hurry(self) -> None:
        """Another limit has been found to explain the refusals."""
        self._growth = 1

    def refuse(self, now: float, number: int, sent_at: float, wait: float) -> bool:
        """Returns whether the refusal is heeded, and so whether a stated `wait` is for everyone."""
        self.discount(number)
        if self._is_stray(number, wait):
            return False
        if wait or number >= self._first:
            self._is_paused = True
            self._tolerated = 0
            round_trip = min(now - sent_at, 0.5)
            breath = (0.5 if self._accepted > 0 else 1) / self._base
            self.ready_at = now + (wait or max(2 * round_trip, breath))
        return True

    def _is_stray(self, number: int, wait: float) -> bool:
        if len(self._refused) > 100 * _RECENT:
            self._refused.clear()
        self._refused.add(number)
        if not self._tolerated or (wait and {number - 1, number - 2} <= self._refused):
            return False
        recent = range(max(1, number - _RECENT + 1), number + 1)
        return len(self._refused.intersection(recent)) <= max(4, self._tolerated * len(recent))

    def _begin_span(self, now: float, number: int) -> None:
        self._began_empty = self._is_paused
        self._is_paused = False
        self._since = now
        self._first = number
        self._sent = 0
        self._accepted = 0

    def _measure(self) -> None:
        """Set the rate from the span that a refusal has ended."""
        seconds = self.ready_at - self._since
        if self.rate == math.inf:  # A first burst says little, so the limit is sought at full speed.
            self.rate = max(self._accepted, 1) / max(seconds, 1)
            self._peak = self.rate
            self._growth = 1
        elif self._accepted <= 0 or seconds > _LONGEST_SPAN:  # Nor does a shut door say how wide it opens.
            self.rate /= 2
            self._growth = 1
            self._balance -= self._sent
        else:
            measured = _MARGIN * self._accepted / seconds
            is_rough = not self._began_empty or (self._accepted < _FEW and measured < self._base / 2)
            self.rate = measured
            self._growth = 1 if is_rough else 0
            self._watch_for_noise()
        self.rate = self._base = max(self.rate, _SLOWEST)

    def _watch_for_noise(self) -> None:
        """Under a real limit, the rate that was measured ends the refusals. Noise goes on at any rate."""
        if self.rate >= self._peak or self._accepted >= _CALM * (self._sent - self._accepted):
            self._peak = self.rate
            self._falls = 0
            self._balance = 0
            return
        self._falls += 1
        self._balance += 2 * self._accepted - self._sent
        is_mostly_accepted = self.rate < self._peak / 3 and self._balance > 0
        has_collapsed = self.rate < self._peak / 100
        if self._falls >= 4 and (is_mostly_accepted or has_collapsed):
            self.rate = self._peak
            self._peak /= 3  # If the limit is real after all, such trials die out.
            self._growth = 1
            self._falls = 0
            self._tolerated = _NOISY


class Ceiling(Struct):
    """A limit on calls at once. Under one, every refusal meets the same number of calls in flight."""

    limit: float = math.inf
    _met: int = 0
    _agreed: int = 0
    _successes: int = 0
    """Since the last refusal."""

    def succeed(self) -> None:
        self._successes += 1
        calm = 4 << min(self._agreed, 3)
        if self.limit < math.inf and self._successes >= calm:
            self.limit = self._met + 1 + (self._successes - calm) // 4

    def explains(self, met: int) -> bool:
        """Take in a refusal that met so many calls. Returns whether their number was the reason."""
        is_news = self._successes > 0  # Two refusals with nothing finished between them are bound to agree.
        self._successes = 0
        leeway = 1 + self._met // 32  # Some replies are on their way.
        if not 0 < self._met <= met <= self._met + leeway:
            self._agreed = 0
            self._met = met
        elif is_news:
            self._agreed += 1
        is_found = self._agreed >= 2
        self.limit = self._met if is_found else math.inf
        return is_found and is_news

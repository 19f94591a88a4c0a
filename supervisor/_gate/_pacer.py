"""The rate and the concurrency that an endpoint allows, learnt from its 429s. Pure: it is handed the time.

A refusal comes back at once and a success much later, so evidence is judged in the order of sending, and
a request counts as accepted until it is refused.

- It starts unpaced, and begins to pace when refusals are clearly more than stray ones would be.
- The endpoint has nothing left at a refusal. So what it accepted between two refusals, over the time
  between them, is its rate, whatever its latency. Each is timed at its Retry-After, which for a fixed
  window is the window's end.
- While nothing is refused the rate grows, at first gently.
- A refusal also caps the calls in flight at the number that it met. If that was not the cause, the cap
  is soon outgrown.
- Refusals in a row hold everyone until Retry-After has passed. Then one request tries.
- If cutting the rate does not make refusals rarer, they are noise: the cuts are undone.
"""

import collections
import math
from typing import NamedTuple

import attrs

_WINDOW = 40  # The latest sends, by which an unpaced endpoint is judged.
_STRAY = 0.15  # The share of them that may be refused without starting to pace.
_TOLERATED = 0.03  # The same for cutting the rate, once paced.
_STREAK = 4
_FORGET = 120  # Seconds without a refusal or a paced send, after which pacing ends.
_GROWTH = ((6, 0.03), (9, 0.10), (13, 0.25), (math.inf, 1.0))  # Up to so many calm beats, so much a beat.


class Sent(NamedTuple):
    number: int
    at: float
    ahead: int
    """The calls that were in flight."""
    refusals: int
    """Those that had come back, in all."""


class _Mark(NamedTuple):
    number: int
    reopens: float
    refusals: int


def _clearly_above(share: float, refused: int, sent: int) -> bool:
    return refused > share * sent + 2 * math.sqrt(share * (1 - share) * sent) + 0.5


@attrs.define
class Pacer:
    rate: float | None = None
    """Requests a second, or `None` while unpaced."""
    cap: float = math.inf
    refusing_since: float | None = None
    """The first refusal since the last success."""
    _sends: int = 0
    _refusals: int = 0
    _refused: collections.deque[int] = attrs.Factory(lambda: collections.deque[int](maxlen=_WINDOW))
    _met: collections.deque[int] = attrs.Factory(lambda: collections.deque[int](maxlen=3))
    _times: collections.deque[float] = attrs.Factory(lambda: collections.deque[float](maxlen=_WINDOW))
    _next: float = -math.inf
    _hold: float = -math.inf
    _holds: int = 0
    _mark: _Mark | None = None
    _cut_at: int = 0
    _calm: float = 0
    _successes: int = 0
    _active: float = 0
    _noise: float = 0
    _cuts: list[tuple[float, float]] = attrs.Factory(list[tuple[float, float]])

    def ready_at(self, in_flight: int) -> float:
        return math.inf if in_flight >= self.cap else max(self._next, self._hold)

    def send(self, now: float, in_flight: int) -> Sent:
        self._sends += 1
        self._times.append(now)
        if self.rate is not None:
            self._pace(now, self.rate)
        return Sent(self._sends, now, in_flight, self._refusals)

    def withdraw(self, sent: Sent) -> None:
        """The request was not made after all, so its turn passes to the next."""
        self._next = min(self._next, sent.at)

    def succeed(self) -> None:
        self.refusing_since = None
        self._successes += 1
        if self.cap < math.inf and self._successes % 25 == 0:
            self.cap = self.cap + 2 ** (self._successes // 25 - 1) if self._successes < 300 else math.inf

    def refuse(self, now: float, sent: Sent, retry_after: float | None) -> None:
        if self.refusing_since is None:
            self.refusing_since = now
        met = sent.ahead - (self._refusals - sent.refusals)
        self._refusals += 1
        self._refused.append(sent.number)
        self._active = now
        if self.rate is None:
            recent = sum(abs(number - sent.number) < _WINDOW for number in self._refused)
            share = max(_STRAY, self._noise)
            if recent >= _STREAK and _clearly_above(share, recent, min(_WINDOW, sent.number)):
                self._start(now, sent, retry_after or 1, met, recent)
            return
        if not self._noise:
            self._met.append(met)
            self.cap, self._successes = max(1, *self._met), 0
        if sent.number > self._cut_at:
            self._judge(now, sent, retry_after, self.rate)

    def _start(self, now: float, sent: Sent, wait: float, met: int, recent: int) -> None:
        """The first guess: what is in flight went through in one wait, or the recent sends that did."""
        lately = (len(self._times) - recent) / (now + wait - self._times[0])
        self.rate = max(met / wait, lately, 1 / wait)
        self._calm = _GROWTH[1][0] if met > 0 or lately > 0 else _GROWTH[2][0]
        self._hold, self._holds, self._cut_at, self._mark = now + wait, 1, self._sends, None

    def _pace(self, now: float, rate: float) -> None:
        if now - self._active > _FORGET and now - self._next > _FORGET:
            self.rate, self.cap, self._mark = None, math.inf, None
            return
        if now - self._next < 1 / rate + 0.1:  # The rate is in use, so it is worth raising.
            growth = next(growth for beats, growth in _GROWTH if self._calm < beats)
            beats = min(1 / rate, 0.1 if growth < 0.25 else 0.5)  # A beat is a second, and several sends.
            self._calm += beats
            self.rate = min(rate * (1 + growth * beats), 1e6)
        self._next = max(self._next, now - min(0.05, 10 / rate) * (rate > 20)) + 1 / rate

    def _judge(self, now: float, sent: Sent, retry_after: float | None, rate: float) -> None:
        mark, here = self._mark, _Mark(sent.number, sent.at + (retry_after or 0), self._refusals)
        streak = all(sent.number - back in self._refused for back in range(1, _STREAK))
        if streak and not self._noise:
            again = sent.number == self._cut_at + 1 and self._holds
            self._holds = self._holds + 1 if again else 1
            self._hold = now + (retry_after or min(8, 2 ** (self._holds - 2)))
            self._cut_at = self._sends
            if again:
                return
        if mark is None:
            self._mark = here
            return
        sends, refused = sent.number - mark.number, self._refusals - mark.refusals
        span = here.reopens - mark.reopens
        if sends <= refused or span < 0.25:
            return
        if _clearly_above(max(_TOLERATED, self._noise), refused, sends):
            if refused >= 3 or rate < 10:
                self._cut(rate, (sends - refused) / span, refused / sends)
        elif sends >= 20:
            self._mark = here

    def _cut(self, rate: float, accepted: float, share: float) -> None:
        self._cuts = [*self._cuts[-3:], (rate, share)] if self._calm < 3 else [(rate, share)]
        self.rate, self._calm, self._cut_at, self._mark = 0.97 * min(rate, accepted), 0, self._sends, None
        first_rate, first_share = self._cuts[0]
        if len(self._cuts) == 4 and self.rate < first_rate / 2 and first_share / 2 < share < 0.6:
            self._noise = sum(share for _, share in self._cuts) / 4
            self.rate, self.cap, self._calm, self._cuts = first_rate, math.inf, _GROWTH[1][0], []

"""The rate that an endpoint allows, learnt from its 429s. Pure: it is handed the time.

A refusal comes back at once and a success much later, so only refusals are counted, each against the
requests that were sent around it. That holds whatever the latency.

- It starts unpaced, and begins to pace when refusals are clearly more than stray ones would be.
- Then it searches for the limit in rounds of sends. A calm round raises the rate, and one with too many
  refusals cuts it. Steps start small, and grow while they go the same way.
- Many refusals in a row mean that nothing is accepted for now, as at the end of a fixed window. Everyone
  is held until Retry-After, or for a time that doubles. That says little of the rate to come, so once one is
  accepted again, the rate doubles with each calm round.
- If cut after cut does not end the refusals, they may be noise, and a much higher rate is tried. Under a
  real limit their share jumps, which ends the trial at once.
"""

import collections
import math

from msgspec import Struct, field

_RECENT = 40  # The latest sends, by which an unpaced endpoint is judged.
_STRAY = 0.15  # The share of them that may be refused without starting to pace.
_TOLERATED = 0.03  # The same for cutting the rate, once paced.
_RAISES = (0.01, 0.015, 0.02, 0.02, 0.03, 0.03, 0.05, 0.05, 0.1, 0.1, 0.15, 0.15, 0.2, 0.3, 0.5, 1.0)
_CUTS = (0.06, 0.1, 0.2, 0.35, 0.5)  # Both are shares of the rate, by how many went the same way before.
_SLOWEST = 0.1  # Requests a second, below which no cut goes.
_SLOW = 2  # Below this rate, a refusal is back before the next request is sent.
STUCK = 3  # Refusals in a row.
_FORGET = 120  # Seconds of disuse after which pacing ends.


def _most(share: float, sent: float, sigmas: float = 2) -> float:
    """How many of `sent` requests chance could refuse, if it refuses this share."""
    return share * sent + sigmas * math.sqrt(share * (1 - share) * sent)


class _Count(Struct):
    """The requests since some moment."""

    since: float = -math.inf
    sent: int = 0
    refused: int = 0

    @property
    def share(self) -> float:
        return self.refused / max(self.sent, self.refused, 1)

    def accepted_rate(self, now: float) -> float:
        return max(self.sent - self.refused, 1) / max(now - self.since, 0.001)


class Pacer(Struct):
    rate: float | None = None
    """Requests a second, or `None` while unpaced."""
    ready_at: float = -math.inf
    _refused: collections.deque[int] = field(default_factory=lambda: collections.deque[int](maxlen=_RECENT))
    _sends: int = 0
    _old_news: int = 0
    """Requests up to this number were sent before the last cut."""
    _window: _Count = field(default_factory=_Count)
    """Since the endpoint last reopened, or while unpaced, over the last second or two."""
    _window_ends: bool = False
    _minute: _Count = field(default_factory=_Count)
    """While unpaced, over the last minute or less, since a small fleet takes a while to fill a window."""
    _streak: _Count = field(default_factory=_Count)
    """Of refusals in a row, up to the last."""
    _last_refused: int = 0
    _round: _Count = field(default_factory=_Count)
    _descent: _Count = field(default_factory=_Count)
    """Since the latest cuts began."""
    _top: float = 0
    """The rate from which the latest cuts began."""
    _raises: int = 0
    _cuts: int = 0
    _holds: int = 0
    _noise: float = 0
    """During a trial, the share of refusals that is borne."""

    def send(self, now: float, number: int) -> None:
        self._sends, idle = number, now - self.ready_at
        if self._window_ends:
            self._start_over(now)
        elif idle > _FORGET:
            self.rate = None
        if self.rate is None:
            if now - self._window.since > 2:
                self._window = _Count(now)
            if now - self._minute.since > 60:
                self._minute = _Count(now)
            self._window.sent += 1
            self._minute.sent += 1
            return
        if number == self._last_refused + 2 and self._streak.refused >= STUCK and self.rate < _SLOW:
            self.rate = min(self.rate, max(2 * self._streak.accepted_rate(now), _SLOWEST))
            self._raises, self._round = len(_RAISES), _Count(now)
        if self._round.sent >= self._round_size(self.rate):
            self._raise(now, self.rate)
        if not self._round.sent:
            self._round.since = now
        for count in (self._window, self._round, self._descent):
            count.sent += 1
        catch_up = 0.05 if self.rate > 20 else 0  # For a timer that fires late.
        self.ready_at = max(self.ready_at, now - catch_up) + 1 / self.rate

    def refuse(self, now: float, number: int, retry_after: float | None) -> None:
        self._refused.append(number)
        if number != self._last_refused + 1 or not self._last_refused:
            self._streak = _Count(now)
        self._last_refused = number
        self._streak.refused += 1
        self._window.refused += 1
        self._minute.refused += self.rate is None
        if number <= self._old_news:
            return
        if self.rate is None:
            recent = sum(abs(each - number) < _RECENT for each in self._refused)
            if recent > max(3, _most(_STRAY, min(_RECENT, number), sigmas=3)):
                self._end_window(now + (retry_after or 1))
            return
        self._round.refused += 1
        self._descent.refused += 1
        if retry_after and retry_after > 2 and self._in_a_row(number, STUCK):
            self._end_window(now + retry_after)
        elif not self._noise and self._in_a_row(number, 8):
            self._hold(now, retry_after, self.rate)
        elif self._round.refused > self._bearable(self.rate):
            self._cut(now, self.rate)

    def _in_a_row(self, number: int, count: int) -> bool:
        return all(number - back in self._refused for back in range(1, count))

    def _round_size(self, rate: float) -> float:
        return 30 if self._noise else max(rate / 2, 10 * min(rate, 1) if self._raises < len(_RAISES) else 1)

    def _bearable(self, rate: float) -> float:
        size = self._round_size(rate)
        return _most(self._noise, size, sigmas=2.5) if self._noise else _most(_TOLERATED, max(size, 10))

    def _end_window(self, reopens: float) -> None:
        self.ready_at, self._old_news, self._window_ends = reopens, self._sends, True

    def _start_over(self, now: float) -> None:
        """By now every refusal has come back, so what the last window accepted is known."""
        if self._window.share < 1 or self.rate is None:
            counts = [self._window] if self.rate else [self._window, self._minute]
            self.rate = max(_SLOWEST, *(count.accepted_rate(self.ready_at) for count in counts))
        self._round = _Count()
        self._raises = 0 if self._window.share < 1 else len(_RAISES)
        self._window, self._window_ends = _Count(now), False
        self._noise = self._top = self._cuts = 0
        self._refused.clear()

    def _raise(self, now: float, rate: float) -> None:
        share = self._round.share
        is_calm = self._noise or share <= 2 * _TOLERATED
        in_use = self._round.sent >= 0.5 * rate * (now - self._round.since)
        self._round, self._holds, self._cuts = _Count(), 0, max(0, self._cuts - 1)
        if not is_calm:
            self.rate, self._raises = max(rate * (1 - max(0.02, share / 5)), _SLOWEST), min(self._raises, 4)
        elif in_use:
            self.rate = min(rate * (1 + _RAISES[min(self._raises, len(_RAISES) - 1)]), 1e6)
            self._raises += 1
        if self._raises > 4:
            self._top = 0

    def _cut(self, now: float, rate: float) -> None:
        descent = self._descent
        step = min(_CUTS[min(self._cuts, len(_CUTS) - 1)], max(self._round.share, _CUTS[0]))
        if self._noise:
            step, self._noise, self._top = min(self._round.share, 0.75), 0, 0
        elif rate > self._top:
            self._top, self._descent = rate, _Count(now)
        elif descent.sent >= 20 and descent.share < 0.6 and rate < 0.8 * descent.accepted_rate(now):
            self._noise, self._raises, self._cuts = min(descent.share, 0.45), len(_RAISES), 0
            return self._change(rate * 2.5)
        self._cuts, self._raises, self._holds = self._cuts + 1, 0, 0
        return self._change(rate * (1 - step))

    def _hold(self, now: float, retry_after: float | None, rate: float) -> None:
        self.ready_at = now + min(retry_after or 8, 0.25 * 2 ** min(self._holds, 5))
        self._change(rate if self._holds and rate < 20 else max(rate, self._top) / 2)
        self._holds, self._top, self._cuts = self._holds + 1, 0, 0
        self._raises = 0 if self._holds == 1 else len(_RAISES) - (2 if rate > 5 else 0)

    def _change(self, rate: float) -> None:
        self.rate, self._old_news, self._round = max(rate, _SLOWEST), self._sends, _Count()

"""A limit on calls at once for a server that never refuses, but queues. Pure: it is handed the time.

In a queue, the wait is the calls in flight over the rate at which they finish. So the limit is that rate
times the wait that is wanted: a third of the timeout. The server still always has work in hand.

A slow call is not always a sign of a queue. It is not if the model has never been much quicker, nor if
calls that were sent long after it have overtaken it.
"""

import math

from msgspec import Struct

_FEWEST = 4


class Crowding(Struct):
    limit: float = math.inf
    replies: int = 0
    _quickest: float = math.inf
    _latest_answered: float = -math.inf
    """When the latest request that has had its reply was sent."""
    _throughput: float = 0
    """The most replies a second that a slow call has seen go by."""

    def succeed(self, now: float, sent_at: float, replies_before: int, timeout: float) -> None:
        self.replies += 1
        self._quickest = min(self._quickest, now - sent_at)
        if now - sent_at > timeout / 3:
            self._judge(now, sent_at, replies_before, timeout)
        elif now - sent_at < timeout / 6:
            self.limit += 1
        self._latest_answered = max(self._latest_answered, sent_at)

    def time_out(self, now: float, sent_at: float, replies_before: int, timeout: float) -> None:
        self._throughput = 0  # What the server once managed is no guide now.
        self._judge(now, sent_at, replies_before, timeout)

    def _judge(self, now: float, sent_at: float, replies_before: int, timeout: float) -> None:
        latency = now - sent_at
        if latency < 3 * self._quickest or self._latest_answered > sent_at + latency / 2:
            return
        self._throughput = max(self._throughput, (self.replies - replies_before) / latency)
        self.limit = max(self._throughput * timeout / 3, _FEWEST)

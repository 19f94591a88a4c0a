"""How many calls an endpoint takes at once, learnt from its 429s. Pure.

Under such a limit every refusal meets the same number of calls in flight; under a rate limit that is
chance. So the more refusals agree, the longer the ceiling stays at their number before it is raised to see.
"""

import math

from msgspec import Struct


class Ceiling(Struct):
    limit: float = math.inf
    _met: int = 0
    _agreed: int = 0
    _successes: int = 0

    def succeed(self) -> None:
        self._successes += 1
        if self.limit < math.inf:
            since_raise = self._successes - 2**self._agreed
            if since_raise > 4:  # A real limit would have refused by now.
                self.limit, self._agreed = math.inf, 0
            elif since_raise >= 0:
                self.limit = self._met + 1

    def refuse(self, met: int) -> bool:
        """Whether a raise of the ceiling explains the refusal, so that it says nothing of the rate."""
        was_raised, is_news = self.limit > self._met, self._successes > 0
        self._successes = 0
        if not 0 < self._met <= met <= self._met + 1 + self._met // 64:  # Some replies are on their way.
            self.limit, self._met, self._agreed = math.inf, met, 0
        elif is_news:  # Two refusals with nothing finished between them are bound to agree.
            self._agreed = min(self._agreed + 1, 5)
            self.limit = self._met if self._agreed >= 3 else math.inf
        return was_raised and is_news and self._agreed >= 3

"""Whether an endpoint that is up says no to every call, or only to some. Pure: it is handed the time."""

from msgspec import Struct, field

from ...agents import ProviderError
from ._health import Failures
from ._queue import Rank

IN_A_ROW = 3
"""After so many with no success between, denials are taken to be for everyone."""


class Refusals(Struct):
    """The 429s since the last success."""

    _times: list[float] = field(default_factory=list[float])
    _last_refused: Rank | None = None

    @property
    def since(self) -> float | None:
        """Since when everyone has been refused."""
        return self._times[0] if len(self._times) >= IN_A_ROW else None

    def add(self, now: float, rank: Rank, own: Failures, *, is_alone: bool) -> bool:
        """Returns whether it tells of the endpoint. It does not if this call is refused while others pass."""
        is_repeated = own.count > 1 and rank == self._last_refused
        self._last_refused = rank
        is_evidence = own.strikes < 2 and (is_alone or not is_repeated)
        if is_evidence and len(self._times) < IN_A_ROW:
            self._times.append(now)
        return is_evidence

    def clear(self) -> None:
        self._times.clear()


class Bar(Struct):
    """The requests since the last success that no retry could save, by their numbers."""

    is_set: bool = False
    """Whether the key, the account or the model's name seems bad. Calls then go one at a time."""
    _numbers: list[int] = field(default_factory=list[int])

    def add(self, number: int) -> None:
        self._numbers.append(number)
        self.is_set = len(self._numbers) >= IN_A_ROW

    def succeed(self, number: int) -> None:
        if self._numbers and number > self._numbers[0]:
            self._numbers.clear()
            self.is_set = False


def is_hopeless(error: ProviderError) -> bool:
    """Whether it would strike any call: a bad key, a spent account, or a model that does not exist."""
    return error.kind in ("auth", "quota") or error.status == 404

"""How many tokens a call is likely to use, before it is made. Pure."""

from typing import NamedTuple

from msgspec import Struct

from ...agents import Usage

_CHARACTERS_PER_TOKEN = 3.5  # A little on the safe side for English, until replies have told the truth.
_MEMORY = 0.95  # The weight that earlier replies keep at each new one.


class Size(NamedTuple):
    """A call's tokens: likely ones before its reply, and real ones after."""

    input: float = 0
    cached: float = 0
    """The part of `input` that is read from the vendor's cache."""
    output: float = 0
    max_output: float = 0


class Forecast(Struct):
    """What one model's replies have taught about the size of its calls."""

    _replies: int = 0
    _weight: float = 0
    _characters: float = 0
    _input: float = 0
    _cached: float = 0
    _output: float = 0

    @property
    def has_learnt(self) -> bool:
        return self._input > 0

    def learn(self, characters: int, usage: Usage) -> None:
        """A request of so many characters came to `usage`."""
        self._replies += 1
        self._weight = self._weight * _MEMORY + 1
        self._characters = self._characters * _MEMORY + characters
        self._input = self._input * _MEMORY + usage.input_tokens
        self._cached = self._cached * _MEMORY + usage.cached_tokens
        self._output = self._output * _MEMORY + usage.output_tokens

    def likely(self, characters: int, max_output: int, in_flight: int) -> Size:
        """Short replies come first, so each call that is still `in_flight` is taken to be a longest one."""
        if not self.has_learnt:
            return Size(characters / _CHARACTERS_PER_TOKEN, 0, max_output, max_output)
        share = characters / self._characters
        usual = min(self._output / self._weight, max_output)
        doubt = in_flight / (in_flight + self._replies)
        output = usual + (max_output - usual) * doubt**2
        return Size(self._input * share, self._cached * share, output, max_output)

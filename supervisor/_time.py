"""The time of day, for what must outlive a process: deadlines, and the times of entries."""

import contextlib
import datetime
import math
import time
from collections.abc import Callable

import trio

from ..agents import ConfigError

_LONGEST_SLEEP = 60

_offset = trio.lowlevel.RunVar[float | None]("creche.wall_offset", None)


def wall_clock() -> Callable[[], float]:
    """`wall_time` for the Trio run that calls this, at less cost for each reading."""
    return wall_time if hasattr(trio.lowlevel.current_clock(), "jump") else time.time


def wall_time() -> float:
    """Seconds since 1970. Under a test's virtual clock they follow that, so a day's wait takes no time."""
    clock = trio.lowlevel.current_clock()
    if not hasattr(clock, "jump"):
        return time.time()
    offset = _offset.get()
    if offset is None:
        offset = round(time.time() - clock.current_time())  # Whole, so that it adds no rounding error.
        _offset.set(offset)
    return offset + clock.current_time()


def time_zone(name: str) -> datetime.tzinfo:
    """Raises `ConfigError` unless it is a name such as `Europe/Paris`."""
    import zoneinfo

    try:
        return datetime.UTC if name == "UTC" else zoneinfo.ZoneInfo(name)
    except (LookupError, ValueError, TypeError, OSError):
        import difflib

        known = zoneinfo.available_timezones()
        close = difflib.get_close_matches(str(name), known, n=1)
        remedy = f"did you mean {close[0]!r}?" if close else "write one such as 'Europe/Paris'"
        if not known:
            remedy = "this machine has no list of them, so pip install tzdata"
        raise ConfigError(f"there is no time zone {name!r}; {remedy}") from None


async def sleep_until(when: float) -> None:
    """Sleep toward a time of day. It may return early, since that clock can be set or the machine sleep."""
    await trio.sleep(_seconds_toward(when))


def _seconds_toward(when: float) -> float:
    seconds = max(0, when - wall_time())
    is_virtual = hasattr(trio.lowlevel.current_clock(), "jump")
    # A time of day is a large float, so a virtual clock could stop just short of it for ever.
    return max(seconds, 1e-6 if seconds else 0) if is_virtual else min(seconds, _LONGEST_SLEEP)


class Alarm:
    """Sleep until a time of day, or until rung. A ring is remembered until `reset`, so none is missed."""

    def __init__(self) -> None:
        self._rung = trio.Event()

    @property
    def has_rung(self) -> bool:
        return self._rung.is_set()

    def ring(self) -> None:
        self._rung.set()

    def reset(self) -> None:
        if self.has_rung:
            self._rung = trio.Event()

    async def sleep_until(self, when: float) -> None:
        """It may return early, since the time of day can be set or the machine sleep."""
        with contextlib.nullcontext() if when == math.inf else trio.move_on_after(_seconds_toward(when)):
            await self._rung.wait()

"""The time of day, for what must outlive a process: deadlines, and the times of entries."""

import time
from collections.abc import Callable

import trio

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


async def sleep_until(when: float) -> None:
    """Sleep toward a time of day. It may return early, since that clock can be set or the machine sleep."""
    seconds = max(0, when - wall_time())
    is_virtual = hasattr(trio.lowlevel.current_clock(), "jump")
    # A time of day is a large float, so a virtual clock could stop just short of it for ever.
    await trio.sleep(max(seconds, 1e-6 if seconds else 0) if is_virtual else min(seconds, _LONGEST_SLEEP))

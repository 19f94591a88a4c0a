"""The time of day, for what must outlive a process: deadlines, and the times of entries."""

import time

import trio

_offset = trio.lowlevel.RunVar[float | None]("creche.wall_offset", None)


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

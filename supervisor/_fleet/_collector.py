"""Spacing out Python's full garbage collections while a fleet is large.

A full collection stops the loop while it looks at every object of every session: most of a second, for
ten thousand sessions. By default one comes whenever the heap has grown by a quarter. So from a few hundred
live sessions up, they are made to come after a number of allocations that is in proportion to the fleet.
Young cycles are collected as ever, and the program's own setting is back once no fleet is large.
"""

import gc
import threading

_SESSIONS_IN_A_STEP = 250
_THRESHOLD_FOR_A_STEP = 25  # By default some 200,000 objects: a few times what those sessions hold.

_lock = threading.Lock()  # Each pool's fleet has a thread of its own.
_large: "set[Collector]" = set()
_usual_threshold = 0


class Collector:
    """One fleet's say in the process's setting."""

    def __init__(self) -> None:
        self.steps = 0

    def fit(self, live_sessions: int) -> None:
        steps = live_sessions // _SESSIONS_IN_A_STEP
        if steps != self.steps:
            self.steps = steps
            with _lock:
                _adjust_for(self)


def _adjust_for(changed: Collector) -> None:
    global _usual_threshold
    young, middle, old = gc.get_threshold()
    if not _large:
        _usual_threshold = old
    if changed.steps:
        _large.add(changed)
    else:
        _large.discard(changed)
    wanted = sum(each.steps for each in _large) * _THRESHOLD_FOR_A_STEP
    gc.set_threshold(young, middle, max(_usual_threshold, wanted))

"""Blocking functions, run off the Trio loop.

A thread cannot be killed. A cancelled call abandons its thread, which is a daemon and so never holds
up the process's exit. Until it ends, a call with the same key waits for it rather than overlap it.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

import trio

MAX_THREADS = 2048

_T = TypeVar("_T")
_limiter = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("creche.threads", None)
_abandoned: dict[object, threading.Lock] = {}


def abandoned_threads() -> int:
    """How many threads in this process still run for a call that was cancelled or timed out."""
    return sum(lock.locked() for lock in list(_abandoned.values()))


async def in_thread(function: Callable[[], _T], *, key: object = None) -> _T:
    """Call `function` in a thread."""
    while (earlier := _abandoned.get(key)) and earlier.locked():
        await trio.sleep(0.05)
    if (limiter := _limiter.get()) is None:
        _limiter.set(limiter := trio.CapacityLimiter(MAX_THREADS))
    running, wanted = threading.Lock(), True

    def run() -> tuple[_T]:
        with running:
            if not wanted:
                raise TimeoutError("the call was cancelled before its thread began")
            return (function(),)  # Trio refuses a bare coroutine, as a decorated `async def` returns.

    try:
        return (await trio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=limiter))[0]
    except trio.Cancelled:
        wanted = False
        for old, lock in list(_abandoned.items()):
            if not lock.locked():
                _abandoned.pop(old, None)
        if running.locked():
            _abandoned[key or running] = running
        raise

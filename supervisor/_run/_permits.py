"""A run's places among the supervisor's `max_queued` and `max_sessions`."""

import contextlib
from collections.abc import Generator, Hashable

from msgspec import Struct

from .._capacity import Rank, Slots


class Permits(Struct, eq=False):
    """A session needs the first to be recorded and queued, and then the second to run."""

    _queue: Slots
    _running: Slots
    _lane: Hashable
    is_queued: bool = False
    is_running: bool = False
    _lenders: int = 0
    _loans: contextlib.ExitStack | None = None

    @property
    def are_lent(self) -> bool:
        return self._loans is not None

    def queue_nowait(self) -> bool:
        self.is_queued = self._queue.acquire_nowait(self._lane)
        return self.is_queued

    async def queue(self, rank: Rank) -> None:
        await self._queue.acquire(rank, self._lane)
        self.is_queued = True

    async def run(self, rank: Rank) -> None:
        await self._running.acquire(rank, self._lane)
        self.is_running = True

    @contextlib.contextmanager
    def lent(self) -> Generator[None]:
        """Let a session on another model borrow them. However many of a tree's runs lend, there is one pair.

        Leaving never blocks, so `max_sessions` may be exceeded until some finish.
        """
        self._lenders += 1
        try:
            if self._loans is None:
                self._loans = contextlib.ExitStack()
                self._loans.enter_context(self._running.lent(self._lane))
                self._loans.enter_context(self._queue.lent(self._lane))
            yield
        finally:
            self._lenders -= 1
            if self._loans and not self._lenders:
                self._loans.close()
                self._loans = None

    def release(self) -> None:
        if self.is_running:
            self.is_running = False
            self._running.release()
        if self.is_queued:
            self.is_queued = False
            self._queue.release()

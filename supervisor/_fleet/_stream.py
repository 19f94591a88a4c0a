"""A session's events, buffered for one reader."""

import collections
from typing import Self

import trio

from .._record import Result
from ..events import Event, Lagged, RunEnded

MAX_BUFFERED = 4096


class EventStream:
    """It ends with the run. A reader that falls behind loses the oldest events."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._missed = 0
        self._over = False
        self._events = collections.deque[Event](maxlen=MAX_BUFFERED)
        self._readers = trio.lowlevel.ParkingLot()

    def put(self, event: Event) -> None:
        if not self._over:
            self._missed += len(self._events) == MAX_BUFFERED
            self._events.append(event)
            self._readers.unpark_all()

    def end(self, result: Result | None) -> None:
        if result:
            self.put(RunEnded(session_id=self._session_id, result=result))
        self._over = True
        self._readers.unpark_all()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._events:
            if self._over:
                raise StopAsyncIteration
            await self._readers.park()
        missed, self._missed = self._missed, 0
        return Lagged(session_id=self._session_id, missed=missed) if missed else self._events.popleft()

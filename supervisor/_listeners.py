"""Those who watch a run: event hooks, streaming callbacks and streams. None of them can fail it."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
import trio

from ..agents import Chunk
from ..agents._errors import describe
from ..agents._hooks import Hook, call_hook
from ._log import warn
from ._options import Plan
from .events import Event, Lagged, RunEnded, Streamed, ToolCallEnded, ToolCallStarted

MAX_BUFFERED = 4096


class EventStream:
    """A session's events, up to the end of its run. A reader that falls behind loses the oldest."""

    def __init__(self, session_id: str) -> None:
        self._session_id, self._missed, self._over = session_id, 0, False
        self._events = collections.deque[Event](maxlen=MAX_BUFFERED)
        self._readers = trio.lowlevel.ParkingLot()

    def put(self, event: Event) -> None:
        if not self._over:
            self._missed += len(self._events) == MAX_BUFFERED
            self._events.append(event)
            self._over = isinstance(event, RunEnded)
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
        return Lagged(self._session_id, missed) if missed else self._events.popleft()


@attrs.define(eq=False)
class Listeners:
    """One run's. Hooks and callbacks are awaited in its own task, so a slow one delays no other session."""

    _session_id: str
    _plan: Plan
    _hooks: Sequence[Hook[Event, object]]
    _streams: Mapping[str, list[EventStream]]
    _phase: str = ""
    _shown: bool = False
    _warned: bool = False

    def __bool__(self) -> bool:
        """Whether anyone takes events, so that nobody's are not even made."""
        return bool(self._hooks or self._plan.on_tool_progress or self._session_id in self._streams)

    @property
    def want_chunks(self) -> bool:
        return bool(self._plan.on_chunk or self._plan.on_phase or self._session_id in self._streams)

    async def event(self, event: Event) -> None:
        for stream in self._streams.get(self._session_id, ()):
            stream.put(event)
        for hook in self._hooks:
            await self._call("on_event", hook, event)
        if self._plan.on_tool_progress and isinstance(event, (ToolCallStarted, ToolCallEnded)):
            await self._call("on_tool_progress", self._plan.on_tool_progress, event)

    async def chunk(self, chunk: Chunk) -> None:
        self._shown = chunk.kind != "reset"
        if chunk.kind == "content" and self._phase != "answering":
            await self.phase("answering")
        for stream in self._streams.get(self._session_id, ()):
            stream.put(Streamed(self._session_id, chunk))
        if self._plan.on_chunk:
            await self._call("on_chunk", self._plan.on_chunk, chunk)

    async def begin_reply(self) -> None:
        self._shown = False
        await self.phase("thinking")

    async def reset(self) -> None:
        """Take back what was shown of this reply."""
        if self._shown:
            await self.chunk(Chunk("reset"))

    async def phase(self, phase: str) -> None:
        changed, self._phase = phase != self._phase, phase
        if changed and self._plan.on_phase:
            await self._call("on_phase", self._plan.on_phase, phase)

    async def _call(self, name: str, hook: Hook[Any, object], argument: object) -> None:
        try:
            await call_hook(hook, argument)
        except Exception as error:
            if not self._warned:
                self._warned = True
                warn("hook.failed", session_id=self._session_id, hook=name, error=describe(error))

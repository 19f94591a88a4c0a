"""asyncio code, called from Trio. Cancellation and context variables cross with the call."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import sniffio
import trio

from ._interrupts import protected

if TYPE_CHECKING:
    import asyncio

# How long a cancelled asyncio task gets to clean up, before it is abandoned.
_GRACE = 5.0

_T = TypeVar("_T")

host_loop: contextvars.ContextVar[asyncio.AbstractEventLoop | None] = contextvars.ContextVar(
    "creche.host_loop", default=None
)
"""The loop of the asyncio program that embeds this supervisor, if there is one."""

_side_loop = trio.lowlevel.RunVar["asyncio.AbstractEventLoop | None"]("creche.side_loop", None)


class _Shuttle:
    """Takes calls from one loop to another, a turn's worth at a time, since waking a thread is costly."""

    def __init__(self, later: Callable[..., object], cross: Callable[..., object]) -> None:
        self._later, self._cross = later, cross
        self._calls: list[Callable[[], object]] = []

    def post(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        if len(self._calls) == 1:
            self._later(self._leave)

    def _leave(self) -> None:
        calls, self._calls = self._calls, []
        with contextlib.suppress(RuntimeError):  # The other loop has ended.
            self._cross(lambda: [call() for call in calls])


_shuttles = trio.lowlevel.RunVar["tuple[object, _Shuttle, _Shuttle] | None"]("creche.shuttles", None)


def _shuttles_for(loop: asyncio.AbstractEventLoop) -> tuple[_Shuttle, _Shuttle]:
    """The way to `loop`, and the way back."""
    if (known := _shuttles.get()) is None or known[0] is not loop:
        soon = trio.lowlevel.current_trio_token().run_sync_soon
        known = loop, _Shuttle(soon, loop.call_soon_threadsafe), _Shuttle(loop.call_soon, soon)
        _shuttles.set(known)
    return known[1:]


@protected
async def in_asyncio(function: Callable[[], Awaitable[_T]]) -> _T:
    """Await `function()` on the host's loop, or else on a side loop that lasts as long as `trio.run`."""
    loop = host_loop.get() or _side_loop.get() or _start_side_loop()
    if loop.is_closed():
        raise RuntimeError("the asyncio loop has closed; close the pool before its loop")
    (there, back), done, context = _shuttles_for(loop), trio.Event(), contextvars.copy_context()
    tasks: list[asyncio.Task[_T]] = []

    async def call() -> _T:
        sniffio.current_async_library_cvar.set(None)
        try:
            return await function()
        except SystemExit as error:  # asyncio would stop the whole loop.
            raise RuntimeError(f"it called exit({error.code!r})") from error

    def finished(task: asyncio.Task[_T]) -> None:
        if not task.cancelled():
            task.exception()  # Seen, so that asyncio does not log it when nobody waits any more.
        back.post(done.set)

    def start() -> None:
        tasks.append(loop.create_task(call(), context=context))
        tasks[0].add_done_callback(finished)

    there.post(start)
    try:
        await done.wait()
    except BaseException:
        if not loop.is_closed():
            there.post(lambda: tasks[0].cancel())
            with trio.move_on_after(_GRACE, shield=True):
                await done.wait()
        raise
    if tasks[0].cancelled():
        raise RuntimeError("its asyncio task was cancelled, so its outcome is unknown")
    return tasks[0].result()


def _start_side_loop() -> asyncio.AbstractEventLoop:
    import asyncio

    loop = asyncio.new_event_loop()
    stop: asyncio.Future[Any] = loop.create_future()

    def serve() -> None:
        async def until_stopped() -> None:
            await stop

        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(until_stopped())

    async def stop_with_trio() -> None:
        try:
            await trio.sleep_forever()
        finally:
            loop.call_soon_threadsafe(stop.set_result, None)
            thread.join(_GRACE)

    thread = threading.Thread(target=serve, name="creche-asyncio", daemon=True)
    thread.start()
    trio.lowlevel.spawn_system_task(stop_with_trio)
    _side_loop.set(loop)
    return loop

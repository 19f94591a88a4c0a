"""A supervisor on a thread of its own, and calls to it from any other thread.

Every call that `start` accepts is answered exactly once. A bridge closes in this order: it refuses
calls from outside, waits for those it took and for the fleet, closes the supervisor, leaves what
`enter` holds, and answers what is left with `Closed`. Suspending skips only the waiting.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

import outcome
import trio

from ...agents import ConfigError
from ...agents._base import Hook, call_hook, first_leaf, hook_host, host_loop, open_plain_nursery
from .._errors import Closed
from .._fleet import Supervisor, open_supervisor
from .._policy import given
from ._host import hosted, hosted_supervisor_options

if TYPE_CHECKING:
    import asyncio

_T = TypeVar("_T")

_AT_EXIT = 10  # Seconds that a pool nobody closed gets to suspend its sessions.
_DEFAULTS = {name: each.default for name, each in inspect.signature(open_supervisor).parameters.items()}

_inside: contextvars.ContextVar[Bridge | None] = contextvars.ContextVar("creche.pool", default=None)


def pool_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `open_supervisor`, with their defaults. Raises `ConfigError` for any other."""
    return _DEFAULTS | given(options, frozenset(_DEFAULTS))


class Bridge:
    """Usable once `opened` has a result. `loop` is the host's, if it runs asyncio."""

    supervisor: Supervisor
    nursery: trio.Nursery
    """Its tasks outlast the supervisor, and are then cancelled."""

    def __init__(self, options: Mapping[str, Any], loop: asyncio.AbstractEventLoop | None) -> None:
        self.loop, self._options = loop, hosted_supervisor_options(options, loop)
        self.opened, self.ended = Future[None](), Future[None]()
        self.opened.set_running_or_notify_cancel()  # So that no waiter can cancel them.
        self.ended.set_running_or_notify_cancel()
        self.held = contextlib.AsyncExitStack()
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._closing = self._over = False
        self._calls, self._changed = 0, trio.lowlevel.ParkingLot()
        self._patience = trio.CancelScope()
        self.thread = threading.Thread(target=self._main, name="creche-pool", daemon=True)
        self.thread.start()

    # For any thread.

    def start(
        self,
        function: Callable[[], Awaitable[_T]],
        deliver: Hook[outcome.Outcome[_T], object],
        *,
        is_work: bool = True,
    ) -> Callable[[], None]:
        """Run `function`, then `deliver`, in a Trio task with the caller's context. Returns what cancels it.

        Closing refuses new work and waits for the rest. A call that is no work may come until the end.
        """
        scope, context = trio.CancelScope(), contextvars.copy_context()

        async def call() -> None:
            self._mark_task()
            answer = await _answer(function, scope)
            try:
                await call_hook(deliver, answer)
            finally:
                self._calls -= is_work
                if self._closing:
                    self._changed.unpark_all()

        def spawn() -> None:
            self._calls += is_work
            context.run(self.nursery.start_soon, call)

        self.check_process()
        with self._lock:
            if self._over or (self._closing and is_work and not self.is_inside):
                raise Closed("this pool is closed; make a new one")
            self._token.run_sync_soon(spawn)
        return lambda: self._soon(scope.cancel)

    def close(self, *, suspend: bool) -> None:
        """Begin to close. `ended` says when it is over."""
        self.check_process()
        with self._lock:
            self._closing = True
        wake = self._patience.cancel if suspend else self._changed.unpark_all
        self.opened.add_done_callback(lambda opened: opened.exception() or self._soon(wake))

    @property
    def is_inside(self) -> bool:
        """Whether the caller is a tool, hook or callback of this pool, for which closing waits."""
        return _inside.get() is self

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if self.is_forked:
            raise Closed("this pool was made before a fork, and has no thread here; make one after the fork")

    def wait(self, function: Callable[[], Awaitable[_T]], *, is_work: bool = True) -> _T:
        """Block for a call. If the wait is interrupted, as by Ctrl-C, the call is cancelled and unwinds."""
        if threading.current_thread() is self.thread:
            raise ConfigError(
                "this call would block the pool's own loop; write the tool or hook with def, not async def"
            )
        answer = Future[outcome.Outcome[_T]]()
        cancel = self.start(function, answer.set_result, is_work=is_work)
        try:
            wait_for(answer)
        except BaseException:
            cancel()
            wait_for(answer)
            raise
        return answer.result().unwrap()

    def _soon(self, function: Callable[[], object]) -> None:
        if not self.is_forked:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(function)

    def _at_exit(self) -> None:
        if not self.is_forked:
            self.close(suspend=True)
            self.thread.join(_AT_EXIT)

    # On the pool's thread.

    def _main(self) -> None:
        atexit.register(self._at_exit)
        try:
            trio.run(self._serve)
        except BaseException as error:
            if self.opened.done():
                return self.ended.set_exception(error)
            self.opened.set_exception(error)
        finally:
            atexit.unregister(self._at_exit)
        return self.ended.set_result(None)

    def _mark_task(self) -> None:
        """Tell this task, and the sessions that it starts, where the user's code is to run."""
        _inside.set(self)
        host_loop.set(self.loop)
        hook_host.set(lambda hook: hosted(hook, self.loop))

    async def _serve(self) -> None:
        self._mark_task()  # The sessions of `agents=` begin with no call.
        self._token = trio.lowlevel.current_trio_token()
        async with open_plain_nursery() as self.nursery:
            async with self.held:
                try:
                    await self._supervise()
                finally:
                    await self._refuse_calls()
            self.nursery.cancel_scope.cancel()

    async def _supervise(self) -> None:
        with self._patience:
            async with open_supervisor(**self._options) as self.supervisor:
                self.opened.set_result(None)
                while not self._closing:
                    await self._changed.park()
                await self._catch_up()
                while self._calls:
                    await self._changed.park()

    async def _refuse_calls(self) -> None:
        with self._lock:
            self._over = True
        with trio.CancelScope(shield=True):
            await self._catch_up()

    async def _catch_up(self) -> None:
        """Wait until every call that has been accepted has its task."""
        caught_up = trio.Event()
        self._token.run_sync_soon(caught_up.set)
        await caught_up.wait()


def wait_for(future: Future[Any]) -> None:
    """Block until it is done. It wakes now and then, as a signal may land on another thread."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(0.25)


async def _answer(function: Callable[[], Awaitable[_T]], scope: trio.CancelScope) -> outcome.Outcome[_T]:
    """A call is cancelled only by the pool's end, or by a caller that no longer wants its answer."""
    try:
        with scope:
            return outcome.Value(await function())
    except BaseException as error:
        if not isinstance(first_leaf(error), trio.Cancelled):
            return outcome.Error(error)
    return outcome.Error(Closed("the pool was closed before this call had finished"))

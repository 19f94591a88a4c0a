"""`map` for a pool, whose input may block or may belong to the host's loop."""

import contextlib
import functools
import math
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import Future
from typing import Any, Self, Unpack, cast

import outcome
import trio

from ...agents import Agent
from ...agents._base import OutputT, host_loop, in_asyncio, in_thread, open_plain_nursery
from .._fleet import Jobs, Results, Supervisor, check_jobs
from .._policy import JobOptions
from .._record import Result
from ._host import hosted_job

_END = object()


@contextlib.asynccontextmanager
async def open_map(
    supervisor: Supervisor, agent: Agent[OutputT], jobs: Jobs, **options: Unpack[JobOptions]
) -> AsyncGenerator[AsyncIterator[Result[OutputT]]]:
    """Run many jobs, read lazily, and give their results as they finish.

    A job that cannot start gives a failed result. Leaving the block suspends those still running.
    """
    check_jobs(jobs)
    in_memory = isinstance(jobs, (list, tuple))
    feed = _Feed(jobs)
    source = (hosted_job(job, host_loop.get()) for job in jobs) if in_memory else feed
    async with supervisor.map(agent, source, **options) as results, open_plain_nursery() as nursery:
        if not in_memory:
            nursery.start_soon(feed.read, cast("Results", results))
        yield results
        nursery.cancel_scope.cancel()


class _Feed:
    """The input, read by one thread or one task, as cursors and generators require.

    The reader asks how many jobs there is room for, and reads that many before it asks again. Changing
    threads for each job would be too slow to fill a fleet.
    """

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._token = trio.lowlevel.current_trio_token()
        self._send, self._receive = trio.open_memory_channel[outcome.Outcome[Any]](math.inf)
        self._count = 0
        self._room = 0
        """These two are the reader's: how many jobs it has read, and how many more it may."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            job = self._receive.receive_nowait()
        except trio.WouldBlock:
            job = await self._receive.receive()
        return hosted_job(job.unwrap(), host_loop.get())

    async def read(self, results: Results) -> None:
        """Read the input to its end, or for as long as `results` takes more."""
        jobs = self._jobs
        end: Exception = StopAsyncIteration()
        try:
            if not isinstance(jobs, AsyncIterable):
                await in_thread(functools.partial(self._read_blocking, jobs, results))
            elif host_loop.get():
                await in_asyncio(functools.partial(self._read_async, jobs, results, self._ask_from_host))
            else:
                await self._read_async(jobs, results, lambda results: results.wait_for_room(self._count))
        except Exception as error:
            end = error
        self._put(outcome.Error(end))

    def _read_blocking(self, jobs: Iterable[Any], results: Results) -> None:
        iterator = iter(jobs)
        while results.takes_more:
            if not self._room:
                self._room = self._ask(results).result()
            elif (job := next(iterator, _END)) is _END:
                return
            else:
                self._put(outcome.Value(job))

    async def _read_async(
        self, jobs: AsyncIterable[Any], results: Results, ask: Callable[[Results], Awaitable[int]]
    ) -> None:
        iterator = aiter(jobs)
        while results.takes_more:
            if not self._room:
                self._room = await ask(results)
            elif (job := await anext(iterator, _END)) is _END:
                return
            else:
                self._put(outcome.Value(job))

    def _put(self, job: outcome.Outcome[Any]) -> None:
        self._count += 1
        self._room -= 1
        self._token.run_sync_soon(self._send.send_nowait, job)

    def _ask(self, results: Results) -> Future[int]:
        """How many more jobs there is room for, from another thread."""
        room = Future[int]()
        room.set_running_or_notify_cancel()  # So that no waiter can cancel it.

        async def answer() -> None:
            room.set_result(await results.wait_for_room(self._count))

        self._token.run_sync_soon(trio.lowlevel.spawn_system_task, answer)
        return room

    async def _ask_from_host(self, results: Results) -> int:
        import asyncio

        return await asyncio.wrap_future(self._ask(results))

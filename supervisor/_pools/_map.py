"""`map` for a pool, whose input may block or may belong to the host's loop."""

import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from typing import Any, Self, Unpack

import outcome
import trio

from ...agents import Agent
from ...agents._base import OutputT, host_loop, in_asyncio, in_thread, open_plain_nursery
from .._fleet import Jobs, Supervisor, check_jobs
from .._policy import JobOptions
from .._record import Result
from ._host import hosted_job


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
            nursery.start_soon(feed.read)
        yield results
        nursery.cancel_scope.cancel()


class _Feed:
    """The input, read one job ahead by one thread or one task, as cursors and generators require."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._token = jobs, trio.lowlevel.current_trio_token()
        self._send, self._receive = trio.open_memory_channel[outcome.Outcome[Any]](0)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return hosted_job((await anext(self._receive)).unwrap(), host_loop.get())

    async def read(self) -> None:
        jobs = self._jobs
        with self._send:
            try:
                if not isinstance(jobs, AsyncIterable):
                    await in_thread(functools.partial(self._read_blocking, jobs))
                elif host_loop.get():
                    await in_asyncio(functools.partial(self._read_on_host, jobs))
                else:
                    async for job in jobs:
                        await self._send.send(outcome.Value(job))
            except Exception as error:
                await self._send.send(outcome.Error(error))

    def _read_blocking(self, jobs: Iterable[Any]) -> None:
        for job in jobs:
            trio.from_thread.run(self._send.send, outcome.Value(job), trio_token=self._token)

    async def _read_on_host(self, jobs: AsyncIterable[Any]) -> None:
        import asyncio

        loop = asyncio.get_running_loop()

        async def send(job: object, taken: asyncio.Event) -> None:
            with contextlib.suppress(trio.ClosedResourceError):  # The block was left.
                await self._send.send(outcome.Value(job))
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(taken.set)

        async for job in jobs:
            taken = asyncio.Event()
            self._token.run_sync_soon(trio.lowlevel.spawn_system_task, send, job, taken)
            await taken.wait()

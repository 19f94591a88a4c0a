"""The least that Temporal can do for a session: one workflow with one empty activity, and no creche."""

import asyncio
import contextlib
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

AT_ONCE = 32


@workflow.defn(sandboxed=False)
class Bare:
    @workflow.run
    async def run(self) -> None:
        await workflow.execute_activity("nothing", start_to_close_timeout=timedelta(minutes=5))


@contextlib.asynccontextmanager
async def workflows_run(address, count):
    """Enters once every activity has run. Nobody asks for the results, which would cost more."""
    client, ran, numbers = await Client.connect(address), asyncio.Queue(), iter(range(count))

    @activity.defn
    async def nothing() -> None:
        ran.put_nowait(None)

    async def start_some():
        for number in numbers:
            await client.start_workflow(Bare.run, id=f"bare-{number}", task_queue="bare")

    runner = UnsandboxedWorkflowRunner()
    async with Worker(
        client, task_queue="bare", workflows=[Bare], activities=[nothing], workflow_runner=runner
    ):
        await asyncio.gather(*(start_some() for _ in range(AT_ONCE)))
        for _ in range(count):
            await ran.get()
        yield

"""Vendor batches on a cluster, and so in Postgres."""

import pytest
import trio

from batch_vendors import QUICK, batch_vendor
from creche.agents import Agent, Batched, provider_for
from creche.supervisor._vendor_batches import pace
from creche.supervisor.cluster import open_worker
from protocols import KEY

pytestmark = pytest.mark.servers


async def note(job: str, step: int) -> str:
    """Take a note."""
    return "noted"


async def test_one_worker_finishes_the_batch_that_another_sent(site, monkeypatch):
    async def work():
        async with cluster.map("agent", [f"job=j{number} steps=1" for number in range(5)]) as results:
            outputs.extend([result.output async for result in results])

    for name, seconds in QUICK.items():
        monkeypatch.setattr(pace, name, seconds)
    outputs = []
    with batch_vendor("openai") as vendor:
        agent = Agent(Batched(provider_for("openai:m", base_url=vendor.base_url, api_key=KEY)), tools=[note])
        vendor.held = True
        async with site.client() as cluster, trio.open_nursery() as nursery:
            nursery.start_soon(work)
            async with open_worker([agent], **site.settings):
                await site.until(lambda: any(batch.polls for batch in list(vendor.batches.values())))
            vendor.held = False
            async with open_worker([agent], **site.settings):
                await site.until(lambda: outputs)
    assert sorted(outputs) == [f"j{number} done" for number in range(5)]
    assert (list(vendor.bought.values()), vendor.direct) == ([1] * 10, [])

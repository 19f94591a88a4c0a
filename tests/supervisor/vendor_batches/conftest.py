import pytest
import trio

from batch_vendors import QUICK, batch_vendor
from creche.agents import Agent, Batched, provider_for
from creche.supervisor import Job
from creche.supervisor._vendor_batches import pace
from protocols import KEY


class Rig:
    """A vendor, agents for it, and the effects of their one tool."""

    def __init__(self, vendor):
        self.vendor = vendor
        self.notes = []

    def model(self, **options):
        return provider_for(f"{self.vendor.prefix}:m", base_url=self.vendor.base_url, api_key=KEY, **options)

    def agent(self, *, batching=None, **options):
        async def note(job: str, step: int) -> str:
            """Take a note."""
            self.notes.append((job, step))
            return "noted"

        return Agent(Batched(self.model(), **batching or {}), **{"tools": [note]} | options)

    def jobs(self, count, steps=0):
        return [Job(f"job=j{number} steps={steps}", id=f"j{number}") for number in range(count)]

    async def map(self, supervisor, agent, jobs):
        async with supervisor.map(agent, jobs) as results:
            return {result.session_id: result async for result in results}

    async def until(self, condition):
        with trio.fail_after(60):
            while not condition():
                await trio.sleep(0.01)

    async def until_out(self, supervisor, count=1):
        """Until that many batches have been taken by the vendor, and polled."""

        def out():
            return [each for each in supervisor.statistics().batches if each.state == "in_progress"]

        await self.until(lambda: len(out()) == count)

    @property
    def bought_twice(self):
        return [call for call, count in self.vendor.bought.items() if count > 1]


@pytest.fixture
def quick(monkeypatch):
    for name, seconds in QUICK.items():
        monkeypatch.setattr(pace, name, seconds)


@pytest.fixture
def rig(request, quick):
    """OpenAI's Responses, unless the test is parametrised with other prefixes."""
    with batch_vendor(getattr(request, "param", "openai")) as vendor:
        yield Rig(vendor)

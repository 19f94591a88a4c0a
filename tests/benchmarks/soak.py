"""Many sessions through one supervisor, some cancelled and some abandoned, with samples of what it holds."""

import collections
import functools
import random
import statistics
from pathlib import Path

import trio
from measure import status
from ours import agent_for, answer

from creche.supervisor import open_supervisor

AT_ONCE, SAMPLES = 200, 100
CANCELLED = ABANDONED = 0.05
SLACK = {"memory": 3, "threads": 20, "descriptors": 20}  # Memory is in MB.


def sample():
    descriptors = sum(1 for _ in Path("/proc/self/fd").iterdir())
    return {"memory": status("VmRSS") / 1024, "threads": status("Threads"), "descriptors": descriptors}


def trend(samples, name):
    """The first half's peak, the last quarter's median, and whether that is flat."""
    values = [each[name] for each in samples]
    early, late = max(values[: len(values) // 2]), statistics.median(values[len(values) * 3 // 4 :])
    return early, late, late <= early * 1.02 + SLACK[name]


async def soak(agent, work, record):
    jobs, dice, samples, ended = iter(range(work.sessions)), random.Random(0), [], collections.Counter()

    async def session(job):
        """Returns how it ended."""
        fate, patience = dice.random(), dice.uniform(0, 2 * work.latency * (work.steps + 1))
        if fate < CANCELLED:
            started = await supervisor.spawn(agent, work.prompt(job))
            await trio.sleep(patience)
            await started.cancel()
            if (result := await started.result()).status == "cancelled":
                return "cancelled"
        else:
            with trio.move_on_after(patience if fate < CANCELLED + ABANDONED else work.cap) as scope:
                result = await supervisor.run(agent, work.prompt(job))
            if scope.cancelled_caught:
                return "abandoned"
        record(job, answer(result))
        return "answered"

    async def caller():
        for job in jobs:
            how = await session(job)
            ended[how] += 1
            if job % max(1, work.sessions // SAMPLES) == 0:
                samples.append(sample())

    journal = "journal.db" if work.journal else None
    async with open_supervisor(journal=journal) as supervisor, trio.open_nursery() as nursery:
        for _ in range(min(AT_ONCE, work.sessions // 20 + 1)):
            nursery.start_soon(caller)
    trends = {name: trend(samples, name) for name in SLACK}
    return {"cancelled": ended["cancelled"], "abandoned": ended["abandoned"], "trends": trends}


def prepare(work):
    return functools.partial(trio.run, soak, agent_for(work))

"""A cluster beside one process and beside Temporal alone, and the tables of docs/cluster-reference.md.

    CRECHE_SERVERS=.servers python tests/benchmarks/cluster.py [--short]

It starts PostgreSQL, Temporal's development server and two workers, all on this machine, and reads their
CPU time from /proc, so it needs Linux. The model answers at once and is not called over HTTP. With
`--short` it makes only the first comparison.
"""

import asyncio
import collections
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import trio
from bare_temporal import workflows_run

from creche.agents import Agent, Message, Reply, ToolCall, Usage
from creche.supervisor import open_supervisor
from creche.supervisor.cluster import open_cluster

sys.path.insert(0, str(Path(__file__).parents[1]))

from postgres import execute, running_postgres
from temporal import Worker, running_temporal

LONG, SHORT, WARM_UP = (100, 300), (300, 10), (10, 2)  # Sessions, and steps in each.
SECONDS_A_STEP, PEAK = 5, 3  # For the sizing table: a real model's latency, and the peak over the mean.
TEXT = os.urandom(500).hex()

Measured = collections.namedtuple("Measured", "sessions steps seconds cpu")


class Model:
    async def complete(self, request, on_chunk):
        await trio.sleep(600 if request.messages[0].content == "wait" else 0)
        if (step := len(request.messages) // 2 + 1) == int(request.messages[0].content):
            return Reply(Message("assistant", TEXT), Usage(10, 5), "stop")
        calls = [ToolCall(f"call_{step}", "look_up", {"key": step})]
        return Reply(Message("assistant", tool_calls=calls), Usage(10, 5), "tool_calls")


async def look_up(key: int) -> str:
    """Give a thousand characters."""
    return TEXT


agent = Agent(Model(), tools=[look_up])


def cpu_seconds(pid, *, children=True):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    seconds = sum(map(int, fields[11 : 15 if children else 13])) / os.sysconf("SC_CLK_TCK")
    for stat in Path("/proc").glob("[0-9]*/stat") if children else ():
        with contextlib.suppress(OSError):
            if stat.read_text().rpartition(")")[2].split()[1] == str(pid):
                seconds += cpu_seconds(stat.parent.name, children=False)
    return seconds


def cpu(parts, since=None):
    now = {name: sum(map(cpu_seconds, pids)) for name, pids in parts.items()} | {
        "Caller": time.process_time()
    }
    return {name: seconds - (since[name] if since else 0) for name, seconds in now.items()}


async def measure_waiting(opening, journal, parts, sessions=300, seconds=20):
    """CPU seconds for each second that a session waits for its model, which is when heartbeats count."""
    async with opening as cluster, trio.open_nursery() as nursery:
        for _ in range(sessions):
            nursery.start_soon(cluster.spawn, agent, "wait")
    while execute(journal, "SELECT count(*) FROM creche.sessions WHERE status = 'running'")[0][0] < sessions:
        await trio.sleep(1)
    before = cpu(parts)
    await trio.sleep(seconds)
    return {name: used / sessions / seconds for name, used in cpu(parts, before).items()}


async def measure(opening, sessions, steps, parts):
    async with opening as runner:
        before, start = cpu(parts), time.perf_counter()
        async with runner.map(agent, [str(steps)] * sessions, max_iterations=steps) as results:
            done = sum([result.raise_for_status().iterations async for result in results])
        seconds = time.perf_counter() - start
        await trio.sleep(2)  # Workflows end a little after their results are recorded.
        return Measured(sessions, done, seconds, cpu(parts, before))


async def measure_bare(address, sessions, parts):
    before, start = cpu(parts), time.perf_counter()
    async with workflows_run(address, sessions):
        seconds = time.perf_counter() - start
        await asyncio.sleep(2)
        return Measured(sessions, 0, seconds, cpu(parts, before))


def unit_costs(long, short, part):
    """CPU seconds for a session and for a step, from two runs that differ in their mix."""
    determinant = long.sessions * short.steps - short.sessions * long.steps
    session = (long.cpu[part] * short.steps - short.cpu[part] * long.steps) / determinant
    step = (long.sessions * short.cpu[part] - short.sessions * long.cpu[part]) / determinant
    return max(session, 0), max(step, 0)


def table(*rows):
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(row), "|")
    print()


def compare(runs):
    """Each run's rate by the clock, and its CPU for a session, which other work on the machine moves less."""
    parts, first = ("Caller", "Workers", "PostgreSQL", "Temporal"), next(iter(runs.values()))

    def row(name, run):
        costs = [run.cpu.get(part, 0) / run.sessions * 1e3 for part in parts]
        rates = [f"{run.sessions / run.seconds:,.1f}", f"{first.seconds / run.seconds:.2f}"]
        return [name, *rates, *(f"{cost:.1f} ms" if cost else "-" for cost in costs)]

    table(["", "Sessions a second", "Ratio", *parts], *(row(*each) for each in runs.items()))


def report_sizing(together, waiting, bytes_a_session):
    costs = {part: (*unit_costs(*together, part), waiting[part]) for part in waiting if part != "Caller"}
    table(
        ["CPU", "For a session", "For a step", "For a second of running"],
        *([part, *(f"{cost * 1e3:.2f} ms" for cost in costs[part])] for part in costs),
    )
    rows, steps = [], SHORT[1]
    for daily in (10_000, 100_000, 1_000_000):
        rate = daily / 86_400 * PEAK
        cores = [
            f"{rate * (once + steps * (step + SECONDS_A_STEP * wait)):.3f}"
            for once, step, wait in costs.values()
        ]
        running, size = rate * steps * SECONDS_A_STEP, daily * bytes_a_session / 1e9
        rows.append([f"{daily:,}", f"{rate:.1f}", f"{running:,.0f}", *cores, f"{size:.1f} GB"])
    heads = ["Sessions a day", "A second, at peak", "Running at once", *(f"{part}: cores" for part in costs)]
    table([*heads, "Journal a day"], *rows)


def main():
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start\n")
    with contextlib.ExitStack() as stack:
        postgres, temporal = stack.enter_context(running_postgres()), stack.enter_context(running_temporal())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        journal = postgres.new_database()
        arguments = [f"{__file__}:agent", "--temporal", temporal.address, "--journal", journal]
        database, server = {"PostgreSQL": [postgres.process.pid]}, {"Temporal": [temporal.process.pid]}

        def alone(size):
            return trio.run(measure, open_supervisor(journal=postgres.new_database()), *size, database)

        def on_cluster(size):
            return trio.run(measure, open_cluster(temporal=temporal.address, journal=journal), *size, parts)

        def journal_bytes():
            return execute(journal, "SELECT pg_database_size(current_database())")[0][0]

        alone(WARM_UP)
        one = alone(SHORT)
        workers = [stack.enter_context(Worker(arguments, folder / f"{n}.log")) for n in range(2)]
        for worker in workers:
            worker.wait_until_started()
        parts = database | server | {"Workers": [worker.pid for worker in workers]}
        on_cluster(WARM_UP)
        before, short = journal_bytes(), on_cluster(SHORT)
        bytes_a_session = (journal_bytes() - before) / short.sessions
        bare = asyncio.run(measure_bare(temporal.address, SHORT[0], server))
        print(f"{SHORT[0]} sessions of {SHORT[1]} steps\n")
        compare({"One process": one, "Two workers and Temporal": short, "Empty workflows, no creche": bare})
        if "--short" in sys.argv:
            return
        long = on_cluster(LONG)
        print(f"{LONG[0]} sessions of {LONG[1]} steps\n")
        compare({"One process": alone(LONG), "Two workers and Temporal": long})
        client = open_cluster(temporal=temporal.address, journal=journal)
        report_sizing([long, short], trio.run(measure_waiting, client, journal, parts), bytes_a_session)


if __name__ == "__main__":
    main()

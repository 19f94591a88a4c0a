"""The parts that need a PostgreSQL server: a pool beside other job queues, claims and workflows."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trio
from harness import HERE, PEERS_PYTHON, Failed, cpu_seconds
from queues import FINISHED, PEERS
from report import Section, table

from creche.supervisor import open_sessions
from creche.supervisor._journal import open_journal

sys.path.insert(0, str(HERE.parent))

from postgres import execute, running_postgres

LABELS = {
    "dbos": "DBOS",
    "procrastinate": "Procrastinate",
    "pgqueuer": "PgQueuer",
    "bare": "One INSERT and commit each",
}
PARTS = ("Client", "Workers", "PostgreSQL")


def through_two_workers(who, server, jobs, cap):
    """The time of a lone job, the rate of a burst, and each part's CPU for a job of the burst."""
    url, lone = server.new_database(), min(30, jobs)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def start(role, *sizes):
            words = [PEERS_PYTHON if who in PEERS else sys.executable, HERE / "queues.py", who, role, url]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen([*words, *map(str, sizes)], cwd=folder, env={"HOME": folder}, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def line_of(process):
            if not (line := process.stdout.readline()):
                raise Failed(f"{who} exited with {process.wait()}")
            return line

        def cpu():
            pids = [client.pid], [worker.pid for worker in workers], [server.process.pid]
            return [sum(map(cpu_seconds, each)) for each in pids]

        start("install").wait()
        workers = [start("work"), start("work")]
        for worker in workers:
            line_of(worker)
        client, effects = start("client", lone, jobs), Path(folder, "effects")
        lone_time = json.loads(line_of(client))
        before, began = cpu(), time.perf_counter()
        print(file=client.stdin, flush=True)
        count = f"SELECT count(*) FROM {FINISHED[who]}"
        while effects.stat().st_size < lone + jobs or execute(url, count)[0][0] < lone + jobs:
            if time.perf_counter() - began > cap:
                raise Failed(f"{who} did not finish {jobs:,} jobs in {cap:g} s")
            time.sleep(0.02)
        seconds = time.perf_counter() - began
        line_of(client)
        costs = [(after - at_first) / jobs for after, at_first in zip(cpu(), before, strict=True)]
        if effects.stat().st_size != lone + jobs:
            raise Failed(f"{who} ran a job twice")
    return {"lone": lone_time, "rate": jobs / seconds, "costs": costs, "cpu": sum(costs)}


def queues(bench):
    """Two workers on one PostgreSQL, beside other job queues."""
    jobs, contenders = bench.scaled(3000), ("creche", *(PEERS if bench.peers else ()))
    with running_postgres() as server:
        rounds = [
            {who: through_two_workers(who, server, jobs, 2 * bench.cap) for who in contenders}
            for _ in range(bench.rounds)
        ]
    rows, medians = [], {}
    for who in contenders:
        runs = sorted((each[who] for each in rounds), key=lambda run: run["cpu"])
        run = medians[who] = runs[len(runs) // 2]
        lone = statistics.median(each["lone"] for each in runs)
        costs = (f"{cost * 1e6:,.0f}" for cost in (run["cpu"], *run["costs"]))
        rows.append((LABELS.get(who, who), f"{lone * 1e3:.1f}", f"{run['rate']:,.0f}", *costs))
    heads = (f"{jobs:,} jobs", "A lone job (ms)", "Jobs a second", "CPU a job (µs)", *PARTS)
    server_cpu = max(medians["creche"]["costs"][-1], 1e-6)  # The kernel counts in hundredths of a second.
    ceiling = f"So one core of PostgreSQL carries about {1 / server_cpu:,.0f} of creche's jobs a second."
    return Section(f"{table(heads, rows)}\n\n{ceiling}")


async def submit(url, count, **options):
    async with open_sessions(url) as sessions, trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(lambda: sessions.submit("job", "go", **options))


def multiply(url, count):
    """Copy one job's row of the index. Claims never reach the copies, so they need no records."""
    changes = "'id', 'copy-' || n, 'incarnation', n, 'due', job.due + n * 1e-6"
    execute(
        url,
        f"""INSERT INTO creche.sessions SELECT copy.*
        FROM creche.sessions AS job, generate_series(1, {count}) AS n,
        jsonb_populate_record(job, jsonb_build_object({changes})) AS copy
        WHERE job.id = (SELECT id FROM creche.sessions ORDER BY due DESC LIMIT 1)""",
    )


async def time_claims(url, count):
    """The median time of claiming one job, and the longest."""
    times = []
    async with open_journal(url) as journal:
        for _ in range(count):
            began = time.perf_counter()
            taken = await journal.take(agents=["job"], queue=None, limit=1)
            times.append(time.perf_counter() - began)
            if len(taken.claims) != 1:
                raise Failed("a job that was due could not be claimed")
    return statistics.median(times), max(times)


def claims(bench):
    """The cost of claiming a job, with a million queued and with 100,000 held back."""
    count, queued, held = max(10, bench.scaled(300)), bench.scaled(1_000_000), bench.scaled(100_000)
    with running_postgres() as server:
        few, many, blocked = (server.new_database() for _ in range(3))
        for start in range(0, held + 1, 2000):  # The first of them takes the value, and keeps it.
            trio.run(lambda start=start: submit(blocked, min(2000, held + 1 - start), exclusive="one"))
        for url in (few, many, blocked):
            trio.run(submit, url, count)
        multiply(many, queued)
        cases = {"No more": few, f"{queued:,} more": many, f"{held:,} older ones, held back": blocked}
        times = {name: trio.run(time_claims, url, count) for name, url in cases.items()}
    rows = [
        (name, f"{median * 1e3:.2f}", f"{median / times['No more'][0]:.2f}", f"{longest * 1e3:,.0f}")
        for name, (median, longest) in times.items()
    ]
    heads = (f"Queued beside {count:,} jobs", "Median claim (ms)", "Times the first", "Longest (ms)")
    return Section(table(heads, rows))


def one_workflow(who, server, shape, count, *, is_helped=False):
    """The figures of `flows.py`, with the CPU of PostgreSQL and of any second worker added."""
    url = server.new_database()
    with contextlib.ExitStack() as stack:

        def start(shape):
            words = [
                PEERS_PYTHON if who == "dbos" else sys.executable,
                HERE / "flows.py",
                who,
                url,
                shape,
                str(count),
            ]
            process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            process.stdout.readline()
            return process

        process = start(shape)
        others = [server.process.pid, *([start("help").pid] if is_helped else [])]
        before = sum(map(cpu_seconds, others))
        print(file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            raise Failed(f"{who} exited with {process.wait()}")
        figures = json.loads(line)
        return figures | {"all": figures["cpu"] + sum(map(cpu_seconds, others)) - before}


def workflows(bench):
    """A workflow's steps and children beside DBOS's, and how they grow."""
    small, large = bench.scaled(1000), bench.scaled(10_000)
    shapes = ("steps", "branches", "children")
    cases = [("creche", shape, count, False) for shape in shapes for count in (small, large)]
    cases += [("creche", "children", large, True)]
    cases += [("bare", "steps", small, False)]
    cases += [("dbos", shape, small, False) for shape in ("steps", "children") if bench.peers]
    cases += [
        (who, "crowd", 5 * small, False) for who in ("creche", "dbos") if bench.peers or who == "creche"
    ]
    cases += [("creche", "sleepers", count, False) for count in (large, 10 * large)]
    rows = []
    with running_postgres() as server:
        for who, shape, count, is_helped in cases:
            rounds = 1 if shape == "sleepers" else bench.rounds
            runs = [one_workflow(who, server, shape, count, is_helped=is_helped) for _ in range(rounds)]
            run = sorted(runs, key=lambda run: run["all"])[len(runs) // 2]
            work = f"{count:,} {'steps in 50 workflows at once' if shape == 'crowd' else shape}" + (
                f", of which a second worker took {1 - run['here'] / (count + 3):.0%}" if is_helped else ""
            )
            costs = (f"{run[name] / count * 1e6:,.0f}" for name in ("all", "cpu", "seconds"))
            rows.append((f"{LABELS.get(who, who)}: {work}", *costs, f"{run['kb'] / 1000:.0f}"))
    heads = ("", "All CPU (µs each)", "Its own process", "Time (µs each)", "Growth in memory (MB)")
    return Section(table(heads, rows))

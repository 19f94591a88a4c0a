"""A supervisor over a journal in which many sessions wait: `waiting.py STORY JOURNAL NUMBER`.

`fill` makes the journal, and `serve` measures a supervisor on it and prints the figures as JSON.
"""

import contextlib
import json
import random
import sqlite3
import statistics
import subprocess
import sys
import time

import trio
from measure import status

from creche.agents import Agent, Wait
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import open_sessions, open_supervisor

TEMPLATE = "order-0000000"
PAGE = 100

called_at = []


async def await_payment() -> Wait:
    """Wait until the customer has paid."""
    return Wait("paid", timeout=86_400)


def reply(request):
    """It answers `Hello` at once, and anything else with the time at which it was sent."""
    if request.messages[0].content == "Hello":
        return "Hello"
    if request.messages[-1].role != "tool":
        return call("await_payment")
    called_at.append(time.time())
    return request.messages[-1].content


agent = Agent(ScriptedModel(reply), tools=[await_payment], name="shop")


async def start_waiting(sessions, **options):
    id = await sessions.submit(agent, "Ship it once it is paid for", **options)
    while (await sessions.get(id)).status != "waiting":
        await trio.sleep(0.005)
    return id


async def fill(journal, count):
    """One session is really run until it waits. The others are copies of its rows, under other ids."""
    async with open_supervisor(journal=journal, agents=[agent]) as supervisor:
        if count:
            await start_waiting(supervisor.sessions, id=TEMPLATE)
    with contextlib.closing(sqlite3.connect(journal, isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -200000")
        db.execute("CREATE TEMP TABLE copies (n INTEGER PRIMARY KEY, copy TEXT)")
        db.execute("BEGIN")
        db.executemany("INSERT INTO copies VALUES (?, ?)", ((n, f"order-{n:07}") for n in range(1, count)))
        differing = {
            "id": "copy",
            "session": "copy",
            "number": "NULL",
            "incarnation": "incarnation + n",
            "created": "created + n / 1e9",
            "due": "due + n / 1e2",
            "details": f"replace(details, '{TEMPLATE}', copy)",
        }
        for table in ("sessions", "entries", "posts"):
            db.execute(f"CREATE TEMP TABLE one_of_{table} AS SELECT * FROM {table}")
            columns = [differing.get(name, name) for _, name, *_ in db.execute(f"PRAGMA table_info({table})")]
            db.execute(
                f"INSERT INTO {table} SELECT {', '.join(columns)} FROM copies CROSS JOIN one_of_{table}"
            )
        db.execute("COMMIT")
        db.execute("PRAGMA journal_mode = WAL")


async def serve(journal, size):
    began = time.perf_counter()
    async with open_supervisor(journal=journal, agents=[agent]) as supervisor:
        sessions = supervisor.sessions
        first = await sessions.result(await sessions.submit(agent, "Hello"))
        figures = {"start": time.perf_counter() - began, "idle": await idle_share(10 * size)}
        assert first.output == "Hello", first
        figures["memory"] = status("VmHWM") / 1000
        figures["waiting"] = (await sessions.counts()).get("waiting", 0)
        if figures["waiting"]:
            figures["pages"] = await page_times(sessions, figures["waiting"])
        signals = max(1, round(30 * size))
        figures["local"] = await signal_delays(sessions, signals, lambda id: send(sessions, id))
        words = [sys.executable, __file__, "signal", journal, "0"]
        with subprocess.Popen(words, stdin=subprocess.PIPE, text=True) as other:

            async def tell_other(id):
                print(id, file=other.stdin, flush=True)

            figures["remote"] = await signal_delays(sessions, signals, tell_other)
    print(json.dumps(figures))


async def idle_share(seconds):
    cpu, began = time.process_time(), time.perf_counter()
    await trio.sleep(seconds)
    return (time.process_time() - cpu) / (time.perf_counter() - began)


async def page_times(sessions, count):
    """The least CPU time of five tries, for each kind of page."""
    middle = f"order-{(count - 1) // 2:07}"
    kinds = {
        "first": {},
        "middle": {"after": middle},
        "filtered": {"status": "waiting", "agent": "shop", "newest_first": True, "after": middle},
    }
    times = {kind: [] for kind in kinds}
    for kind in [*kinds] * 5:
        began = time.process_time()
        page = await sessions.list(limit=PAGE, **kinds[kind])
        times[kind].append(time.process_time() - began)
        assert len(page) >= min(PAGE, (count - 1) // 2), (kind, len(page))
    return {kind: min(taken) for kind, taken in times.items()}


async def signal_delays(sessions, count, send):
    """The median and the worst time from the call of `signal` to the next call of the model."""
    delays = []
    for _ in range(count):
        id = await start_waiting(sessions)
        await trio.sleep(random.uniform(0, 0.2))  # So that signals fall anywhere between two polls.
        await send(id)
        sent_at = float((await sessions.result(id)).output)
        delays.append(called_at[-1] - sent_at)
    return statistics.median(delays), max(delays)


async def send(sessions, id):
    await sessions.signal(id, "paid", time.time())


async def signal(journal, _):
    """The other process. It signals each session that a line of its input names."""
    async with open_sessions(journal) as sessions:
        while line := await trio.to_thread.run_sync(sys.stdin.readline):
            await send(sessions, line.strip())


if __name__ == "__main__":
    story, journal, number = sys.argv[1:]
    trio.run(globals()[story], journal, json.loads(number))

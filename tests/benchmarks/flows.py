"""One process of the benchmark of workflows: `flows.py WHO URL SHAPE COUNT`. The peers' Python runs it too.

`steps` is a workflow of calls in a row, and `crowd` is as many calls in 50 such workflows at once.
`branches` is as many calls side by side in one. `children` fans out to children that each make one model
call, or for DBOS one step. `sleepers` are workflows that each sleep for a day. All the calls return at once.

It prints a line when it is warm, and waits for one. Then it does the work, and prints its figures as JSON.
With the shape `help` it is only a second worker. WHO is `creche`, `dbos` or `bare`.
"""

import functools
import json
import os
import resource
import sys
import time

CROWD = 50


async def act(number: int) -> int:
    return number


def shares(count):
    return [len(range(start, count, CROWD)) for start in range(min(count, CROWD))]


async def measured(work, count, wait_for_line, more=dict):
    await work(3)
    print(flush=True)
    await wait_for_line()
    before = time.process_time(), time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    await work(count)
    after = time.process_time(), time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures = {
        name: now - then for name, now, then in zip(("cpu", "seconds", "kb"), after, before, strict=True)
    }
    print(json.dumps(figures | more()), flush=True)
    os._exit(0)


async def creche(url, shape, count):
    import trio

    from creche.agents import Agent, Message, Reply, Usage
    from creche.supervisor import open_supervisor, workflow

    class Model:
        async def complete(self, request, on_chunk):
            return Reply(Message("assistant", "text"), Usage(10, 5), "stop")

    writer = Agent(Model(), name="writer")

    @workflow
    async def steps(flow, count: int) -> int:
        return len([await flow.call(f"step {number}", act, number=number) for number in range(count)])

    @workflow
    async def branches(flow, count: int) -> int:
        async with trio.open_nursery() as nursery:
            for number in range(count):
                nursery.start_soon(functools.partial(flow.call, f"step {number}", act, number=number))
        return count

    @workflow(agents=[writer])
    async def children(flow, count: int) -> int:
        return len(await flow.map("write", writer, ["go"] * count))

    @workflow
    async def sleepers(flow, _: str) -> None:
        await flow.sleep("rest", 86_400)

    async def run(count, name=shape):
        assert (await sessions.result(await sessions.submit(name, count))).output == count

    async def crowd(count):
        async with trio.open_nursery() as nursery:
            for share in shares(count):
                nursery.start_soon(run, share, "steps")

    async def put_to_sleep(count):
        asleep = (await sessions.counts()).get("waiting", 0)
        for start in range(0, count, 500):
            async with trio.open_nursery() as nursery:
                for _ in range(min(500, count - start)):
                    nursery.start_soon(sessions.submit, "sleepers", "go")
        while (await sessions.counts()).get("waiting", 0) < asleep + count:
            await trio.sleep(0.5)

    async with open_supervisor(journal=url, agents=[steps, branches, children, sleepers]) as supervisor:
        sessions = supervisor.sessions
        if shape == "help":
            print(flush=True)
            await trio.sleep_forever()
        work = {"sleepers": put_to_sleep, "crowd": crowd}.get(shape, run)
        await measured(
            work,
            count,
            lambda: trio.to_thread.run_sync(input),
            lambda: {"here": supervisor.statistics().steps},
        )


async def bare(url, _, count):
    """The least that a lone step can cost if it is recorded before the next begins."""
    import psycopg
    import trio

    async def insert(count):
        for _ in range(count):
            connection.execute("INSERT INTO steps (entry) VALUES (%s)", ["x" * 200])

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE TABLE steps (number SERIAL PRIMARY KEY, entry TEXT)")
        await measured(insert, count, lambda: trio.to_thread.run_sync(input))


async def dbos(url, shape, count):
    import asyncio

    from dbos import DBOS

    DBOS(
        config={"name": "bench", "system_database_url": url, "log_level": "ERROR", "application_version": "1"}
    )
    step = DBOS.step()(act)

    @DBOS.workflow()
    async def steps(count):
        return len([await step(number) for number in range(count)])

    @DBOS.workflow()
    async def child():
        return await step(0)

    @DBOS.workflow()
    async def children(count):
        handles = [await DBOS.start_workflow_async(child) for _ in range(count)]
        return len([await handle.get_result() for handle in handles])

    async def crowd(count):
        return sum(await asyncio.gather(*map(steps, shares(count))))

    async def run(count):
        assert await {"steps": steps, "crowd": crowd, "children": children}[shape](count) == count

    DBOS.launch()
    await measured(run, count, lambda: asyncio.to_thread(input))


if __name__ == "__main__":
    who, url, shape, count = sys.argv[1:]
    if who == "dbos":
        import uvloop

        uvloop.run(dbos(url, shape, int(count)))
    else:
        import trio

        trio.run(globals()[who], url, shape, int(count))

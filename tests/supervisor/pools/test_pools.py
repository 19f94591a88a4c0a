"""`Pool` and `AsyncioPool`, with real threads, loops, signals and processes."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import itertools
import os
import queue
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
import trio

from creche.agents import Agent, ConfigError, ProviderError, ToolContext, tool
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import (
    Allow,
    AsyncioPool,
    AsyncioSession,
    Closed,
    ConversationalChain,
    Job,
    JournalError,
    Pool,
    PoolSession,
    Retry,
    RetryPolicy,
    Rules,
    RunError,
    SequentialChain,
    Session,
    Supervisor,
    events,
)
from scripts import agent_playing
from support import completion, http, serving

WAIT = 30  # Only a failing test waits this long.
tenant = contextvars.ContextVar("tenant")


def echo(**options):
    return Agent(ScriptedModel(lambda request: request.messages[-1].content + "!", **options))


def using(function):
    """An agent that calls one tool, and answers with its result."""

    def answer(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else call(agent.tools[0].name)

    agent = Agent(ScriptedModel(answer), tools=[function])
    return agent


def stuck():
    """An agent whose first model call never returns, and the event of that call's start."""
    started = threading.Event()

    async def hang(_):
        started.set()
        await trio.sleep_forever()

    return Agent(ScriptedModel([hang, "resumed"])), started


# One test serves both pools: it runs under asyncio, and these hide which kind it has.


def under_asyncio(test):
    @functools.wraps(test)
    def run(*args, **fixtures):
        asyncio.run(test(*args, **fixtures))

    return run


def both(test):
    return pytest.mark.parametrize("kind", [Pool, AsyncioPool])(under_asyncio(test))


async def done(value):
    if isinstance(value, concurrent.futures.Future):
        return value.result(WAIT)
    return await value if inspect.isawaitable(value) else value


@contextlib.asynccontextmanager
async def inside(manager):
    async with contextlib.AsyncExitStack() as stack:
        yield await done(
            (stack.enter_context if hasattr(manager, "__enter__") else stack.enter_async_context)(manager)
        )


async def take(items):
    return next(items) if hasattr(items, "__next__") else await anext(items)


async def listed(items):
    return list(items) if hasattr(items, "__next__") else [item async for item in items]


async def happens(event):
    assert await asyncio.to_thread(event.wait, WAIT)


@pytest.mark.parametrize(
    ("original", "copy"),
    [(Supervisor, Pool), (Supervisor, AsyncioPool), (Session, PoolSession), (Session, AsyncioSession)],
)
def test_every_public_method_is_there_with_its_parameters(original, copy):
    def parameters(method):
        return list(inspect.signature(getattr(method, "fget", method)).parameters.values())[1:]

    for name in vars(original):
        if not name.startswith("_"):
            assert parameters(getattr(copy, name)) == parameters(getattr(original, name))


@both
async def test_sessions_run_step_take_mail_and_are_forgotten(kind, tmp_path):
    async with inside(kind(journal=tmp_path / "runs.db")) as pool:
        assert (await done(pool.run(echo(), "a"))).output == "a!"
        assert (await done(pool.submit(echo(), "b"))).output == "b!"
        session = await done(pool.create(echo(), id="s"))
        await done(session.send("c"))
        assert (await done(session.step())).final_result == "c!"
        await done(session.run("d"))
        assert [message.content for message in session.conversation] == ["c", "c!", "d", "d!"]
        assert (await done(pool.get(session.id))).output == "d!"
        await done(pool.forget("s"))
        assert await done(pool.get("s")) is None
        assert pool.statistics().completed == 4

        session = await done(pool.spawn(stuck()[0], "e"))
        await done(session.cancel())
        assert (await done(session.result())).reason == "cancelled"
        await done(pool.drain())
        with pytest.raises(Closed, match="drained"):
            await done(pool.run(echo(), "f"))


@both
async def test_an_approval_resumes_its_session_with_the_first_callers_context(kind):
    async def whose() -> str:
        return tenant.get()

    async with inside(kind(permission=Rules(ask="*"))) as pool:
        tenant.set("asker")
        session = await done(pool.spawn(using(whose), "go"))
        assert (await done(session.result())).status == "waiting"
        tenant.set("approver")
        [approval] = await done(pool.approvals())
        await done(pool.decide(approval.id, Allow()))
        assert (await done(session.result())).output == "asker"


@both
async def test_hooks_run_off_the_trio_loop_in_the_callers_context(kind):
    seen = {}

    def hook(name, answer=lambda _: None):
        def note(argument):
            place = (
                "trio"
                if trio.lowlevel.in_trio_run()
                else threading.current_thread() is threading.main_thread()
            )
            seen.setdefault(name, set()).add((place, tenant.get()))
            return answer(argument)

        return note

    agent = Agent(
        ScriptedModel([ProviderError("down", status=500), call("time"), "ok"]),
        tools=[tool(lambda: 1, name="time")],
    )
    options = {
        "permission": [Rules(allow="*"), hook("permission", lambda _: Allow())],
        "retry": hook("retry", lambda _: Retry()),
        "on_event": hook("on_event"),
    }
    job = Job("go", on_phase=hook("on_phase"), on_tool_progress=hook("on_tool_progress"))
    async with inside(kind(**options)) as pool:
        tenant.set("acme")
        shape = hook("shape", lambda outgoing: outgoing.messages)
        async with inside(pool.map(agent, [job], shape=shape, on_chunk=hook("on_chunk"))) as results:
            assert (await take(results)).output == "ok"
    assert len(seen) == 7
    assert all(places == {(kind is AsyncioPool, "acme")} for places in seen.values())


@both
async def test_a_retry_policy_still_bounds_the_wait_that_a_server_asks_for(kind):
    agent = Agent(ScriptedModel([ProviderError("later", status=429, retry_after=20)]))
    async with inside(kind(retry=RetryPolicy(max_outage=10))) as pool:
        assert "beyond max_outage" in str((await done(pool.run(agent, "go"))).error)


@both
async def test_a_stream_gives_every_event_and_leaving_it_does_not_stop_the_run(kind):
    async with inside(kind()) as pool:
        session = await done(pool.create(echo(latency=0.01)))
        async with inside(session.stream("x" * 4000)) as stream:
            seen = await listed(stream)
        assert (
            "".join(each.chunk.text for each in seen if isinstance(each, events.Streamed)) == "x" * 4000 + "!"
        )
        assert (type(seen[0]), type(seen[-1])) == (events.RunStarted, events.RunEnded)
        async with inside(session.stream("again")):
            pass
        assert (await done(session.result())).output == "again!"


@both
async def test_a_reader_that_does_not_read_holds_up_nothing_and_is_told_what_it_missed(kind):
    async with inside(kind()) as pool:
        session = await done(pool.create(echo()))
        async with inside(session.stream("x" * 40_000)) as stream:
            assert (await done(session.result())).status == "completed"
            first, *rest = await listed(stream)
    assert first.missed > 5000
    assert isinstance(rest[-1], events.RunEnded)


@both
async def test_map_delivers_results_while_its_input_blocks(kind):
    inbox, readers = queue.Queue(), set()

    def jobs():
        for job in iter(inbox.get, None):
            readers.add(threading.get_ident())
            yield job
        raise OSError("the broker is gone")

    async with inside(kind()) as pool, inside(pool.map(echo(), jobs())) as results:
        for word in "abc":
            inbox.put(word)
            assert (await take(results)).output == f"{word}!"
        inbox.put(None)
        with pytest.raises(OSError, match="broker"):
            await take(results)
    assert len(readers) == 1


@both
@pytest.mark.parametrize("is_async", [False, True])
async def test_map_reads_an_endless_input_only_so_far(kind, is_async):
    count = itertools.count()

    async def endless():
        while True:
            yield str(next(count))

    async with inside(kind(max_sessions=4)) as pool:
        async with inside(pool.map(echo(), endless() if is_async else map(str, count))) as results:
            assert len({(await take(results)).index for _ in range(30)}) == 30
        assert pool.statistics().running == 0
        with pytest.raises(ConfigError, match="not one str"):
            async with inside(pool.map(echo(), "abc")):
                pass
    assert next(count) < 30 + 300


@both
async def test_chains_compose_and_a_conversations_callers_take_turns(kind):
    model = ScriptedModel(lambda request: str(len(request.messages)), latency=0.01)
    async with inside(kind()) as pool:
        row = SequentialChain([pool.chain(echo()), SequentialChain([pool.chain(echo())])])
        assert await done(row.invoke({"input": "a"})) == {"output": "a!!"}
        talk = ConversationalChain(pool.chain(Agent(model)))
        turn = functools.partial(asyncio.to_thread, talk.invoke) if kind is Pool else talk.invoke
        answers = await asyncio.gather(*(turn({"input": "hi"}) for _ in range(3)))
        assert sorted(answer["output"] for answer in answers) == ["1", "3", "5"]
        with pytest.raises(RunError):
            await done(SequentialChain([pool.chain(Agent(ScriptedModel([])))]).invoke({"input": "a"}))


def test_blocking_and_async_chains_do_not_mix():
    class Async:
        async def invoke(self, values):
            return {}

    with Pool() as pool, pytest.raises(ConfigError, match="every one with def"):
        SequentialChain([pool.chain(echo()), Async()])


@both
async def test_what_was_entered_outlasts_the_sessions_and_is_left_in_reverse(kind):
    log = []

    @contextlib.asynccontextmanager
    async def held(name, error=None):
        async with trio.open_nursery():
            yield name
        log.append(name)
        if error:
            raise error

    async def use():
        async with inside(kind()) as pool:
            assert await done(pool.enter(held("first"))) == "first"
            await done(pool.enter(held("second", OSError("cannot leave"))))
            with pytest.raises(ConfigError, match="async context manager"):
                await done(pool.enter([]))
            await done(pool.spawn(echo(latency=0.05), "go", on_phase=log.append))

    with pytest.raises(OSError, match="cannot leave"):
        await use()
    assert log[-3:] == ["done", "second", "first"]


@both
async def test_mcp_tools_are_held_open_for_the_pools_life(kind):
    from creche.agents.mcp import open_mcp_tools

    server = Path(__file__).parents[2] / "agents" / "mcp_server.py"
    async with inside(kind()) as pool:
        tools = await done(pool.enter(open_mcp_tools([sys.executable, server], only=["add"])))
        agent = Agent(ScriptedModel([call("add", a=2, b=3), "ok"]), tools=tools)
        assert (await done(pool.run(agent, "go"))).conversation[2].content == "5"


@both
async def test_bad_options_raise_as_themselves(kind, tmp_path):
    with pytest.raises(ConfigError, match="max_sessions"):
        kind(max_session=1)
    cases = [
        ({"max_sessions": 0}, ConfigError),
        ({"on_event": [1]}, ConfigError),
        ({"journal": tmp_path}, JournalError),
    ]
    for options, error in cases:
        with pytest.raises(error):
            async with inside(kind(**options)):
                pass
    async with inside(kind()) as pool:
        with pytest.raises(ConfigError, match="temperature"):
            pool.submit(echo(), "go", temprature=1)
        with pytest.raises(ConfigError, match="must be an Agent"):
            await done(pool.submit("agent", "go"))
    assert "creche-pool" not in [thread.name for thread in threading.enumerate()]


@both
async def test_closing_waits_for_what_was_submitted_and_then_says_it_is_closed(kind):
    async with inside(kind(max_sessions=2)) as pool:
        session = await done(pool.create(echo()))
        futures = [pool.submit(echo(latency=0.01), str(n)) for n in range(10)]
    assert [future.result().output for future in futures] == [f"{n}!" for n in range(10)]
    for use in (lambda: pool.submit(echo(), "a"), lambda: session.run("a"), pool.approvals, pool.statistics):
        with pytest.raises(Closed, match="pool is closed"):
            await done(use())
    await done(pool.close())


@both
async def test_an_exception_in_the_block_suspends_and_the_next_pool_resumes(kind, tmp_path):
    agent, started = stuck()
    with contextlib.suppress(KeyError):
        async with inside(kind(journal=tmp_path / "runs.db")) as pool:
            future = pool.submit(agent, "go", id="s")
            await happens(started)
            raise KeyError
    assert (await done(future)).reason == "suspended"
    async with inside(kind(journal=tmp_path / "runs.db")) as pool:
        assert (await done(pool.run(agent, id="s"))).output == "resumed"


@both
async def test_cancelling_a_future_suspends_its_session(kind, tmp_path):
    (agent, started), ended = stuck(), threading.Event()

    def watch(event):
        if isinstance(event, events.RunEnded):
            ended.set()

    async with inside(kind(journal=tmp_path / "runs.db", on_event=watch)) as pool:
        future = pool.submit(agent, "go", id="s")
        await happens(started)
        assert future.cancel()
        await happens(ended)
        assert (await done(pool.run(agent, id="s"))).output == "resumed"


# Pool alone.


def test_many_threads_share_a_pool():
    agent = echo()
    with Pool(max_sessions=8) as pool, concurrent.futures.ThreadPoolExecutor(16) as threads:
        outputs = list(threads.map(lambda n: pool.run(agent, str(n)).output, range(200)))
    assert outputs == [f"{n}!" for n in range(200)]


def test_calls_that_race_with_closing_are_all_answered():
    def submit_until_closed(pool, futures):
        with contextlib.suppress(Closed):
            while True:
                futures.append(pool.submit(echo(), "go"))

    for suspend in [False, True] * 5:
        pool, futures = Pool(max_sessions=4, max_queued=4), []
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            feeders = [threads.submit(submit_until_closed, pool, futures) for _ in range(3)]
            pool.run(echo(), "go")
            pool.close(suspend=suspend)
        assert [feeder.exception() for feeder in feeders] == [None] * 3
        assert all(future.done() for future in futures)


def test_submit_waits_while_the_pool_is_full():
    agent, started = stuck()
    with Pool(max_sessions=1, max_queued=0) as pool, concurrent.futures.ThreadPoolExecutor(1) as threads:
        first = pool.submit(agent, "go")
        assert started.wait(WAIT)
        second = threads.submit(pool.submit, echo(), "next")
        assert not concurrent.futures.wait([second], 0.1).done
        first.cancel()
        assert second.result(WAIT).result(WAIT).output == "next!"


def test_tools_hooks_and_done_callbacks_may_call_the_pool_even_as_it_closes():
    outputs, has_callback = [], threading.Event()

    def nested() -> str:
        return pool.run(echo(), "tool").output

    def permission(_):
        assert has_callback.wait(WAIT)
        outputs.append(pool.run(echo(latency=0.05), "hook").output)
        return Allow()

    def callback(future):
        pool.close()
        outputs.extend([future.result().output, pool.submit(echo(), "callback").result(WAIT).output])

    with Pool(permission=permission) as pool:
        pool.submit(using(nested), "go").add_done_callback(callback)
        has_callback.set()
    assert outputs == ["hook!", "tool!", "callback!"]


def test_an_async_tool_that_would_block_the_pools_loop_is_told_so():
    async def nested() -> str:
        assert pool.statistics().running == 1
        return pool.run(echo(), "a").output

    with Pool() as pool:
        assert "with def, not async def" in pool.run(using(nested), "go").output


# AsyncioPool alone.


@under_asyncio
async def test_async_tools_hooks_and_input_run_on_the_hosts_loop():
    loops, chunks = [], asyncio.Queue()

    async def nested() -> str:
        loops.append(asyncio.get_running_loop())
        return (await pool.run(echo(), "abcd")).output

    async def permission(_):
        loops.append(asyncio.get_running_loop())
        return Allow()

    async def jobs():
        async with asyncio.timeout(WAIT):
            task = asyncio.current_task()
            yield Job("go", on_chunk=chunks.put_nowait)
            loops.append(asyncio.current_task() is task and task.get_loop())

    async with AsyncioPool(permission=permission) as pool, pool.map(using(nested), jobs()) as results:
        assert (await chunks.get()).text == "nested"
        assert [result.output async for result in results] == ["abcd!"]
    assert loops == [asyncio.get_running_loop()] * 3


@under_asyncio
async def test_cancelling_the_caller_reaches_its_tool_and_leaves_the_session_free(tmp_path):
    started, log = asyncio.Event(), []

    async def charge() -> str:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            log.append("cleaned up")

    async with AsyncioPool(journal=tmp_path / "runs.db") as pool:
        task = asyncio.create_task(pool.run(using(charge), "go", id="s"))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert log == ["cleaned up"]
        assert "unknown" in (await pool.run(using(charge), id="s")).output


@under_asyncio
async def test_a_read_that_times_out_loses_no_result():
    async with AsyncioPool(max_sessions=2) as pool, pool.map(echo(latency=0.002), ["a"] * 50) as results:
        indexes = []
        with contextlib.suppress(StopAsyncIteration):
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0.001):
                        indexes.append((await anext(results)).index)
    assert sorted(indexes) == list(range(50))


@under_asyncio
async def test_cancelling_a_close_suspends_what_it_waited_for():
    agent, started = stuck()
    async with AsyncioPool() as pool:
        future = pool.submit(agent, "go")
        await happens(started)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.close(), 0.05)
    assert (await future).reason == "suspended"


def test_an_asyncio_pool_works_only_while_entered_and_may_be_entered_again():
    pool = AsyncioPool()

    async def use():
        async with pool:
            with pytest.raises(ConfigError, match="already open"):
                await pool.__aenter__()
            return (await pool.run(echo(), "a")).output

    with pytest.raises(Closed, match="async with pool"):
        asyncio.run(pool.run(echo(), "a"))
    assert [asyncio.run(use()), asyncio.run(use())] == ["a!", "a!"]


# Whole processes.

PRELUDE = """
import asyncio, os, signal, sys, threading, time, trio
from creche.agents import Agent, provider_for
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import AsyncioPool, Closed, Pool, events

started = threading.Event()

async def hang(_):
    started.set()
    await trio.sleep_forever()

def report(event):
    if isinstance(event, events.RunEnded):
        print(event.result.reason, flush=True)

def interrupt():
    started.wait()
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
agent, options = Agent(ScriptedModel(hang)), {"journal": "runs.db", "on_event": report}
"""


def program(folder, text):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(text)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def resumed(folder):
    with Pool(journal=folder / "runs.db") as pool:
        return pool.run(echo(), id="s").output


@pytest.mark.parametrize(
    "text",
    [
        "Pool(**options).run(agent, 'go', id='s')",
        "with Pool(**options) as pool: pool.submit(agent, 'go', id='s').result()",
        "with Pool(**options) as pool: pool.spawn(agent, 'go', id='s')",
        "async def main():\n async with AsyncioPool(**options) as pool: await pool.run(agent, 'go', id='s')\n"
        "asyncio.run(main())",
    ],
    ids=["run", "future", "closing", "asyncio"],
)
def test_ctrl_c_suspends(tmp_path, text):
    ended = program(tmp_path, f"threading.Thread(target=interrupt).start()\n{text}")
    assert (ended.stdout, ended.stderr.splitlines()[-1]) == ("suspended\n", "KeyboardInterrupt")
    assert resumed(tmp_path) == "go!"


@pytest.mark.parametrize(
    "text",
    [
        "Pool(**options).submit(agent, 'go', id='s'); started.wait()",
        "async def main():\n pool = await AsyncioPool(**options).__aenter__()\n"
        " await pool.spawn(agent, 'go', id='s'); await asyncio.to_thread(started.wait)\nasyncio.run(main())",
    ],
    ids=["blocking", "asyncio"],
)
def test_a_pool_that_nobody_closed_suspends_at_exit(tmp_path, text):
    ended = program(tmp_path, text)
    assert (ended.returncode, ended.stderr) == (0, "")
    with Pool(journal=tmp_path / "runs.db") as pool:
        assert pool.get("s").reason == "suspended"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_make_its_own_pool(tmp_path):
    ended = program(
        tmp_path,
        """
        agent = Agent(ScriptedModel(lambda _: "works"))
        with Pool(journal="parent.db") as pool:
            if not os.fork():
                try:
                    pool.submit(agent, "go")
                except Closed as error:
                    print("fork" in str(error))
                with Pool(journal="child.db") as own:
                    print(own.run(agent, "go").output)
                sys.exit()
            print(os.wait()[1], pool.run(agent, "go").output)
        """,
    )
    assert ended.stdout.split() == ["True", "works", "0", "works"]


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs /dev/fd")
async def test_a_hundred_pools_leave_no_thread_or_socket_behind(tmp_path):
    text = """
        import gc
        gc.disable()
        trio._core._thread_cache.IDLE_TIMEOUT = 0.2  # Trio keeps its idle threads, for any pool, for 10 s.

        def look() -> str:
            return "seen"

        agent = Agent(provider_for("openai-chat:m", base_url=URL, api_key="none"), tools=[look])

        async def main():
            async with AsyncioPool(journal="runs.db") as pool:
                assert (await pool.run(agent, "go")).output == "done"

        before = set(os.listdir("/dev/fd"))
        for _ in range(50):
            with Pool(journal="runs.db") as pool:
                assert pool.run(agent, "go").output == "done"
            asyncio.run(main())
            assert "creche-pool" not in [thread.name for thread in threading.enumerate()]
        for thread in threading.enumerate()[1:]:
            thread.join(30)
        for _ in range(100):  # A thread that has been joined may still be ending, in the C library.
            if left := set(os.listdir("/dev/fd")) - before:
                time.sleep(0.05)
        print(threading.active_count(), *(os.path.realpath(f"/dev/fd/{each}") for each in left))
    """
    replies = [http(completion(None, ("c1", "look", "{}"))), http(completion("done"))] * 100
    async with serving(*replies) as server:
        ended = await trio.to_thread.run_sync(program, tmp_path, text.replace("URL", repr(server.url)))
    assert (ended.stderr, ended.stdout, len(server.requests)) == ("", "1\n", 200)


def test_only_naming_a_pool_imports_asyncio():
    text = "import sys, creche.supervisor as s; print('asyncio' in sys.modules, s.AsyncioPool.__name__)"
    assert subprocess.check_output([sys.executable, "-c", text], text=True) == "False AsyncioPool\n"


@pytest.mark.parametrize("hook", ["permission", "review", "on_event", "shape", "retry"])
def test_a_hook_that_exits_harms_no_other_session(hook):
    ran = []

    def effect(context: ToolContext) -> str:
        """Take effect."""
        ran.append(context.session_id)

    def exit_for_one(about):
        if about.session_id == "doomed":
            sys.exit(1)
        return about.messages if hook == "shape" else Allow()

    agent = agent_playing(call("effect"), tools=[effect])
    failing = Agent(ScriptedModel([ProviderError("busy", status=503)]))
    with Pool(**{hook: exit_for_one}) as pool:
        pool.spawn(failing if hook == "retry" else agent, "go", id="doomed", max_iterations=2).result()
        assert pool.run(agent, "go", id="other").status == "completed"
    assert ran == (["doomed", "other"] if hook == "on_event" else ["other"])


@pytest.mark.parametrize(("kind", "is_async"), [(Pool, False), (AsyncioPool, False), (AsyncioPool, True)])
@under_asyncio
async def test_map_reads_ahead_to_fill_the_fleet_while_the_pools_loop_is_busy(kind, is_async):
    may_read, all_read, count = threading.Event(), threading.Event(), itertools.count()

    def read(number):
        if next(count) == 49:
            all_read.set()
        return str(number)

    def jobs():
        yield "first"
        may_read.wait(30)
        yield from map(read, range(50))

    async def async_jobs():
        yield "first"
        await asyncio.to_thread(may_read.wait, 30)
        for number in range(50):
            yield read(number)

    def hog_the_loop(request):
        may_read.set()
        return str(all_read.wait(30))

    agent = Agent(ScriptedModel(hog_the_loop))
    async with (
        inside(kind(max_sessions=100)) as pool,
        inside(pool.map(agent, async_jobs() if is_async else jobs())) as results,
    ):
        assert {(await take(results)).output for _ in range(51)} == {"True"}


@pytest.mark.parametrize("stop", [asyncio.CancelledError(), BaseExceptionGroup("", [SystemExit(1)])])
def test_a_hook_whose_own_tasks_stop_has_only_failed(stop):
    def review(about):
        if about.session_id == "doomed":
            raise stop
        return Allow()

    agent = agent_playing()
    with Pool(review=review) as pool:
        assert pool.run(agent, "go", id="doomed").reason == "blocked"
        assert pool.run(agent, "go", id="other").status == "completed"

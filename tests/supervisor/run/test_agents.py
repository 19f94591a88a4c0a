"""What an agent's own features, and its models' slips, come to under a supervisor."""

import asyncio
import base64
import threading

import pytest
import structlog.testing
import trio

from creche.agents import Agent, Attachment, Message, ProviderError, ToolError, Wait, provider_for, tool
from creche.agents._base import _threads
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import Allow, AsyncioPool, Limits, Pool, Rules, open_supervisor, subagent
from support import completion, http, serving


async def run(agent, input="go", **options):
    async with open_supervisor(**options) as supervisor:
        return await supervisor.run(agent, input)


def system_prompts(model):
    return [request.messages[0].content for request in model.requests]


@pytest.mark.parametrize("empty", ["", " \n", Message("assistant", thinking="Hm.")], ids=repr)
async def test_after_an_empty_reply_the_model_is_asked_again_and_no_tool_runs_twice(empty, autojump_clock):
    charges = []

    async def charge() -> str:
        """Charge the card."""
        charges.append(1)
        return "charged"

    script = [empty, empty, call("charge"), empty, empty, "Paid."]
    result = await run(Agent(ScriptedModel(script), tools=[charge]))
    assert (result.output, charges) == ("Paid.", [1])


@pytest.mark.parametrize(("limit", "requests"), [(None, 3), (2, 2), (1, 1)])
async def test_a_model_that_stays_silent_fails_as_empty(limit, requests, autojump_clock):
    model = ScriptedModel(lambda request: "")
    result = await run(Agent(model), limits=Limits(max_iterations=limit))
    assert (result.status, result.reason, len(model.requests)) == ("failed", "empty", requests)


async def test_an_empty_turn_is_not_sent_back_to_the_server():
    async with serving(http(completion("")), http(completion("Hello."))) as server:
        result = await run(Agent(provider_for("openai-chat:m", base_url=server.url)))
    assert result.output == "Hello."
    assert all(message["content"] for message in server.requests[1].json["messages"])


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_tools_exception_is_logged_with_its_traceback(is_async):
    def price_of(item):
        return item["price"]

    def total() -> int:
        return price_of({})

    async def async_total() -> int:
        return price_of({})

    def decline() -> str:
        raise ToolError("no such order")

    tools = [tool(async_total if is_async else total, name="total"), decline]
    with structlog.testing.capture_logs() as logs:
        result = await run(Agent(ScriptedModel([[call("total"), call("decline")], "Sorry."]), tools=tools))
    [log] = logs
    assert (log["event"], log["tool"], log["session_id"]) == ("tool.failed", "total", result.session_id)
    assert "in price_of" in log["traceback"]
    assert result.conversation[2].content == "Error: KeyError: 'price'"


def doubts(request):
    assert "please" in request.messages[-1].content


@pytest.mark.parametrize("spare", [False, True])
async def test_a_failed_assert_in_a_script_fails_the_run(spare, autojump_clock):
    fallbacks = [ScriptedModel(["fine"])] if spare else []
    result = await run(Agent(ScriptedModel([doubts, "fine"]), fallbacks=fallbacks))
    assert (result.status, type(result.error)) == ("failed", AssertionError)


async def test_a_failed_assert_in_a_subagents_script_fails_its_parent(autojump_clock):
    helper = Agent(ScriptedModel([doubts, "fine"]), name="helper")
    result = await run(Agent(ScriptedModel([call("helper", task="Look."), "fine"]), tools=[subagent(helper)]))
    assert (result.status, type(result.error)) == ("failed", AssertionError)


async def test_hung_calls_of_one_tool_leave_threads_for_the_others(monkeypatch):
    monkeypatch.setattr(_threads, "MAX_THREADS", 20)
    release = threading.Event()

    @tool(timeout=0.2)
    def hang() -> None:
        release.wait()

    def greet() -> str:
        return "hello"

    model = ScriptedModel([[call("hang")] * 30, call("greet"), "Done."])
    try:
        result = await run(Agent(model, tools=[hang, greet]))
    finally:
        release.set()
    assert [message.is_error for message in result.conversation[2:32]] == [True] * 30
    assert result.conversation[-2].content == "hello"


async def test_no_log_or_printed_event_holds_an_attachments_bytes(autojump_clock):
    secret = b"a signature that must not leak"
    image = Attachment(b"\x89PNG" + secret, "image/png")
    note = Attachment(secret, "text/plain")

    async def scan() -> list[Attachment]:
        return [image, note]

    def crash(request):
        raise RuntimeError(f"cannot take {request}")

    heard = []
    model = ScriptedModel([call("scan"), ProviderError("busy", status=500), crash, ProviderError("no")])
    with structlog.testing.capture_logs() as logs:
        asking = [Message("user", "Look.", attachments=[image, note])]
        result = await run(Agent(model, tools=[scan]), asking, on_event=heard.append)
    printed = repr([logs, heard, result, result.conversation])
    assert {"session.restarting", "session.failed"} <= {log["event"] for log in logs}
    assert "image/png" in printed
    for form in (secret, base64.b64encode(image.data), base64.b64encode(secret)):
        assert form.decode() not in printed


async def test_an_instructions_hook_writes_for_each_session_and_each_run(autojump_clock):
    async def write(session):
        return f"{session.session_id}: serve {session.metadata['user']} on {session.deps['day']}."

    model, deps = ScriptedModel(lambda request: "ok"), {"day": "Monday"}
    agent = Agent(model, instructions=write)
    async with open_supervisor() as supervisor:
        session = await supervisor.create(agent, id="a", metadata={"user": "Ada"}, deps=deps)
        await session.run("Hi")
        await supervisor.run(agent, "Hi", id="b", metadata={"user": "Bo"}, deps=deps)
        deps["day"] = "Tuesday"
        await session.run("Hi")
        result = await session.run("Hi", instructions=lambda session: f"Be brief, {session.session_id}.")
    assert system_prompts(model) == [
        "a: serve Ada on Monday.",
        "b: serve Bo on Monday.",
        "a: serve Ada on Tuesday.",
        "Be brief, a.",
    ]
    assert {message.role for message in result.conversation} == {"user", "assistant"}


async def test_an_instructions_hook_that_fails_sends_nothing(autojump_clock):
    model = ScriptedModel(["ok"])
    crashed = await run(Agent(model, instructions=lambda session: session.metadata["user"]))
    wrong = await run(Agent(model, instructions=lambda session: None))
    assert (crashed.reason, type(crashed.error), wrong.reason) == ("crash", KeyError, "config")
    assert model.requests == []


def test_in_a_pool_an_instructions_hook_may_block():
    model, both = ScriptedModel(lambda request: "ok"), threading.Barrier(2, timeout=20)

    def write(session):
        both.wait()
        return "Be kind."

    with Pool(limits=Limits(max_restarts=0)) as pool:
        futures = [pool.submit(Agent(model, instructions=write), "Hi") for _ in range(2)]
    assert [future.result().output for future in futures] == ["ok", "ok"]


def test_under_asyncio_an_instructions_hook_runs_on_the_programs_loop():
    model = ScriptedModel(lambda request: "ok")

    async def write(session):
        await asyncio.sleep(0)
        return threading.current_thread().name

    async def main():
        async with AsyncioPool(agents=[Agent(model, name="served", instructions=write)]) as pool:
            await pool.sessions.result(await pool.sessions.submit("served", "Hi"))
            await pool.run(Agent(model, instructions=write), "Hi")
            await pool.run(Agent(model), "Hi", instructions=write)

    asyncio.run(main())
    assert system_prompts(model) == [threading.current_thread().name] * 3


@pytest.mark.parametrize("asks", [False, True])
async def test_sequential_tools_take_turns_in_order_while_others_run_beside_them(asks, autojump_clock):
    ended = []

    async def work(name: str, seconds: float) -> None:
        await trio.sleep(seconds)
        ended.append((name, trio.current_time()))
        if name == "b":
            raise ToolError("failed")

    tools = [tool(work, name=name, sequential=name != "read") for name in ("write", "move", "read")]
    calls = [
        call("write", name="a", seconds=3),
        call("move", name="b", seconds=2),
        call("read", name="r", seconds=1),
        call("write", name="c", seconds=1),
    ]
    async with open_supervisor(permission=Rules(allow=["*"], ask=["move"] * asks)) as supervisor:
        session = await supervisor.spawn(Agent(ScriptedModel([calls, "Done."]), tools=tools), "go")
        for approval in (await session.result()).approvals:
            await supervisor.decide(approval.id, Allow())
        assert (await session.result()).output == "Done."
    assert ended == [("r", 1), ("a", 3), ("b", 5), ("c", 6)]


async def test_a_sequential_call_that_had_not_begun_runs_after_a_restart(tmp_path):
    begun, is_busy = [], trio.Event()

    @tool(sequential=True)
    async def write(name: str) -> str:
        begun.append(name)
        if name == "b":
            is_busy.set()
            await trio.sleep_forever()
        return "written"

    agent = Agent(ScriptedModel([[call("write", name=name) for name in "abc"], "Done."]), tools=[write])
    async with open_supervisor(journal=tmp_path / "runs.db") as supervisor:
        await supervisor.spawn(agent, "go", id="s")
        await is_busy.wait()
        await supervisor.drain(0)
    assert begun == ["a", "b"]
    async with open_supervisor(journal=tmp_path / "runs.db") as supervisor:
        result = await supervisor.run(agent, id="s")
    assert begun == ["a", "b", "c"]
    assert [message.is_error for message in result.conversation[2:5]] == [False, True, False]


async def test_sequential_calls_keep_their_order_across_a_wait(autojump_clock):
    done = []

    @tool(sequential=True)
    async def pay() -> Wait:
        return Wait("paid")

    @tool(sequential=True)
    async def ship() -> str:
        done.append("shipped")
        return "shipped"

    agent = Agent(ScriptedModel([[call("pay"), call("ship")], "Done."]), tools=[pay, ship])
    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(agent, "go", id="s")
        assert ((await session.result()).reason, done) == ("signal", [])
        await supervisor.sessions.signal("s", "paid")
        assert ((await session.result()).output, done) == ("Done.", ["shipped"])

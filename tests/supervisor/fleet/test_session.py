"""Running, stepping, mailing and cancelling one session."""

import gc
import weakref

import attrs
import pytest
import trio

from creche.agents import Agent, ConfigError, Message, Reply, TextReAct, ToolContext, Usage, tool
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import Closed, Job, Limits, RunError, SessionBusy, open_supervisor


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


async def wait(seconds: float) -> str:
    """Wait."""
    await trio.sleep(seconds)
    return "waited"


def agent_for(*script, **options):
    return Agent(ScriptedModel(script, latency=1), tools=[add, wait], **options)


def said(messages):
    return [message.content for message in messages]


async def test_a_run_reports_its_answer_and_its_counts(autojump_clock):
    agent = agent_for([call("add", a=2, b=3), call("add", a=1, b=1)], "5")
    async with open_supervisor() as supervisor:
        result = await supervisor.run(agent, "What is 2 + 3?", id="sum")
    assert (result.session_id, result.status, result.reason, result.output) == ("sum", "completed", None, "5")
    assert (result.iterations, result.tool_calls, result.usage) == (2, 2, Usage(20, 10))
    assert (result.model, result.elapsed, result.error) == ("scripted", 2, None)
    assert said(result.conversation) == ["What is 2 + 3?", "", "5", "2", "5"]
    assert result.scratchpad == (
        'Action: add\nAction Input: {"a":2,"b":3}\nObservation: 5\n'
        'Action: add\nAction Input: {"a":1,"b":1}\nObservation: 2\nFinal Answer: 5'
    )
    assert result.raise_for_status() is result


async def test_calls_run_at_once_and_their_results_keep_call_order(autojump_clock):
    agent = agent_for([call("wait", seconds=5), call("add", a=1, b=1), call("wait", seconds=5)], "ok")
    async with open_supervisor() as supervisor:
        result = await supervisor.run(agent, "go")
    assert (said(result.conversation[2:5]), result.elapsed) == (["waited", "2", "waited"], 7)


async def test_a_tool_sees_its_session_and_a_key_that_no_other_call_has(autojump_clock):
    seen = []

    async def look(context: ToolContext) -> str:
        """Look."""
        seen.append(context)
        return "ok"

    for _ in range(2):
        same_id = attrs.evolve(call("look"), id="reused")
        agent = Agent(ScriptedModel([same_id, same_id, "ok"]), tools=[look])
        async with open_supervisor() as supervisor:
            await supervisor.run(agent, "go", id="s", metadata={"tenant": 7}, deps=seen)
    assert all((c.session_id, c.metadata, c.deps is seen) == ("s", {"tenant": 7}, True) for c in seen)
    assert len({context.idempotency_key for context in seen}) == 4


async def test_running_again_continues_the_conversation_with_fresh_counts(autojump_clock):
    async with open_supervisor() as supervisor:
        session = await supervisor.create(agent_for(call("add", a=1, b=2), "3", "bye"))
        await session.run("sum")
        result = await session.run("thanks")
        assert await session.result() == result == await session.run()
    assert (result.iterations, result.tool_calls, result.scratchpad) == (1, 0, "Final Answer: bye")
    assert said(session.conversation) == ["sum", "", "3", "3", "thanks", "bye"]


async def test_a_result_can_be_read_after_the_block(autojump_clock):
    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(agent_for("ok"), "go")
    assert (await session.result()).output == "ok"
    with pytest.raises(Closed):
        await session.run("more")


async def test_a_typed_answer_that_does_not_fit_goes_back_to_the_model(autojump_clock):
    @attrs.frozen
    class Total:
        amount: int

    async with open_supervisor() as supervisor:
        result = await supervisor.run(agent_for('{"amount": "x"}', '{"amount": 5}', output_type=Total), "go")
        assert result.output == (await supervisor.get(result.session_id)).output == Total(5)
    assert "amount" in result.conversation[2].content


@pytest.mark.parametrize(
    ("text", "stop", "reason"),
    [
        ("Fi", "length", "length"),
        ("Fi", "max_tokens", "length"),
        ("No", "refusal", "refusal"),
    ],
)
async def test_a_reply_that_is_no_answer_fails_the_run_and_can_be_tried_again(
    text, stop, reason, autojump_clock
):
    agent = agent_for(Reply(Message("assistant", text), stop_reason=stop), "Five")
    async with open_supervisor() as supervisor:
        result = await supervisor.run(agent, "go", id="s")
        assert (result.status, result.reason, result.output) == ("failed", reason, None)
        with pytest.raises(RunError, match=reason):
            result.raise_for_status()
        assert (await supervisor.run(agent, "go", id="s")).output == "Five"
    assert agent.model.requests[1].messages[-1].role == "user"


async def test_run_options_hold_for_one_run(autojump_clock):
    agent, other = agent_for("first", instructions="Be long."), ScriptedModel([call("wait", seconds=1), "ok"])
    options = {"tools": [wait], "instructions": "Be brief.", "temperature": 0, "max_tokens": 9}
    async with open_supervisor() as supervisor:
        session = await supervisor.create(agent)
        history = [Message("system", "Be rude."), Message("user", "go")]
        await session.run(history, model=other, tool_choice="wait", **options)
        await session.run("again")
    first, second = other.requests
    assert (first.messages[0].content, first.temperature, first.max_tokens) == ("Be brief.", 0, 9)
    assert ([each.name for each in first.tools], first.tool_choice, second.tool_choice) == (
        ["wait"],
        "wait",
        "auto",
    )
    (last,) = agent.model.requests
    assert (last.messages[0].content, last.temperature, len(last.tools)) == ("Be long.\n\nBe rude.", 0.7, 2)


async def test_stepping_by_hand(autojump_clock):
    async with open_supervisor() as supervisor:
        session = await supervisor.create(agent_for([call("add", a=1, b=2), call("nope")], "3"), "sum")
        first, second, third = [await session.step() for _ in range(3)]
        assert (await session.result()).iterations == 2
    assert (first.tool_calls, first.errors, first.is_finished, first.final_result) == (2, 1, False, "")
    assert (second.tool_calls, second.errors, second.final_result, second.usage) == (0, 0, "3", Usage(10, 5))
    assert (third.is_finished, third.usage, first.error, second.error) == (True, Usage(), None, None)


async def test_stepping_stops_at_the_limits(autojump_clock):
    agent = Agent(ScriptedModel(lambda request: call("add", a=1, b=1)), tools=[add])
    async with open_supervisor(limits=Limits(max_iterations=2)) as supervisor:
        session = await supervisor.create(agent, "go")
        steps = [await session.step() for _ in range(4)]
    assert [step.error and step.error.result.reason for step in steps] == [None, *["max_iterations"] * 3]
    assert len(agent.model.requests) == 2


async def test_mail_is_read_after_the_results_and_before_the_next_call(autojump_clock):
    agent = agent_for(call("wait", seconds=5), "ok")
    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(agent, "go")
        await trio.sleep(2)
        await session.send("one")
        await session.send("two", role="system")
    assert said(agent.model.requests[1].messages) == ["go", "", "waited", "one", "two"]


async def test_mail_during_the_last_call_keeps_the_run_going(autojump_clock):
    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(agent_for("first", "second"), "go")
        await trio.sleep(0.5)
        await session.send("and this")
        assert said((await session.result()).conversation) == ["go", "first", "and this", "second"]


async def test_mail_never_starts_an_idle_session_and_outlasts_a_limit(autojump_clock):
    agent = agent_for("first", "second")
    async with open_supervisor() as supervisor:
        session = await supervisor.create(agent)
        await session.send("go")
        await trio.sleep(100)
        assert not agent.model.requests
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: session.run(max_iterations=1))
            await trio.sleep(0.5)
            await session.send("late")
        assert (await session.result()).reason == "max_iterations"
        assert said((await session.run()).conversation) == ["go", "first", "late", "second"]


async def test_a_cancel_keeps_finished_results_and_leaves_a_valid_conversation(autojump_clock):
    agent = agent_for([call("wait", seconds=50), call("add", a=1, b=2)], "ok")
    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(agent, "go", id="s")
        await trio.sleep(5)
        await session.cancel()
        result = await session.result()
        assert (result.status, result.reason, trio.current_time()) == ("cancelled", "cancelled", 5)
        assert await supervisor.run(agent, "go", id="s") == await session.run() == result
        assert (await session.run("go on")).output == "ok"
    _, _, blocked, finished, new = agent.model.requests[1].messages
    assert (blocked.is_error, finished.content, new.content) == (True, "3", "go on")
    assert "cancelled" in blocked.content


async def test_cancelling_a_queued_an_idle_or_a_finished_session(autojump_clock):
    agent = Agent(ScriptedModel(lambda request: "ok", latency=10))
    async with open_supervisor(max_sessions=1) as supervisor:
        first, queued = await supervisor.spawn(agent, "a"), await supervisor.spawn(agent, "b")
        idle = await supervisor.create(agent, "c")
        await queued.cancel()
        await idle.cancel()
        assert trio.current_time() == 0
        await first.result()
        await first.cancel()
        statuses = [(await each.result()).status for each in (first, queued, idle)]
    assert (statuses, len(agent.model.requests)) == (["completed", "cancelled", "cancelled"], 1)


async def test_a_tool_may_cancel_its_own_session(autojump_clock):
    async def stop() -> str:
        """Stop."""
        await session.cancel()
        return "unreachable"

    async with open_supervisor() as supervisor:
        session = await supervisor.create(Agent(ScriptedModel([call("stop")]), tools=[stop]))
        assert (await session.run("go")).status == "cancelled"


@pytest.mark.parametrize(
    ("idempotent", "runs", "told"), [(True, 2, "done"), (False, 1, "outcome is unknown")]
)
async def test_a_cancelled_caller_suspends_the_session(idempotent, runs, told, autojump_clock):
    started = []

    @tool(idempotent=idempotent)
    async def charge(context: ToolContext) -> str:
        """Charge."""
        started.append(context.idempotency_key)
        await trio.sleep(10)
        return "done"

    agent = Agent(ScriptedModel([call("charge"), "ok"]), tools=[charge])
    async with open_supervisor() as supervisor:
        with trio.move_on_after(5):
            await supervisor.run(agent, "go", id="s")
        gc.collect()
        assert (await supervisor.get("s")).reason == "suspended"
        result = await supervisor.run(agent, "go", id="s")
    assert (len(started), len(set(started)), result.iterations) == (runs, 1, 2)
    assert told in result.conversation[2].content


async def test_one_session_has_one_runner(autojump_clock):
    agent = agent_for("ok")
    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(agent, "go", id="s")
        assert await supervisor.get("s") is None
        for attempt in (supervisor.run(agent, "go", id="s"), session.run("more"), supervisor.forget("s")):
            with pytest.raises(SessionBusy):
                await attempt
        assert (await session.run()).output == "ok"
        with pytest.raises(ConfigError, match="other input"):
            await supervisor.run(agent, "something else", id="s")


async def test_a_job_that_comes_again_gets_its_own_answer_after_later_turns(autojump_clock):
    model = ScriptedModel(lambda request: f"to {request.messages[-1].content}")
    agent = Agent(model)
    async with open_supervisor() as supervisor:
        first = await supervisor.run(agent, "A", id="s")
        session = await supervisor.create(agent, id="s")
        await session.run("B")
        latest = await session.run("C")
        assert await supervisor.run(agent, "A", id="s") == first
        assert await supervisor.run(agent, "C", id="s") == await supervisor.run(agent, id="s") == latest
        async with supervisor.map(agent, [Job("A", id="s")]) as results:
            assert [(result.output, result.index) async for result in results] == [("to A", 0)]
    assert len(model.requests) == 3


class Deps:
    """Something that can be referred to weakly."""


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


async def test_a_finished_session_that_nobody_holds_is_freed_without_the_collector(
    autojump_clock, no_collector
):
    deps = Deps()
    alive = weakref.ref(deps)
    async with open_supervisor() as supervisor:
        await supervisor.run(agent_for(call("add", a=1, b=1), "ok"), "go", id="s", deps=deps)
        del deps
        assert (alive(), await supervisor.get("s")) == (None, None)


async def test_a_journalled_run_lets_go_of_its_deps_as_it_ends(tmp_path, no_collector):
    deps = Deps()
    alive = weakref.ref(deps)
    async with open_supervisor(journal=tmp_path / "runs.db") as supervisor:
        await supervisor.run(agent_for(call("add", a=1, b=1), "ok"), "go", deps=deps)
        del deps
        assert alive() is None


async def test_a_react_model_that_never_acts_or_answers_is_bounded(autojump_clock):
    agent = Agent(TextReAct(ScriptedModel(lambda request: "Thought: hmm\nAction: None")), tools=[add])
    async with open_supervisor() as supervisor:
        result = await supervisor.run(agent, "go", max_iterations=3)
    assert (result.reason, result.iterations, result.output) == ("max_iterations", 3, None)


@pytest.mark.parametrize(
    ("input", "options", "remedy"),
    [
        ("go", {"max_iteration": 3}, "did you mean 'max_iterations'"),
        ("go", {"max_iterations": -1}, "above 0"),
        ("go", {"limits": {"max_iterations": 3}}, "Limits"),
        ("go", {"metadata": {"db": object()}}, "deps"),
        ("go", {"id": ""}, "1 to 500"),
        ("go", {"priority": "high"}, "number"),
        ("go", {"on_chunk": "print"}, "function"),
        ("go", {"tool_choice": "ad"}, "did you mean 'add'"),
        ("go", {"model": "anthropic:claude"}, "ANTHROPIC_API_KEY"),
        (None, {}, "some input"),
        ([{"role": "user"}], {}, "Message"),
    ],
)
async def test_a_mistake_in_the_call_is_refused_at_once(input, options, remedy, monkeypatch, autojump_clock):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    async with open_supervisor() as supervisor:
        with pytest.raises(ConfigError, match=remedy):
            await supervisor.run(agent_for("ok"), input, **options)
        assert supervisor.statistics().queued == 0


async def test_a_full_mailbox_says_so(autojump_clock):
    async with open_supervisor() as supervisor:
        session = await supervisor.create(agent_for("ok"))
        for _ in range(10_000):
            await session.send("more")
        with pytest.raises(ConfigError, match="10,000 unread"):
            await session.send("more")


async def test_a_first_job_that_comes_again_does_not_resume_a_later_turn(autojump_clock):
    agent = agent_for("first", call("wait", seconds=9), "second")
    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(agent, "one", id="s")
        await session.result()
        with trio.move_on_after(2):
            await session.run("two")
        assert (await supervisor.run(agent, "one", id="s")).output == "first"
    assert len(agent.model.requests) == 2


async def test_a_supervisor_inside_a_tool_waits_when_it_is_drained(autojump_clock):
    async def nested() -> str:
        """Run a fleet of its own."""
        async with open_supervisor() as inner:
            await inner.spawn(agent_for(call("wait", seconds=9), "done"), "go")
            await inner.drain()
            return f"drained at {trio.current_time():g}"

    agent = Agent(
        ScriptedModel([call("nested"), lambda request: request.messages[-1].content]), tools=[nested]
    )
    async with open_supervisor() as supervisor:
        assert (await supervisor.run(agent, "go")).output == "drained at 11"


async def test_watching_for_repeats_reads_each_call_once(autojump_clock):
    class Counted(dict):
        reads = 0

        def items(self):
            Counted.reads += 1
            return super().items()

    async def reads_in(steps):
        calls = [call("add", a=number, b=0) for number in range(steps)]
        script = [attrs.evolve(each, id=f"c{number}") for number, each in enumerate(calls)]
        for each in script:
            object.__setattr__(each, "arguments", Counted(each.arguments))
        Counted.reads = 0
        async with open_supervisor(limits=Limits(max_repeats=3, max_iterations=999)) as supervisor:
            assert (await supervisor.run(agent_for(*script, "done"), "go")).status == "completed"
        return Counted.reads

    assert 0 < await reads_in(40) <= 4 * await reads_in(10)

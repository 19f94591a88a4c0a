"""One durable wait: for signals, timers, questions, approvals and subagents."""

import attrs
import pytest
import trio

from creche.agents import Agent, ConfigError, Wait, tool
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import Allow, AlreadyDecided, Ask, Limits, open_sessions, open_supervisor, subagent
from scripts import agent_playing, reaches, said

DAY = 86_400


async def wait(name: str | None = None, timeout: float | None = None, prompt: str | None = None) -> Wait:
    """Wait."""
    return Wait(name, timeout=timeout, prompt=prompt)


def waiter(*lines, **options):
    return agent_playing(*lines, tools=[wait], **options)


async def test_a_signals_value_is_the_result_of_the_call_that_waited(autojump_clock):
    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(waiter(call("wait", name="paid", timeout=DAY)), "go", id="s")
        result = await session.result()
        (waiting,) = result.waits
        assert (result.status, result.reason) == ("waiting", "signal")
        assert (waiting.kind, waiting.name, waiting.until - waiting.since) == ("signal", "paid", DAY)
        await trio.sleep(3600)
        await supervisor.sessions.signal("s", "paid", {"amount": 40})
        assert (await session.result()).output == '{"amount":40}'
    assert trio.current_time() == 3600


async def test_a_timer_ends_on_time_and_is_off_the_runs_clock(autojump_clock):
    async with open_supervisor(limits=Limits(run_timeout=10)) as supervisor:
        waiting = await supervisor.run(waiter(call("wait", timeout=DAY)), "go", id="s")
        assert (waiting.status, waiting.reason) == ("waiting", "timer")
        result = await supervisor.sessions.result("s")
    assert (result.output, trio.current_time()) == ("The wait is over.", DAY)


async def test_at_the_timeout_the_model_is_told_that_no_signal_came(autojump_clock):
    async with open_supervisor() as supervisor:
        await supervisor.run(waiter(call("wait", name="paid", timeout=5)), "go", id="s")
        assert "no signal 'paid' came" in (await supervisor.sessions.result("s")).output


async def test_early_signals_are_kept_in_order_and_each_ends_one_wait(autojump_clock):
    agent = waiter(*[call("wait", name="next", timeout=5)] * 3, latency=1)
    async with open_supervisor() as supervisor:
        await supervisor.spawn(agent, "go", id="s")
        await supervisor.sessions.signal("s", "other", "not this")
        await supervisor.sessions.signal("s", "next", "first", key="a")
        await supervisor.sessions.signal("s", "next", "first again", key="a")
        await supervisor.sessions.signal("s", "next", "second")
        result = await supervisor.sessions.result("s")
    results = said(message for message in result.conversation if message.role == "tool")
    assert results == ["first", "second", "The wait timed out: no signal 'next' came."]


@pytest.mark.parametrize("sent_at", [4.999, 5, 5.001])
async def test_a_signal_that_races_the_timeout_is_delivered_exactly_once(autojump_clock, sent_at):
    agent = waiter(call("wait", name="paid", timeout=5), call("wait", name="paid", timeout=5))
    async with open_supervisor() as supervisor:
        await supervisor.run(agent, "go", id="s")
        await trio.sleep_until(sent_at)
        await supervisor.sessions.signal("s", "paid", "yes")
        result = await supervisor.sessions.result("s")
    assert said(result.conversation[:-1]).count("yes") == 1


async def test_a_waiting_session_holds_no_task_and_no_slot(autojump_clock):
    async with open_supervisor(max_sessions=2) as supervisor:
        async with supervisor.map(waiter(call("wait", timeout=DAY)), ["go"] * 100) as results:
            assert {result.reason async for result in results} == {"timer"}
        await trio.sleep(1)
        assert trio.lowlevel.current_statistics().tasks_living < 10
        assert (await supervisor.run(waiter(), "hello")).output == "hello"
        await trio.sleep(DAY)
        assert supervisor.statistics().completed == 101


async def test_other_calls_of_the_reply_run_while_one_waits(autojump_clock):
    ran = []

    async def charge() -> str:
        """Charge."""
        ran.append(trio.current_time())
        return "charged"

    script = [call("wait", timeout=9), call("charge"), call("wait", name="go on")]
    async with open_supervisor() as supervisor:
        await supervisor.run(agent_playing(script, tools=[wait, charge]), "go", id="s")
        await trio.sleep(20)
        assert [each.name for each in (await supervisor.sessions.get("s")).waits] == ["go on"]
        await supervisor.sessions.signal("s", "go on", "now")
        result = await supervisor.sessions.result("s")
    assert (said(result.conversation[2:5]), ran) == (["The wait is over.", "charged", "now"], [0])


async def test_a_question_is_listed_until_it_is_answered(autojump_clock):
    async with open_supervisor() as supervisor:
        sessions = supervisor.sessions
        await supervisor.run(waiter(call("wait", name="size", prompt="Which size?")), "go", id="s")
        (question,) = await sessions.questions()
        assert (question.session_id, question.prompt) == ("s", "Which size?")
        await sessions.signal(question.session_id, question.name, "large", by="support desk")
        assert await sessions.questions() == []
        assert (await sessions.result("s")).output == "large"
        assert [each.by for each in await sessions.record("s") if each.kind == "signalled"] == [
            "support desk"
        ]


async def test_a_signal_to_a_parent_reaches_the_subagent_that_waits_for_it(autojump_clock):
    child = waiter(call("wait", name="paid"), call("wait", timeout=60), name="clerk")
    parent = agent_playing(call("clerk", task="Collect"), tools=[subagent(child)])
    async with open_supervisor() as supervisor:
        result = await supervisor.run(parent, "go", id="s")
        assert (result.reason, result.waits[0].session_id != "s") == ("signal", True)
        await supervisor.sessions.signal("s", "paid", 1)
        assert (await supervisor.sessions.result("s")).output == "The wait is over."
    assert trio.current_time() == 60


async def test_cancelling_a_waiting_session_answers_its_call(autojump_clock):
    async with open_supervisor() as supervisor:
        await supervisor.run(waiter(call("wait", timeout=DAY)), "go", id="s")
        await supervisor.sessions.cancel("s")
        result = await supervisor.sessions.result("s")
    assert (result.reason, trio.current_time()) == ("cancelled", 0)
    assert result.conversation[-1].content == "Error: this call was cancelled. It was still waiting."


async def test_an_approval_that_nobody_answers_in_time_is_denied(autojump_clock):
    agent = waiter(call("wait", timeout=1))
    async with open_supervisor(permission=lambda _: Ask("sure?", expires=DAY)) as supervisor:
        (approval,) = (await supervisor.run(agent, "go", id="s")).approvals
        assert approval.until - approval.since == DAY
        result = await supervisor.sessions.result("s")
        assert (trio.current_time(), await supervisor.approvals()) == (DAY, [])
        assert "denied and did not run: the approval expired" in result.output
        with pytest.raises(AlreadyDecided, match="has expired"):
            await supervisor.decide(approval.id, Allow())


async def test_a_wait_outlives_its_process_and_its_tool_is_not_called_again(tmp_path):
    calls = []

    async def await_payment() -> Wait:
        """Wait for the money."""
        calls.append(1)
        return Wait("paid", timeout=DAY)

    journal = tmp_path / "runs.db"
    agent = agent_playing(call("await_payment"), tools=[await_payment])
    async with open_supervisor(journal=journal) as supervisor:
        await supervisor.run(agent, "go", id="s")
        assert (await supervisor.run(agent, id="s")).reason == "signal"
    async with open_sessions(journal) as sessions:
        await sessions.signal("s", "paid", "forty")
    async with open_supervisor(journal=journal, agents=[agent]) as supervisor:
        assert (await supervisor.sessions.result("s")).output == "forty"
    assert calls == [1]


@pytest.mark.parametrize("is_durable", [False, True])
async def test_a_subagents_wait_does_not_time_out_while_its_parent_has_the_signal(is_durable, tmp_path):
    child = waiter(call("wait", name="paid", timeout=0))
    parent = Agent(ScriptedModel([call("aide", task="go"), "done"]), tools=[subagent(child, name="aide")])
    async with open_supervisor(journal=tmp_path / "runs.db" if is_durable else None) as supervisor:
        session = await supervisor.create(parent, "go")
        await supervisor.sessions.signal(session.id, "paid", "yes")
        assert (await session.run()).output == "done"
    assert child.model.requests[-1].messages[-1].content == "yes"


async def test_a_signal_that_is_too_late_for_a_subagent_stays_with_its_parent(autojump_clock):
    aide = subagent(waiter(call("wait", name="paid", timeout=5)), name="aide")
    parent = waiter(call("aide", task="go"), call("wait", name="paid"))
    async with open_supervisor() as supervisor:
        session = await supervisor.create(attrs.evolve(parent, tools=[*parent.tools, aide]), "go")
        await session.step()  # Nobody goes on with it until it is run.
        await trio.sleep(10)
        await supervisor.sessions.signal(session.id, "paid", "late")
        assert (await session.run()).output == "late"


async def test_a_signal_that_came_in_time_wins_though_nobody_ran_until_after_the_deadline(tmp_path):
    journal = tmp_path / "runs.db"
    agent = waiter(call("wait", name="paid", timeout=0.3))
    async with open_supervisor(journal=journal) as supervisor:
        await supervisor.run(agent, "go", id="s")
        await supervisor.drain()
        await supervisor.sessions.signal("s", "paid", "in time")
    await trio.sleep(0.3)
    async with open_supervisor(journal=journal) as supervisor:
        assert (await supervisor.run(agent, id="s")).output == "in time"


@pytest.mark.parametrize(
    ("id", "name", "value", "cause"),
    [
        ("nobody", "paid", 1, "there is no session 'nobody'"),
        ("s", "", 1, "needs the name"),
        ("s", "paid", object(), "must be JSON"),
        ("s", "paid", "x" * 1_000_001, "1,000,000 bytes"),
    ],
    ids=["unknown session", "no name", "not JSON", "too large"],
)
async def test_a_bad_signal_is_refused_and_records_nothing(autojump_clock, id, name, value, cause):
    async with open_supervisor() as supervisor:
        await supervisor.run(waiter(call("wait", name="paid")), "go", id="s")
        before = await supervisor.sessions.record("s")
        with pytest.raises(ConfigError, match=cause):
            await supervisor.sessions.signal(id, name, value)
        assert await supervisor.sessions.record("s") == before
        await reaches(supervisor.sessions, "s", "waiting")


async def test_a_sequential_call_behind_a_wait_rests_until_that_has_ended(autojump_clock):
    async def ship() -> str:
        """Ship."""
        return f"shipped at {trio.current_time():g}"

    tools = [tool(each, sequential=True) for each in (wait, ship)]
    async with open_supervisor() as supervisor:
        await supervisor.run(
            agent_playing([call("wait", timeout=9), call("ship")], tools=tools), "go", id="s"
        )
        assert (await supervisor.sessions.result("s")).output == "shipped at 9"
        assert [entry.kind for entry in await supervisor.sessions.record("s")].count("resumed") == 1


def chain_of_three(*lines):
    """A session's subagent has one of its own, which plays `lines`. Then the session waits for `paid`."""
    grandchild = waiter(*lines, name="grandchild", latency=0.05)
    child = agent_playing(call("grandchild", task="Collect"), name="child", tools=[subagent(grandchild)])
    script = call("child", task="Collect"), call("wait", name="paid", timeout=0.1)
    return agent_playing(*script, tools=[wait, subagent(child)])


@pytest.mark.parametrize("is_journaled", [False, True])
@pytest.mark.parametrize("is_early", [False, True])
async def test_a_signal_for_a_subagent_arrives_once_whenever_and_however_often_it_is_sent(
    tmp_path, is_early, is_journaled
):
    agent = chain_of_three(call("wait", name="paid"))
    async with open_supervisor(journal=tmp_path / "runs.db" if is_journaled else None) as supervisor:
        session = await supervisor.create(agent, "go", id="s")
        if is_early:
            await supervisor.sessions.signal("s", "paid", "forty", key="event-1")
        await session.run()
        await supervisor.sessions.signal("s", "paid", "forty", key="event-1")
        await supervisor.sessions.signal("s", "paid", "forty", key="event-1")
        result = await supervisor.sessions.result("s")
    results = said(message for message in result.conversation if message.role == "tool")
    assert results == ["forty", "The wait timed out: no signal 'paid' came."]

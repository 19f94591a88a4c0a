"""Waking mail, `mail_tool`, `notify` and `handoff`."""

import dataclasses

import pytest
import trio

from creche.agents import Agent, ConfigError
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import (
    Allow,
    Limits,
    Rules,
    UnknownSession,
    handoff,
    mail_tool,
    open_sessions,
    open_supervisor,
)
from scripts import agent_playing, said


async def test_waking_mail_starts_a_run_and_other_mail_does_not(autojump_clock):
    agent = agent_playing()
    async with open_supervisor() as supervisor:
        session = await supervisor.create(agent)
        await session.send("one")
        await trio.sleep(1)
        assert agent.model.requests == []
        await session.send("two", wake=True)
        assert said((await session.result()).conversation) == ["one", "two", "two"]
        await session.send("three", wake=True)
        assert (await session.result()).output == "three"


async def test_two_sends_with_one_key_are_one_even_after_a_restart(tmp_path):
    agent = agent_playing()
    for _ in range(2):
        async with open_supervisor(journal=tmp_path / "runs.db", agents=[agent]) as supervisor:
            sessions = supervisor.sessions
            await sessions.result(await sessions.submit("support", "hello", id="s"))
            await sessions.send("s", "webhook", wake=True, key="event-1")
            await sessions.send("s", "webhook", wake=True, key="event-1")
            result = await sessions.result("s")
    assert said(result.conversation) == ["hello", "hello", "webhook", "webhook"]


async def test_mail_that_comes_while_no_process_runs_wakes_the_session_at_the_next_start(tmp_path):
    journal, agent = tmp_path / "runs.db", agent_playing()
    async with open_supervisor(journal=journal) as supervisor:
        await supervisor.run(agent, "hello", id="s")
    async with open_sessions(journal) as sessions:
        await sessions.send("s", "wake up", wake=True)
    async with open_supervisor(journal=journal, agents=[agent]) as supervisor:
        assert (await supervisor.sessions.result("s")).output == "wake up"


async def test_a_model_writes_to_the_sessions_that_it_may_and_wakes_them(autojump_clock):
    letters = [call("send_mail", to=to, text="Ship it") for to in ("desk-1", "desk-9", "vault")]
    writer = agent_playing(letters, name="writer", tools=[mail_tool("desk-*")])
    reader = agent_playing(name="reader")
    async with open_supervisor(agents=[writer, reader]) as supervisor:
        desk, vault = [await supervisor.create(reader, id=id) for id in ("desk-1", "vault")]
        result = await supervisor.run(writer, "go", id="w")
        assert (await supervisor.sessions.result(desk.id)).output == "Mail from session w:\nShip it"
        assert [each.kind for each in await supervisor.sessions.record(vault.id)] == ["opened"]
    sent, unknown, forbidden = said(result.conversation[2:5])
    assert sent == "Sent to desk-1."
    assert "there is no session 'desk-9'" in unknown
    assert "mail may go only to: desk-*" in forbidden


async def test_sessions_that_keep_waking_each_other_are_stopped(autojump_clock):
    def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            return last.content
        return call("send_mail", to="a" if "session a" in last.content else "b", text="Your turn")

    agent = Agent(ScriptedModel(reply, latency=1), tools=[mail_tool("*")])
    async with open_supervisor(agents=[agent], limits=Limits(max_hops=4, max_iterations=99)) as supervisor:
        both = [await supervisor.create(agent, id=id) for id in "ab"]
        await both[0].send("Begin", wake=True)
        await trio.sleep(1000)
        texts = [text for session in both for text in said((await session.result()).conversation)]
    assert sum(text.startswith("Mail from") for text in texts) == 4
    assert any("woken each other 4 times in a row (max_hops)" in text for text in texts)


@pytest.mark.parametrize("is_journaled", [False, True])
async def test_a_monitor_is_woken_once_when_a_job_ends_however_it_ends(tmp_path, is_journaled):
    boss, worker = agent_playing(name="boss"), agent_playing(name="worker")
    journal = tmp_path / "runs.db" if is_journaled else None
    async with open_supervisor(journal=journal, agents=[boss, worker]) as supervisor:
        sessions = supervisor.sessions
        monitor = await supervisor.create(boss, id="boss")
        await sessions.result(await sessions.submit("worker", "42", id="done", notify="boss"))
        assert (await sessions.result("boss")).output == "Session done completed. Its answer:\n42"
        await sessions.cancel(await sessions.submit("worker", "43", id="late", notify="boss", delay=999))
        assert (await sessions.result("boss")).output == "Session late ended cancelled (cancelled)."
        assert len((await monitor.result()).conversation) == 4


async def test_a_monitor_must_exist(autojump_clock):
    async with open_supervisor() as supervisor:
        with pytest.raises(UnknownSession, match="'nobody'"):
            await supervisor.run(agent_playing(), "go", id="s", notify="nobody")
        assert await supervisor.sessions.get("s") is None


@dataclasses.dataclass
class Refund:
    amount: int


def desks(ran, *lines):
    async def refund() -> str:
        """Refund."""
        ran.append("refund")
        return '{"amount": 40}'

    billing = agent_playing(
        None, *lines, name="billing", instructions="Bill.", tools=[refund], output_type=Refund
    )
    return agent_playing(call("handoff_to_billing"), instructions="Greet.", tools=[handoff(billing)]), billing


async def test_a_handoff_gives_the_conversation_to_the_other_agent_for_good(autojump_clock):
    support, billing = desks([], call("refund"))
    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(support, "My money", id="s")
        result = await session.result()
        assert (result.output, result.iterations) == (Refund(40), 3)
        assert (await session.run('{"amount": 1}')).output == Refund(1)
        assert (await supervisor.sessions.get("s")).agent == "billing"
    instructions, question = said(billing.model.requests[0].messages[:2])
    assert (instructions.startswith("Bill."), question) == (True, "My money")
    assert len(support.model.requests) == 1


async def test_the_first_agents_type_does_not_bind_an_answer_that_another_gave(autojump_clock):
    chat = Agent(ScriptedModel(["Hello."]), name="chat")
    typed = Agent(ScriptedModel([call("handoff_to_chat")]), tools=[handoff(chat)], output_type=Refund)
    async with open_supervisor() as supervisor:
        results = [
            await supervisor.run(typed, "Hi", id="s"),
            await supervisor.run(typed, "Hi", id="s"),
            await supervisor.get("s", agent=typed),
            await supervisor.sessions.result("s", agent=typed),
            *await supervisor.sessions.results(["s"], agent=typed),
        ]
    assert [result.output for result in results] == ["Hello."] * 5


@pytest.mark.parametrize("served", ["support", "billing"])
async def test_a_handoff_and_its_permissions_outlive_the_process(tmp_path, served):
    ran = []
    support, billing = desks(ran, call("refund"))
    options = {"journal": tmp_path / "runs.db", "permission": Rules(allow=["*"], ask=["refund"])}
    async with open_supervisor(**options) as supervisor:
        (approval,) = (await supervisor.run(support, "My money", id="s")).approvals
    async with open_supervisor(agents=support if served == "support" else billing, **options) as supervisor:
        await supervisor.decide(approval.id, Allow())
        assert (await supervisor.sessions.result("s")).output == Refund(40)
    assert (ran, len(support.model.requests)) == (["refund"], 1)


async def test_agents_that_hand_back_and_forth_share_one_limit(autojump_clock):
    billing = Agent(
        ScriptedModel(lambda _: call("handoff_to_support")), name="billing", tools=[handoff("support")]
    )
    support = Agent(
        ScriptedModel(lambda _: call("handoff_to_billing")), name="support", tools=[handoff(billing)]
    )
    async with open_supervisor() as supervisor:
        result = await supervisor.run(support, "go", max_iterations=5)
    assert result.reason == "max_iterations"
    assert (len(support.model.requests), len(billing.model.requests)) == (3, 2)


async def test_a_handoff_to_an_agent_that_is_not_here_is_an_error_for_the_model(autojump_clock):
    async with open_supervisor() as supervisor:
        result = await supervisor.run(agent_playing(call("handoff_to_x"), tools=[handoff("x")]), "go")
    assert "there is no agent named 'x' here" in result.output


@pytest.mark.parametrize("make", [lambda: handoff(3), lambda: mail_tool([]), lambda: mail_tool([1])])
def test_the_tools_refuse_what_they_cannot_use(make):
    with pytest.raises(ConfigError, match="takes"):
        make()

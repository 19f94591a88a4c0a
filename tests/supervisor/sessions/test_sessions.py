"""Reading and steering sessions, with no journal and with one."""

import pytest
import trio

from creche.agents import Agent, ConfigError, Usage, Wait
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import (
    Allow,
    AlreadyDecided,
    Deny,
    JournalError,
    Rules,
    SessionBusy,
    UnknownSession,
    handoff,
    open_sessions,
    open_supervisor,
    subagent,
)
from scripts import agent_playing, reaches, said

charges = []


async def charge(amount: int) -> str:
    """Charge."""
    charges.append(amount)
    return f"charged {amount}"


async def refund() -> str:
    """Refund."""
    return "refunded"


async def pause() -> Wait:
    """Wait for the word."""
    return Wait("go")


async def hang() -> str:
    """Never return."""
    await trio.sleep_forever()


ECHO = agent_playing(name="echo")
SHOP = agent_playing(call("charge", amount=1), call("charge", amount=2), name="shop", tools=[charge])
AGENTS = [
    ECHO,
    SHOP,
    agent_playing(call("refund"), name="asker", tools=[refund]),
    agent_playing(call("pause"), name="waiter", tools=[pause]),
    agent_playing(call("hang"), name="hanger", tools=[hang]),
    agent_playing(call("echo", task="A secret"), name="boss", tools=[subagent(ECHO)]),
]


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgresql", marks=pytest.mark.servers)])
def journal(request, tmp_path):
    if request.param == "postgresql":
        return request.getfixturevalue("postgres_url")
    return tmp_path / "runs.db" if request.param == "sqlite" else None


@pytest.fixture
async def supervisor(journal):
    charges.clear()
    permission = Rules(allow=["*"], ask=["refund"])
    async with open_supervisor(journal=journal, agents=AGENTS, permission=permission) as supervisor:
        yield supervisor


@pytest.fixture
def sessions(supervisor):
    return supervisor.sessions


async def finished(sessions, agent, input="go", **options):
    return await sessions.result(await sessions.submit(agent, input, **options))


async def test_a_submitted_job_runs_once_however_often_it_is_submitted(sessions):
    for _ in range(2):
        result = await finished(sessions, "shop", id="s", group="acme", metadata={"a": 1})
    info = await sessions.get("s")
    assert (result.output, charges) == ("charged 2", [1, 2])
    assert (info.agent, info.status, info.group, info.metadata) == ("shop", "completed", "acme", {"a": 1})
    assert (info.usage, info.cost, info.model) == (Usage(30, 15), None, "scripted")
    assert info.created <= info.updated
    with pytest.raises(ConfigError, match="already exists, with other input"):
        await sessions.submit("shop", "something else", id="s")
    with pytest.raises(ConfigError, match="already exists, for the agent 'shop'"):
        await sessions.submit(agent_name="echo", input="go", id="s")


async def test_a_job_for_an_agent_that_nobody_has_stays_queued(sessions):
    await sessions.submit("nobody", "go", id="s")
    await finished(sessions, "echo")
    assert (await sessions.get("s")).status == "queued"


@pytest.mark.parametrize(
    ("agent", "input", "options", "cause"),
    [
        ("", "go", {}, "must name an agent"),
        ("echo", [], {}, "input|message"),
        ("echo", "", {}, "needs some input"),
        ("echo", "go", {"delay": -1}, "delay"),
        ("echo", "go", {"deps": object()}, "deps cannot cross"),
        ("echo", "go", {"on_chunk": print}, "on_chunk cannot cross"),
        ("echo", "go", {"tools": [charge]}, "tools cannot cross"),
        ("echo", "go", {"temperature": "hot"}, "temperature"),
        ("echo", "go", {"metadata": {"a": object()}}, "metadata must be"),
        ("echo", "go", {"prioirty": 1}, "priority"),
        ("echo", "go", {"rerun": True}, "takes no rerun"),
        ("echo", "go", {"notify": "nobody"}, "no session 'nobody'"),
    ],
)
async def test_a_bad_job_is_refused_and_records_nothing(sessions, agent, input, options, cause):
    with pytest.raises(ConfigError, match=cause):
        await sessions.submit(agent, input, id="s", **options)
    assert await sessions.list() == []


async def test_an_unknown_session_is_named(sessions):
    assert (await sessions.get("x"), await sessions.results(["x"])) == (None, [None])
    for ask in (sessions.record, sessions.result, sessions.cancel, sessions.fork):
        with pytest.raises(UnknownSession, match="there is no session 'x'"):
            await ask("x")
    with pytest.raises(UnknownSession):
        await sessions.send("x", "hello")
    with pytest.raises(UnknownSession):
        await anext(sessions.watch("x"))


async def test_one_id_is_not_taken_for_a_list_of_its_letters(sessions):
    for ask in (sessions.get_many, sessions.results):
        with pytest.raises(ConfigError, match=r"write \['order-17'\]"):
            await ask("order-17")


async def test_sessions_are_filtered_paged_and_counted(sessions):
    for id, group in zip("abc", ["x", "y", "x"], strict=True):
        await finished(sessions, "echo", id=id, group=group)
    await sessions.submit("waiter", "go", id="d", group="x")
    await reaches(sessions, "d", "waiting")

    async def ids(**filters):
        return "".join(info.id for info in await sessions.list(**filters))

    assert [await ids(), await ids(limit=2), await ids(limit=2, after="b")] == ["abcd", "ab", "cd"]
    assert [await ids(group="x"), await ids(agent="echo"), await ids(status="waiting")] == ["acd", "abc", "d"]
    assert await ids(newest_first=True, after="c") == "ba"
    assert await sessions.counts(group="x") == {"completed": 2, "waiting": 1}
    with pytest.raises(ConfigError, match=r"no status 'wating'.*waiting"):
        await sessions.list(status="wating")


async def test_the_record_says_who_decided_and_when_and_the_second_to_answer_is_told(sessions):
    await sessions.submit("asker", "go", id="s")
    await reaches(sessions, "s", "waiting", "approval")
    (approval,) = await sessions.approvals()
    answer = await sessions.decide(approval.id, Allow(), by="day shift")
    assert (await sessions.decide(approval.id, Allow(), by="night shift")).by == "day shift"
    with pytest.raises(AlreadyDecided, match="already allowed by day shift"):
        await sessions.decide(approval.id, Deny("no"), by="night shift")
    assert (await sessions.result("s")).output == "refunded"
    record = await sessions.record("s")
    watched = [entry async for entry in sessions.watch("s", after=0) if entry.kind == "asked"]
    assert [entry.details["approval"] for entry in watched] == [approval.id]
    (decided,) = [entry for entry in record if entry.kind == "decided"]
    assert (decided.by, decided.at) == ("day shift", pytest.approx(answer.at, abs=1))
    assert [entry.number for entry in record] == list(range(len(record)))
    assert [text for entry in record for text in said(entry.messages)] == ["go", "", "refunded", "refunded"]


async def test_a_reader_that_reconnects_after_every_entry_misses_none(sessions):
    await sessions.submit("waiter", "go", id="s")
    seen = []
    while entry := await anext(sessions.watch("s", seen[-1].number if seen else None), None):
        seen.append(entry)
        if entry.kind == "ended" and entry.details["status"] == "waiting":
            await sessions.signal("s", "go", "on")
    assert seen == await sessions.record("s") == [entry async for entry in sessions.watch("s")]
    assert seen[-1].details["status"] == "completed"


@pytest.mark.parametrize(("agent", "status"), [("hanger", "running"), ("asker", "waiting"), ("x", "queued")])
async def test_a_session_can_be_cancelled_in_any_state(sessions, agent, status):
    await sessions.submit(agent, "go", id="s")
    await reaches(sessions, "s", status)
    await sessions.cancel("s", by="operator")
    assert (await sessions.get("s")).status == "cancelled"
    assert ((await sessions.result("s")).reason, await sessions.approvals()) == ("cancelled", [])


async def test_forgetting_takes_the_subagents_too_but_not_a_running_session(sessions):
    await finished(sessions, "boss", id="s")
    assert [info.agent for info in await sessions.list(parent="s")] == ["echo"]
    await sessions.forget("s")
    assert await sessions.list() == []
    await sessions.submit("hanger", "go", id="s")
    await reaches(sessions, "s", "running")
    with pytest.raises(SessionBusy):
        await sessions.forget("s")
    await sessions.cancel("s")


@pytest.mark.parametrize(("step", "again"), [(0, [1, 2]), (1, [2]), (2, []), (None, [])])
async def test_a_fork_goes_on_from_any_step_and_runs_no_earlier_call(supervisor, sessions, step, again):
    original = await finished(sessions, "shop", id="s")
    charges.clear()
    assert await sessions.fork("s", step=step, new_id="f") == "f"
    await finished(sessions, "echo")
    assert ((await sessions.get("f")).status, charges) == ("idle", [])
    fork = await supervisor.create(SHOP, id="f")
    result = await fork.run("And now?" if step is None else None, instructions="Be kind.")
    assert (said(result.conversation[:6]), charges) == (said(original.conversation), again)
    assert (await sessions.result("s")).conversation == original.conversation


@pytest.mark.parametrize(("step", "agent"), [(0, "desk"), (1, "desk"), (2, "billing"), (None, "billing")])
async def test_a_fork_is_with_the_agent_that_had_the_conversation_at_that_step(journal, step, agent):
    billing = Agent(ScriptedModel(lambda request: "billing"), name="billing")
    script = [call("refund"), call("handoff_to_billing"), "desk", "desk"]
    desk = Agent(ScriptedModel(script), name="desk", tools=[refund, handoff(billing)])
    async with open_supervisor(journal=journal, agents=[desk]) as supervisor:
        sessions = supervisor.sessions
        await finished(sessions, "desk", id="s")
        fork = await sessions.fork("s", step=step)
        assert (await sessions.get(fork)).agent == agent
        await sessions.send(fork, "Who is there?", wake=True)
        assert (await sessions.result(fork)).output == agent


async def test_a_fork_keeps_its_restrictions_and_takes_no_id_that_is_in_use(supervisor, sessions):
    await finished(sessions, "shop", id="s", tools=[])
    await supervisor.run(SHOP, id=await sessions.fork("s", step=0))
    assert charges == []
    with pytest.raises(ConfigError, match="already exists"):
        await sessions.fork("s", new_id="s")
    with pytest.raises(ConfigError, match="has 3 steps"):
        await sessions.fork("s", step=4)


async def test_a_process_with_no_agent_submits_and_watches_what_another_runs(tmp_path):
    journal = tmp_path / "runs.db"
    async with open_sessions(journal) as web, open_supervisor(journal=journal, agents=[ECHO]):
        id = await web.submit("echo", "hello", instructions="Be brief.", max_tokens=9)
        kinds = [entry.kind async for entry in web.watch(id)]
        assert (kinds, (await web.result(id)).output) == (["opened", "resumed", "replied", "ended"], "hello")
    assert ECHO.model.requests[-1].max_tokens == 9


async def test_a_reader_can_insist_that_the_journal_exists(tmp_path):
    with pytest.raises(JournalError, match="no journal"):
        async with open_sessions(tmp_path / "runs.db", create=False):
            pass
    assert list(tmp_path.iterdir()) == []

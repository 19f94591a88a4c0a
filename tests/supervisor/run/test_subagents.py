"""Supervision trees, and chains."""

import pytest
import trio

from creche.agents import Agent, ConfigError, Message, ProviderError, Usage, execute_step
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import (
    Allow,
    ConversationalChain,
    Limits,
    RateLimit,
    Rules,
    RunError,
    SequentialChain,
    events,
    open_supervisor,
    subagent,
)
from scripts import agent_playing


async def wait(seconds: float) -> str:
    """Wait."""
    await trio.sleep(seconds)
    return "waited"


def once(name, calls, tools):
    """An agent that makes `calls`, and then answers with their results."""

    def answer(request):
        results = [message.content for message in request.messages if message.role == "tool"]
        return f"{name}({','.join(results)})" if results else calls

    return Agent(ScriptedModel(answer, latency=1), name=name, tools=tools)


def parent_of(child, times=1, name="parent"):
    return once(name, [call(child.name, task="work")] * times, [subagent(child)])


def child_that_waits(seconds):
    return once("child", [call("wait", seconds=seconds)], [wait])


async def test_a_child_answers_its_parent_beyond_tool_timeout_and_its_usage_rolls_up(autojump_clock):
    async with open_supervisor(limits=Limits(tool_timeout=10)) as supervisor:
        result = await supervisor.run(parent_of(child_that_waits(9), 2), "go")
    assert result.output == "parent(child(waited),child(waited))"
    assert (result.iterations, result.usage, result.elapsed) == (2, Usage(60, 30), 13)


async def test_a_full_fleet_of_parents_that_all_delegate_does_not_deadlock(autojump_clock):
    async with (
        open_supervisor(max_sessions=1000, max_queued=0) as supervisor,
        supervisor.map(parent_of(child_that_waits(1)), ["go"] * 1000) as results,
    ):
        assert [result.output async for result in results] == ["parent(child(waited))"] * 1000
    assert trio.current_time() == 5


async def test_a_childs_failure_is_an_error_result(autojump_clock):
    child = Agent(ScriptedModel([ProviderError("bad key", status=401)]), name="child")
    async with open_supervisor() as supervisor:
        result = await supervisor.run(parent_of(child), "go")
    assert (result.status, "bad key" in result.output) == ("completed", True)


async def test_cancelling_a_parent_cancels_its_children_and_counts_their_usage(autojump_clock):
    seen = []
    async with open_supervisor(on_event=seen.append) as supervisor:
        session = await supervisor.spawn(parent_of(parent_of(child_that_waits(50), name="middle")), "go")
        await trio.sleep(10)
        await session.cancel()
        assert ((await session.result()).usage, supervisor.statistics().running) == (Usage(30, 15), 0)
    assert [event.result.reason for event in seen if isinstance(event, events.RunEnded)] == ["cancelled"] * 3


async def test_a_suspended_parent_reattaches_its_child(autojump_clock):
    child = child_that_waits(1)
    parent = parent_of(child)
    async with open_supervisor() as supervisor:
        with trio.move_on_after(3.5):
            await supervisor.run(parent, "go", id="p")
        result = await supervisor.run(parent, id="p")
    assert (result.output, [len(request.messages) for request in child.model.requests]) == (
        "parent(child(waited))",
        [1, 3, 3],
    )


async def test_childrens_asks_park_their_root_and_the_answers_resume_it(autojump_clock):
    parent = parent_of(parent_of(child_that_waits(1), 2, name="middle"))
    async with open_supervisor(permission=Rules(ask="wait", allow="*")) as supervisor:
        session = await supervisor.spawn(parent, "go", metadata={"k": 1})
        waiting, approvals = await session.result(), await supervisor.approvals()
        assert (len(approvals), set(waiting.approvals)) == (2, set(approvals))
        assert (supervisor.statistics().running, supervisor.statistics().waiting) == (0, 1)
        for approval in approvals:
            await supervisor.decide(approval.id, Allow())
        assert (await session.result()).output == "parent(middle(child(waited),child(waited)))"


async def test_cancelling_a_parked_parent_withdraws_its_childs_approval(autojump_clock):
    async with open_supervisor(permission=Rules(ask="wait", allow="*")) as supervisor:
        session = await supervisor.spawn(parent_of(child_that_waits(1)), "go")
        await session.result()
        await session.cancel()
        assert await supervisor.approvals() == []


async def test_children_share_their_parents_token_limit(autojump_clock):
    child = Agent(ScriptedModel(lambda request: call("wait", seconds=1)), name="child", tools=[wait])
    async with open_supervisor(limits=Limits(max_total_tokens=150)) as supervisor:
        result = await supervisor.run(parent_of(child, 3), "go")
    assert result.reason == "max_total_tokens"
    assert 150 <= result.usage.total_tokens <= 150 + 2 * 15


async def test_depth_and_fan_out_are_bounded(autojump_clock):
    deep = child_that_waits(1)
    for level in range(4):
        deep = parent_of(deep, name=f"level{level}")
    async with open_supervisor(limits=Limits(max_depth=2, max_children=3)) as supervisor:
        too_deep = await supervisor.run(deep, "go")
        too_wide = await supervisor.run(parent_of(child_that_waits(1), 5), "go")
    assert too_deep.output.startswith("level3(level2(level1(Error: subagents may be 2 deep")
    assert (too_wide.output.count("waited"), too_wide.output.count("max_children")) == (3, 2)


async def test_a_subagent_outside_a_supervisor_says_so(autojump_clock):
    step = await execute_step(parent_of(child_that_waits(1)), [Message("user", "go")])
    assert "under a supervisor" in step.conversation[-1].content


def writer(change):
    return Agent(ScriptedModel(lambda request: change("+".join(each.content for each in request.messages))))


async def test_a_sequence_feeds_each_output_to_the_next_chain(autojump_clock):
    class Count:
        async def invoke(self, values):
            return {"output": {"length": len(values["input"])}, "for": values["user"]}

    async with open_supervisor() as supervisor:
        chain = SequentialChain(
            [supervisor.chain(writer(str.upper)), Count(), supervisor.chain(writer(str.upper))]
        )
        assert await chain.invoke({"input": "abc", "user": 7}) == {"output": '{"LENGTH":3}', "for": 7}


async def test_a_conversational_chain_remembers_its_latest_turns(autojump_clock):
    async with open_supervisor() as supervisor:
        chain = ConversationalChain(supervisor.chain(writer(lambda text: f"({text})")), max_turns=1)
        outputs = [(await chain.invoke({"input": text}))["output"] for text in "abc"]
    assert outputs == ["(a)", "(a+(a)+b)", "(b+(a+(a)+b)+c)"]


async def test_a_chain_raises_what_it_cannot_answer(autojump_clock):
    async with open_supervisor() as supervisor:
        chain = supervisor.chain(Agent(ScriptedModel([ProviderError("no", status=400)])))
        with pytest.raises(ConfigError, match="input"):
            await chain.invoke({"question": "?"})
        with pytest.raises(RunError, match="refused"):
            await chain.invoke({"input": "?"})


async def test_a_child_that_fails_with_its_parents_endpoint_goes_on_when_the_parent_does(autojump_clock):
    quota = ProviderError("spent", status=402)
    model = ScriptedModel([call("child", task="work"), call("wait", seconds=1), quota, "child done", "done"])
    parent = Agent(model, tools=[subagent(Agent(model, name="child", tools=[wait]))])
    async with open_supervisor() as supervisor:
        failed = await supervisor.run(parent, "go", id="p")
        assert (failed.status, failed.reason, failed.error) == ("failed", "quota", quota)
        result = await supervisor.run(parent, "go", id="p")
    assert [message.content for message in result.conversation[2:]] == ["child done", "done"]


async def test_cancelling_a_waiting_child_lets_its_parent_go_on(autojump_clock):
    child = child_that_waits(1)
    async with open_supervisor(permission=Rules(ask="wait", allow="*")) as supervisor:
        session = await supervisor.spawn(parent_of(child), "go")
        (approval,) = (await session.result()).approvals
        await trio.sleep(1)
        await (await supervisor.create(child, id=approval.session_id)).cancel()
        await trio.sleep(5)
        assert "cancelled" in (await session.result()).output


async def test_a_throttled_subagent_lends_its_parents_place_to_other_models(autojump_clock):
    child = Agent(ScriptedModel(lambda _: "done", name="scarce"), name="child")
    parent = agent_playing(call("child", task="Do it"), tools=[subagent(child)])
    other = Agent(ScriptedModel(["at once"], name="other"))
    async with open_supervisor(
        max_sessions=2, rate_limits={"scarce": RateLimit(requests_per_minute=2)}
    ) as supervisor:
        for _ in range(4):
            await supervisor.spawn(parent, "go")
        await trio.sleep(1)
        await supervisor.run(other, "go")
    assert other.model.called_at == [1]

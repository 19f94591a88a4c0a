"""Permission hooks and approvals."""

import gc

import pytest
import trio

from creche.agents import Agent, ConfigError
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import Allow, Ask, Deny, Limits, Rules, open_supervisor


@pytest.fixture
def ran():
    return []


@pytest.fixture
def agent_for(ran):
    async def add(a: int, b: int = 1) -> int:
        """Add two integers."""
        ran.append((a, b))
        return a + b

    def make(*calls):
        model = ScriptedModel(lambda request: "ok" if len(request.messages) > 1 else list(calls))
        return Agent(model, tools=[add])

    return make


def ask_above_10(request):
    return Ask("large") if request.call.arguments["a"] > 10 else Allow()


def results(result):
    return [message.content for message in result.conversation if message.role == "tool"]


async def test_a_hook_sees_the_clean_name_and_valid_arguments_with_defaults(agent_for, ran, autojump_clock):
    seen = []

    def hook(request):
        seen.append(
            (
                request.call.name,
                dict(request.call.arguments),
                request.session_id,
                request.metadata,
                request.deps,
            )
        )
        request.call.arguments["a"] = 666
        return Allow()

    agent = agent_for(call("add<|channel|>commentary", a="3"), call("add", a="x"), call("nope"))
    async with open_supervisor(permission=hook) as supervisor:
        result = await supervisor.run(agent, "go", id="s", metadata={"k": 1}, deps="db")
    assert (seen, ran, results(result)[0]) == (
        [("add", {"a": 3, "b": 1}, "s", {"k": 1}, "db")],
        [(3, 1)],
        "4",
    )


@pytest.mark.parametrize(
    "hooks",
    [
        [lambda request: Deny("no")],
        [lambda request: 1 / 0],
        [lambda request: True],
        [lambda request: None],
        [lambda request: Allow],
        [lambda request: Allow({"a": "many"})],
        [lambda request: Allow("a")],
        [lambda request: Ask("?"), lambda request: Deny("no"), lambda request: Allow()],
        [lambda request: Allow({"a": 1}), lambda request: Allow({"a": 2})],
        [
            lambda request: Deny("no") if request.call.arguments["a"] > 9 else Allow(),
            lambda request: Allow({"a": 50}),
        ],
        [Rules()],
        [Rules(allow=["*"], ask=["add"], deny=["a*"])],
    ],
)
async def test_anything_but_a_clear_yes_denies(hooks, agent_for, ran, autojump_clock):
    async with open_supervisor(permission=hooks) as supervisor:
        result = await supervisor.run(agent_for(call("add", a=5)), "go")
    assert (result.output, ran) == ("ok", [])
    assert "denied" in results(result)[0]


async def test_a_rewrite_is_shown_to_the_other_hooks_and_told_to_the_model(agent_for, ran, autojump_clock):
    def clamp(request):
        return Allow({**request.call.arguments, "a": min(request.call.arguments["a"], 10)})

    async with open_supervisor(permission=[ask_above_10, clamp]) as supervisor:
        result = await supervisor.run(agent_for(call("add", a=100), call("add", a=2)), "go")
    changed, untouched = results(result)
    assert (sorted(ran), untouched) == ([(2, 1), (10, 1)], "3")
    assert all(part in changed for part in ('{"a":100}', '{"a":10,"b":1}', "11"))


async def test_a_hook_may_wait_for_a_person_off_every_clock(agent_for, autojump_clock):
    async def slow(request):
        await trio.sleep(86_400)
        return Allow()

    async with open_supervisor(permission=slow, limits=Limits(run_timeout=5, tool_timeout=5)) as supervisor:
        assert results(await supervisor.run(agent_for(call("add", a=1)), "go")) == ["2"]


async def test_one_ask_parks_all_the_calls_until_every_one_is_answered(agent_for, ran, autojump_clock):
    agent = agent_for(call("add", a=1), call("add", a=20), call("add", a=30))
    async with open_supervisor(permission=[Rules(allow="add"), ask_above_10]) as supervisor:
        session = await supervisor.spawn(agent, "go", metadata={"k": 1})
        waiting = await session.result()
        first, second = await supervisor.approvals()
        assert (waiting.status, waiting.approvals) == ("waiting", [first, second])
        assert (first.reason, first.call.arguments, first.metadata) == ("large", {"a": 20, "b": 1}, {"k": 1})
        await supervisor.decide(first.id, Allow())
        await session.send("mail")
        await trio.sleep(86_400)
        assert (ran, await supervisor.approvals(), (await session.run()).approvals) == (
            [],
            [second],
            [second],
        )
        await supervisor.decide(second.id, Deny("too much"))
        result = await session.result()
    assert (result.status, result.iterations, sorted(ran)) == ("completed", 2, [(1, 1), (20, 1)])
    assert ("too much" in results(result)[2], result.conversation[-2].content) == (True, "mail")


async def test_a_reviewers_edit_is_validated_runs_once_and_is_told_to_the_model(
    agent_for, ran, autojump_clock
):
    agent = agent_for(call("add", a=100, b=1))
    async with open_supervisor(permission=Rules(ask="add")) as supervisor:
        (approval,) = (await supervisor.run(agent, "go", id="s")).approvals
        with pytest.raises(ConfigError, match="do not fit add"):
            await supervisor.decide(approval.id, Allow({"a": "ten"}))
        await supervisor.decide(approval.id, Allow({"a": 10, "b": 1}))
        result = await supervisor.run(agent, "go", id="s")
    assert (result.status, ran) == ("completed", [(10, 1)])
    assert 'from {"a":100,"b":1} to {"a":10,"b":1}' in results(result)[0]


async def test_a_reviewer_cannot_edit_past_a_denial(agent_for, ran, autojump_clock):
    hooks = [ask_above_10, lambda request: Deny("never") if request.call.arguments["a"] > 500 else Allow()]
    async with open_supervisor(permission=hooks) as supervisor:
        session = await supervisor.spawn(agent_for(call("add", a=100)), "go")
        await supervisor.decide((await session.result()).approvals[0].id, Allow({"a": 1000}))
        assert ("never" in results(await session.result())[0], ran) == (True, [])


async def test_the_same_answer_again_changes_nothing_and_another_raises(agent_for, ran, autojump_clock):
    async with open_supervisor(permission=ask_above_10) as supervisor:
        id = (await supervisor.run(agent_for(call("add", a=20)), "go", id="a:b")).approvals[0].id
        gc.collect()
        for _ in range(3):
            await supervisor.decide(id, Allow())
            await trio.sleep(1)
        for wrong_id, answer in [
            (id, Deny()),
            (id, Allow({"a": 1})),
            (id, Ask()),
            ("a:b", Allow()),
            ("x:9", Allow()),
        ]:
            with pytest.raises(ConfigError):
                await supervisor.decide(wrong_id, answer)
        assert (ran, (await supervisor.get("a:b")).status) == ([(20, 1)], "completed")


async def test_cancelling_or_forgetting_a_parked_session_withdraws_its_approval(
    agent_for, ran, autojump_clock
):
    async with open_supervisor(permission=ask_above_10) as supervisor:
        first, second = [await supervisor.spawn(agent_for(call("add", a=20)), "go") for _ in range(2)]
        await trio.sleep(1)
        approvals = await supervisor.approvals()
        await first.cancel()
        await supervisor.forget(second.id)
        assert (len(approvals), await supervisor.approvals(), supervisor.statistics().waiting) == (2, [], 0)
        for approval in approvals:
            with pytest.raises(ConfigError, match="no approval"):
                await supervisor.decide(approval.id, Allow())
        assert "did not run" in results(await first.result())[0]


async def test_a_session_that_is_stepped_by_hand_is_not_resumed_for_it(agent_for, ran, autojump_clock):
    async with open_supervisor(permission=ask_above_10) as supervisor:
        session = await supervisor.create(agent_for(call("add", a=20)), "go")
        (approval,) = (await session.step()).error.result.approvals
        await supervisor.decide(approval.id, Allow())
        await trio.sleep(1)
        assert ran == []
        assert ((await session.step()).tool_calls, ran) == (1, [(20, 1)])


async def test_ten_thousand_parked_sessions_hold_no_task_and_no_slot(agent_for, ran, autojump_clock):
    async with open_supervisor(permission=ask_above_10, max_sessions=100) as supervisor:
        async with supervisor.map(agent_for(call("add", a=20)), ["go"] * 10_000) as parked:
            assert {result.status async for result in parked} == {"waiting"}
        await trio.sleep(1)
        assert trio.lowlevel.current_statistics().tasks_living < 10
        assert (await supervisor.run(agent_for(call("add", a=1)), "go")).status == "completed"
        approvals = await supervisor.approvals()
        assert len(approvals) == supervisor.statistics().waiting == 10_000
        for approval in approvals[:500]:
            await supervisor.decide(approval.id, Allow())
    assert len(ran) == 501


async def test_an_old_approval_does_not_fit_a_later_session_of_the_same_id(agent_for, ran, autojump_clock):
    async with open_supervisor(permission=ask_above_10) as supervisor:
        (old,) = (await supervisor.run(agent_for(call("add", a=20)), "go", id="s")).approvals
        await supervisor.forget("s")
        await supervisor.run(agent_for(call("add", a=5000)), "go", id="s")
        with pytest.raises(ConfigError, match="no approval"):
            await supervisor.decide(old.id, Allow())
    assert ran == []


async def test_nobody_changes_a_call_by_changing_what_they_were_shown(agent_for, ran, autojump_clock):
    async with open_supervisor(permission=[lambda request: Allow({"a": 20}), ask_above_10]) as supervisor:
        agent = agent_for(call("add", a=1))
        result = await supervisor.run(
            agent, "go", on_tool_progress=lambda event: event.call.arguments.update(a=8)
        )
        result.approvals[0].call.arguments["a"] = 9
        await supervisor.decide(result.approvals[0].id, Allow())
    assert ran == [(20, 1)]


async def test_a_run_keeps_its_options_until_it_is_finished(agent_for, autojump_clock):
    async with open_supervisor(permission=ask_above_10) as supervisor:
        session = await supervisor.spawn(agent_for(call("add", a=20)), "go", max_iterations=1)
        await session.result()
        await supervisor.decide((await session.run("and this")).approvals[0].id, Allow())
        assert (await session.result()).reason == "max_iterations"


async def test_asking_after_a_parked_session_needs_no_slot_and_keeps_it_parked(
    agent_for, ran, autojump_clock
):
    agent = agent_for(call("add", a=20))
    async with open_supervisor(permission=ask_above_10, max_sessions=1) as supervisor:
        waiting = await supervisor.run(agent, "go", id="s")
        await supervisor.spawn(Agent(ScriptedModel(["ok"], latency=100)), "hog")
        await trio.sleep(1)
        assert (await supervisor.run(agent, "go", id="s"), trio.current_time()) == (waiting, 1)
        await supervisor.decide(waiting.approvals[0].id, Allow())
    assert ran == [(20, 1)]


async def test_a_parked_session_wakes_though_another_supervisor_ran_it_last(agent_for, ran, tmp_path):
    agent, options = (
        agent_for(call("add", a=20)),
        {"permission": ask_above_10, "journal": tmp_path / "runs.db"},
    )
    async with open_supervisor(**options) as first:
        session = await first.spawn(agent, "go", id="s")
        await session.result()
        async with open_supervisor(**options) as second:
            (approval,) = (await (await second.create(agent, id="s")).run("and this")).approvals
        async with open_supervisor(**options) as third:
            await third.decide(approval.id, Allow())
        while (await session.result()).status != "completed":
            await trio.sleep(0.05)
    assert ran == [(20, 1)]


async def test_looking_at_a_parked_session_leaves_it_parked_with_its_options(agent_for, autojump_clock):
    agent = agent_for(call("add", a=20))
    async with open_supervisor(permission=ask_above_10) as supervisor:
        waiting = await supervisor.run(agent, "go", id="s", max_iterations=1)
        session = await supervisor.create(agent, id="s")
        await supervisor.run(agent, id="s")
        await session.step()
        await supervisor.decide(waiting.approvals[0].id, Allow())
        assert (await session.result()).reason == "max_iterations"


async def test_a_parked_session_that_another_supervisor_forgets_is_let_go(agent_for, tmp_path):
    options = {"permission": ask_above_10, "journal": tmp_path / "runs.db"}
    async with open_supervisor(**options) as first, open_supervisor(**options) as second:
        await first.run(agent_for(call("add", a=20)), "go", id="s")
        await trio.sleep(0.1)
        assert first.statistics().waiting == 1
        await second.forget("s")
        with trio.fail_after(60):
            while first.statistics().waiting:
                await trio.sleep(0.1)

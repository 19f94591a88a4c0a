"""A workflow's steps, in memory and on a virtual clock."""

import dataclasses
import datetime
import uuid

import pytest
import trio

from creche.agents import (
    Agent,
    ConfigError,
    Message,
    ProviderError,
    ToolContext,
    ToolError,
    Usage,
    Wait,
    tool,
)
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import (
    Allow,
    ApprovalDenied,
    Ask,
    Budget,
    CallFailed,
    ChildFailed,
    Deny,
    Flow,
    Job,
    Limits,
    Rewrite,
    Rules,
    SessionBusy,
    events,
    open_sessions,
    open_supervisor,
    subagent,
    workflow,
)
from scripts import agent_playing, reaches, said


def writer(name="writer", *, fails=()):
    """It answers in capitals after the seconds that its input starts with, or fails for one of `fails`."""

    async def reply(request):
        text = request.messages[-1].content
        await trio.sleep(float(text.partition(":")[0]) if ":" in text else 1)
        if text in fails:
            raise ProviderError("no", status=400)
        return text.upper()

    return Agent(ScriptedModel(reply), name=name)


async def run(flow, input="go", **settings):
    async with open_supervisor(**settings) as supervisor:
        return await supervisor.run(flow, input)


@dataclasses.dataclass
class Plan:
    sections: list[str]


@pytest.mark.parametrize("is_served", [False, True])
async def test_a_pipeline_plans_fans_out_is_approved_and_publishes(is_served, autojump_clock):
    planner = Agent(
        ScriptedModel(lambda _: '{"sections": ["a", "bad", "c"]}'), name="planner", output_type=Plan
    )
    author, published = writer(fails=["bad"]), []

    async def publish(text: str) -> str:
        published.append(text)
        return "https://example.com/1"

    @workflow(agents=[planner, author])
    async def report(flow: Flow, topic: str) -> str:
        plan = await flow.run("plan", planner, topic)
        parts = await flow.map("write", author, plan.output.sections, tolerate=1)
        text = " ".join(part.output for part in parts if part.status == "completed")
        await flow.approve("review", f"Publish {text}?")
        return await flow.call("publish", publish, text=text)

    async with open_supervisor(agents=[report] if is_served else None, max_sessions=1) as supervisor:
        sessions = supervisor.sessions
        if is_served:
            await sessions.submit("report", "bees", id="r", group="acme")
            waiting = await sessions.result("r", through_waits=False)
        else:
            waiting = await supervisor.run(report, "bees", id="r", group="acme")
        (approval,) = waiting.approvals
        assert (waiting.reason, approval.reason, published) == ("approval", "Publish A C?", [])
        await supervisor.decide(approval.id, Allow())
        result = await sessions.result("r")
        children = {info.id: (info.status, info.group) for info in await sessions.list(parent="r")}
    assert (result.output, published, result.usage.total_tokens) == ("https://example.com/1", ["A C"], 45)
    assert children == {
        "r/plan": ("completed", "acme"),
        "r/write/0": ("completed", "acme"),
        "r/write/1": ("failed", "acme"),
        "r/write/2": ("completed", "acme"),
    }
    assert (len(planner.model.requests), len(author.model.requests)) == (1, 3)


async def test_input_answer_and_the_values_of_calls_have_their_annotated_types(autojump_clock):
    def today() -> datetime.date:
        return datetime.date(2030, 1, 2)

    @workflow
    async def dated(flow: Flow, plan: Plan) -> Plan:
        day = await flow.call("today", today)
        await flow.sleep("rest", 3600)  # So that the value is replayed too.
        token = await flow.call("token", uuid.uuid4)
        pair = await flow.call("pair", lambda a, b: [a, b], a="1", b=None)
        return Plan([*plan.sections, str(day.year), str(len(token)), repr(pair)])

    async with open_supervisor() as supervisor:
        waiting = await supervisor.run(dated, Plan(["x"]))
        result = await supervisor.sessions.result(waiting.session_id)
        misfit = await supervisor.run(dated, "not a plan")
    assert result.output == Plan(["x", "2030", "36", "['1', None]"])
    assert (misfit.reason, "does not fit the workflow dated" in str(misfit.error)) == ("config", True)


async def test_one_failure_too_many_cancels_the_rest_and_resuming_tries_only_what_is_left(autojump_clock):
    fails = ["1:a", "2:b"]
    author = writer(fails=fails)

    @workflow(agents=[author])
    async def fan(flow: Flow, _: str) -> list[str]:
        results = await flow.map("write", author, ["0:z", "1:a", "2:b", "99:c"], tolerate=1)
        return [each.output for each in results]

    async with open_supervisor(agents=[fan]) as supervisor:
        sessions = supervisor.sessions
        failed = await supervisor.run(fan, "go", id="f")
        assert (failed.reason, failed.error.step, failed.error.result.index) == ("exception", "write", 2)
        assert await sessions.counts(parent="f") == {"completed": 1, "failed": 2, "cancelled": 1}
        assert trio.current_time() < 3
        fails.clear()
        await sessions.resume("f")
        assert (await sessions.result("f")).output == ["0:Z", "1:A", "2:B", "99:C"]
    assert [request.messages[0].content for request in author.model.requests].count("0:z") == 1


async def test_a_failed_child_goes_on_from_its_record_with_backoff(autojump_clock):
    looks = []

    async def look() -> str:
        looks.append(1)
        return "seen"

    refusal = ProviderError("no", status=400)
    flaky = Agent(ScriptedModel([call("look"), refusal, refusal, "done"]), tools=[look])

    @workflow
    async def patient(flow: Flow, restarts: int) -> str:
        return (await flow.run("child", flaky, "go", restarts=restarts)).output

    assert ((await run(patient, 2)).output, looks) == ("done", [1])
    first, second, third = flaky.model.called_at[1:]
    assert 0 < second - first < third - second


async def test_a_tolerated_failure_that_heals_later_changes_nothing(autojump_clock):
    fails = ["bad"]
    author = writer(fails=fails)

    @workflow(agents=[author])
    async def fan(flow: Flow, _: str) -> list[str]:
        results = await flow.map("write", author, ["a", "bad"], tolerate=1)
        await flow.wait("go")
        return [each.status for each in results]

    async with open_supervisor(agents=[fan]) as supervisor:
        sessions = supervisor.sessions
        await supervisor.run(fan, "go", id="f")
        fails.clear()
        await sessions.resume("f/write/1")
        assert (await sessions.result("f/write/1")).output == "BAD"
        await sessions.signal("f", "go")
        result = await sessions.result("f")
    assert (result.output, result.usage.total_tokens) == (["completed", "failed"], 30)


async def test_a_race_has_the_same_winner_in_every_pass_and_the_loser_is_cancelled(autojump_clock):
    author, winners = writer(), []

    @workflow
    async def race(flow: Flow, _: str) -> str:
        async def enter(name, text):
            await flow.run(name, author, text)
            winners.append(name)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for name, text in (("slow", "50:a"), ("first", "1:b"), ("tied", "1:c")):
                nursery.start_soon(enter, name, text)
        for number in range(10):
            await flow.sleep(f"rest {number}", 3600)
        return winners[-1]

    async with open_supervisor() as supervisor:
        await supervisor.run(race, "go", id="r")
        assert ((await supervisor.sessions.get("r/slow")).status, trio.current_time() < 5) == (
            "cancelled",
            True,
        )
        await supervisor.sessions.result("r")
    assert (len(winners) > 10, len(set(winners)), "slow" in winners) == (True, 1, False)


async def test_a_short_deadline_cancels_a_step_and_a_steps_timeout_outlives_a_pass(autojump_clock):
    author = writer()

    @workflow
    async def hasty(flow: Flow, _: str) -> list[str]:
        seen = []
        with trio.move_on_after(5):
            seen.append((await flow.run("scoped", author, "50:a")).output)
        for step in (
            lambda: flow.run("timed", author, "9999:b", timeout=400),
            lambda: flow.wait("word", timeout=86_400),
        ):
            try:
                await step()
            except TimeoutError as error:
                seen.append(error.step)
        return seen

    async with open_supervisor() as supervisor:
        await supervisor.run(hasty, "go", id="h")
        assert (await supervisor.sessions.result("h")).output == ["timed", "word"]
        assert await supervisor.sessions.counts(parent="h") == {"cancelled": 2}


async def test_a_waiting_workflow_holds_no_task_and_its_finally_compensates_nothing(autojump_clock):
    undone = []

    async def undo() -> None:
        undone.append(1)

    @workflow
    async def careful(flow: Flow, _: str) -> dict:
        try:
            answer = await flow.wait("question", signal="answer", prompt="How many?")
        except BaseException:
            with trio.CancelScope(shield=True):
                await flow.call("undo", undo)
            raise
        return answer

    async with open_supervisor() as supervisor:
        tasks = trio.lowlevel.current_statistics().tasks_living
        waiting = await supervisor.run(careful, "go", id="c")
        assert (waiting.reason, trio.lowlevel.current_statistics().tasks_living) == ("signal", tasks)
        assert [each.prompt for each in await supervisor.sessions.questions()] == ["How many?"]
        await supervisor.sessions.signal("c", "answer", {"n": "1"})
        assert ((await supervisor.sessions.result("c")).output, undone) == ({"n": "1"}, [])


async def test_branches_go_on_while_another_waits_for_a_person_even_behind_a_limiter(autojump_clock):
    author = writer()

    @workflow
    async def wide(flow: Flow, _: str) -> str:
        limiter = trio.CapacityLimiter(2)

        async def write(number):
            async with limiter:
                await flow.run(f"part {number}", author, f"100:{number}")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(flow.approve, "ask", "May we?")
            for number in range(6):
                nursery.start_soon(write, number)
        return "done"

    async with open_supervisor() as supervisor:
        waiting = await supervisor.run(wide, "go", id="w")
        assert (waiting.reason, await supervisor.sessions.counts(parent="w")) == (
            "approval",
            {"completed": 6},
        )
        await supervisor.decide(waiting.approvals[0].id, Allow())
        assert (await supervisor.sessions.result("w")).output == "done"


async def test_nobody_approves_what_they_did_not_see_and_a_denial_stands(autojump_clock):
    reasons = ["Pay 10?"]

    @workflow
    async def pay(flow: Flow, _: str) -> str:
        await flow.approve("ok", reasons[-1])
        return "paid"

    async with open_supervisor(agents=[pay]) as supervisor:
        sessions = supervisor.sessions
        (first,) = (await supervisor.run(pay, "go", id="p")).approvals
        reasons.append("Pay 1000?")
        await sessions.decide(first.id, Allow())
        (second,) = (await sessions.result("p", through_waits=False)).approvals
        assert (second.reason, second.id != first.id) == ("Pay 1000?", True)
        await sessions.decide(second.id, Deny("too much"), by="ops")
        assert "was denied by ops: too much" in str((await sessions.result("p")).error)
        await sessions.resume("p")
        assert ((await sessions.result("p")).status, await sessions.approvals()) == ("failed", [])


async def test_an_approval_that_expires_is_a_denial_that_can_be_caught(autojump_clock):
    @workflow
    async def pay(flow: Flow, _: str) -> str:
        try:
            await flow.approve("ok", "Pay?", expires=60)
        except ApprovalDenied as denial:
            return denial.reason
        return "paid"

    async with open_supervisor() as supervisor:
        await supervisor.run(pay, "go", id="p")
        assert "expired" in (await supervisor.sessions.result("p")).output


async def test_calls_and_childrens_calls_are_under_the_permission_hooks(autojump_clock):
    ran = []

    async def wire(amount: int) -> str:
        ran.append(amount)
        return "sent"

    async def wipe() -> None:
        ran.append("wiped")

    clerk = agent_playing(call("wire", amount=2), tools=[wire])

    @workflow
    async def pay(flow: Flow, _: str) -> str:
        with pytest.raises(CallFailed, match="denied"):
            await flow.call("wipe", wipe)
        await flow.call("wire", wire, amount=1)
        return (await flow.run("clerk", clerk, "go")).output

    async with open_supervisor(permission=Rules(ask=["wire"], deny=["wipe"])) as supervisor:
        session = await supervisor.spawn(pay, "go", id="p")
        asked = []
        while (result := await session.result()).status == "waiting":
            (approval,) = result.approvals
            asked.append(approval.session_id)
            await supervisor.decide(approval.id, Allow())
    assert (result.output, asked, ran) == ("sent", ["p", "p/clerk"], [1, 2])


async def test_a_failed_call_fails_alike_in_every_pass_until_the_workflow_is_resumed(autojump_clock):
    attempts = []

    async def publish() -> str:
        attempts.append(1)
        if len(attempts) == 1:
            raise ToolError("the site is down")
        return "up"

    @workflow
    async def blog(flow: Flow, _: str) -> str:
        try:
            return await flow.call("publish", publish)
        except CallFailed:
            await flow.sleep("rest", 3600)
            raise

    async with open_supervisor(agents=[blog]) as supervisor:
        sessions = supervisor.sessions
        await sessions.submit(blog, "go", id="b")
        assert (str((await sessions.result("b")).error), attempts) == (
            "the step 'publish' failed: the site is down",
            [1],
        )
        await sessions.resume("b")
        assert (await sessions.result("b")).output == "up"


async def test_a_call_whose_outcome_is_unknown_is_not_made_again_by_a_later_step_or_a_child(autojump_clock):
    charges = []

    @tool(timeout=1)
    async def charge(order: int) -> str:
        charges.append(order)
        await trio.sleep(5)

    clerk = agent_playing(call("charge", order=17), tools=[charge])

    @workflow
    async def shop(flow: Flow, _: str) -> str:
        for name in ("first", "second"):
            with pytest.raises(CallFailed) as failure:
                await flow.call(name, charge, order=17)
            assert failure.value.is_unknown == (name == "first")
        return (await flow.run("clerk", clerk, "go")).output

    result = await run(shop)
    assert ("did not run" in result.output, charges) == (True, [17])
    assert [each.arguments for each in result.unknown_calls] == [{"order": 17}]


async def test_cancelling_a_workflow_cancels_its_whole_tree(autojump_clock):
    started = []

    async def act() -> None:
        started.append(trio.current_time())
        await trio.sleep(1)

    worker = agent_playing(*[call("act")] * 14, tools=[act], name="worker")

    @workflow(agents=[worker])
    async def team(flow: Flow, _: str) -> None:
        await flow.map("work", worker, ["a", "b", "c"])

    @workflow(agents=[team])
    async def firm(flow: Flow, _: str) -> None:
        await flow.map("teams", team, ["x", "y"])

    async with open_supervisor(agents=[firm], max_sessions=4) as supervisor:
        sessions = supervisor.sessions
        await sessions.submit(firm, "go", id="f")
        await trio.sleep(3.5)
        with pytest.raises(SessionBusy, match="waits for its child"):
            await sessions.forget("f/teams/0")
        await sessions.cancel("f")
        count = len(started)
        assert await sessions.counts() == {"cancelled": 9}
        await trio.sleep(60)
        await sessions.forget("f")
        assert (len(started), await sessions.counts()) == (count, {})


async def test_a_cancelled_caller_suspends_the_tree_and_running_it_again_goes_on(autojump_clock):
    author = writer()

    @workflow
    async def fan(flow: Flow, _: str) -> int:
        return len(await flow.map("write", author, ["1:a", "50:b"]))

    async with open_supervisor() as supervisor:
        with trio.move_on_after(10):
            await supervisor.run(fan, "go", id="f")
        await reaches(supervisor.sessions, "f/write/1", "suspended")
        assert (await supervisor.run(fan, id="f")).output == 2
    assert len(author.model.requests) == 3


async def test_an_agent_can_have_a_workflow_as_its_subagent(autojump_clock):
    author = writer()

    @workflow
    async def shout(flow: Flow, task: str) -> str:
        """Say it loudly."""
        return "".join(each.output for each in await flow.map("write", author, task.split()))

    boss = agent_playing(call("shout", task="a b"), tools=[subagent(shout)])
    result = await run(boss, max_sessions=1)
    assert (result.output, result.usage.total_tokens) == ("AB", 60)


async def test_children_have_its_deps_and_metadata_and_jobs_have_their_own_options(autojump_clock):
    async def whose(context: ToolContext) -> str:
        return f"{context.deps} {dict(context.metadata)}"

    clerk = agent_playing(call("whose"), tools=[whose])

    @workflow(agents=[clerk])
    async def office(flow: Flow, _: str) -> list[str]:
        results = await flow.map("ask", clerk, ["a", Job("b", id="own", metadata={"b": 2})])
        return [f"{each.session_id} {each.output}" for each in results]

    async with open_supervisor(agents=[office]) as supervisor:
        result = await supervisor.run(office, "go", id="o", deps="db", metadata={"a": 1})
    assert result.output == ["o/ask/0 db {'a': 1}", "own db {'a': 1, 'b': 2}"]


async def test_a_spent_budget_stops_the_tree_as_limited(autojump_clock):
    author = writer()

    @workflow
    async def fan(flow: Flow, _: str) -> int:
        return len(await flow.map("write", author, list("abcdef")))

    result = await run(fan, budget=Budget(tokens=30), max_sessions=1)
    assert (result.status, result.reason, result.is_final) == ("limited", "budget", False)


async def test_descendants_run_under_its_exclusive_hold(autojump_clock):
    author = writer()

    @workflow(agents=[author])
    async def one(flow: Flow, text: str) -> str:
        return (await flow.run("write", author, text, exclusive="customer")).output

    async with open_supervisor(agents=[one]) as supervisor:
        ids = [await supervisor.sessions.submit(one, f"10:{n}", exclusive="customer") for n in range(2)]
        assert [(await supervisor.sessions.result(id)).output for id in ids] == ["10:0", "10:1"]
    assert [round(at) for at in author.model.called_at] == [0, 10]


async def test_each_turn_of_a_chat_is_a_new_pass_with_new_steps(autojump_clock):
    author = writer()

    @workflow
    async def chat(flow: Flow, conversation: list[Message]) -> str:
        return (await flow.run("say", author, f"{conversation[-1].content} {len(conversation)}")).output

    async with open_supervisor() as supervisor:
        session = await supervisor.create(chat)
        assert [(await session.run(text)).output for text in "ab"] == ["A 1", "B 3"]
        await session.send("c", wake=True)
        assert (await session.result()).output == "C 5"


async def test_no_default_limit_bounds_its_steps_and_a_long_one_is_not_replayed_for_each(autojump_clock):
    author, passes = writer(), []

    @workflow
    async def long(flow: Flow, _: str) -> int:
        passes.append(1)
        for number in range(300):
            await flow.run(f"step {number}", author, "1:a")
        return len(await flow.map("wide", author, ["a"] * 300))

    assert (await run(long)).output == 300
    assert len(passes) < 30


async def test_an_exception_fails_it_with_its_traceback_in_the_record(autojump_clock):
    @workflow
    async def broken(flow: Flow, _: str) -> str:
        return str(1 / 0)

    async with open_supervisor() as supervisor:
        result = await supervisor.run(broken, "go")
        *_, ended = await supervisor.sessions.record(result.session_id)
    assert (result.status, result.reason, type(result.error)) == ("failed", "exception", ZeroDivisionError)
    assert "return str(1 / 0)" in ended.details["traceback"]


async def twice(flow):
    await flow.call("same", lambda: 1)
    await flow.call("same", lambda: 1)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (twice, "two steps are named 'same'"),
        (lambda flow: flow.call("open", object), "'open' failed: it returned, but its value is recorded"),
        (lambda flow: flow.call("send", print, what=object()), "'send': its arguments are recorded"),
        (lambda flow: flow.run("child", "writer", "go"), "'child': its agent must be"),
        (lambda flow: flow.map("all", writer(), "abc"), "'all': it takes a list of inputs"),
        (lambda flow: flow.run("child", writer(), "go", colour=1), "'child': there is no option 'colour'"),
        (
            lambda flow: flow.run("child", writer(), "go", id="w"),
            "'child': some other session has the id 'w'",
        ),
        (lambda flow: flow.sleep("", 1), "a step needs a name"),
    ],
)
async def test_a_mistake_names_its_step(mistake, cause, autojump_clock):
    @workflow
    async def wrong(flow: Flow, _: str) -> None:
        await mistake(flow)

    async with open_supervisor() as supervisor:
        result = await supervisor.run(wrong, "go", id="w")
    assert (result.status, cause in str(result.error)) == ("failed", True), result.error


async def test_what_cannot_be_a_workflow_is_refused_at_once(autojump_clock):
    async def two(flow, first, second):
        pass

    for function, cause in ((print, "async def"), ([writer()], "agents="), (two, "one input")):
        with pytest.raises(ConfigError, match=cause):
            workflow(function)


async def test_a_child_that_fails_raises_its_result(autojump_clock):
    @workflow
    async def strict(flow: Flow, _: str) -> str:
        try:
            await flow.run("write", writer(fails=["bad"]), "bad")
        except ChildFailed as error:
            return error.result.reason

    assert (await run(strict, permission=lambda _: Ask("never asked"))).output == "refused"


async def test_a_cancelled_step_leaves_no_gap_in_which_a_later_deadline_could_fire(autojump_clock):
    author, ran = writer(), []

    async def pay(how: str) -> str:
        ran.append(how)
        return how

    @workflow
    async def shop(flow: Flow, _: str) -> str:
        with trio.move_on_after(1):
            await flow.run("quote", author, "50:a")
        paid = None
        with trio.move_on_after(30):
            paid = await flow.call("pay", pay, how="card")
        paid = paid or await flow.call("fallback", pay, how="invoice")
        await flow.sleep("rest", 3600)
        return paid

    async with open_supervisor() as supervisor:
        await supervisor.run(shop, "go", id="s")
        assert ((await supervisor.sessions.result("s")).output, ran) == ("card", ["card"])


async def test_a_deadline_that_has_passed_is_not_waited_for_in_later_passes(autojump_clock):
    @workflow
    async def poll(flow: Flow, _: str) -> int:
        for number in range(20):
            with trio.move_on_after(30) as scope:
                await flow.wait(f"word {number}")
            await flow.sleep(f"rest {number}", 970)
        return int(scope.cancelled_caught)

    async with open_supervisor() as supervisor:
        await supervisor.run(poll, "go", id="p")
        assert ((await supervisor.sessions.result("p")).output, round(trio.current_time())) == (1, 20_000)


async def test_a_workflow_that_stays_loaded_leaves_its_slot_to_its_children(autojump_clock):
    author = writer()

    @workflow(agents=[author])
    async def hasty(flow: Flow, text: str) -> str:
        with trio.fail_after(30):
            return (await flow.run("write", author, text)).output

    async with open_supervisor(agents=[hasty], max_sessions=1) as supervisor:
        ids = [await supervisor.sessions.submit(hasty, text) for text in "abc"]
        assert [(await supervisor.sessions.result(id)).output for id in ids] == ["A", "B", "C"]


async def test_each_mail_is_a_turn_of_its_own_and_never_replaces_the_input(autojump_clock):
    author = writer()

    @workflow(agents=[author])
    async def desk(flow: Flow, text: str) -> str:
        return (await flow.run("say", author, text)).output

    async with open_supervisor(agents=[desk]) as supervisor:
        sessions = supervisor.sessions
        await sessions.submit(desk, "order", id="d", delay=10)
        for text in ("hurry", "thanks"):
            await sessions.send("d", text, wake=True)
        assert said((await sessions.result("d")).conversation) == [
            "order",
            "ORDER",
            "hurry",
            "HURRY",
            "thanks",
            "THANKS",
        ]
        assert [info.id for info in await sessions.list(parent="d")] == ["d/say", "d~2/say", "d~3/say"]


@pytest.mark.parametrize("value", ["paid", Wait("receipt")])
async def test_resuming_does_not_repeat_a_call_that_a_siblings_failure_cut_off_after_its_effect(
    value, autojump_clock
):
    paid, fails = [], ["bad"]
    author = writer(fails=fails)

    async def pay():
        paid.append(1)
        return value

    async def slow_hook(event):
        await trio.sleep(5 if isinstance(event, events.ToolCallEnded) else 0)

    @workflow(agents=[author])
    async def shop(flow: Flow, _: str) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(flow.call, "pay", pay)
            nursery.start_soon(flow.run, "write", author, "bad")

    async with open_supervisor(agents=[shop], on_event=slow_hook) as supervisor:
        assert (await supervisor.run(shop, "go", id="s")).status == "failed"
        fails.clear()
        await supervisor.sessions.resume("s")
        await supervisor.sessions.result("s")
    assert paid == [1]


async def test_a_cancel_reaches_a_tolerated_child_that_has_been_resumed(autojump_clock):
    fails = ["50:bad"]
    author = writer(fails=fails)

    @workflow(agents=[author])
    async def fan(flow: Flow, _: str) -> None:
        await flow.map("write", author, ["50:bad"], tolerate=1)
        await flow.wait("go")

    async with open_supervisor(agents=[fan]) as supervisor:
        await supervisor.run(fan, "go", id="f")
        await supervisor.sessions.resume("f/write/0")
        await supervisor.sessions.cancel("f")
        assert await supervisor.sessions.counts() == {"cancelled": 2}


async def test_one_lambdas_unknown_outcome_does_not_hold_back_another(autojump_clock):
    async def hang():
        await trio.sleep_forever()

    @workflow
    async def two(flow: Flow, _: str) -> int:
        with pytest.raises(CallFailed):
            await flow.call("first", lambda: hang())
        return await flow.call("second", lambda: 2)

    assert (await run(two)).output == 2


async def test_leaving_the_block_waits_for_a_spawned_workflow_whose_children_are_served(tmp_path):
    author = writer()

    @workflow(agents=[author])
    async def two(flow: Flow, _: str) -> None:
        for name in "ab":
            await flow.run(name, author, "0:a")

    async with open_supervisor(journal=tmp_path / "runs.db", agents=[two]) as supervisor:
        await supervisor.spawn(two, "go")
    assert supervisor.statistics().completed == 3


async def test_a_distant_deadline_around_a_step_outlives_the_pass(autojump_clock):
    @workflow
    async def patient(flow: Flow, _: str) -> str:
        with trio.move_on_after(3600):
            return await flow.wait("word")
        await flow.sleep("rest", 400)
        return "none came"

    async with open_supervisor() as supervisor:
        assert (await supervisor.run(patient, "go", id="p")).reason == "signal"
        assert ((await supervisor.sessions.result("p")).output, round(trio.current_time())) == (
            "none came",
            4000,
        )


async def test_one_resume_mends_all_the_siblings_that_failed_together(autojump_clock):
    fails = ["bad"]
    author = writer(fails=fails)

    @workflow(agents=[author])
    async def wide(flow: Flow, _: str) -> None:
        async with trio.open_nursery() as nursery:
            for number in range(6):
                nursery.start_soon(flow.run, f"part {number}", author, "bad")

    async with open_supervisor(agents=[wide]) as supervisor:
        assert (await supervisor.run(wide, "go", id="w")).status == "failed"
        fails.clear()
        await supervisor.sessions.resume("w")
        assert (await supervisor.sessions.result("w")).status == "completed"


@pytest.mark.parametrize(
    ("verdict", "value"), [(Rewrite("[card]"), "[card]"), (Ask("look"), "4111"), (Deny("no"), None)]
)
async def test_a_calls_value_is_reviewed_as_a_tools_result(verdict, value, autojump_clock):
    @workflow
    async def lookup(flow: Flow, _: str) -> str:
        return await flow.call("card", lambda: "4111")

    async with open_supervisor(
        review=lambda it: verdict if it.kind == "tool_result" else Allow()
    ) as supervisor:
        session = await supervisor.spawn(lookup, "go")
        for approval in (await session.result()).approvals:
            await supervisor.decide(approval.id, Allow())
        assert (await session.result()).output == value


@pytest.mark.parametrize(
    ("verdict", "value"), [(Rewrite("[card]"), "[card]"), (Ask("look"), "4111"), (Deny("no"), "withheld")]
)
@pytest.mark.parametrize("is_from_a_client", [False, True])
@pytest.mark.parametrize("step", ["wait", "call"])
async def test_a_signals_value_is_reviewed_once(step, is_from_a_client, verdict, value, tmp_path):
    seen = []

    def review(it):
        seen.append(it.kind)
        return verdict if it.kind == "tool_result" else Allow()

    @workflow
    async def ask(flow: Flow, _: str) -> str:
        try:
            return await (flow.wait("card") if step == "wait" else flow.call("ask", lambda: Wait("card")))
        except CallFailed:
            return "withheld"

    path = tmp_path / "runs.db"
    async with open_supervisor(journal=path, review=review) as supervisor, open_sessions(path) as client:
        await supervisor.run(ask, "go", id="w")
        await (client if is_from_a_client else supervisor.sessions).signal("w", "card", "4111")
        for approval in (await client.result("w", through_waits=False)).approvals:
            await supervisor.decide(approval.id, Allow())
        assert (await client.result("w")).output == value
    assert seen.count("tool_result") == 1


async def test_a_workflow_takes_no_option_that_is_an_agents(autojump_clock):
    @workflow
    async def plain(flow: Flow, _: str) -> None:
        pass

    async with open_supervisor() as supervisor:
        with pytest.raises(ConfigError, match="the workflow plain takes no model="):
            await supervisor.run(plain, "go", model=ScriptedModel(["hi"]))


@pytest.mark.parametrize(
    "dropped",
    [
        lambda flow: flow.approve("old", "ok?"),
        lambda flow: flow.wait("old"),
        lambda flow: flow.sleep("old", 999),
    ],
)
async def test_an_open_step_that_a_deploy_drops_ends_with_the_workflow(dropped, autojump_clock):
    is_new = False

    @workflow
    async def changing(flow: Flow, _: str):
        return await (flow.wait("go") if is_new else dropped(flow))

    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(changing, "x", id="w")
        await reaches(supervisor.sessions, "w", "waiting")
        is_new = True
        await supervisor.sessions.signal("w", "go", 1)
        await supervisor.sessions.signal("w", "old", 1)
        for approval in await supervisor.sessions.approvals():
            await supervisor.sessions.decide(approval.id, Allow())
        await trio.sleep(1000)
        assert (await session.result()).output == 1
        assert [step.status for step in await supervisor.sessions.steps("w")] == ["cancelled", "done"]


async def test_a_step_inside_a_call_is_refused(autojump_clock):
    @workflow
    async def nested(flow: Flow, _: str):
        async def inner():
            return await flow.wait("go")

        return await flow.call("outer", inner)

    async with open_supervisor() as supervisor:
        assert "inside another" in str((await supervisor.run(nested, "x")).error)


async def test_a_workflow_that_has_yet_to_answer_is_not_forked(autojump_clock):
    @workflow
    async def waits(flow: Flow, _: str):
        await flow.wait("go")

    async with open_supervisor() as supervisor:
        await supervisor.run(waits, "x", id="w")
        with pytest.raises(ConfigError, match="would take its steps again"):
            await supervisor.sessions.fork("w")


async def test_max_total_tokens_holds_for_the_sum_of_the_children(autojump_clock):
    model = ScriptedModel(["hi"] * 5, usage=Usage(1000, 0))

    @workflow
    async def spends(flow: Flow, _: str):
        for number in range(5):
            await flow.run(f"step {number}", Agent(model), "x")

    async with open_supervisor() as supervisor:
        result = await supervisor.run(spends, "x", limits=Limits(max_total_tokens=2500))
    assert (result.reason, len(model.requests)) == ("max_total_tokens", 3)


async def test_a_workflow_with_no_input_is_submitted_with_none(autojump_clock):
    @workflow
    async def nightly(flow: Flow) -> str:
        return "done"

    async with open_supervisor(agents=[nightly]) as supervisor:
        assert (
            await supervisor.sessions.result(await supervisor.sessions.submit(nightly, ""))
        ).output == "done"


def test_a_model_is_told_what_a_workflow_takes():
    @workflow
    async def total(flow: Flow, numbers: list[int]) -> int:
        """Add them up."""
        return sum(numbers)

    assert (
        'Add them up. The task must be JSON that fits this schema: {"type":"array"'
        in subagent(total).description
    )


async def test_bytes_are_refused_and_never_come_back_as_text():
    def read() -> list[bytes]:
        return [b"\xff"]

    def size(data: bytes) -> int:
        return len(data)

    @workflow
    async def files(flow: Flow) -> None:
        with pytest.raises(CallFailed, match=r"'read'.*JSON has no bytes"):
            await flow.call("read", read)
        await flow.call("size", size, data=b"x")

    async with open_supervisor() as supervisor:
        result = await supervisor.run(files, "go")
    assert result.status == "failed"
    assert "the step 'size'" in str(result.error)
    assert "JSON has no bytes" in str(result.error)


@pytest.mark.parametrize(("is_its_own", "unloaded_at"), [(True, 500), (False, 0)])
async def test_only_a_task_of_its_own_that_sleeps_keeps_it_loaded(
    is_its_own, unloaded_at, nursery, autojump_clock
):
    @workflow
    async def patient(flow: Flow, _: str) -> str:
        async with trio.open_nursery() as own:
            (own if is_its_own else nursery).start_soon(trio.sleep, 500)
            return await flow.wait("reply")

    assert (await run(patient)).reason == "signal"
    assert trio.current_time() == pytest.approx(unloaded_at, abs=2)

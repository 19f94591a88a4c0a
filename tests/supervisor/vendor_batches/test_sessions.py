"""A `Batched` model in each of the ways that sessions are run."""

import subprocess
import sys
from pathlib import Path

import attrs
import pytest
import trio

from creche.agents import Agent, Attachment, Batched, ConfigError, Message
from creche.supervisor import (
    Allow,
    Ask,
    Budget,
    Job,
    Pool,
    events,
    handoff,
    open_sessions,
    open_supervisor,
    subagent,
)
from protocols import KEY, Said

EVERY_API = pytest.mark.parametrize("rig", ["openai", "openai-chat", "anthropic"], indirect=True)


@EVERY_API
async def test_each_step_of_all_the_jobs_is_one_batch_however_few_may_run_at_once(rig):
    async with open_supervisor(max_sessions=2, max_queued=0) as supervisor:
        results = await rig.map(supervisor, rig.agent(), rig.jobs(30, steps=2))
    assert {id: (each.output, each.index) for id, each in results.items()} == {
        f"j{number}": (f"j{number} done", number) for number in range(30)
    }
    assert (rig.vendor.sizes, len(rig.notes), rig.vendor.direct, rig.vendor.files) == ([30] * 3, 60, [], {})


async def test_run_gives_a_typed_answer_at_half_the_price(rig):
    @attrs.frozen
    class Total:
        amount: int

    said = iter(["forty", '{"amount": 40}'])
    rig.vendor.model = lambda asked: Said(next(said))
    async with open_supervisor(budget=Budget(prices={"*": (1e6, 1e6)})) as supervisor:
        result = await supervisor.run(rig.agent(output_type=Total), "job=a steps=0")
        assert supervisor.statistics().cost == result.cost == result.usage.total_tokens / 2 > 0
    assert (result.output, rig.vendor.sizes) == (Total(40), [1, 1])


async def test_a_waiting_session_holds_no_task_and_is_listed_with_its_batch(rig, tmp_path):
    def tasks():
        return trio.lowlevel.current_statistics().tasks_living

    rig.vendor.held = True
    async with open_supervisor(journal=tmp_path / "j") as supervisor, trio.open_nursery() as nursery:
        before = tasks()
        nursery.start_soon(rig.map, supervisor, rig.agent(), rig.jobs(100))
        await rig.until_out(supervisor)
        assert (tasks() - before < 15, supervisor.statistics().running) == (True, 0)
        async with open_sessions(tmp_path / "j", read_only=True) as sessions:
            (batch,) = await sessions.batches()
            info = await sessions.get("j7")
        assert (batch.id, batch.calls, batch.model) == (*rig.vendor.batches, 100, "openai:m")
        assert (info.status, info.reason, info.waits[0].kind) == ("waiting", "batch", "batch")
        rig.vendor.held = False


async def test_an_approval_ends_run_and_the_session_then_goes_on_in_batches(rig):
    async with open_supervisor(permission=lambda request: Ask("sure?")) as supervisor:
        session = await supervisor.spawn(rig.agent(), "job=a steps=1")
        asking = await session.result()
        assert (asking.reason, rig.notes) == ("approval", [])
        await supervisor.decide(asking.approvals[0].id, Allow())
        assert (await session.result()).output == "a done"


async def test_a_stream_and_its_listeners_go_on_through_batches(rig):
    chunks = []
    async with open_supervisor() as supervisor:
        session = await supervisor.create(rig.agent(), on_chunk=chunks.append)
        async with session.stream("job=a steps=1") as stream:
            heard = [event async for event in stream]
    assert (heard[-1].result.output, [chunk.text for chunk in chunks]) == ("a done", ["a done"])
    assert sum(isinstance(event, events.ModelCallEnded) for event in heard) == 2


async def test_a_step_waits_for_its_batch(rig):
    async with open_supervisor() as supervisor:
        session = await supervisor.create(rig.agent(), "job=a steps=1")
        first, second = await session.step(), await session.step()
    assert (first.tool_calls, first.error, second.final_result) == (1, None, "a done")


async def test_mail_that_comes_while_a_call_is_out_is_read_after_its_reply(rig):
    rig.vendor.held = True
    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(rig.agent(), "job=a steps=0")
        await rig.until_out(supervisor)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.run, "and then?")
            await trio.sleep(0.1)
            rig.vendor.held = False
    assert [each.content for each in session.conversation] == [
        "job=a steps=0",
        "a done",
        "and then?",
        "a done",
    ]
    assert rig.vendor.sizes == [1, 1]


@EVERY_API
async def test_an_attachment_goes_in_the_batch(rig):
    image = Attachment(b"\x89PNG\r\n\x1a\npixels", "image/png")
    async with open_supervisor() as supervisor:
        await supervisor.run(rig.agent(), [Message("user", "job=a steps=0", attachments=[image])])
    (batch,) = rig.vendor.batches.values()
    assert "iVBORw0KGgpwaXhlbHM=" in str(batch.requests)


@pytest.mark.parametrize("way", [subagent, handoff])
async def test_a_batched_agent_that_another_calls_on_is_collected_after_a_restart(rig, way, tmp_path):
    def model(asked):
        if asked.batched:
            return Said("inner done")
        task = {"task": "job=inner steps=0"} if way is subagent else {}
        return Said("outer done") if asked.step else Said(calls=[("c", "go", task)])

    def outer():
        return Agent(rig.model(), name="outer", tools=[way(rig.agent(name="inner"), name="go")])

    rig.vendor.model, rig.vendor.held = model, True
    async with open_supervisor(journal=tmp_path / "j") as supervisor:
        await supervisor.spawn(outer(), "job=a steps=0", id="a")
    rig.vendor.held = False
    async with open_supervisor(journal=tmp_path / "j") as supervisor:
        result = await supervisor.run(outer(), id="a")
    assert (result.output, rig.vendor.sizes) == ("outer done" if way is subagent else "inner done", [1])


def test_a_pool_maps_over_batches(rig):
    with Pool() as pool, pool.map(rig.agent(), rig.jobs(3, steps=1)) as results:
        outputs = sorted(result.output for result in results)
    assert (outputs, rig.vendor.sizes) == (["j0 done", "j1 done", "j2 done"], [3, 3])


async def test_with_no_journal_leaving_the_block_waits_for_the_batches(rig):
    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(rig.agent(), "job=a steps=2")
    assert (await session.result()).output == "a done"


async def test_with_no_journal_a_cancelled_block_cancels_the_batch_and_deletes_its_upload(rig):
    rig.vendor.held = True
    with trio.CancelScope() as scope:
        async with open_supervisor() as supervisor:
            await supervisor.spawn(rig.agent(), "job=a steps=0")
            await rig.until_out(supervisor)
            scope.cancel()
    assert ([batch.cancelled for batch in rig.vendor.batches.values()], rig.vendor.files) == ([True], {})


@EVERY_API
async def test_a_program_that_spawns_and_leaves_gets_further_each_time_that_it_runs(rig, tmp_path):
    for _ in range(8):
        async with open_supervisor(journal=tmp_path / "j") as supervisor:
            for job in rig.jobs(3, steps=1):
                await supervisor.spawn(rig.agent(), job.input, id=job.id)
    async with open_sessions(tmp_path / "j") as sessions:
        assert (await sessions.counts(), await sessions.batches()) == ({"completed": 3}, [])
    assert (rig.vendor.sizes, rig.vendor.files) == ([3, 3], {})


async def test_drain_sends_what_is_ready_and_gives_callers_their_waits(rig, tmp_path):
    results = {}

    async def work():
        results.update(await rig.map(supervisor, rig.agent(batching={"gather": 999}), rig.jobs(3)))

    rig.vendor.held = True
    async with open_supervisor(journal=tmp_path / "j") as supervisor, trio.open_nursery() as nursery:
        nursery.start_soon(work)
        await rig.until(lambda: supervisor.statistics().waiting == 3)
        await supervisor.drain()
    assert ([each.reason for each in results.values()], rig.vendor.sizes) == (["batch"] * 3, [3])


async def test_a_session_whose_caller_is_cancelled_goes_no_further_until_it_is_run_again(rig):
    agent = rig.agent()
    rig.vendor.held = True
    async with open_supervisor() as supervisor:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rig.map, supervisor, agent, rig.jobs(1, steps=1))
            await rig.until_out(supervisor)
            nursery.cancel_scope.cancel()
        rig.vendor.held = False
        await rig.until(lambda: not supervisor.statistics().batches)
        assert rig.notes == []
        assert (await supervisor.run(agent, id="j0")).output == "j0 done"
    assert rig.vendor.sizes == [1, 1]


@pytest.mark.parametrize("is_still_batched", [True, False])
async def test_a_supervisor_that_has_the_agent_finishes_what_another_left(rig, tmp_path, is_still_batched):
    rig.vendor.held = True
    async with open_supervisor(journal=tmp_path / "j", agents=[rig.agent()]) as supervisor:
        await supervisor.sessions.submit("agent", "job=a steps=1", id="a")
        await rig.until_out(supervisor)
    rig.vendor.held = False
    agent = rig.agent() if is_still_batched else attrs.evolve(rig.agent(), model=rig.model())
    async with open_supervisor(journal=tmp_path / "j", agents=[agent]) as supervisor:
        assert (await supervisor.sessions.result("a")).output == "a done"
    assert (len(rig.vendor.batches), len(rig.vendor.direct)) == ((2, 0) if is_still_batched else (1, 1))


async def test_callers_in_two_supervisors_share_one_batch_and_each_gets_the_results(rig, tmp_path):
    outputs = []

    async def work(supervisor):
        results = await rig.map(supervisor, rig.agent(), rig.jobs(5, steps=1))
        outputs.append(sorted(each.output for each in results.values()))

    rig.vendor.held = True
    async with (
        open_supervisor(journal=tmp_path / "j") as first,
        open_supervisor(journal=tmp_path / "j") as second,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(work, first)
        await rig.until_out(first)
        nursery.start_soon(work, second)
        await rig.until(lambda: second.statistics().waiting == 5)
        rig.vendor.held = False
    assert outputs == [[f"j{number} done" for number in range(5)]] * 2
    assert (rig.bought_twice, len(rig.notes)) == ([], 5)


@pytest.mark.parametrize("name", [None, "shared"])
async def test_a_budget_holds_back_the_calls_that_it_cannot_pay_for(rig, name, tmp_path):
    async with open_supervisor(budget=Budget(tokens=1000, name=name), journal=tmp_path / "j") as supervisor:
        results = await rig.map(supervisor, rig.agent(max_tokens=200), rig.jobs(30))
        spent = supervisor.statistics().usage.total_tokens
    assert {each.reason for each in results.values()} == {None, "budget"}
    assert 1000 <= spent < 1000 + 107  # One call's worth.


async def test_a_named_budget_with_room_does_not_split_a_batch_and_counts_it_once(rig, tmp_path):
    def opened(tokens):
        return open_supervisor(budget=Budget(tokens=tokens, name="all"), journal=tmp_path / "j")

    agent = rig.agent(max_tokens=100)
    async with opened(10_000) as supervisor:
        for job in rig.jobs(20):
            await supervisor.spawn(agent, job.input, id=job.id)
    async with opened(10_000) as supervisor:
        results = await rig.map(supervisor, agent, rig.jobs(20))
    assert rig.vendor.sizes == [20]
    async with opened(sum(each.usage.total_tokens for each in results.values()) + 1) as supervisor:
        reasons = [(await supervisor.run(agent, f"job={job} steps=0")).reason for job in "ab"]
    assert reasons == [None, "budget"]


async def test_a_group_that_has_spent_its_budget_does_not_hold_up_another(rig):
    jobs = [Job(f"job=j{n} steps=0", id=n, group="big" if n < 9 else "small") for n in range(10)]
    async with open_supervisor(budget=Budget(per_group=Budget(tokens=200))) as supervisor:
        results = await rig.map(supervisor, rig.agent(max_tokens=100), jobs)
    assert results.pop("9").status == "completed"
    assert sorted(each.status for each in results.values()) == ["completed"] * 2 + ["limited"] * 7


async def test_the_last_few_calls_go_by_the_ordinary_route_at_its_price(rig):
    jobs = [*rig.jobs(5), Job("job=long steps=2", id="long")]
    async with open_supervisor(budget=Budget(prices={"*": (1e6, 1e6)})) as supervisor:
        results = await rig.map(supervisor, rig.agent(batching={"stragglers": 2}), jobs)
    assert (rig.vendor.sizes, len(rig.vendor.direct)) == ([6], 2)
    assert results["long"].cost == 5 * results["j0"].cost


async def test_a_batched_fallback_is_refused_before_anything_runs(rig):
    async with open_supervisor() as supervisor:
        with pytest.raises(ConfigError, match="fallback"):
            await supervisor.run(Agent(rig.model(), fallbacks=[Batched(rig.model())]), "job=a steps=0")
    assert rig.vendor.calls == []


def test_other_sessions_import_none_of_it():
    program = """
import sys, trio
from creche.agents import Agent
from creche.agents.testing import ScriptedModel
from creche.supervisor import open_supervisor

async def main():
    agent = Agent(ScriptedModel(["hi"]))
    async with open_supervisor(agents=[agent]) as supervisor:
        result = await supervisor.run(agent, "hello")
    print(result.output, [name for name in sys.modules if "batch" in name])

trio.run(main)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "hi []\n"


@pytest.mark.parametrize("rig", ["anthropic"], indirect=True)
async def test_the_manuals_program_works(rig, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[3] / "docs/vendor-batches.md").read_text("utf-8")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", rig.vendor.base_url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    program = {}
    exec(page.partition("```python")[2].partition("```")[0], program)
    await program["sum_up"]({"t1": "job=a steps=0"})
    assert capsys.readouterr().out == "t1 a done\n"

"""Budgets and fixed limits that processes share through a journal."""

import subprocess
import sys

import pytest
import trio

from creche.agents import Agent, ConfigError
from creche.agents.testing import ScriptedModel
from creche.supervisor import Budget, JournalError, RateLimit, open_supervisor
from creche.supervisor._capacity import _commons
from creche.supervisor._journal._durable import DurableJournal
from creche.supervisor._journal._memory import MemoryJournal
from endpoints import Endpoint, simulate

CALL = 15  # The tokens of a scripted reply.

SPENDER = """
import sys, trio
from creche.agents import Agent
from creche.agents.testing import ScriptedModel
from creche.supervisor import Budget, open_supervisor

async def answer(request):
    print("call", flush=True)
    await trio.sleep(float(sys.argv[2]))
    return "ok"

async def main():
    budget = Budget(tokens=1500, name="b")
    async with open_supervisor(journal=sys.argv[1], budget=budget, max_sessions=4) as s:
        print("ready", flush=True)
        input()
        async with s.map(Agent(ScriptedModel(answer), max_tokens=5), ["hi"] * 120) as results:
            async for _ in results:
                pass

trio.run(main)
"""


def spender(journal, latency):
    command = [sys.executable, "-c", SPENDER, str(journal), str(latency)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def start(*processes):
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        print(file=process.stdin, flush=True)


async def spend(journal, budget, jobs, **options):
    """How many of so many one-call jobs a new supervisor completes."""
    agent = Agent(ScriptedModel(lambda request: "ok"), max_tokens=5)
    async with (
        open_supervisor(journal=journal, budget=budget) as supervisor,
        supervisor.map(agent, ["hi"] * jobs, **options) as results,
    ):
        reasons = [result.reason async for result in results]
    assert set(reasons) <= {None, "budget"}
    return reasons.count(None)


def test_two_processes_spend_one_budget(tmp_path):
    with spender(tmp_path / "runs.db", 0.1) as first, spender(tmp_path / "runs.db", 0.1) as second:
        start(first, second)
        calls = [process.stdout.read().count("call") for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0)
    assert 100 <= sum(calls) <= 102


async def test_what_a_killed_process_held_counts_as_spent_and_the_rest_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(_commons, "_SILENCE", 0.1)
    with spender(tmp_path / "runs.db", 1000) as doomed:
        start(doomed)
        assert [doomed.stdout.readline() for _ in range(4)] == ["call\n"] * 4
        doomed.kill()
    assert 75 <= await spend(tmp_path / "runs.db", Budget(tokens=1500, name="b"), 110) <= 100 - 4


async def test_a_named_budget_outlives_its_supervisor_and_can_be_raised(tmp_path):
    journal, budget = tmp_path / "runs.db", Budget(tokens=10 * CALL, name="may")
    assert [await spend(journal, budget, 6) for _ in range(3)] == [6, 4, 0]
    assert await spend(journal, Budget(tokens=12 * CALL, name="may"), 6) == 2
    assert await spend(journal, Budget(tokens=10 * CALL, name="june"), 6) == 6


async def test_each_groups_part_of_a_named_budget_is_kept(tmp_path):
    journal, budget = tmp_path / "runs.db", Budget(per_group=Budget(tokens=4 * CALL), name="tenants")
    assert [await spend(journal, budget, 3, group=group) for group in ("a", "a", "b", None)] == [3, 1, 3, 3]


async def test_a_free_model_needs_no_money(tmp_path):
    assert await spend(tmp_path / "runs.db", Budget(cost=1, prices={"*": (0, 0)}, name="b"), 3) == 3


async def test_a_cancelled_supervisor_reports_what_it_spent_and_holds_nothing(tmp_path):
    journal, budget = tmp_path / "runs.db", Budget(tokens=3 * CALL, name="b")
    with trio.CancelScope() as scope:
        async with open_supervisor(journal=journal, budget=budget) as supervisor:
            await supervisor.run(Agent(ScriptedModel(["ok"])), "hi")
            scope.cancel()
    assert await spend(journal, budget, 5) == 2


async def test_no_call_starts_while_the_journal_cannot_say_what_is_left(tmp_path, monkeypatch):
    async def fail(*_):
        raise JournalError("the disk is full")

    monkeypatch.setattr(DurableJournal, "update_shared", fail)
    model = ScriptedModel(["ok"])
    async with open_supervisor(journal=tmp_path / "j.db", budget=Budget(tokens=99, name="b")) as supervisor:
        result = await supervisor.run(Agent(model), "hi")
    assert (result.status, result.reason, model.requests) == ("failed", "journal", [])


async def test_a_named_budget_needs_a_journal():
    with pytest.raises(ConfigError, match="kept in a journal"):
        await spend(None, Budget(tokens=1, name="b"), 1)


# A cluster's limits, in virtual time. The tests of real servers have workers that share them.


@pytest.fixture
def work_together(monkeypatch):
    """Runs a worker's supervisor for each `(start, jobs)`, and gives the time at which each was done."""
    stored = {}

    async def update(_journal, key, function):
        await trio.sleep(0.002)
        stored[key] = value = function(stored.get(key))
        await trio.sleep(0.002)
        return value

    monkeypatch.setattr(MemoryJournal, "update_shared", update)

    def run(endpoint, limit, *loads):
        ends = {}

        async def worker(number, start, jobs):
            await trio.sleep(start)
            async with (
                open_supervisor(rate_limits=limit, _lease=30) as supervisor,
                supervisor.map(Agent(endpoint), ["0"] * jobs) as results,
            ):
                assert {result.status async for result in results} == {"completed"}
                ends[number] = trio.current_time()

        async def main():
            async with trio.open_nursery() as nursery:
                for number, load in enumerate(loads):
                    nursery.start_soon(worker, number, *load)

        simulate(main)
        assert all(not pot["holds"] for pot in stored.values())
        return [ends[number] for number in range(len(loads))]

    return run


@pytest.mark.parametrize("limit", [RateLimit(requests_per_minute=120), RateLimit(tokens_per_minute=12_000)])
def test_workers_keep_to_one_rate_and_use_it_all(work_together, limit):
    endpoint = Endpoint(steps=1)
    large, small, lone = work_together(endpoint, limit, (0, 250), (10, 50), (30, 1))
    times = endpoint.accepted
    assert max(sum(first <= at < first + 60 for at in times) for first in times) <= 124
    assert large < 1.1 * 150
    assert small < large
    assert lone < 30 + 20


@pytest.mark.parametrize("places", [1, 6])
def test_workers_keep_to_one_cap_on_calls_at_once_and_take_turns(work_together, places):
    endpoint = Endpoint(steps=1, latency=(2, 4))
    ends = work_together(endpoint, RateLimit(max_concurrency=places), (0, 30 * places), (5, 5 * places))
    assert endpoint.peak == places
    assert ends[1] < ends[0] < 1.2 * 35 * 3

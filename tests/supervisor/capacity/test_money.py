"""Prices, and budgets within one process."""

import collections
import subprocess
import sys

import genai_prices
import pytest
import trio

from creche.agents import Agent, ConfigError, Usage
from creche.agents.testing import ScriptedModel
from creche.supervisor import Budget, Job, events, open_supervisor
from endpoints import Endpoint, run_fleet

CLAUDE = "anthropic:claude-sonnet-5-5"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


async def cost_of(name, usage, **options):
    async with open_supervisor(**options) as supervisor:
        return (await supervisor.run(Agent(ScriptedModel(["ok"], name=name, usage=usage)), "hi")).cost


@pytest.mark.parametrize("name", [CLAUDE, "openai:gpt-6.1-sol", "gemini:gemini-2.5-pro"])
@pytest.mark.parametrize("input", [10_000, 500_000])
async def test_a_reply_costs_what_the_price_library_says(name, input):
    vendor, model = name.split(":")
    used = genai_prices.Usage(input_tokens=input, output_tokens=700, cache_read_tokens=4000)
    expected = genai_prices.calc_price(used, model, provider_id=vendor).total_price
    assert await cost_of(name, Usage(input, 700, 4000)) == pytest.approx(float(expected))


@pytest.mark.parametrize("name", ["scripted", "ollama:qwen3", "openai:unheard-of", "openai:", "a:\0\ud800"])
async def test_a_model_without_a_price_is_not_free(name):
    assert await cost_of(name, Usage(10, 5)) is None
    with pytest.raises(ConfigError, match="no price for"):
        await cost_of(name, Usage(10, 5), budget=Budget(cost=1))


async def test_the_users_price_wins_and_is_reported_everywhere():
    heard = []
    agent = Agent(ScriptedModel(["ok"], name=CLAUDE, usage=Usage(1_000_000, 1_000_000)))
    async with open_supervisor(budget=Budget(prices={CLAUDE: (1, 2)}), on_event=heard.append) as supervisor:
        result = await supervisor.run(agent, "hi")
        assert result.cost == supervisor.statistics().cost == 3
    assert [event.cost for event in heard if isinstance(event, events.ModelCallEnded)] == [3]


def test_the_price_library_is_imported_once_for_a_model_and_not_by_each_process():
    program = """
import sys, trio
from creche.agents import Agent
from creche.agents.testing import ScriptedModel
from creche.supervisor import open_supervisor

async def main():
    async with open_supervisor() as supervisor:
        result = await supervisor.run(Agent(ScriptedModel(["ok"], name="openai:gpt-4o-2024-08-06")), "hi")
    print(result.cost, "genai_prices" in sys.modules)

trio.run(main)
"""
    first, second = (subprocess.check_output([sys.executable, "-c", program]).split() for _ in range(2))
    assert float(first[0]) == float(second[0]) > 0
    assert (first[1], second[1]) == (b"True", b"False")


@pytest.mark.parametrize("budget", [Budget(tokens=50_000), Budget(cost=0.05, prices={"*": (1, 1)})])
def test_a_wide_fleet_uses_its_budget_and_hardly_passes_it(budget):
    endpoint = Endpoint(latency=(1, 5), tokens=(30, 30), outputs=(100, 500))
    ended = run_fleet(endpoint, 300, max_tokens=1000, budget=budget)
    assert {result.reason for result, _ in ended} <= {None, "budget"}
    assert 50_000 <= endpoint.spent < 51_500


async def test_one_groups_spent_budget_stops_that_group_alone(autojump_clock):
    agent = Agent(ScriptedModel(lambda request: "ok", latency=1), max_tokens=5)
    jobs = [Job("hi", group="greedy")] * 20 + [Job("hi", group="modest")] * 3
    async with (
        open_supervisor(budget=Budget(per_group=Budget(tokens=5 * 15))) as supervisor,
        supervisor.map(agent, jobs) as results,
    ):
        ends = collections.Counter([(result.index < 20, result.reason) async for result in results])
    assert ends == {(True, None): 5, (True, "budget"): 15, (False, None): 3}


async def test_a_call_that_is_cancelled_gives_its_reservation_back(autojump_clock):
    agent = Agent(ScriptedModel(lambda request: "ok", latency=10))
    async with open_supervisor(budget=Budget(tokens=100)) as supervisor:
        with trio.move_on_after(1):
            await supervisor.run(agent, "hi")
        assert (await supervisor.run(agent, "hi")).status == "completed"
    assert trio.current_time() == 11


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": ""}, "printable text"),
        ({"per_group": 5}, "per_group"),
        ({"per_group": Budget(tokens=1, name="x")}, "only tokens and cost"),
    ],
)
def test_a_bad_budget_is_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        Budget(**options)

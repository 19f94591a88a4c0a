"""Prices, and budgets within one process."""

import collections
import gc
import subprocess
import sys

import genai_prices
import httpx
import pytest
import structlog
import trio

from creche.agents import Agent, ConfigError, Usage, provider_for
from creche.agents.testing import ScriptedModel
from creche.supervisor import Budget, Job, Summarize, events, open_supervisor, workflow
from endpoints import Endpoint, run_fleet
from protocols import ANTHROPIC, CHAT, RESPONSES, Said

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


async def test_a_missing_price_is_raised_before_any_session_needs_it():
    budget = Budget(cost=1, prices={"scripted": (1, 1)})
    unpriced = ScriptedModel([], name="other")
    with pytest.raises(ConfigError, match="no price for other"):
        async with open_supervisor(
            budget=budget, agents=Agent(ScriptedModel([])), compact=Summarize(unpriced)
        ):
            pass
    async with open_supervisor(budget=budget) as supervisor:
        with pytest.raises(ConfigError, match="no price for other"):
            await supervisor.create(Agent(unpriced))


async def test_a_session_that_is_claimed_and_has_no_price_is_given_back(tmp_path):
    async def hang(_):
        started.set()
        await trio.sleep_forever()

    @workflow
    async def boss(flow, _: str) -> None:
        await flow.run("child", Agent(ScriptedModel(hang, name="other")), "go")

    path, started = tmp_path / "runs.db", trio.Event()
    async with open_supervisor(journal=path) as supervisor:
        await supervisor.spawn(boss, "go", id="w")
        await started.wait()
        await supervisor.drain(0)
    with structlog.testing.capture_logs() as logs:
        async with open_supervisor(journal=path, budget=Budget(cost=1)) as supervisor:
            await supervisor.spawn(boss, "go", id="w")
            while not any("no price for other" in log.get("error", "") for log in logs):
                await trio.sleep(0.01)
            await supervisor.sessions.cancel("w")
            assert await supervisor.sessions.counts() == {"cancelled": 2}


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


async def test_a_hook_gives_each_group_its_caps_and_is_asked_again(autojump_clock):
    plans, asked = {"free": Budget(tokens=30), "paid": None, "odd": 5}, []

    async def caps(group):
        asked.append(group)
        await trio.sleep(1)
        return plans[group]

    async def completed(group):
        async with supervisor.map(agent, ["hi"] * 5, group=group) as results:
            return [result.reason async for result in results].count(None)

    agent = Agent(ScriptedModel(lambda request: "ok"), max_tokens=20)
    async with open_supervisor(budget=Budget(per_group=caps)) as supervisor:
        assert [await completed(group) for group in ("free", "paid", "odd", "unknown")] == [2, 5, 0, 0]
        assert asked == ["free", "paid", "odd", "unknown"]
        plans = {"free": Budget(tokens=75), "unknown": None}
        await trio.sleep(10)
        assert [await completed(group) for group in ("free", "paid", "unknown")] == [3, 5, 5]
        plans["dear"] = Budget(cost=1)
        assert "no price for scripted" in str((await supervisor.run(agent, "hi", group="dear")).error)


@pytest.mark.parametrize("name", [None, "b"])
@pytest.mark.parametrize("per_group", [Budget(tokens=15), lambda group: Budget(tokens=15)])
async def test_groups_take_no_memory_and_keep_their_counts(tmp_path, monkeypatch, name, per_group):
    monkeypatch.setattr("creche.supervisor._capacity._accounts._RECENT", 4)
    agent = Agent(ScriptedModel(lambda request: "ok"))

    async def reasons():
        async with supervisor.map(agent, (Job("hi", group=str(n)) for n in range(100))) as results:
            return {result.reason async for result in results}

    def accounts():
        gc.collect()
        return sum(type(each).__name__.endswith("Account") for each in gc.get_objects())

    budget, of_other_tests = Budget(name=name, per_group=per_group), accounts()
    async with open_supervisor(journal=name and tmp_path / "j.db", budget=budget) as supervisor:
        assert await reasons() == {None}
        with trio.fail_after(30):
            while accounts() > of_other_tests + 20:
                await trio.sleep(0.5)
        assert await reasons() == {"budget"}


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
        ({"name": "b", "period": "monthly"}, "did you mean 'month'"),
        ({"period": "day"}, "give it a name"),
        ({"name": "b", "tz": "Europe/Paris"}, "give period="),
        ({"name": "b", "period": "day", "tz": "Europe/Pari"}, "did you mean 'Europe/Paris'"),
        ({"name": "b", "period": "day", "tz": "../x"}, "no time zone"),
        ({"per_group": Budget(tokens=1, name="x")}, "only tokens and cost"),
    ],
)
def test_a_bad_budget_is_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        Budget(**options)


MILLION = {"input_tokens": 1_000_000}
HOUR = {
    "cache_creation_input_tokens": 1_000_000,
    "cache_creation": {"ephemeral_1h_input_tokens": 1_000_000, "ephemeral_5m_input_tokens": 0},
}


async def cost_of_body(spec, protocol, fields, **options):
    body = protocol.whole(Said("ok")) | fields
    model = provider_for(
        spec, api_key="k", transport=httpx.MockTransport(lambda _: httpx.Response(200, json=body))
    )
    async with open_supervisor(**options) as supervisor:
        return (await supervisor.run(Agent(model), "hi")).cost


@pytest.mark.parametrize(
    ("spec", "protocol", "plain", "special", "ratio"),
    [
        ("openai:gpt-6.1-sol", RESPONSES, {}, {"service_tier": "priority"}, 2),
        ("openai:gpt-6.1-sol", RESPONSES, {}, {"service_tier": "default"}, 1),
        ("openai-chat:gpt-6.1-sol", CHAT, {}, {"service_tier": "flex"}, 0.5),
        (
            "anthropic:claude-opus-5-5",
            ANTHROPIC,
            {"usage": MILLION},
            {"usage": MILLION | {"speed": "fast"}},
            2,
        ),
        ("anthropic:claude-opus-5-5", ANTHROPIC, {"usage": MILLION}, {"usage": HOUR}, 2),
    ],
)
async def test_a_reply_is_priced_as_it_was_served(spec, protocol, plain, special, ratio):
    usual = await cost_of_body(spec, protocol, plain)
    assert await cost_of_body(spec, protocol, special) == pytest.approx(usual * ratio)


async def test_a_price_of_ones_own_covers_long_cache_writes_and_searches():
    usage = HOUR | {"server_tool_use": {"web_search_requests": 100}}
    budget = Budget(prices={CLAUDE: (3, 15)})
    assert await cost_of_body(CLAUDE, ANTHROPIC, {"usage": usage}, budget=budget) == pytest.approx(6 + 1)


@pytest.mark.parametrize(
    ("name", "listed_as"),
    [
        ("azure-chat:gpt-6-luna", "azure:gpt-6-luna"),
        ("vertex:google/gemini-2.5-pro", "vertex:gemini-2.5-pro"),
    ],
)
async def test_each_spelling_of_a_model_has_its_price(name, listed_as):
    assert await cost_of(name, Usage(10, 5)) == await cost_of(listed_as, Usage(10, 5)) > 0

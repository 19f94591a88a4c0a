"""Sums over the sessions that have ended, and a record from some entry on."""

import time

import pytest

from creche.agents import Agent, ConfigError, ProviderError, Usage
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import Budget, Rules, open_supervisor, subagent

PRICES = Budget(prices={"*": (1, 0)})


def agent(*script, **fields):
    return Agent(ScriptedModel(script, usage=Usage(1_000_000, 0)), **fields)


async def check_totals(journal):
    began = time.time() - 150
    async with open_supervisor(journal=journal, budget=PRICES) as supervisor:
        sessions = supervisor.sessions
        helper = subagent(agent("Found", name="helper"))
        held = [
            await supervisor.run(agent(call("helper", task="Look"), "Done", tools=[helper]), "Go"),
            await supervisor.run(agent(ProviderError("bad key", status=401)), "Go"),
            await supervisor.create(agent()),
        ]
        totals = await sessions.totals(ended_after=began, every=100)
        assert [(each.start, each.status, each.reason, each.count) for each in totals] == [
            (began + 100, "completed", None, 2),
            (began + 100, "failed", "auth", 1),
        ]
        assert totals[0].cost == held[0].cost == 3
        assert [(each.start, each.count) for each in await sessions.totals(status="failed")] == [(0, 1)]
        assert await sessions.totals(ended_after=time.time() + 60) == []
        with pytest.raises(ConfigError, match="no run ends with the status 'running'"):
            await sessions.totals(status="running")


async def test_totals_count_a_subagent_and_its_cost_once(journal):
    await check_totals(journal)


async def test_totals_are_the_same_without_a_journal():
    await check_totals(None)


async def test_a_record_from_some_entry_on_is_the_end_of_the_whole(journal):
    async def pay() -> str:
        return "paid"

    async with open_supervisor(journal=journal, permission=Rules(ask="pay")) as supervisor:
        result = await supervisor.run(agent(call("pay"), tools=[pay]), "Go", id="a")
        whole = await supervisor.sessions.record("a")
        rest = await supervisor.sessions.record("a", after=0)
    assert rest == whole[1:]
    assert [each.details["approval"] for each in rest if each.kind == "asked"] == [result.approvals[0].id]

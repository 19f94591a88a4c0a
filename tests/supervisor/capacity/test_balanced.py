"""One model behind several keys or servers."""

import pytest

from creche.agents import Agent, Balanced, ConfigError, Message, ProviderError, call_model
from creche.agents.testing import ScriptedModel
from creche.supervisor import RateLimit
from endpoints import Bucket, Cap, Endpoint, Faults, Metered, all_completed, last_end, run_fleet


def members(*rules, **options):
    options = {"latency": (1, 2), "steps": 3} | options
    return [Endpoint(rule, name=f"m{number}", **options) for number, rule in enumerate(rules)]


def never():
    return Faults(lambda now, job: False)


def test_unequal_published_limits_add_up():
    small, large = members(Metered("requests", 30), Metered("requests", 150))
    ended = run_fleet(Balanced([small, large]), 200)
    assert all_completed(ended)
    assert last_end(ended) < 1.15 * (600 - 180) / 3


def test_unequal_limits_that_are_not_published_add_up():
    ended = run_fleet(Balanced(members(Bucket(2), Bucket(6), Cap(3))), 250)
    assert all_completed(ended)
    assert last_end(ended) < 1.35 * 750 / (2 + 6 + 2)


def test_a_faster_server_gets_more_of_the_calls():
    slow, fast = Endpoint(latency=(4, 4), steps=3), Endpoint(latency=(1, 1), steps=3)
    ended = run_fleet(Balanced([slow, fast]), 100, rate_limits=RateLimit(max_concurrency=4))
    assert last_end(ended) < 1.15 * 300 / (1 + 4)
    assert len(fast.accepted) > 3 * len(slow.accepted)


def test_a_session_stays_with_the_member_that_has_its_prompt():
    first, second = members(never(), never(), steps=6)
    assert all_completed(run_fleet(Balanced([first, second]), 60))
    assert len(set(first.jobs) & set(second.jobs)) <= 6
    assert min(len(first.jobs), len(second.jobs)) > 100


@pytest.mark.parametrize("status", [503, None, 401])
def test_a_dead_member_is_left_out_and_taken_back(status):
    dying, steady = members(Faults(lambda now, job: 5 < now < 30, status=status), never())
    ended = run_fleet(Balanced([dying, steady]), 160, max_sessions=10)
    assert all_completed(ended)
    assert last_end(ended) < 1.1 * 160 * 3 * 1.5 / 10
    assert len(dying.refused) < 70
    assert sum(at > 45 for at in dying.accepted) > sum(at > 45 for at in steady.accepted) / 2


@pytest.mark.parametrize("status", [401, None])
def test_a_member_that_never_worked_loses_nobody(status):
    ended = run_fleet(Balanced(members(Faults(status=status), never())), 60, max_sessions=20)
    assert all_completed(ended)
    assert last_end(ended) < 25


def test_a_batch_outwaits_the_outage_of_every_member():
    both = members(Faults(lambda now, job: now < 1000), Faults(lambda now, job: now < 2000))
    ended = run_fleet(Balanced(both), 30)
    assert all_completed(ended)
    assert last_end(ended) < 1040


async def test_without_a_supervisor_members_take_turns_and_pass_failures_on():
    first = ScriptedModel(["a", ProviderError("down", status=503)])
    agent = Agent(Balanced([first, ScriptedModel(["b", "c"])]))
    replies = [await call_model(agent, [Message("user", "hi")]) for _ in range(3)]
    assert [reply.message.content for reply in replies] == ["a", "b", "c"]


def test_it_needs_a_member():
    with pytest.raises(ConfigError, match="at least one"):
        Balanced([])

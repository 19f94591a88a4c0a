"""Providers as they really behave, in virtual time, on the default policies."""

import math

import attrs
import pytest
import trio

from creche.agents import Agent, Allowance, Message, ModelInfo, ProviderError, execute_step, provider_for
from creche.agents.testing import ScriptedModel
from creche.supervisor import Limits, RetryPolicy, open_supervisor
from endpoints import (
    Endpoint,
    Faults,
    Metered,
    Windows,
    all_completed,
    last_end,
    run_fleet,
    simulate,
    throttled,
    work,
)
from support import http, serving

HOUR = 3600
LATENCY = (1, 4)


def later_refusals(endpoint):
    return sum(at > 1 for at in endpoint.refused) / len(endpoint.accepted)


# Limits that are published.


@pytest.mark.parametrize(
    ("unit", "limit", "cost"),
    [
        pytest.param("requests", 60, lambda input, output: 1, id="requests"),
        pytest.param("tokens", 120_000, lambda input, output: max(input, 2000), id="max_tokens counts"),
        pytest.param("tokens", 36_000, lambda input, output: input + output, id="usage counts"),
        pytest.param("input_tokens", 24_000, lambda input, output: input, id="input"),
        pytest.param("output_tokens", 12_000, lambda input, output: output, id="output"),
    ],
)
def test_a_published_limit_is_filled_with_hardly_a_refusal(unit, limit, cost):
    """Each allows about 60 calls at once, and then one a second."""
    endpoint = Endpoint(
        Metered(unit, limit, cost), latency=LATENCY, steps=3, tokens=(400, 400), outputs=(100, 300)
    )
    ended = run_fleet(endpoint, 120, max_tokens=2000)
    assert all_completed(ended)
    assert last_end(ended) < 1.15 * (360 - 60)
    assert later_refusals(endpoint) < 0.02


def test_a_vendor_that_begins_to_count_max_tokens_is_followed():
    def cost(input, output):
        return input + output if trio.current_time() < 30 else 8000

    endpoint = Endpoint(
        Metered("tokens", 120_000, cost), latency=(3, 4), steps=2, tokens=(400, 400), outputs=(100, 300)
    )
    assert all_completed(run_fleet(endpoint, 180, max_tokens=8000))
    assert sum(at > 60 for at in endpoint.refused) <= 2


def test_another_client_of_the_key_is_made_room_for():
    endpoint = Endpoint(Metered("requests", 120, ours=lambda now: 0.3 if 30 < now < 130 else 1), steps=3)
    ended = run_fleet(endpoint, 200)
    assert all_completed(ended)
    assert last_end(ended) < 1.15 * ((600 - 120) / 2 + 70)
    assert later_refusals(endpoint) < 0.05


class AzureWindows(Windows):
    """Its headers give the limit for a minute, the remainder for ten seconds, and no reset."""

    def admit(self, endpoint, now, job, tokens):
        try:
            return attrs.evolve(super().admit(endpoint, now, job, tokens), limit=6 * self.limit, reset=None)
        except ProviderError as refusal:
            said = Allowance(unit="requests", limit=6 * self.limit, remaining=0)
            raise throttled(refusal.retry_after, said) from None


def test_short_windows_behind_headers_that_speak_of_minutes_are_filled():
    endpoint = Endpoint(AzureWindows(40, seconds=10, announced=True), latency=LATENCY, steps=3)
    ended = run_fleet(endpoint, 200)
    assert all_completed(ended)
    assert last_end(ended) < 1.2 * 150
    assert later_refusals(endpoint) < 0.05


async def test_a_refusal_carries_its_rate_headers():
    headers = {"x-ratelimit-limit-requests": 60, "x-ratelimit-remaining-requests": 0}
    async with serving(http({"error": {"message": "slow down"}}, 429, headers)) as server:
        agent = Agent(provider_for("openai-chat:m", base_url=server.url))
        error = (await execute_step(agent, [Message("user", "hi")])).error
    assert list(error.allowances) == [Allowance(unit="requests", limit=60, remaining=0)]


# A server that queues.


def test_a_server_that_queues_is_kept_busy_and_within_the_timeout():
    endpoint = Endpoint(latency=(8, 12), steps=3, workers=4)
    ended = run_fleet(endpoint, 120, limits=Limits(model_timeout=200))
    assert all_completed(ended)
    assert last_end(ended) < 1.15 * 360 * 10 / 4
    assert len(endpoint.accepted) - 360 < 60  # Of the first wave, 40 cannot be served in time.


def test_a_model_that_is_only_slow_is_not_taken_for_a_queue():
    ended = run_fleet(Endpoint(latency=(250, 400), steps=3), 100)
    assert last_end(ended) < 3 * 400


# Patience.


@pytest.mark.parametrize("sessions", [1, 50])
def test_a_batch_outwaits_a_daily_quota_and_says_so(sessions):
    endpoint = Endpoint(Windows(2 * sessions, seconds=20 * HOUR), steps=3)

    async def main():
        async with (
            open_supervisor() as supervisor,
            supervisor.map(Agent(endpoint, tools=[work]), map(str, range(sessions))) as results,
        ):
            await trio.sleep(HOUR)
            (gate,) = supervisor.statistics().gates
            assert gate.waiting_for == "the provider's quota to come back"
            assert gate.resumes_in == pytest.approx(19 * HOUR, abs=5)
            assert {result.status async for result in results} == {"completed"}
            assert trio.current_time() < 20 * HOUR + 60
            assert supervisor.statistics().gates[0].waiting_for is None

    simulate(main)


async def test_a_run_that_is_awaited_does_not_wait_for_a_daily_quota(autojump_clock):
    async with open_supervisor() as supervisor:
        result = await supervisor.run(Agent(ScriptedModel([throttled(20 * HOUR)])), "hi")
    assert (result.status, result.reason, trio.current_time()) == ("failed", "quota", 0)


def test_a_batch_outwaits_hours_of_outage_with_few_requests():
    endpoint = Endpoint(Faults(lambda now, job: 3 < now < 2 * HOUR), latency=LATENCY, steps=3)
    ended = run_fleet(endpoint, 20)
    assert all_completed(ended)
    assert last_end(ended) < 2 * HOUR + 60
    assert len(endpoint.refused) < 2 * HOUR / 10


def test_a_batch_gives_up_on_an_outage_after_eight_hours():
    ended = run_fleet(Endpoint(Faults(), steps=1), 2, retry=RetryPolicy(max_delay=300))
    assert {result.reason for result, _ in ended} == {"outage"}
    assert last_end(ended) == pytest.approx(8 * HOUR, abs=400)


@pytest.mark.parametrize(("outage", "status", "end"), [(200, "completed", 200), (math.inf, "failed", 300)])
async def test_a_run_that_is_awaited_outwaits_minutes_and_no_more(autojump_clock, outage, status, end):
    async with open_supervisor() as supervisor:
        result = await supervisor.run(Agent(Endpoint(Faults(lambda now, job: now < outage), steps=1)), "0")
    assert result.status == status
    assert end <= trio.current_time() < end + 20


def test_a_brown_out_loses_nobody():
    endpoint = Endpoint(Faults(lambda now, job: now < 200, share=0.6, status=502), latency=LATENCY, steps=3)
    assert all_completed(run_fleet(endpoint, 150))


def test_rows_that_always_fail_end_though_no_other_is_left():
    """They look like an outage, until a trivial request succeeds."""
    endpoint = Endpoint(Faults(lambda now, job: 20 <= job < 50, status=500), steps=1)
    endpoint.info = ModelInfo("simulated", gate_key="a server")
    ended = run_fleet(endpoint, 60, max_sessions=10)
    assert all_completed(ended[:20] + ended[50:])
    assert {result.reason for result, _ in ended[20:50]} == {"transient"}
    assert last_end(ended) < 900


@pytest.mark.parametrize(
    "error",
    [
        ProviderError("bad key", status=401),
        ProviderError("no credit", status=429, kind="quota"),
        ProviderError("no such model", status=404),
    ],
)
def test_what_no_retry_can_cure_stops_everyone_at_the_gate(error):
    model = ScriptedModel(lambda request: error, latency=1)
    ended = run_fleet(model, 300, max_sessions=50)
    assert {result.reason for result, _ in ended} == {error.kind}
    assert len(model.requests) < 50 + 20
    assert last_end(ended) < 20


async def test_a_key_that_has_been_mended_is_taken_at_once(autojump_clock):
    agent = Agent(ScriptedModel([ProviderError("bad key", status=401)] * 5 + ["ok"]))
    async with open_supervisor() as supervisor:
        statuses = [(await supervisor.run(agent, "hi")).status for _ in range(6)]
    assert statuses == ["failed"] * 5 + ["completed"]


# Headroom.


@pytest.mark.parametrize(("options", "most"), [({"priority": 1}, 1), ({"group": "small"}, 4)])
def test_a_newcomer_is_served_behind_a_batch_that_fills_the_slots_and_the_limit(options, most):
    agent = Agent(Endpoint(Metered("requests", 120), latency=(1, 1), steps=3), tools=[work])

    async def main():
        async with (
            open_supervisor(max_sessions=100) as supervisor,
            supervisor.map(agent, map(str, range(300))) as results,
        ):
            async for _ in results:
                if trio.current_time() > 30:
                    break
            began = trio.current_time()
            assert (await supervisor.run(agent, "0", **options)).status == "completed"
            assert trio.current_time() - began < 3 + most
            await supervisor.drain(0)

    simulate(main)

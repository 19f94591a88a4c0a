"""A session fails only for a fault of its own, and whatever a vendor may bill is counted. Time is virtual."""

import functools
import math
import random

import attrs
import httpx
import pytest
import trio

from creche.agents import Agent, Chunk, Message, ModelInfo, ProviderError, Reply, Usage, provider_for
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import Budget, Limits, RetryPolicy, open_supervisor, subagent
from endpoints import Bucket, Endpoint, Faults, Metered, all_completed, last_end, run_fleet, simulate, work

HOUR = 3600
PROBE = -1
STATUSES = (None, 301, 400, 401, 402, 403, 404, 408, 409, 413, 422, 429, 451, 500, 503, 529)


async def submitted(endpoint, jobs, **options):
    """The result of each job, once a worker has ended them all."""
    async with open_supervisor(agents=[Agent(endpoint, tools=[work])], **options) as supervisor:
        ids = [await supervisor.sessions.submit("agent", str(job)) for job in range(jobs)]
        return [await supervisor.sessions.result(id) for id in ids]


@pytest.mark.parametrize("seed", range(30))
def test_of_submitted_jobs_only_the_bad_ones_fail_whatever_the_provider_does(seed):
    dice = random.Random(seed)
    jobs = dice.choice([1, 2, 15, 40])
    bad = set(dice.sample(range(jobs), dice.randint(0, jobs // 2)))
    rules, start = [], dice.choice([0, 1, 3])
    for _ in range(dice.randint(1, 3)):
        end = start + dice.choice([2, 40, 900])
        share = dice.choice([1, 1, 1, 0.3]) if jobs > 2 else 1
        rules.append(Faults(lambda now, job, a=start, b=end: a <= now < b, share, dice.choice(STATUSES)))
        start = end + dice.choice([0, 1, 3])
    poison = Faults(lambda now, job: job in bad, status=dice.choice([400, 403, 404, 500]))
    endpoint = Endpoint(*rules, poison, latency=(0.5, 3), steps=3, seed=seed)

    async def main():
        results = await submitted(endpoint, jobs)
        assert [each.status for each in results] == [
            "failed" if n in bad else "completed" for n in range(jobs)
        ]
        assert trio.current_time() < end + 400

    simulate(main, seed)


@pytest.mark.parametrize(("status", "length"), [(None, 200), (401, 200), (402, 200), (503, 9 * HOUR)])
def test_a_submitted_job_outwaits_its_provider_with_no_task_and_says_why(status, length):
    endpoint = Endpoint(Faults(lambda now, job: now < length, status=status), steps=1)

    async def main():
        async with open_supervisor(agents=[Agent(endpoint)]) as supervisor:
            id = await supervisor.sessions.submit("agent", "0")
            await trio.sleep(100)
            info = await supervisor.sessions.get(id)
            assert (info.status, info.reason) == ("waiting", "provider")
            assert info.detail == ("down" if status else "cannot connect")
            assert supervisor.statistics().running == 0
            assert (await supervisor.sessions.result(id)).status == "completed"
            assert trio.current_time() < length + 20
            assert supervisor.statistics().usage.input_tokens == 200, "the probe that succeeded counts too"

    simulate(main)


def test_a_supervisor_closes_while_its_provider_is_at_fault():
    async def main():
        async with open_supervisor(agents=[Agent(Endpoint(Faults(status=401)))]) as supervisor:
            await supervisor.sessions.submit("agent", "0")
            await trio.sleep(60)
        assert trio.current_time() == 60

    simulate(main)


def test_a_server_that_refuses_only_probes_holds_no_job_for_ever():
    endpoint = Endpoint(Faults(lambda now, job: now < 100 or job == PROBE, status=400), steps=1)
    assert {each.status for each in simulate(lambda: submitted(endpoint, 5))} == {"completed"}


def test_a_parent_waits_for_its_subagents_provider_and_the_child_goes_on():
    aide = Agent(Endpoint(Faults(lambda now, job: now < HOUR, status=401), steps=1), name="aide")
    boss = ScriptedModel([call("aide", task="0"), "Done."])

    async def main():
        async with open_supervisor(agents=[Agent(boss, tools=[subagent(aide)])]) as supervisor:
            result = await supervisor.sessions.result(await supervisor.sessions.submit("agent", "Go."))
            assert (result.output, result.conversation[2].content) == ("Done.", "done")
            assert 1 < supervisor.statistics().retries < HOUR / 10

    simulate(main)


async def test_a_worker_with_a_bad_key_leaves_the_work_to_a_sound_one(tmp_path):
    bad, sound = Endpoint(Faults(status=401)), Endpoint(steps=1)
    async with open_supervisor(journal=tmp_path / "j.db", agents=[Agent(bad)], max_sessions=5) as first:
        ids = [await first.sessions.submit("agent", str(job)) for job in range(20)]
        while not bad.refused:
            await trio.sleep(0.01)
        async with open_supervisor(journal=tmp_path / "j.db", agents=[Agent(sound)]) as second:
            assert {(await second.sessions.result(id)).status for id in ids} == {"completed"}
    assert sorted(sound.jobs) == list(range(20))


@pytest.mark.parametrize(
    ("policy", "reason"), [({"max_outage": 60}, "outage"), ({"max_attempts": 3}, "auth")]
)
def test_the_users_policy_wins(policy, reason):
    endpoint = Endpoint(Faults(status=401))
    results = simulate(lambda: submitted(endpoint, 5, retry=RetryPolicy(**policy)))
    assert {each.reason for each in results} == {reason}


@pytest.mark.parametrize(
    ("status", "start", "reason"), [(401, 0, "auth"), (404, 0, "refused"), (402, 2, "quota")]
)
def test_a_batch_ends_at_once_for_a_wrong_key_or_model_or_a_spent_account(status, start, reason):
    endpoint = Endpoint(Faults(lambda now, job: now >= start, status=status), latency=(1, 1))
    ended = run_fleet(endpoint, 200, max_sessions=50)
    assert {result.reason for result, _ in ended} == {reason}
    assert (last_end(ended) < start + 5, len(endpoint.refused) < 100) == (True, True)


@pytest.mark.parametrize("status", [400, 401, 404])
def test_a_batch_that_has_had_answers_outwaits_refusals(status):
    assert all_completed(run_fleet(Endpoint(Faults(lambda now, job: 0.1 < now < HOUR, status=status)), 20))


def test_a_batch_of_only_bad_rows_ends_soon_with_few_probes():
    endpoint = Endpoint(Faults(lambda now, job: job != PROBE, status=400))
    ended = run_fleet(endpoint, 100)
    assert ({result.reason for result, _ in ended}, last_end(ended) < 5) == ({"refused"}, True)
    assert (len(endpoint.accepted) < 10, len(endpoint.refused) <= 600) == (True, True)


async def test_an_awaited_run_is_refused_at_once_with_no_probe(autojump_clock):
    endpoint = Endpoint(Faults(status=403))
    async with open_supervisor() as supervisor:
        assert {(await supervisor.run(Agent(endpoint), "0")).reason for _ in range(20)} == {"refused"}
    assert (len(endpoint.refused), trio.current_time() < 1) == (20, True)


# Load that no 429 explains.


@attrs.define
class Full:
    """Turns away whatever comes while so many requests are being served."""

    limit: int
    status: int

    def admit(self, endpoint, now, job, tokens):
        if endpoint.in_flight >= self.limit:
            raise ProviderError("busy", status=self.status)


@pytest.mark.parametrize("status", [503, 403])
def test_a_server_that_sheds_load_with_any_status_is_kept_just_full(status):
    endpoint = Endpoint(Full(12, status), latency=(1, 5), steps=4)
    ended = run_fleet(endpoint, 150)
    assert all_completed(ended)
    assert last_end(ended) < 1.25 * 600 * 3 / 12
    assert sum(at > 0.5 for at in endpoint.refused) < 0.1 * 600


def test_a_batch_whose_first_wave_is_just_too_large_is_not_taken_for_a_wrong_key():
    assert all_completed(run_fleet(Endpoint(Full(12, 403), latency=(1, 5), steps=2), 14))


def test_a_limit_that_is_also_held_to_by_the_second_is_found():
    class Hidden(Bucket):
        def admit(self, endpoint, now, job, tokens):
            try:
                super().admit(endpoint, now, job, tokens)
            except ProviderError as refusal:
                refusal.allowances = [published._said()]
                raise

    published = Metered("requests", 300)
    endpoint = Endpoint(Hidden(5), published, latency=(1, 4), steps=2)
    assert all_completed(run_fleet(endpoint, 400))
    assert sum(at > 0.5 for at in endpoint.refused) < 0.1 * 800


def test_a_proxys_timeout_is_learnt_though_the_server_behind_it_does_the_work():
    server = Endpoint(latency=(4, 12), steps=3, workers=8)

    class Proxy:
        async def complete(self, request, on_chunk):
            send, receive = trio.open_memory_channel(1)

            async def forward():
                send.send_nowait(await server.complete(request, None))

            trio.lowlevel.spawn_system_task(forward)
            with trio.move_on_after(60):
                return await receive.receive()
            raise ProviderError("gateway timeout", status=504)

    ended = run_fleet(Proxy(), 150)
    assert all_completed(ended)
    assert last_end(ended) < 1.8 * 450


# What is counted.


@pytest.mark.parametrize("seed", range(20))
def test_whatever_a_vendor_may_bill_is_counted_and_nothing_else(seed):
    dice = random.Random(seed)
    prompt = "word " * 400

    class Vendor:
        info = ModelInfo("vendor")
        billed = 0

        async def complete(self, request, on_chunk):
            fate = dice.choice(["answer", "answer", "refuse", "unreachable", "discard", "break", "hang"])
            if fate in ("refuse", "unreachable"):
                raise ProviderError("no", status=503) if fate == "refuse" else ProviderError("no", kind=fate)
            usage = Usage(len(request.messages[0].content) // 4, 0)
            self.billed += usage.input_tokens
            await trio.sleep(math.inf if fate == "hang" else 1)
            for _ in range(dice.randint(1, 5) if on_chunk else 0):
                self.billed += 50
                usage += Usage(0, 50)
                await on_chunk(Chunk("content", "four" * 50))
                await trio.sleep(1)
            if fate == "answer":
                return Reply(Message("assistant", "done"), usage)
            raise ProviderError(
                fate, retryable=True, usage=usage if fate == "discard" or not on_chunk else Usage()
            )

    async def main():
        vendor, results = Vendor(), []
        async with open_supervisor(
            budget=Budget(tokens=10**9), limits=Limits(model_timeout=20)
        ) as supervisor:
            for _ in range(8):
                session = await supervisor.spawn(Agent(vendor), prompt, on_chunk=lambda chunk: None)
                await trio.sleep(dice.choice([0.5, 2.5, 100]))
                await session.cancel()
                results.append(await session.result())
            counted = supervisor.statistics().usage.total_tokens
        assert counted == pytest.approx(vendor.billed, rel=0.02)
        assert sum(each.usage.total_tokens for each in results) == pytest.approx(counted, rel=0.02)

    simulate(main, seed)


@pytest.mark.parametrize("how", ["cancel", "timeout"])
@pytest.mark.parametrize("transport", [lambda: None, httpx.AsyncHTTPTransport], ids=["lean", "httpx"])
@pytest.mark.parametrize("stage", ["key", "handshake", "reply"])
async def test_an_attempt_that_is_stopped_counts_only_if_it_was_sent(stage, transport, how):
    reached = trio.Event()

    async def key():
        if stage == "key":
            reached.set()
            await trio.sleep_forever()
        return "sk-test"

    async def stay_silent(stream):
        await stream.receive_some()
        reached.set()
        await trio.sleep_forever()

    limits = Limits(model_timeout=1 if how == "timeout" else 600)
    async with trio.open_nursery() as nursery:
        (listener,) = await nursery.start(functools.partial(trio.serve_tcp, stay_silent, 0, host="127.0.0.1"))
        url = f"{'https' if stage == 'handshake' else 'http'}://127.0.0.1:{listener.socket.getsockname()[1]}"
        model = provider_for("openai-chat:m", base_url=url, api_key=key, transport=transport())
        async with open_supervisor(limits=limits, retry=lambda _: None) as supervisor:
            session = await supervisor.spawn(Agent(model), "word " * 400)
            await reached.wait()
            if how == "cancel":
                await session.cancel()
            result = await session.result()
        nursery.cancel_scope.cancel()
    assert result.status == ("cancelled" if how == "cancel" else "failed")
    assert result.usage.input_tokens == pytest.approx(500 if stage == "reply" else 0, rel=0.05)


@pytest.mark.parametrize(("limits", "attempts"), [(Limits(), 1), (Limits(model_timeout=600), 2)])
async def test_the_default_timeout_grows_with_the_cap(limits, attempts, autojump_clock):
    async def slow(request):
        await trio.sleep(800)
        return "ok"

    model = ScriptedModel([slow, "ok"])
    async with open_supervisor(limits=limits, retry=RetryPolicy(max_attempts=2)) as supervisor:
        assert (await supervisor.run(Agent(model, max_tokens=32_000), "hi")).output == "ok"
    assert len(model.requests) == attempts

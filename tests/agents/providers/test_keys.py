"""`api_key` as a function."""

import asyncio
import time

import httpx
import pytest
import trio

from creche.agents import Agent, ConfigError, ProviderError, call_model, provider_for
from creche.supervisor import AsyncioPool
from protocols import HI
from support import completion


class Vendor(httpx.MockTransport):
    """Takes only the newest of the keys that it has issued."""

    def __init__(self):
        self.issued, self.seen, self.revoked = 0, [], False
        super().__init__(self.answer)

    def issue(self):
        self.issued += 1
        self.revoked = False
        return f"secret-key-{self.issued}"

    async def issue_slowly(self):
        await trio.sleep(1)
        return self.issue()

    def answer(self, request):
        self.seen.append(key := request.headers["authorization"].removeprefix("Bearer "))
        if self.revoked or key != f"secret-key-{self.issued}":
            return httpx.Response(401, json={"error": {"message": f"{key} is no good"}})
        return httpx.Response(200, json=completion("ok"))

    def agent(self, api_key):
        return Agent(provider_for("openai-chat:m", api_key=api_key, transport=self))


@pytest.fixture
def vendor():
    return Vendor()


@pytest.fixture
def wall_clock(monkeypatch):
    """A list that holds what `time.time` gives."""
    now = [1_000_000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


async def outcome(agent):
    try:
        return (await call_model(agent, [HI])).message.content
    except ProviderError as error:
        return error


async def outcomes(agent, count):
    found = []

    async def one():
        found.append(await outcome(agent))

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(one)
    return found


@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_a_fleet_asks_once_and_once_more_when_the_key_is_refused(vendor, kind, mock_clock):
    mock_clock.autojump_threshold = 0 if kind == "async def" else float("inf")
    agent = vendor.agent(vendor.issue if kind == "def" else vendor.issue_slowly)
    assert vendor.issued == 0
    assert (await outcomes(agent, 50), vendor.issued) == (["ok"] * 50, 1)
    vendor.revoked = True
    assert (await outcomes(agent, 50), vendor.issued) == (["ok"] * 50, 2)


async def test_a_key_is_renewed_before_it_expires(vendor, wall_clock):
    async def key():
        return vendor.issue(), time.time() + 3600

    agent = vendor.agent(key)
    for seconds in (0, 3400, 100, 5000):
        wall_clock[0] += seconds
        assert await outcome(agent) == "ok"
    assert [key[-1] for key in vendor.seen] == ["1", "1", "2", "3"]


async def test_a_key_with_no_expiry_is_asked_for_each_minute(vendor, wall_clock):
    agent = vendor.agent(vendor.issue)
    for seconds in (0, 59, 2):
        wall_clock[0] += seconds
        await outcome(agent)
    assert [key[-1] for key in vendor.seen] == ["1", "1", "2"]


async def test_a_failed_renewal_costs_nothing_until_the_key_expires_and_is_then_retryable(vendor, wall_clock):
    async def key():
        if vendor.issued:
            raise RuntimeError("the vault is down")
        return vendor.issue(), time.time() + 3600

    agent = vendor.agent(key)
    for seconds in (0, 3590):
        wall_clock[0] += seconds
        assert await outcome(agent) == "ok"
    wall_clock[0] += 11
    assert (await outcome(agent)).kind == "transient"


@pytest.mark.parametrize(("changes", "requests"), [(False, 1), (True, 2)])
async def test_a_bad_key_fails_soon_and_is_not_shown(vendor, changes, requests):
    keys = iter(["wrong-key-1", "wrong-key-2" if changes else "wrong-key-1"])
    error = await outcome(vendor.agent(lambda: next(keys)))
    assert (error.kind, len(vendor.seen)) == ("auth", requests)
    assert "[redacted] is no good" in str(error)


async def test_a_function_that_fails_does_so_once_for_all_and_its_text_is_withheld(vendor, autojump_clock):
    async def key():
        await vendor.issue_slowly()
        raise PermissionError("hunter2 was refused")

    errors = await outcomes(vendor.agent(key), 20)
    assert (vendor.issued, {error.kind for error in errors}, vendor.seen) == (1, {"auth"}, [])
    [text] = {str(error) for error in errors}
    assert "api_key function raised PermissionError" in text
    assert "hunter2" not in text
    assert errors[0].__cause__ is errors[0].__context__ is None


async def test_a_function_that_hangs_is_given_a_minute(vendor, autojump_clock):
    error = await outcome(vendor.agent(trio.sleep_forever))
    assert (error.kind, trio.current_time()) == ("transient", 60)


async def test_cancelling_the_call_that_asks_strands_no_other(vendor, autojump_clock):
    agent = vendor.agent(vendor.issue_slowly)

    async def hasty():
        with trio.move_on_after(0.5):
            await outcome(agent)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(hasty)
        await trio.sleep(0.1)
        assert await outcomes(agent, 5) == ["ok"] * 5
    assert vendor.issued == 1


@pytest.mark.parametrize("key", [None, "", b"bytes", "secret\r\nx: y", ("secret", "tomorrow")])
async def test_a_function_that_gives_no_key_is_a_config_error(vendor, key):
    with pytest.raises(ConfigError, match="api_key function") as caught:
        await outcome(vendor.agent(lambda: key))
    assert "secret" not in str(caught.value)


def test_a_key_that_is_neither_text_nor_a_function_is_refused():
    with pytest.raises(ConfigError, match="api_key must be a string or a function, not bytes"):
        provider_for("openai:m", api_key=b"key")


def test_one_function_is_one_account_at_the_gate(vendor):
    first, again, other = (
        provider_for("groq:m", api_key=each.issue).info.gate_key for each in (vendor, vendor, Vendor())
    )
    assert first == again != other


def test_under_asyncio_the_function_runs_on_the_programs_loop(vendor):
    async def key():
        await asyncio.sleep(0)
        return vendor.issue()

    async def main():
        async with AsyncioPool() as pool:
            return await pool.run(vendor.agent(key), "hi")

    assert asyncio.run(main()).output == "ok"

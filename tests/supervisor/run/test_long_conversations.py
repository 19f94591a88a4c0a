"""Trimming, the window that a refusal teaches, and compaction."""

import itertools
import json
import random
import re
import signal
import subprocess
import sys

import long_chat
import pytest
import structlog.testing
import trio
from long_chat import FACT, Seen, is_summary, summary_of, tokens_in

from creche.agents import (
    Agent,
    Attachment,
    ConfigError,
    Message,
    ModelInfo,
    ProviderError,
    Reply,
    Usage,
    VendorState,
)
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import (
    Budget,
    Limits,
    Pool,
    RateLimit,
    Summarize,
    events,
    open_supervisor,
)

OVERFLOW = ProviderError("too long", status=400, kind="overflow")
MANY_STEPS = Limits(max_iterations=200)


def narrow(window, answer=lambda request: "Noted.", *, stated=False):
    """A model that refuses a request of more than `window` tokens. It lists those that it `refused`."""

    def reply(request):
        if tokens_in(request) > window:
            model.refused.append(request)
            return OVERFLOW
        return summary_of(request) if is_summary(request) else answer(request)

    model = ScriptedModel(reply)
    model.refused = []
    if stated:
        model.info = ModelInfo("scripted", context_window=window)
    return model


def turn(number):
    return f"Turn {number}. {FACT if number == 2 else ''}".ljust(500, ".")


async def chat(supervisor, agent, turns, start=0, **options):
    session = await supervisor.create(agent, **options)
    for number in range(start, start + turns):
        result = (await session.run(turn(number))).raise_for_status()
    return result


def text_of(request):
    return "\n".join(message.content for message in request.messages)


def prefix_changes(requests):
    """How often a request did not begin with all of the one before it."""
    return sum(b.messages[: len(a.messages)] != a.messages for a, b in itertools.pairwise(requests))


def answered(model):
    return [each for each in model.requests if not is_summary(each) and each not in model.refused]


async def page() -> str:
    """Read a page."""
    return "x" * 1000


# Trimming.


@pytest.mark.parametrize("mail", [False, True])
async def test_the_latest_question_outlasts_a_correction(mail, autojump_clock):
    async def orders() -> str:
        """List the orders."""
        if mail:
            await session.send("Be brief.")
        return "o" * 3000

    script = iter(['{"late": []}', call("orders"), "l" * 2000, '{"late": [7]}'])
    model = narrow(4500 // 4, lambda request: next(script))
    agent = Agent(model, tools=[orders], output_type=dict[str, list[int]])
    async with open_supervisor() as supervisor:
        session = await supervisor.create(agent)
        await session.run("Hello")
        result = await session.run("Which orders are late?")
    assert (result.output, len(model.refused)) == ({"late": [7]}, 1)
    assert "Which orders are late?" in text_of(model.requests[-1])
    assert ("Be brief." in text_of(model.requests[-1])) is mail


async def test_the_window_is_learnt_once_for_all_turns_and_sessions(autojump_clock):
    model = narrow(3000 // 4)
    async with open_supervisor() as supervisor:
        for _ in range(3):
            result = await chat(supervisor, Agent(model), 20)
    assert (len(model.refused), len(result.conversation)) == (1, 40)


async def test_trimming_keeps_the_prefix_for_many_turns_at_a_time(autojump_clock):
    model = narrow(20_000)
    async with open_supervisor() as supervisor:
        await chat(supervisor, Agent(model), 300)
    assert 0 < prefix_changes(answered(model)) < 20


async def test_a_refusal_that_trimming_does_not_cure_teaches_nobody(autojump_clock):
    model = ScriptedModel(lambda request: OVERFLOW if "poison" in text_of(request) else "ok")
    history = [Message(role, turn(0)) for role in ("user", "assistant") * 10]
    async with open_supervisor() as supervisor:
        failed = await supervisor.run(Agent(model), [*history, Message("user", "poison")])
        await supervisor.run(Agent(model), [*history, Message("user", "fine")])
    assert (failed.reason, len(model.requests[-1].messages)) == ("overflow", 21)


async def test_a_refusal_of_files_teaches_only_its_own_session(autojump_clock):
    model = narrow(10**6, lambda request: OVERFLOW if any(m.attachments for m in request.messages) else "ok")
    book = Message("user", "Read this.", attachments=[Attachment(b"%PDF-", "application/pdf")])
    reply = Message("assistant", "ok")
    async with open_supervisor() as supervisor:
        session = await supervisor.create(Agent(model))
        await session.run([Message("user", "Hi"), reply, book, reply, Message("user", "And?")])
        await session.run("And then?")
        assert len(model.requests) == 3
        await chat(supervisor, Agent(model), 30)
    assert len(model.requests[-1].messages) == 59


async def test_an_agent_that_leaves_less_room_does_not_narrow_the_others(autojump_clock):
    model = narrow(10**6, lambda r: OVERFLOW if tokens_in(r) + r.max_tokens > 10_000 else "ok")
    async with open_supervisor() as supervisor:
        await chat(supervisor, Agent(model, max_tokens=9000), 30)
        assert len(model.requests[-1].messages) < 20
        await chat(supervisor, Agent(model), 30)
    assert len(model.requests[-1].messages) == 59


# Compaction.


@pytest.mark.parametrize("stated", [True, False])
async def test_a_chat_is_summarised_and_its_prefix_holds_in_between(stated, autojump_clock):
    model = narrow(4000, stated=stated)
    async with open_supervisor(compact=Summarize()) as supervisor:
        result = await chat(supervisor, Agent(model, instructions="Be kind."), 100)
    summaries = list(filter(is_summary, model.requests))
    assert len(model.refused) == (0 if stated else 1)
    assert 0 < prefix_changes(answered(model)) <= len(summaries) < 20
    for number, request in enumerate(answered(model)):
        contents = [message.content for message in request.messages]
        assert (contents[:2], contents[-1]) == (["Be kind.", turn(0)], turn(number))
        assert (FACT in text_of(request)) is (number >= 2)
    assert [message.content for message in result.conversation[::2]] == list(map(turn, range(100)))


async def test_one_long_run_keeps_its_question_and_each_call_with_its_result(autojump_clock):
    script = iter(["Hello.", *[[call("page")] * 2] * 40, "Done."])
    model = narrow(8000, lambda request: next(script), stated=True)
    async with open_supervisor(compact=Summarize(), limits=MANY_STEPS) as supervisor:
        session = await supervisor.create(Agent(model, tools=[page]))
        await session.run("Hi")
        result = await session.run("Read the book.")
    summaries = list(filter(is_summary, model.requests))
    assert (result.output, result.iterations, model.refused) == ("Done.", 41, [])
    assert result.usage == Usage(10 * (41 + len(summaries)), 5 * (41 + len(summaries)))
    assert "Result of page: xxx" in text_of(summaries[0])
    assert not summaries[0].tools
    for request in answered(model)[1:]:
        assert Message("user", "Read the book.") in request.messages
        calls = [each.id for message in request.messages for each in message.tool_calls]
        assert calls == [message.tool_call_id for message in request.messages if message.role == "tool"]


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 10, 38, 56])
async def test_any_conversation_stays_whole_and_within_the_window(seed, autojump_clock):
    dice = random.Random(seed)
    window = dice.choice([2000, 4000, 8000])

    async def read(length: int) -> str:
        if dice.random() < 0.1:
            await session.send("By the way.", dice.choice(["user", "system"]))
        return dice.choice("xé") * length

    def answer(request):
        if dice.random() < 0.3:
            return "a" * dice.randrange(1, 1000)
        lengths = dice.choices([10, 500, 3000, 6 * window], [10, 10, 3, 1], k=dice.randint(1, 3))
        return [call("read", length=length) for length in lengths]

    model = narrow(window, answer, stated=seed % 2)
    async with open_supervisor(compact=Summarize(), limits=MANY_STEPS) as supervisor:
        session = await supervisor.create(Agent(model, tools=[read]))
        for number in range(20):
            before = len(model.requests)
            (await session.run(turn(number))).raise_for_status()
            for request in itertools.filterfalse(is_summary, model.requests[before:]):
                assert {turn(0), turn(number)} <= {message.content for message in request.messages}
                assert (FACT in text_of(request)) is (number >= 2) or request in model.refused
                calls = [each.id for message in request.messages for each in message.tool_calls]
                assert calls == [each.tool_call_id for each in request.messages if each.role == "tool"]
    assert len(model.refused) <= 6


async def test_at_tokens_goes_by_the_models_own_count(autojump_clock):
    def dense(request):
        return Reply(Message("assistant", "Noted."), Usage(2 * tokens_in(request), 1))

    model = narrow(10**6, dense)
    async with open_supervisor() as supervisor:
        await chat(supervisor, Agent(model), 40, compact=Summarize(at_tokens=3000))
    assert 2500 < max(2 * tokens_in(request) for request in answered(model)) < 3200


async def test_a_short_conversation_is_left_alone(autojump_clock):
    model = narrow(8000, stated=True)
    async with open_supervisor(compact=Summarize()) as supervisor:
        await chat(supervisor, Agent(model), 5)
    assert [len(request.messages) for request in model.requests] == [1, 3, 5, 7, 9]


@pytest.mark.parametrize("stated", [True, False])
async def test_a_history_too_long_for_the_summariser_goes_in_pieces(stated, autojump_clock):
    model, small = narrow(8000, stated=True), narrow(2000, stated=stated)
    history = [each for n in range(100) for each in (Message("user", turn(n)), Message("assistant", "ok"))]
    async with open_supervisor(compact=Summarize(small)) as supervisor:
        await supervisor.run(Agent(model), [*history, Message("user", "Well?")])
    [request] = model.requests
    read = [text_of(each) for each in (*small.requests, request) if each not in small.refused]
    assert set(re.findall(r"Turn (\d+)", " ".join(read))) == set(map(str, range(100)))
    assert FACT in text_of(request)
    assert bool(small.refused) is not stated


async def test_a_result_larger_than_the_window_is_shortened_and_later_summarised(autojump_clock):
    async def book() -> str:
        """Read a book."""
        return "語" * 15_000

    script = iter([call("book"), call("page"), call("book"), "Done."])
    model = narrow(3000, lambda request: next(script), stated=True)
    async with open_supervisor(compact=Summarize()) as supervisor:
        result = await supervisor.run(Agent(model, tools=[book, page]), "Read.")
    assert result.output == "Done."
    assert any(map(is_summary, model.requests))


@pytest.mark.parametrize(
    "failure",
    [ProviderError("down", status=503), ProviderError("no", status=400), RuntimeError("bug"), OVERFLOW, " "],
    ids=repr,
)
async def test_when_summaries_fail_trimming_takes_over_until_one_succeeds(failure, autojump_clock):
    is_broken = True
    model = narrow(4000, stated=True)
    summariser = ScriptedModel(lambda request: failure if is_broken else summary_of(request))
    with structlog.testing.capture_logs() as logs:
        async with open_supervisor(compact=Summarize(summariser)) as supervisor:
            await chat(supervisor, Agent(model), 60, id="chat")
            assert FACT not in text_of(model.requests[-1])
            assert trio.current_time() < 600
            is_broken = False
            await trio.sleep(600)
            await chat(supervisor, Agent(model), 10, start=60, id="chat")
    assert FACT in text_of(model.requests[-1])
    assert len(model.refused) == 1
    assert 0 < [log["event"] for log in logs].count("session.not_compacted") < 20


async def test_a_summary_passes_the_gate_and_the_budget(autojump_clock):
    model = narrow(10**6)
    history = [Message(role, turn(0)) for role in ("user", "assistant") * 10] + [Message("user", "Well?")]
    options = {"compact": Summarize(at_tokens=1000), "rate_limits": RateLimit(requests_per_minute=1)}
    async with open_supervisor(**options) as supervisor:
        await supervisor.run(Agent(model), history)
    assert model.called_at[1] >= 59

    model = narrow(10**6)
    async with open_supervisor(compact=Summarize(at_tokens=1000), budget=Budget(tokens=10)) as supervisor:
        result = await supervisor.run(Agent(model), history)
    assert (result.reason, list(map(is_summary, model.requests))) == ("budget", [True])


async def test_a_summary_reaches_event_hooks_but_no_stream_or_callback(autojump_clock):
    model, chunks, heard = narrow(10**6), [], []
    async with open_supervisor(compact=Summarize(at_tokens=1000), on_event=heard.append) as supervisor:
        session = await supervisor.create(Agent(model), on_chunk=chunks.append)
        for number in range(12):
            async with session.stream(turn(number)) as stream:
                texts = [event.chunk.text async for event in stream if isinstance(event, events.Streamed)]
            assert "".join(texts) == "Noted."
    assert "".join(chunk.text for chunk in chunks) == "Noted." * 12
    assert sum(isinstance(event, events.ModelCallEnded) for event in heard) == len(model.requests) > 12


async def test_reasoning_from_before_a_summary_is_not_sent_after_it(autojump_clock):
    def bound(request):
        """Its reasoning holds only after the messages that it first followed."""
        contents = [message.content for message in request.messages]
        for at, message in enumerate(request.messages):
            assert not message.state or message.state.data == contents[:at]
        return Message("assistant", "Noted.", state=VendorState("v", contents))

    model = narrow(4000, bound, stated=True)
    async with open_supervisor(compact=Summarize()) as supervisor:
        await chat(supervisor, Agent(model), 30)
    assert any(map(is_summary, model.requests))


def test_a_summary_is_recorded_and_a_new_process_sends_the_same_prefix(tmp_path):
    model = narrow(2000)
    for start in range(0, 30, 6):
        with Pool(journal=tmp_path / "runs.db", compact=Summarize()) as pool:
            for number in range(start, start + 6):
                pool.create(Agent(model), id="chat").run(turn(number)).raise_for_status()
    summaries = list(filter(is_summary, model.requests))
    assert len(model.refused) == 1
    assert 0 < prefix_changes(answered(model)) <= len(summaries) < 8


async def test_a_submitted_job_carries_its_compaction(tmp_path):
    model = narrow(10**6)
    history = [Message(role, turn(0)) for role in ("user", "assistant") * 10] + [Message("user", "Well?")]
    async with open_supervisor(journal=tmp_path / "runs.db", agents=[Agent(model)]) as supervisor:
        id = await supervisor.sessions.submit("agent", history, compact=Summarize(at_tokens=1000))
        assert (await supervisor.sessions.result(id)).output == "Noted."
        with pytest.raises(ConfigError, match="give its model as a string"):
            await supervisor.sessions.submit("agent", "Hi", compact=Summarize(model))
    assert list(map(is_summary, model.requests)) == [True, False]


async def test_mistakes_are_raised_before_any_turn(monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)
    for arguments in ({"at_tokens": 0}, {"at_tokens": "8k"}, {"model": "nobody:m"}, {"model": 8000}):
        with pytest.raises(ConfigError):
            Summarize(**arguments)
    async with open_supervisor() as supervisor:
        for wrong in (True, Summarize):
            with pytest.raises(ConfigError, match=r"compact must be Summarize\(\)"):
                await supervisor.run(Agent(narrow(10)), "Hi", compact=wrong)
        with pytest.raises(ConfigError, match="ANTHROPIC_API_KEY"):
            await supervisor.run(Agent(narrow(10)), "Hi", compact=Summarize("anthropic:claude-sonnet-5-5"))


@pytest.mark.timeout(300)
def test_a_thousand_turns_keep_a_fact_through_a_kill_during_a_compaction(tmp_path):
    def run(*words):
        program = long_chat.__file__
        return subprocess.run([sys.executable, program, *words], cwd=tmp_path, capture_output=True, text=True)

    killed = run("1000", "5")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    resumed = run("1000")
    assert resumed.returncode == 0, resumed.stderr
    seen = [Seen(**json.loads(line)) for line in (tmp_path / "requests.jsonl").read_text().splitlines()]
    turns = [each for each in seen if each.kind == "turn"]
    summaries = [each.digest for each in seen if each.kind == "summary"]
    assert [each.kind for each in seen].count("refused") == 1
    assert [each.turn for each in turns] == list(range(1000))
    assert all(each.knows_fact for each in turns[1:])
    assert summaries[4] == summaries[5], "the one that was killed is asked for again"
    assert len(set(summaries)) == len(summaries) - 1 > 10
    assert resumed.stdout == "2000 messages\n"

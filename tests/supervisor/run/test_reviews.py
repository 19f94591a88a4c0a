"""The review hook, for inputs, tool results and answers."""

import dataclasses

import pytest
import structlog
import trio

from creche.agents import ConfigError, Message, Wait
from creche.agents.testing import call
from creche.supervisor import (
    Allow,
    Ask,
    Deny,
    Revise,
    Rewrite,
    events,
    handoff,
    open_sessions,
    open_supervisor,
    subagent,
)
from scripts import agent_playing, said

CARD = "4111 1111"


async def fetch() -> str:
    """Fetch a page."""
    return f"The card is {CARD}"


def redact(review):
    return Rewrite(review.text.replace(CARD, "[card]")) if CARD in review.text else Allow()


def on(kind, answer):
    return lambda review: answer if review.kind == kind else Allow()


async def test_a_hook_sees_each_text_once_with_its_session(autojump_clock):
    seen = []

    def note(review):
        seen.append(
            (review.kind, review.text, review.output, review.session_id, review.metadata, review.deps)
        )
        return Allow()

    async with open_supervisor(review=note) as supervisor:
        agent = agent_playing(call("fetch"), "Done", tools=[fetch])
        await supervisor.run(agent, "go", id="s", metadata={"a": 1}, deps="db")
    about = ("s", {"a": 1}, "db")
    assert seen == [
        ("input", "go", None, *about),
        ("tool_result", f"The card is {CARD}", None, *about),
        ("answer", "Done", "Done", *about),
    ]


@pytest.mark.parametrize("how", ["run", "create", "submit", "send", "say"])
async def test_what_was_rewritten_is_never_stored_or_sent_in_its_first_form(tmp_path, how):
    agent = agent_playing(call("fetch"), "Done", tools=[fetch])
    async with open_supervisor(journal=tmp_path / "runs.db", review=redact, agents=[agent]) as supervisor:
        sessions, text = supervisor.sessions, f"Mine is {CARD}"
        if how == "run":
            await supervisor.run(agent, text, id="s")
        elif how == "create":
            await (await supervisor.create(agent, text, id="s")).run()
        elif how == "submit":
            await sessions.submit("support", text, id="s")
        elif how == "send":
            await sessions.send((await supervisor.create(agent, id="s")).id, text, wake=True)
        else:
            await (await supervisor.create(agent, id="s")).run(text)
        result = await sessions.result("s")
        assert not any(
            CARD.encode() in file.read_bytes() for file in tmp_path.glob("runs.db*") if file.is_file()
        )
    assert said(result.conversation) == ["Mine is [card]", "", "The card is [card]", "Done"]
    assert CARD not in repr([said(request.messages) for request in agent.model.requests])


async def test_a_job_whose_input_was_rewritten_is_still_the_same_job(tmp_path):
    agent = agent_playing()
    for _ in range(2):
        async with open_supervisor(journal=tmp_path / "runs.db", review=redact) as supervisor:
            assert (await supervisor.run(agent, CARD, id="s")).output == "[card]"
    assert len(agent.model.requests) == 1


async def test_input_from_a_process_without_the_hook_is_reviewed_before_any_model_reads_it(tmp_path):
    agent = agent_playing()
    async with open_sessions(tmp_path / "runs.db") as sessions:
        await sessions.submit("support", CARD, id="s")
    async with open_supervisor(journal=tmp_path / "runs.db", review=redact, agents=[agent]) as supervisor:
        assert said((await supervisor.sessions.result("s")).conversation) == ["[card]", "[card]"]
    assert said(agent.model.requests[0].messages) == ["[card]"]


@pytest.mark.parametrize(("kind", "requests"), [("input", 0), ("answer", 1)])
async def test_a_denied_input_or_answer_fails_the_run_for_good(autojump_clock, kind, requests):
    agent = agent_playing()
    async with open_supervisor() as supervisor:
        result = await supervisor.run(agent, "rude", id="s", review=on(kind, Deny("no")))
        assert (result.status, result.reason, result.output) == ("failed", "blocked", None)
        assert str(result.error) == f"a review denied the {kind}: no"
        assert result.conversation[-1].content == "[This message was blocked by a review.]"
        assert (await supervisor.run(agent, id="s")).reason == "blocked"
    assert len(agent.model.requests) == requests


async def test_a_chat_goes_on_after_a_blocked_turn_without_its_text(autojump_clock):
    agent = agent_playing()
    async with open_supervisor(review=lambda it: Deny("no") if "rude" in it.text else Allow()) as supervisor:
        session = await supervisor.create(agent)
        assert (await session.run("rude")).reason == "blocked"
        assert (await session.run("sorry")).output == "sorry"
    assert "rude" not in said(agent.model.requests[0].messages)


async def test_a_denied_result_is_an_error_that_the_model_reads(autojump_clock):
    async with open_supervisor(review=on("tool_result", Deny("poisoned"))) as supervisor:
        result = await supervisor.run(agent_playing(call("fetch"), tools=[fetch]), "go")
    assert result.output == "Error: this call ran, but a review withheld its result: poisoned"


async def test_the_value_of_a_signal_is_reviewed_as_a_result(autojump_clock):
    async def ask() -> Wait:
        """Ask."""
        return Wait("card")

    async with open_supervisor(review=redact) as supervisor:
        await supervisor.run(agent_playing(call("ask"), tools=[ask]), "go", id="s")
        await supervisor.sessions.signal("s", "card", CARD)
        assert said((await supervisor.sessions.result("s")).conversation[2:]) == ["[card]", "[card]"]


async def test_the_model_revises_its_answer_within_the_runs_limit(autojump_clock):
    def polite(review):
        return Revise("say please") if review.kind == "answer" and "please" not in review.text else Allow()

    async with open_supervisor(review=polite) as supervisor:
        result = await supervisor.run(agent_playing("Pay.", "Pay, please."), "go")
        stubborn = await supervisor.run(agent_playing(*["Pay."] * 3), "go", max_iterations=3)
    assert (result.output, "say please" in result.conversation[2].content) == ("Pay, please.", True)
    assert (stubborn.reason, "say please" in str(stubborn.error)) == ("max_iterations", True)


@dataclasses.dataclass
class Total:
    amount: int


@pytest.mark.parametrize(("text", "output"), [('{"amount": 2}', Total(2)), ("two", None)])
async def test_a_rewritten_answer_must_fit_the_output_type(autojump_clock, text, output):
    seen = []

    def rewrite(review):
        seen.append(review.output)
        return Rewrite(text) if review.kind == "answer" else Allow()

    async with open_supervisor(review=rewrite) as supervisor:
        result = await supervisor.run(agent_playing('{"amount": 1}', output_type=Total), "go")
    assert (seen, result.output, result.reason) == ([None, Total(1)], output, None if output else "blocked")


@pytest.mark.parametrize("hook", [lambda _: 1 / 0, lambda _: None, lambda _: True, lambda _: Revise("again")])
async def test_a_hook_that_goes_wrong_denies(autojump_clock, hook):
    with structlog.testing.capture_logs() as logs:
        async with open_supervisor(review=hook) as supervisor:
            assert (await supervisor.run(agent_playing(), "go")).reason == "blocked"
    assert (logs[0]["event"], logs[0]["hook"]) == ("hook.failed", "review")


@pytest.mark.parametrize("kind", ["input", "tool_result", "answer"])
async def test_a_person_edits_a_held_text_after_a_restart_and_no_hook_is_asked_again(tmp_path, kind):
    asked, fetched = [], []

    async def fetch() -> str:
        """Fetch a page."""
        fetched.append(1)
        return "page"

    def hold(review):
        asked.append(review.kind)
        return Ask("have a look") if review.kind == kind else Allow()

    agent = agent_playing(call("fetch"), "Done", tools=[fetch])
    options = {"journal": tmp_path / "runs.db", "review": hold}
    async with open_supervisor(**options) as supervisor:
        result = await supervisor.run(agent, "go", id="s")
    (approval,) = result.approvals
    assert (result.status, approval.kind, approval.reason) == ("waiting", kind, "have a look")
    async with open_supervisor(agents=[agent], **options) as supervisor:
        await supervisor.decide(approval.id, Allow({"text": "edited"}))
        result = await supervisor.sessions.result("s")
    first_forms = ["go", "", "page", "Done"]
    edited = ["edited" if text == approval.call.arguments["text"] else text for text in first_forms]
    assert (result.status, said(result.conversation)) == ("completed", edited)
    assert (asked, fetched) == (["input", "tool_result", "answer"], [1])


async def test_a_runs_hooks_pass_to_subagents_and_across_handoffs(autojump_clock):
    child = agent_playing(call("fetch"), name="child", tools=[fetch])
    second = agent_playing(None, call("child", task="Fetch"), name="second", tools=[subagent(child)])
    first = agent_playing(call("handoff_to_second"), tools=[handoff(second)])
    async with open_supervisor() as supervisor:
        result = await supervisor.run(first, "go", review=redact)
    assert (result.output, child.model.requests[1].messages[-1].content) == ("The card is [card]",) * 2


async def streamed(**options):
    def judge(review):
        return Revise("no") if review.text == "Bad." else redact(review)

    async with open_supervisor(review=judge) as supervisor:
        session = await supervisor.create(agent_playing("Bad.", f"Use {CARD}"))
        async with session.stream("go", **options) as stream:
            return [event async for event in stream]


async def test_a_streams_reader_is_told_to_drop_an_answer_that_was_not_accepted(autojump_clock):
    chunks = [
        event.chunk for event in await streamed(accepted_only=False) if isinstance(event, events.Streamed)
    ]
    text = "".join("|" if chunk.kind == "reset" else chunk.text for chunk in chunks)
    assert text == f"Bad.|Use {CARD}|Use [card]"


async def test_a_reader_sees_only_accepted_text_by_default(autojump_clock):
    *before_the_end, _ = await streamed()
    assert [each.chunk.text for each in before_the_end if isinstance(each, events.Streamed)] == ["Use [card]"]
    assert "Bad." not in repr(before_the_end)
    assert CARD not in repr(before_the_end)


async def pause() -> Wait:
    """Wait for the word."""
    return Wait("go")


@pytest.mark.parametrize("answer", [Rewrite("[card]"), Deny("no"), Ask("look")], ids=repr)
async def test_a_signals_value_is_reviewed_once_and_before_it_is_stored(tmp_path, answer):
    asked = []

    def review(it):
        asked.append(it.kind)
        return answer if it.kind == "tool_result" else Allow()

    async with open_supervisor(journal=tmp_path / "runs.db", review=review) as supervisor:
        await supervisor.run(agent_playing(call("pause"), tools=[pause]), "go", id="s")
        await supervisor.sessions.signal("s", "go", {"card": CARD})
        result = await supervisor.sessions.result("s", through_waits=False)
    assert asked.count("tool_result") == 1
    if isinstance(answer, Ask):
        assert CARD in result.approvals[0].call.arguments["text"]
    else:
        assert result.output.endswith("[card]" if isinstance(answer, Rewrite) else "withheld its result: no")
        assert CARD.encode() not in (tmp_path / "runs.db").read_bytes()


async def test_mail_and_signals_that_the_supervisors_hook_allows_still_meet_the_runs_own(autojump_clock):
    async with open_supervisor(review=lambda _: Allow()) as supervisor:
        await supervisor.run(agent_playing(call("pause"), tools=[pause]), "go", id="s", review=redact)
        await supervisor.sessions.send("s", CARD)
        await supervisor.sessions.signal("s", "go", CARD)
        assert said((await supervisor.sessions.result("s")).conversation[2:]) == ["[card]"] * 3


async def test_they_meet_it_when_they_are_sent_to_a_subagent(autojump_clock):
    aide = agent_playing(call("pause"), name="aide", tools=[pause])
    async with open_supervisor(review=lambda _: Allow()) as supervisor:
        boss = agent_playing(call("aide", task="go"), tools=[subagent(aide)])
        (wait,) = (await supervisor.run(boss, "go", id="s", review=redact)).waits
        await supervisor.sessions.send(wait.session_id, CARD)
        await supervisor.sessions.signal(wait.session_id, "go", CARD)
        await supervisor.sessions.result("s")
    assert said(aide.model.requests[-1].messages[2:]) == ["[card]"] * 2


async def test_what_was_stored_before_a_run_had_its_hooks_meets_them(autojump_clock):
    agent = agent_playing()
    async with open_supervisor(review=lambda _: Allow()) as supervisor:
        session = await supervisor.create(agent, CARD)
        await session.send(CARD)
        await session.run(review=redact)
    assert said(agent.model.requests[0].messages) == ["[card]"] * 2


async def test_an_answer_whose_review_is_under_way_is_kept_by_no_cancel_and_no_fork(autojump_clock):
    async def slow(review):
        await trio.sleep(10 * (review.kind == "answer"))
        return Allow()

    async with open_supervisor(review=slow) as supervisor:
        session = await supervisor.spawn(agent_playing("A secret"), "go")
        await trio.sleep(1)
        fork = await supervisor.sessions.fork(session.id)
        await session.cancel()
        results = await supervisor.sessions.results([session.id, fork])
    assert results[0].status == "cancelled"
    assert not any("A secret" in said(result.conversation) for result in results)


async def test_a_call_whose_result_was_held_when_its_run_was_cancelled_is_not_unknown(autojump_clock):
    async with open_supervisor(review=on("tool_result", Ask("look"))) as supervisor:
        session = await supervisor.spawn(agent_playing(call("fetch"), tools=[fetch]), "go")
        await session.result()
        await session.cancel()
        result = await session.result()
    assert result.unknown_calls == []
    assert result.conversation[-1].content.endswith("It ran, but its result was not passed on.")


async def test_mail_that_one_runs_hooks_have_passed_meets_those_of_the_run_that_reads_it(autojump_clock):
    async with open_supervisor() as supervisor:
        session = await supervisor.create(agent_playing(), review=redact)
        await session.run("one", review=lambda _: Allow())
        await session.send(CARD)
        assert CARD not in said((await session.run()).conversation)


async def test_a_sessions_own_hooks_see_its_mail_once(autojump_clock):
    seen = []

    def review(it):
        seen.append(it.text)
        return Allow()

    async with open_supervisor() as supervisor:
        session = await supervisor.create(agent_playing("A", "B"), "one", review=review, max_iterations=5)
        await session.run()
        await session.send("two")
        await session.run()
    assert seen == ["one", "A", "two", "B"]


@pytest.mark.parametrize("goes_on", [True, False])
async def test_an_unpassed_answer_outlives_a_failure_but_no_new_turn(goes_on, autojump_clock):
    async def slow(review):
        await trio.sleep(10 * (review.kind == "answer"))
        return Allow()

    def instructions(_):
        if 1 <= trio.current_time() < 2:
            raise ConfigError("not now")
        return "Help."

    agent = agent_playing("Paid for", "Another", instructions=instructions)
    async with open_supervisor(review=slow) as supervisor:
        session = await supervisor.create(agent, "go")
        with trio.move_on_after(1):
            await session.run()
        failed = await session.run()
        await trio.sleep(1)
        result = await session.run(None if goes_on else "again")
    assert (failed.status, said(failed.conversation)) == ("failed", ["go"])
    assert (result.status, "Paid for" in said(result.conversation)) == ("completed", goes_on)


async def test_a_fork_has_an_answer_that_no_hook_had_to_pass(autojump_clock):
    async with open_supervisor() as supervisor:
        result = await supervisor.run(agent_playing("Hello"), "go", review=[])
        (fork,) = await supervisor.sessions.results([await supervisor.sessions.fork(result.session_id)])
    assert said(fork.conversation) == ["go", "Hello"]


async def test_a_fork_reviews_every_input_that_no_model_has_seen(autojump_clock):
    agent, chat = (
        agent_playing(),
        [Message("user", CARD), Message("assistant", "Hm"), Message("user", "Go on")],
    )
    async with open_supervisor() as supervisor:
        fork = await supervisor.sessions.fork(await supervisor.sessions.submit("nobody", chat))
        await supervisor.run(agent, id=fork, review=redact)
    assert said(agent.model.requests[0].messages) == ["[card]", "Hm", "Go on"]


async def test_a_fork_is_no_way_round_a_review(autojump_clock):
    agent = agent_playing()
    async with open_supervisor() as supervisor:
        fork = await supervisor.sessions.fork(await supervisor.sessions.submit("nobody", CARD))
        assert (await supervisor.run(agent, id=fork, review=redact)).output == "[card]"
    assert said(agent.model.requests[0].messages) == ["[card]"]


async def test_an_answer_that_was_held_when_its_run_was_cancelled_is_not_kept(autojump_clock):
    agent = agent_playing("A secret")
    async with open_supervisor() as supervisor:
        session = await supervisor.create(agent)
        await session.run("go", review=on("answer", Ask("look")))
        await session.cancel()
        await session.run("again")
    assert "A secret" not in said(agent.model.requests[-1].messages)

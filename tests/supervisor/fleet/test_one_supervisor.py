"""What a session does must not depend on who runs it, or on who asks."""

import contextlib

import pytest
import trio

from creche.agents import Agent, ConfigError, ProviderError, ToolContext, Wait, tool
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import (
    Allow,
    Deny,
    GiveUp,
    Limits,
    Pool,
    Rewrite,
    SessionBusy,
    events,
    handoff,
    open_sessions,
    open_supervisor,
    subagent,
)
from creche.supervisor._journal import open_journal
from creche.supervisor._record import entries as e
from scripts import agent_playing, playing, reaches, said


async def pause() -> Wait:
    return Wait("go", timeout=100)


async def whose(context: ToolContext) -> str:
    return f"{context.deps or context.metadata.get('role')}"


# Cancelling.


@pytest.mark.parametrize("by_id", [False, True])
async def test_a_cancel_beats_waking_mail_that_is_pending(by_id, autojump_clock):
    agent = agent_playing(latency=1)
    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(agent, "go")
        await session.send("more", wake=True)
        await (supervisor.sessions.cancel(session.id) if by_id else session.cancel())
        await trio.sleep(60)
        assert (await session.result()).reason == "cancelled"


async def test_a_woken_chat_is_queued_and_a_cancel_holds_before_any_worker_takes_it(journal):
    agent = agent_playing("Hello.", call("whose"), tools=[whose])
    async with open_supervisor(journal=journal) as supervisor:
        await supervisor.run(agent, "Hi.", id="chat")
    async with open_sessions(journal) as sessions:
        await sessions.send("chat", "Do it.", wake=True)
        (result,) = await sessions.results(["chat"])
        assert (await sessions.get("chat")).status == "queued"
        assert (result.status, result.reason, result.is_final) == ("waiting", "queued", False)
        await sessions.cancel("chat")
    async with open_supervisor(journal=journal, agents=[agent]) as supervisor:
        await supervisor.sessions.result(await supervisor.sessions.submit(agent, "Later."))
        result = await supervisor.sessions.result("chat")
    assert (result.reason, result.is_final, len(agent.model.requests)) == ("cancelled", True, 2)


@pytest.mark.parametrize("delay", [0, 3600])
async def test_a_worker_ends_the_run_that_a_client_cancels_though_it_is_full(journal, delay):
    heard = []
    agents = [agent_playing(call("pause"), tools=[pause]), agent_playing(name="slow", latency=999)]
    options = {"agents": agents, "on_event": heard.append, "max_sessions": 1}
    async with open_supervisor(journal=journal, **options) as worker, open_sessions(journal) as client:
        await client.submit("support", "go", id="s", delay=delay)
        await reaches(client, "s", "queued" if delay else "waiting")
        await reaches(client, await client.submit("slow", "go"), "running")
        await client.cancel("s")
        await worker.drain(0)
    ends = [
        each.result.reason for each in heard if isinstance(each, events.RunEnded) and each.session_id == "s"
    ]
    assert (ends[-1], worker.statistics().cancelled) == ("cancelled", 1)


# Going on.


async def test_a_job_whose_subagent_was_refused_tells_its_monitor_and_goes_on_when_woken(autojump_clock):
    is_broken = True

    def reply(request):
        if request.messages[0].content == "task":
            return ProviderError("bad key", status=401) if is_broken else "helped"
        return call("helper", task="task") if len(request.messages) == 1 else request.messages[2].content

    model = ScriptedModel(reply)
    boss = Agent(model, name="boss", tools=[subagent(Agent(model, name="helper"))])
    async with open_supervisor(agents=[boss], retry=lambda failure: GiveUp()) as supervisor:
        sessions = supervisor.sessions
        monitor = await supervisor.create(agent_playing(name="monitor"), id="monitor")
        await sessions.submit("boss", "go", id="s", notify="monitor")
        assert (await sessions.result("s")).reason == "auth"
        assert "Session s ended failed (auth)" in (await monitor.run()).output
        await sessions.send("s", "Try now.", wake=True)
        assert ((await sessions.result("s")).reason, len(model.requests)) == ("auth", 3)
        is_broken = False
        await sessions.send("s", "And now.", wake=True)
        assert (await sessions.result("s")).output == "helped"


async def test_resuming_gives_fresh_counts_and_leaves_the_conversation_as_it_is(journal):
    agent = agent_playing(*[call("whose")] * 3, "Done.", tools=[whose])
    async with open_supervisor(journal=journal) as supervisor:
        limited = await supervisor.run(agent, "go", id="s", max_iterations=2)
    async with open_sessions(journal) as sessions:
        for _ in range(2):
            await sessions.resume("s")
        info = await sessions.get("s")
        assert (info.status, info.reason, "No worker has the agent" in info.detail) == (
            "queued",
            "no_worker",
            True,
        )
    async with open_supervisor(journal=journal, agents=[agent]) as supervisor:
        result = await supervisor.sessions.result("s")
        with pytest.raises(ConfigError, match="is completed, and only a failed or limited one"):
            await supervisor.sessions.resume("s")
    assert (result.output, result.iterations, result.conversation[:5]) == ("Done.", 2, limited.conversation)


async def test_only_rerun_lifts_a_limit(autojump_clock):
    agent = agent_playing(*[call("whose")] * 9, tools=[whose])
    async with open_supervisor(limits=Limits(max_iterations=3)) as supervisor:
        held = await supervisor.run(agent, "go", id="s")
        session = await supervisor.create(agent, id="s")
        async with session.stream() as stream:
            assert [event.result.reason async for event in stream] == [held.reason]
        assert ((await session.run()).reason, len(agent.model.requests)) == ("max_iterations", 3)
        await session.run(rerun=True)
    assert len(agent.model.requests) == 6


@pytest.mark.parametrize(("sent_after", "answer"), [(99, "late?"), (101.5, "The wait timed out")])
async def test_a_signal_counts_by_when_it_was_sent_and_not_by_when_it_is_read(
    sent_after, answer, autojump_clock
):
    agent = agent_playing(call("pause"), tools=[pause])
    async with open_supervisor() as supervisor:
        session = await supervisor.create(agent, "go")
        await session.step()  # Nobody goes on with it until it is run.
        await trio.sleep(sent_after)
        await supervisor.sessions.signal(session.id, "go", "late?")
        await trio.sleep(60)
        assert (await session.run()).output.startswith(answer)


async def test_a_result_from_before_a_handoff_is_not_the_next_agents_final_one(autojump_clock):
    closer = agent_playing("", "Closed.", name="closer", tools=[tool(whose, final=True)])
    opener = agent_playing([call("whose"), call("handoff_to_closer")], tools=[whose, handoff(closer)])
    async with open_supervisor() as supervisor:
        assert (await supervisor.run(opener, "go")).output == "Closed."


async def test_mail_that_wakes_a_session_as_its_run_ends_is_answered(journal):
    async def work() -> str:
        await may_end.wait()
        return "worked"

    agent = agent_playing(call("work"), tools=[work])
    async with open_supervisor(journal=journal) as supervisor:
        for turns in range(12):
            may_end = trio.Event()
            session = await supervisor.spawn(agent, "go", max_iterations=1)
            await trio.sleep(0.02)
            may_end.set()
            for _ in range(turns % 4):
                await trio.lowlevel.checkpoint()
            await session.send("more", wake=True)
            await reaches(supervisor.sessions, session.id, "completed")


async def test_a_cancel_does_not_wait_for_the_run_that_mail_starts_next(journal):
    async def send_after(id, seconds):
        await trio.sleep(seconds)
        await sessions.send(id, "more", wake=True)

    async with open_supervisor(journal=journal, agents=agent_playing(latency=3600)) as supervisor:
        sessions = supervisor.sessions
        for number in range(30):
            id = await sessions.submit("support", "go")
            await reaches(sessions, id, "running")
            with trio.fail_after(30):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(send_after, id, number % 10 * 0.0002)
                    await sessions.cancel(id)
        await supervisor.drain(0)


async def test_a_run_that_had_only_to_end_gets_its_deps_if_mail_comes(journal):
    async def stop(chunk):
        await trio.sleep(0.05)
        caller.cancel()
        await trio.sleep_forever()

    async def send_mail(event):
        if isinstance(event, events.RunStarted):
            await client.send("s", "more", key="once")

    agent = agent_playing("Hi", call("whose"), tools=[whose])
    async with open_supervisor(journal=journal) as supervisor:
        with trio.CancelScope() as caller:  # It is suspended once its answer is recorded.
            await supervisor.run(agent, "go", id="s", on_chunk=stop)
    async with (
        open_sessions(journal) as client,
        open_supervisor(journal=journal, agents=agent, deps=lambda _: "made", on_event=send_mail),
    ):
        assert (await client.result("s")).output == "made"


async def test_input_for_a_run_that_is_being_cancelled_is_refused_and_not_lost(journal):
    agent = agent_playing(call("pause"), tools=[pause])
    async with open_supervisor(journal=journal) as supervisor:
        await supervisor.run(agent, "go", id="s")
    async with open_journal(journal) as opened:  # As a canceller does, that then dies.
        await opened.post("s", e.Cancel())
    async with open_supervisor(journal=journal) as supervisor:
        session = await supervisor.create(agent, id="s")
        with pytest.raises(SessionBusy, match="being cancelled"):
            await session.run("more")
        await session.cancel()
        assert (await session.run("more")).output == "more"


async def test_a_session_that_was_only_created_has_no_result_to_get():
    async with open_supervisor() as supervisor:
        assert await supervisor.get((await supervisor.create(agent_playing(), "go")).id) is None


async def test_of_two_handoffs_in_one_reply_the_first_wins(autojump_clock):
    others = [Agent(ScriptedModel(lambda _, name=name: name), name=name) for name in "ab"]
    desk = agent_playing([call("handoff_to_b"), call("handoff_to_a")], tools=map(handoff, others))
    async with open_supervisor() as supervisor:
        assert {(await supervisor.run(desk, "go")).output for _ in range(20)} == {"b"}


async def test_a_reader_who_joins_in_the_middle_of_a_reply_gets_all_of_it(autojump_clock):
    class Slow(ScriptedModel):
        async def complete(self, request, on_chunk):
            async def slowly(chunk):
                await on_chunk(chunk)
                await trio.sleep(1)

            return await super().complete(request, slowly)

    text = "one two three four five six"
    async with open_supervisor() as supervisor:
        session = await supervisor.create(Agent(Slow([text])))
        async with session.stream("go"):
            await trio.sleep(3.5)
        async with session.stream() as stream:
            chunks = [event.chunk.text async for event in stream if isinstance(event, events.Streamed)]
    assert "".join(chunks) == text


# The deps hook.


async def test_only_the_worker_that_holds_a_session_calls_the_deps_hook(journal):
    calls = []

    async def deps(info):
        calls.append(info.id)
        await trio.sleep(0.05)

    options = {"journal": journal, "agents": [agent_playing()], "deps": deps}
    async with open_supervisor(**options) as first, open_supervisor(**options):
        ids = [await first.sessions.submit("support", "go") for _ in range(10)]
        for id in ids:
            await first.sessions.result(id)
    assert sorted(calls) == sorted(ids)


async def test_a_deps_hook_that_hangs_is_ended_by_the_runs_timeout_and_by_a_cancel(autojump_clock):
    options = {"agents": [agent_playing()], "deps": lambda _: trio.sleep_forever(), "max_sessions": 1}
    async with open_supervisor(limits=Limits(run_timeout=100), **options) as supervisor:
        sessions = supervisor.sessions
        for id in "ab":
            await sessions.submit("support", "go", id=id)
        await trio.sleep(1)
        await sessions.cancel("a")
        assert ((await sessions.result("b")).reason, trio.current_time()) == ("run_timeout", 101)


async def test_a_deps_block_lasts_while_the_session_runs_here_and_can_tell_why_it_is_left(autojump_clock):
    seen = []

    @contextlib.asynccontextmanager
    async def workspace(info):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            seen.append("entered")
            yield f"{info.id}'s folder"
            await trio.sleep(5)
            seen.append((await supervisor.sessions.get(info.id)).has_ended)
            nursery.cancel_scope.cancel()

    agent = agent_playing(call("pause"), call("whose"), tools=[pause, whose])
    async with open_supervisor(agents=[agent], deps=workspace) as supervisor:
        await supervisor.sessions.submit(agent, "go", id="s")
        await reaches(supervisor.sessions, "s", "waiting")
        await supervisor.sessions.signal("s", "go")
        assert (await supervisor.sessions.result("s")).output == "s's folder"
    assert seen == ["entered", False, "entered", True]


async def test_a_deps_hook_that_raises_is_the_reason_that_the_job_is_queued(autojump_clock):
    async with open_supervisor(agents=[agent_playing()], deps=lambda _: 1 / 0) as supervisor:
        info = await reaches(
            supervisor.sessions, await supervisor.sessions.submit("support", "go"), "queued", "deps"
        )
    assert info.detail.startswith("the deps hook raised ZeroDivisionError")


# What a session keeps.


@pytest.mark.parametrize("by", ["create", "run"])
async def test_new_metadata_for_a_known_session_holds(journal, by):
    agent = agent_playing(ProviderError("no", status=400), tools=[whose])
    async with open_supervisor(journal=journal) as supervisor:
        await supervisor.run(agent, "go", id="s", metadata={"role": "admin"})
        mended = agent_playing(call("whose"), tools=[whose])
        result = await getattr(supervisor, by)(mended, id="s", metadata={"role": "viewer"})
        assert (await supervisor.sessions.get("s")).metadata == {"role": "viewer"}
        assert (await result.run() if by == "create" else result).output == "viewer"


@pytest.mark.parametrize("turn", ["create", "fork", "wake"])
async def test_a_sessions_options_last_however_a_turn_starts(turn, autojump_clock):
    agent = Agent(playing(), tools=[whose, pause])
    options = {"tools": ["whose"], "instructions": "Be brief.", "max_tokens": 9}
    async with open_supervisor(agents=[agent]) as supervisor:
        sessions = supervisor.sessions
        await sessions.result(id := await sessions.submit(agent, "go", **options))
        if turn == "wake":
            await sessions.send(id, "again", wake=True)
            await sessions.result(id)
        else:
            await (await supervisor.create(agent, id=await sessions.fork(id) if turn == "fork" else id)).run(
                "again"
            )
    request = agent.model.requests[1]
    assert ([each.name for each in request.tools], request.max_tokens) == (["whose"], 9)
    assert said(request.messages) == ["Be brief.", "go", "go", "again"]


@pytest.mark.parametrize(
    ("verdict", "shown"), [(Allow(), "secret"), (Rewrite("clean"), "clean"), (Deny("no"), None)]
)
async def test_watch_carries_only_an_answer_that_has_passed_its_review(verdict, shown, journal):
    def review(it):
        return verdict if it.kind == "answer" else Allow()

    async with open_supervisor(journal=journal, review=review) as supervisor:
        await supervisor.run(agent_playing("secret"), "go", id="s")
    async with open_sessions(journal) as sessions:
        entries = [entry async for entry in sessions.watch("s")]
        rejoined = [entry async for entry in sessions.watch("s", after=1)]
        assert "secret" in repr([entry async for entry in sessions.watch("s", accepted_only=False)])
    assert rejoined == entries[2:]
    assert [entry.kind for entry in entries if "secret" in repr(entry)] == ["reviewed"] * (shown == "secret")
    assert shown in (None, entries[-2].details["text"])


async def test_tokens_stream_past_a_review_hook_that_judges_only_other_kinds(autojump_clock):
    def review(it):
        return Allow() if it.kind == "input" else Deny("it was not to be asked")

    review.kinds, chunks = ["input"], []
    async with open_supervisor(review=review) as supervisor:
        result = await supervisor.run(agent_playing("eight ch"), "go", on_chunk=chunks.append)
    assert (result.output, [chunk.text for chunk in chunks]) == ("eight ch", ["eigh", "t ch"])


def test_a_pool_heeds_a_hooks_kinds_too():
    def review(it):
        return Deny("it was not to be asked")

    review.kinds = ["tool_result"]
    with Pool(review=review) as pool:
        assert pool.run(agent_playing(), "go").output == "go"


async def test_a_submitted_job_outwaits_a_review_hook_that_fails_and_keeps_its_input(autojump_clock):
    def review(it):
        if trio.current_time() < 600:
            raise OSError("the moderation service is down")
        return Rewrite(it.text.upper())

    async with open_supervisor(agents=[agent_playing()], review=review) as supervisor:
        result = await supervisor.sessions.result(await supervisor.sessions.submit("support", "go"))
    assert said(result.conversation) == ["GO", "GO"]


async def test_with_no_journal_leaving_the_block_loses_no_job_that_is_due(autojump_clock):
    async with open_supervisor(agents=[agent_playing(latency=1)], max_sessions=2) as supervisor:
        for _ in range(10):
            await supervisor.sessions.submit("support", "go")
    assert supervisor.statistics().completed == 10


async def test_a_late_answer_is_no_answer_to_the_next_question(autojump_clock):
    async def ask(question: str) -> Wait:
        return Wait("answer", timeout=100, prompt=question)

    script = [call("ask", question="Send a reminder?"), call("ask", question="Close the account?")]
    async with open_supervisor() as supervisor:
        session = await supervisor.spawn(agent_playing(*script, tools=[ask], latency=10), "go")
        await trio.sleep(115)
        await supervisor.sessions.signal(session.id, "answer", "yes")
        assert "timed out" in (await supervisor.sessions.result(session.id)).output


async def test_a_run_that_had_deps_does_not_go_on_without_them(tmp_path):
    agent = agent_playing(call("pause"), call("whose"), tools=[pause, whose])
    async with open_supervisor(journal=tmp_path / "runs.db") as supervisor:
        await supervisor.run(agent, "go", id="s", deps="db")
    async with open_supervisor(journal=tmp_path / "runs.db") as supervisor:
        await supervisor.sessions.signal("s", "go")
        with pytest.raises(ConfigError, match="it was run with deps="):
            await supervisor.run(agent, id="s")
        assert (await supervisor.run(agent, id="s", deps="db")).output == "db"

"""What the layers above may count on, asked of the journal itself, with two openings as two processes."""

import collections
import math

import pytest
import trio
from journals import ANSWERS, ASKS, CALL, due, ids, job, mail, run, take, until, wait_for_signal

from creche.agents import Attachment, Message, Usage
from creche.supervisor import JournalError, SessionBusy, open_sessions
from creche.supervisor._errors import UnknownSession
from creche.supervisor._journal import open_journal
from creche.supervisor._record import entries as e
from creche.supervisor._time import wall_time


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr("creche.supervisor._journal._committer.POLL", 0.01)


@pytest.fixture
async def ours(journal):
    async with open_journal(journal) as opened:
        yield opened


@pytest.fixture
async def theirs(journal):
    async with open_journal(journal) as opened:
        yield opened


async def kill(journal, theirs):
    """Its connections close with its claims unreleased."""
    await theirs.aclose()
    with trio.fail_after(20):
        while await ids(journal, status="running"):
            await trio.sleep(0.02)


# Records and posts.


async def test_a_submitted_session_is_queued_then_runs_then_is_listed_with_its_spending(ours, theirs):
    before = wall_time()
    await theirs.post("a", job(group="acme"))
    assert (await ours.counts(), await due(ours)) == ({"queued": 1}, ["a"])
    claim = await ours.claim("a")
    assert (claim.record.conversation[0].content, claim.was_abandoned) == ("Pay", False)
    assert (await theirs.counts(), await due(theirs)) == ({"running": 1}, [])
    assert (await theirs.read("a")).claimed
    claim.add(ANSWERS)
    assert await claim.release(e.COMPLETED)
    info, unknown = await theirs.infos(["a", "b"])
    assert (info.status, info.agent, info.group, unknown) == ("completed", "clerk", "acme", None)
    assert (info.usage, info.cost, info.model) == (Usage(10, 5), 0.5, "m")
    lines = await theirs.history("a")
    assert [(line.number, type(line.entry)) for line in lines] == [
        (0, e.Opened),
        (1, e.Replied),
        (2, e.Ended),
    ]
    assert before <= info.created == lines[0].at <= lines[1].at <= info.updated
    assert await theirs.history("a", 1) == lines[2:]


async def test_a_claim_that_writes_nothing_is_no_session(ours, sql):
    claim = await ours.claim("a")
    assert (await ours.counts(), await ours.read("a"), await ours.history("a")) == ({}, None, None)
    with pytest.raises(UnknownSession):
        await ours.post("a", mail())
    assert await claim.release()
    assert sql("SELECT id FROM sessions") == []


async def test_a_session_is_not_forgotten_in_the_batch_that_claims_it(ours):
    async def forget():
        with pytest.raises(SessionBusy):
            await ours.forget("a")

    await ours.post("a", job())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(forget)
        await ours.claim("a")


async def test_of_two_posts_with_one_key_the_first_stands(ours, theirs):
    await run(ours, "a", job("first"))
    assert (await theirs.post("a", job("second"))).agent == "first"
    async with trio.open_nursery() as nursery:
        for journal in (ours, ours, theirs):
            nursery.start_soon(journal.post, "a", mail("once", key="k" * 5000))
    assert (await ours.post("a", mail("again", key="k" * 5000))).message.content == "once"
    assert len((await ours.read("a")).record.mail) == 1
    assert (await ours.history("a"))[-1].number is None


async def test_a_runner_has_a_local_post_when_it_returns_and_a_remote_one_soon(ours, theirs):
    claim = await ours.claim("a")
    heard = []
    claim.on_post = lambda: heard.append(len(claim.record.mail))
    claim.add(job())
    await ours.post("a", mail())
    assert heard == [1]
    await theirs.post("a", mail())
    await until(lambda: heard == [1, 2])
    await claim.release()
    assert len((await theirs.read("a")).record.mail) == 2


@pytest.mark.parametrize(
    ("post", "completes"), [(mail(), False), (e.Cancel(1), False), (e.Signalled("late"), True)]
)
async def test_only_mail_or_a_cancel_keeps_a_run_from_completing(ours, theirs, post, completes):
    ours.poll_interval = math.inf
    await run(ours, "monitor", job())
    claim = await ours.claim("a")
    claim.add(job())
    await claim.flush()
    await theirs.post("a", post)
    assert await claim.release(e.COMPLETED, outbox=[("monitor", mail()), ("nobody", mail())]) == completes
    assert len((await ours.read("monitor")).record.mail) == completes
    assert (await ours.history("a"))[-1].entry == post


async def test_a_long_record_is_never_stale(ours, theirs):
    async def length():
        return len((await ours.read("a")).record.conversation)

    await run(theirs, "a", job(), *[ANSWERS] * 30)
    (await ours.read("a")).record.apply(ANSWERS)
    assert await length() == 31
    await run(theirs, "a", e.Began(), ANSWERS)
    assert await length() == 32
    await theirs.forget("a")
    await run(theirs, "a", job("other"), *[ANSWERS] * 40)
    assert (await length(), (await ours.claim("a")).record.opened.agent) == (41, "other")


async def test_an_attachment_is_stored_once_and_goes_with_its_last_session(ours, theirs, sql):
    photo = Attachment(b"\x89PNG" + bytes(range(256)) * 40, "image/png", name="cat.png")
    files = (photo, Attachment.from_url("https://example.com/a.pdf"))
    result = CALL.result("Here", attachments=files)
    await ours.post("a", job(files=files))
    await run(ours, "a")
    await run(ours, "b", job(), ASKS, e.Asked(1, "", CALL, {}, held=e.Held("tool_result", 0, result)))
    assert sql("SELECT digest FROM blobs") == [(photo.digest,)]
    assert sql(
        f"SELECT count(*), max(length(entry)) < 1000 FROM entries WHERE entry LIKE '%{photo.digest}%'"
    ) == [(2, 1)]
    assert (await theirs.read("a")).record.conversation[0].attachments == files
    await ours.forget("a")
    assert (await theirs.history("b"))[2].entry.held.result == result
    await ours.forget("b")
    assert sql("SELECT digest FROM blobs UNION SELECT digest FROM blob_refs") == []


# Being due.


async def test_a_wait_is_due_at_its_deadline_or_its_signal(ours, theirs):
    deadline = wall_time() + 3600
    await wait_for_signal(ours, "later", deadline)
    await wait_for_signal(ours, "soon", wall_time() + 0.1)
    await trio.sleep(0.1)
    assert await due(theirs) == await due(theirs, queue="cluster") == ["soon"]
    assert await theirs.take(agents=["clerk"], queue=None, limit=0) == ([], deadline)
    assert await theirs.take(agents=["other"], queue=None, limit=9) == ([], math.inf)
    calls = []
    ours.on_due = lambda: calls.append(1)
    await ours.post("later", e.Signalled("paid"))
    assert (calls, await due(theirs), (await ours.infos(["later"]))[0].waits) == ([1], ["soon", "later"], ())


async def test_a_holder_can_take_its_inbox_without_waiting_to_hear_of_it(ours, theirs):
    await run(ours, "a", job())
    claim = await ours.claim("a")
    await theirs.post("a", e.Signalled("paid"))
    await claim.take_inbox()
    assert [signal.name for signal in claim.record.signals] == ["paid"]
    await claim.release()


async def test_a_post_below_a_claimed_root_leaves_it_due(ours, theirs):
    root = await ours.claim("root")
    for entry in (job(), ASKS, e.Started(0, delegated=True)):
        root.add(entry)
    child = e.Opened("aide", "t", parent="root", root="root", messages=(Message("user", "Go"),))
    await run(ours, "token:0", child, ASKS, e.Asked(0, "Sure?", CALL, {}, at=5), ended=e.AWAITING_APPROVAL)
    assert await ours.asking(after=None, limit=9) == ["token:0"]
    version = (await ours.read("root")).version
    await theirs.post("token:0", e.Decided(0, True, by_person=True))
    assert (await ours.read("root")).version != version
    assert (await due(ours), await ours.asking(after=None, limit=9)) == ([], [])
    await root.release(e.AWAITING_APPROVAL)
    assert await due(ours) == ["root"]


async def test_waking_mail_makes_a_session_due_unless_it_has_no_terms(ours):
    await ours.post("by hand", e.Opened("clerk", "t", spec=e.RunSpec("clerk", by_hand=True)))
    await ours.post("no terms", e.Opened("clerk", "t"))
    for wake, expected in [(False, []), (True, ["by hand"])]:
        for id in ("by hand", "no terms"):
            await ours.post(id, mail(wake=wake))
        assert await due(ours) == expected


async def test_a_postponement_yields_to_a_post(ours):
    await ours.post("a", job())
    version = (await ours.read("a")).version
    await ours.postpone("a", math.inf, version)
    assert await due(ours) == []
    await ours.post("a", mail(wake=True))
    await ours.postpone("a", math.inf, version)
    assert await due(ours) == ["a"]


async def test_priorities_go_first_and_groups_take_turns_across_calls(ours):
    for id in ("a1", "a2", "a3", "b1", "b2", "c1"):
        await ours.post(id, job(group=id[0]))
    await ours.post("urgent", job("other", priority=1))
    assert await due(ours, skip={"b1"}) == ["urgent", "a1", "b2", "c1", "a2", "a3"]
    order = []
    while found := await due(ours, limit=1):
        order += found
        await run(ours, found[0])
    assert order == ["urgent", "b1", "c1", "a1", "b2", "a2", "a3"]


async def test_a_stream_of_new_groups_starves_no_old_one(ours):
    for id in ("a1", "a2", "b0"):
        await ours.post(id, job(group=id[0]))
    order = []
    for number in range(6):
        await ours.post(f"c{number}", job(group=f"c{number}"))
        order += await due(ours, limit=1)
        await run(ours, order[-1])
    assert "a2" in order


async def test_a_dead_runners_sessions_are_suspended_due_and_known_as_abandoned(ours, theirs):
    for id in ("adoptable", "by hand"):
        claim = await theirs.claim(id)
        claim.add(job(by_hand=id == "by hand"))
        await claim.flush()
    with pytest.raises(SessionBusy):
        await ours.claim("adoptable")
    await kill(ours, theirs)
    assert await due(ours) == ["adoptable"]
    assert (await ours.counts(), await ids(ours, status="suspended")) == (
        {"queued": 1, "suspended": 1},
        ["by hand"],
    )
    for id in ("adoptable", "by hand"):
        claim = await ours.claim(id)
        await claim.release()
        claim = await ours.claim(id)
        assert (claim.was_abandoned, claim.calls_may_run_since) == (True, None)
        claim.add(e.Resumed(after_death=True))
        await claim.release()
        assert not (await ours.claim(id)).was_abandoned


@pytest.mark.parametrize(("damaged", "left"), [("root", []), ("token:1", []), ("token:0", ["root"])])
async def test_a_session_is_due_no_more_once_it_or_an_open_subagent_is_found_damaged(
    ours, sql, damaged, left
):
    child = e.Opened("aide", "t", parent="root", root="root", messages=(Message("user", "Go"),))
    done = ASKS, e.Started(0, delegated=True), e.Answered(0, CALL.result("Done"))
    for id in ("token:0", "token:1"):
        await run(ours, id, child, ANSWERS)
    await run(ours, "root", job(), *done, ASKS, e.Started(1, delegated=True), ended=e.AWAITING_APPROVAL)
    sql(f"UPDATE entries SET entry = 'oops' WHERE session = '{damaged}' AND seq = 1")
    assert await take(ours) == left
    assert await due(ours) == []


async def test_a_runner_that_is_replaced_can_write_nothing(ours, theirs, sql):
    old = await theirs.claim("a")
    old.add(job())
    await old.flush()
    sql("UPDATE workers SET revoked = 1")
    assert (await ours.claim("a")).was_abandoned
    old.add(ANSWERS)
    with pytest.raises(SessionBusy, match="taken over"):
        await old.release(e.COMPLETED)
    assert len(await ours.history("a")) == 1


# The index.


async def test_pages_are_filtered_and_in_order(ours):
    long = "long " * 2000
    for id, agent, group in [
        ("c", "x", "g"),
        ("a", "x", None),
        ("d", long, long),
        ("ba", "y", "g"),
        ("bb", "x", ""),
    ]:
        await ours.post(id, job(agent, **({} if group is None else {"group": group})))
    await run(ours, "a", ended=e.Ended("failed", "auth", "bad key"))
    assert await ids(ours) == ["a", "ba", "bb", "c", "d"]
    assert await ids(ours, after="ba", limit=2) == ["bb", "c"]
    assert await ids(ours, newest_first=True, after="ba", limit=2) == ["d", "a"]
    assert await ids(ours, agent="x", newest_first=True) == ["bb", "a", "c"]
    assert await ids(ours, agent="x", status="queued") == ["bb", "c"]
    assert await ids(ours, group="g", agent="y") == ["ba"]
    assert await ids(ours, group="") == ["bb"]
    assert await ids(ours, agent=long, group=long) == ["d"]
    assert await ids(ours, prefix="b") == ["ba", "bb"]
    assert await ids(ours, reason="auth") == ["a"]
    [info] = await ours.infos(["d"])
    assert (info.agent, await ids(ours, created_before=info.created)) == (long, ["a", "c"])
    assert await ours.counts(agent="x") == {"queued": 2, "failed": 1}
    assert await ours.counts(group="g") == {"queued": 2}


async def test_those_that_ask_are_paged_oldest_first(ours):
    for id, at in [("a", 3), ("b", 1), ("c", 2)]:
        await run(ours, id, job(), ASKS, e.Asked(0, "Sure?", CALL, {}, at=at), ended=e.AWAITING_APPROVAL)
    assert await ours.asking(after=None, limit=2) == ["b", "c"]
    assert await ours.asking(after="c", limit=2) == ["a"]


# Between processes.


async def test_a_subscriber_hears_of_its_session_alone(ours, theirs):
    calls = collections.Counter()
    ours.subscribe("a", lambda: calls.update(["a"]))
    ours.subscribe("a", lambda: calls.update(["entries"]), entries=True)
    ours.subscribe("b", lambda: calls.update(["b"]))
    await until(lambda: calls["b"])  # The first poll cannot know what has changed.
    await ours.post("a", job())
    assert calls == {"a": 2, "entries": 2, "b": 1}
    claim = await theirs.claim("a")
    await claim.flush()
    await until(lambda: calls["entries"] > 2)
    await trio.sleep(0.05)
    before = calls["entries"]
    claim.add(ANSWERS)
    await until(lambda: calls["entries"] > before)
    assert calls["a"] == 2
    await claim.release()
    await until(lambda: calls["a"] > 2)
    await trio.sleep(0.05)
    before = calls["a"]
    await theirs.forget("a")
    await until(lambda: calls["a"] > before)
    assert calls["b"] == 1


async def test_a_commit_is_heard_by_another_process_with_no_poll(ours, theirs):
    calls = []
    ours.poll_interval = math.inf
    ours.on_due = lambda: calls.append("due")
    ours.subscribe("a", lambda: calls.append("a"))
    await until(lambda: calls)  # Its one poll.
    await theirs.post("a", job())
    calls.clear()
    with trio.fail_after(10):
        while set(calls) != {"a", "due"}:  # Until its bell is open, a commit goes unheard.
            await theirs.post("a", mail(wake=True))
            await trio.sleep(0.01)


async def test_a_result_is_found_whenever_it_is_first_asked_for(journal, theirs):
    async with open_sessions(journal) as sessions:
        for pause in (0, 0.05, 0):
            id = await sessions.submit("clerk", "Pay")
            await run(theirs, id, ANSWERS)
            await trio.sleep(pause)
            with trio.fail_after(20):
                assert (await sessions.result(id)).output == "Done"


async def test_a_session_is_as_submitted_until_anything_is_heard_of_it(ours):
    await ours.post_many([("a", job()), ("b", job()), ("b", e.Cancel(1)), ("c", job(by_hand=True))])
    assert [ours.is_as_submitted(id) for id in "abcd"] == [True, False, False, False]
    await ours.forget("a")
    assert not ours.is_as_submitted("a")


async def test_no_update_of_a_shared_value_is_lost(ours, theirs, sql):
    async def count(journal):
        for _ in range(10):
            await journal.update_shared("spent", lambda value: (value or 0) + 1)

    async with trio.open_nursery() as nursery:
        for journal in (ours, ours, theirs):
            nursery.start_soon(count, journal)
    with pytest.raises(ZeroDivisionError):
        await ours.update_shared("spent", lambda value: value / 0)
    assert await ours.update_shared("spent", lambda value: value) == 30
    await ours.update_shared("spent", lambda value: None)
    assert sql("SELECT * FROM shared") == []


async def test_a_reader_reads_and_cannot_write(ours, journal):
    await ours.post("a", job())
    async with open_journal(journal, read_only=True) as reader:
        assert await ids(reader) == ["a"]
        with pytest.raises(JournalError, match="only for reading"):
            await reader.post("a", mail())

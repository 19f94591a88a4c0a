"""What befalls journals in real life: copies, forgotten text, folders that cannot be written to, forks."""

import contextlib
import random
import re
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest
import structlog
import trio

from creche.agents import Attachment, Message
from creche.supervisor._errors import NoJournal
from creche.supervisor._journal import open_journal
from creche.supervisor._record import entries as e

only_sqlite = pytest.mark.parametrize("journal", ["sqlite"], indirect=True)


def job(text="Pay", **fields):
    return e.Opened("clerk", "token", {"note": text[:200]}, messages=(Message("user", text, **fields),))


async def warnings_on_opening(journal):
    with structlog.testing.capture_logs() as logs:
        async with open_journal(journal):
            return [each["event"] for each in logs]


@only_sqlite
async def test_a_copy_without_its_log_is_warned_of_and_a_whole_one_is_not(journal, start_runner, tmp_path):
    runner = start_runner("pay", journal)
    await runner.report()
    runner.kill()
    torn, whole, closed = (tmp_path / f"{name}.db" for name in ("torn", "whole", "closed"))
    shutil.copy(journal, torn)
    shutil.copy(journal, whole)
    shutil.copy(f"{journal}-wal", f"{whole}-wal")
    assert await warnings_on_opening(torn) == ["journal.log_missing"]
    assert await warnings_on_opening(whole) == await warnings_on_opening(journal) == []
    assert await warnings_on_opening(shutil.copy(journal, closed)) == []


async def secrets_left_in(folder, after):
    """Waits for as long as erasing may take. It reads in another process, which drops no lock of this one."""
    with trio.move_on_after(after):
        while True:
            read = await trio.run_process(["cat", *folder.iterdir()], capture_stdout=True, check=False)
            left = set(re.findall(rb"secret \d+ ", read.stdout))
            if not left:
                break
            await trio.sleep(0.2)
    return left


@only_sqlite
async def test_no_file_holds_what_was_forgotten_though_its_rows_have_moved_between_pages(journal, tmp_path):
    async def run(number):
        def text():
            return f"{'secret' if number % 6 else 'public'} {number} " * chance.choice(
                [1, 1, 3, 20, 100, 600]
            )

        await opened.post(str(number), job(text(), attachments=[Attachment(text().encode(), "text/plain")]))
        claim = await opened.claim(str(number))
        for _ in range(3):
            claim.add(e.Said(Message("user", text())))
            await claim.flush()
        await claim.release(e.COMPLETED)

    chance = random.Random(1)
    async with open_journal(journal) as opened:
        async with trio.open_nursery() as nursery:
            for number in range(600):
                nursery.start_soon(run, number)
        secret = [str(number) for number in range(600) if number % 6]
        chance.shuffle(secret)
        for start in range(0, len(secret), 10):
            async with trio.open_nursery() as nursery:
                for id in secret[start : start + 10]:
                    nursery.start_soon(opened.forget, id)
        assert await secrets_left_in(tmp_path, after=20) == set()
        assert await opened.counts() == {"completed": 100}


@only_sqlite
async def test_erasing_waits_for_a_reader_and_is_done_when_the_journal_closes(journal, tmp_path):
    async with open_journal(journal) as opened:
        await opened.post("a", job("secret 1 "))
        with contextlib.closing(sqlite3.connect(journal, isolation_level=None)) as reader:
            reader.executescript("BEGIN; SELECT * FROM posts")
            await opened.forget("a")
            assert await secrets_left_in(tmp_path, after=1.5)
        assert await secrets_left_in(tmp_path, after=20) == set()
        async with open_journal(journal) as brief:
            await brief.post("b", job("secret 2 "))
            await brief.forget("b")
        assert await secrets_left_in(tmp_path, after=20) == set()


@pytest.mark.parametrize("format", [1, 2])
async def test_a_closed_journal_is_read_where_nothing_can_be_written(start_opener, format):
    with tempfile.TemporaryDirectory() as name:  # Another user can reach this one.
        folder = Path(name)
        journal = shutil.copyfile(Path(__file__).with_name("format_1.db"), folder / "runs.db")
        if format == 2:
            await warnings_on_opening(journal)
        journal.chmod(0o444)
        folder.chmod(0o555)
        listed = (await start_opener("read_as_nobody", journal).report())["listed"]
        assert (listed["completed"], listed["killed"]) == ("completed", "suspended")
        assert list(folder.iterdir()) == [journal]


@only_sqlite
async def test_a_reader_makes_no_journal_and_leaves_no_file(journal, tmp_path):
    with pytest.raises(NoJournal):
        async with open_journal(journal, read_only=True):
            pass
    await warnings_on_opening(journal)
    before = Path(journal).read_bytes()  # noqa: ASYNC240
    async with open_journal(journal, read_only=True) as reader:
        assert await reader.counts() == {}
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


async def test_a_forked_child_sees_its_parent_alive_and_then_dead(journal, start_opener):
    parent = start_opener("fork_and_hold", journal)
    assert await parent.report() == {"forked": True}
    parent.proceed()
    assert await parent.report() == {"busy": True}
    parent.process.kill()
    parent.process.wait()
    for _ in range(200):  # A server takes a moment to see that a connection has closed.
        parent.proceed()
        if "busy" not in (answer := await parent.report()):
            break
        await trio.sleep(0.02)
    assert answer == {"was_abandoned": True}

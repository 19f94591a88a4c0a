"""The other process in the tests of files and migration: `opener.py STORY JOURNAL ...`."""

import json
import os
import pwd
import resource
import signal
import sys

import structlog
import trio

from creche.agents import Message
from creche.supervisor import JournalError, SessionBusy
from creche.supervisor._journal import Filter, _durable, _sqlite, open_journal  # noqa: F401
from creche.supervisor._journal._store import _migration
from creche.supervisor._record import entries as e


def report(**facts):
    print(json.dumps(facts), flush=True)


async def listed(journal, **options):
    async with open_journal(journal, **options) as opened:
        infos = await opened.list(Filter(), after=None, limit=100)
        return {info.id: info.status for info in infos}


def die_while_migrating(journal):
    def save_and_die(*arguments):
        save(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    save = _migration.save_rows
    _migration.save_rows = save_and_die
    trio.run(listed, journal)


def migrate_with_room(journal, room):
    """No file may grow beyond `room` bytes."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(room), int(room)))
    try:
        report(listed=trio.run(listed, journal))
    except JournalError as error:
        report(error=str(error))


def read_as_nobody(journal):
    """Root may write to any file, whatever its mode."""

    async def main():
        await trio.to_thread.run_sync(os.getpid)  # All is imported while it can still be read.
        if os.getuid() == 0:
            os.setuid(pwd.getpwnam("nobody").pw_uid)
        report(listed=await listed(journal, read_only=True))

    trio.run(main)


def fork_and_hold(journal):
    """Claim `order` and fork. Once a line of input comes, the child tries to claim it too."""

    async def child():
        async with open_journal(journal) as opened:
            while sys.stdin.readline():
                try:
                    report(was_abandoned=(await opened.claim("order")).was_abandoned)
                except SessionBusy:
                    report(busy=True)

    def fork():
        if os.fork() == 0:
            report(forked=True)
            trio.run(child)
            os._exit(0)

    async def parent():
        async with open_journal(journal) as opened:
            claim = await opened.claim("order")
            claim.add(e.Opened("clerk", "token", messages=(Message("user", "Pay"),)))
            await claim.flush()
            await trio.to_thread.run_sync(fork)
            await trio.sleep_forever()

    trio.run(parent)


if __name__ == "__main__":
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    globals()[sys.argv[1]](*sys.argv[2:])

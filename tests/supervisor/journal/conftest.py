import contextlib
import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import trio
from postgres import execute


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)])
def journal(request, tmp_path):
    """Where a new journal may be made, in each kind of database."""
    return str(tmp_path / "runs.db") if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def sql(journal):
    """Run a statement on the journal's tables, behind creche's back."""

    def run(statement):
        if "://" in str(journal):
            return execute(f"{journal}?options=-csearch_path%3Dcreche", statement)
        with contextlib.closing(sqlite3.connect(journal, isolation_level=None)) as db:
            return db.execute(statement).fetchall()

    return run


class Runner:
    """A real process that runs runner.py or opener.py."""

    def __init__(self, program, *arguments):
        command = [sys.executable, Path(__file__).with_name(program), *map(str, arguments)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    async def report(self):
        """The next thing that it reports."""
        line = await trio.to_thread.run_sync(self.process.stdout.readline, abandon_on_cancel=True)
        return json.loads(line)

    def proceed(self):
        print(file=self.process.stdin, flush=True)

    def kill(self):
        self.process.kill()
        self.process.communicate()


def starter(program):
    def start(*arguments):
        runners.append(Runner(program, *arguments))
        return runners[-1]

    runners = []
    yield start
    for runner in runners:
        if not runner.process.stdout.closed:
            runner.kill()


@pytest.fixture
def start_runner():
    yield from starter("runner.py")


@pytest.fixture
def start_opener():
    yield from starter("opener.py")

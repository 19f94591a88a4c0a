"""Ctrl-C, in real processes."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(700)
@pytest.mark.parametrize("journal", ["memory", "sqlite"])
def test_ctrl_c_ends_a_busy_fleet_wherever_it_lands(journal):
    words = [sys.executable, Path(__file__).with_name("interrupts.py"), journal, "100"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr
    assert done.stdout.count("interrupted") > 100


SPINNING = """
import signal, sys, trio
from creche.agents import Agent
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import Allow, open_supervisor

def spin(where, value=None):
    if where == sys.argv[1]:
        print("spinning", flush=True)
        while True:
            pass
    return value

async def work() -> None:
    "Work."
    spin("tool")

class Model:
    async def complete(self, request, on_chunk):
        return await spin("provider", ScriptedModel(lambda request: call("work"))).complete(request, on_chunk)

async def main():
    agent, jobs = Agent(Model(), tools=[work]), (spin("input", "go") for _ in range(1))
    async with open_supervisor(permission=lambda request: spin("hook", Allow())) as supervisor:
        async with supervisor.map(agent, jobs, on_chunk=lambda chunk: spin("callback")) as results:
            async for _ in results:
                pass

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    trio.run(main)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("where", ["tool", "provider", "hook", "callback", "input"])
def test_ctrl_c_stops_a_users_code_that_never_yields(where):
    with subprocess.Popen(
        [sys.executable, "-c", SPINNING, where], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "spinning\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0] == "interrupted\n"
        finally:
            process.kill()

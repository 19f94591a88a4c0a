"""A worker that the tests kill: `killed_worker.py JOURNAL EFFECTS`. It has no recovery code."""

import os
import signal
import sys
from pathlib import Path

import trio

from creche.agents import ToolContext, Wait, tool
from creche.agents.testing import call
from creche.supervisor import Allow, Ask, open_supervisor

sys.path.insert(0, str(Path(__file__).parents[2]))
from scripts import agent_playing

JOURNAL, EFFECTS = sys.argv[1:]
effects = os.open(EFFECTS, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


@tool(idempotent=True)
async def await_payment() -> Wait:
    """Wait for the money."""
    return Wait("paid", timeout=3600)


@tool(idempotent=True)
async def cool_off() -> Wait:
    """Wait a little."""
    return Wait(timeout=0.2)


async def ship(context: ToolContext) -> str:
    """Ship the order."""
    os.write(effects, f"{context.session_id}\n".encode())
    return "shipped"


@tool(idempotent=True)
async def parse(context: ToolContext) -> str:
    """Parse a file, with a library that crashes on one of them."""
    await die_for("poison for a tool", context.session_id)
    return "parsed"


async def die_for(poison, session_id):
    await trio.sleep(0.05)
    if session_id == poison:
        os.kill(os.getpid(), signal.SIGKILL)
    await trio.sleep(0.1)


async def permission(request):
    if request.call.name == "parse":
        await die_for("poison for a hook", request.session_id)
    return Ask("money") if request.call.name == "ship" else Allow()


AGENTS = [
    agent_playing(
        [call("await_payment"), call("cool_off")],
        call("ship"),
        name="shop",
        tools=[await_payment, cool_off, ship],
    ),
    agent_playing(call("parse"), name="parser", tools=[parse]),
]


async def main():
    async with open_supervisor(journal=JOURNAL, agents=AGENTS, permission=permission, max_sessions=40):
        await trio.sleep_forever()


trio.run(main)

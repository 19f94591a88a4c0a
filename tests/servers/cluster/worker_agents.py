"""The agents that the tests' workers run. A session's prompt names its behaviour.

Every side effect is a line in the file `effects`. While the file `hold` exists, sessions stay in mid-run.
"""

import os
import signal
import time
from pathlib import Path

import attrs
import trio

from creche.agents import Agent, ToolContext, tool
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import Allow, Ask, subagent

FOLDER = Path(os.environ.get("CRECHE_TEST_FOLDER", "."))


def record(context, step):
    with (FOLDER / "effects").open("a") as effects:
        effects.write(f"{context.session_id} {step} {os.getpid()}\n")
    return f"did {step}"


def is_held():
    return (FOLDER / "hold").exists()


async def held():
    while is_held():
        await trio.sleep(0.1)


async def act(context: ToolContext, step: int, slowly: bool = False) -> str:
    """Have a side effect."""
    done = record(context, step)
    if slowly:
        await held()
    return done


async def pay(context: ToolContext, step: int) -> str:
    """Have a side effect that needs approval."""
    return record(context, step)


async def freeze(context: ToolContext, step: int) -> str:
    """Have a side effect, and pause the worker."""
    done = record(context, step)
    os.kill(os.getpid(), signal.SIGSTOP)
    return done


async def hang(context: ToolContext, step: int) -> str:
    """Have a side effect, and block the worker's event loop."""
    done = record(context, step)
    while is_held():
        time.sleep(0.1)
    return done


@tool(idempotent=True)
async def explode(context: ToolContext, step: int) -> str:
    """Kill the worker."""
    record(context, step)
    os.kill(os.getpid(), signal.SIGKILL)
    return "unreachable"


async def reply(request):
    said = [message.content for message in request.messages if message.role == "user"]
    step = sum(message.role == "tool" for message in request.messages)
    match said[0], step:
        case "slow tool", 1:
            return call("act", step=step, slowly=True)
        case "slow model", 2:
            await held()
        case "busy", _ if is_held():
            await trio.sleep(1)
            return call("act", step=step)
        case "pay", 1:
            return call("pay", step=step)
        case "delegate", 0:
            return call("child", task="pay")
        case "delegate fragile", 0:
            return call("child", task="fragile")
        case "fragile", 1 | 2 | 3 if not (FOLDER / f"died at {step}").exists():
            (FOLDER / f"died at {step}").touch()
            await trio.sleep(0.5)  # The last result is recorded meanwhile.
            os.kill(os.getpid(), signal.SIGKILL)
        case "freeze", 0:
            return [call("freeze", step=0), call("freeze", step=1)]
        case "hang", 0:
            return call("hang", step=step)
        case "explode", _:
            return call("explode", step=step)
        case "freeze", _:
            return "thawed"
        case "settings", _:
            return f"{request.messages[0].content} {request.temperature} {request.max_tokens}"
    return call("act", step=step) if step < 4 else " + ".join(said)


def permission(request):
    return Ask("money") if request.call.name == "pay" else Allow()


@attrs.frozen
class Count:
    legs: int


child = Agent(ScriptedModel(reply), name="child", tools=[act, pay])
clerk = Agent(ScriptedModel(reply), name="clerk", tools=[act, pay, freeze, hang, explode, subagent(child)])
counter = Agent(ScriptedModel(lambda _: '{"legs": 8}'), name="counter", output_type=Count)

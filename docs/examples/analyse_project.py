"""Analyse a project, streamed and stepped by hand.

    python analyse_project.py FOLDER [MODEL]

With no MODEL, a script stands in for one.
"""

import sys

import trio

from creche.agents import Agent, Chunk, Request
from creche.agents.testing import ScriptedModel, call
from creche.agents.toolbox import project_tools
from creche.supervisor import open_supervisor


def report(request: Request) -> str:
    return f"The unfinished work:\n{request.messages[-1].content}"


def show(chunk: Chunk) -> None:
    if chunk.kind == "content":
        print(chunk.text, end="", flush=True)
    elif chunk.kind == "reset":
        print("\n[trying again]")


async def main(folder: str = ".", spec: str | None = None) -> None:
    model = spec or ScriptedModel([call("list_files"), call("search_files", pattern="TODO"), report])
    agent = Agent(model, instructions="You review code. Read before you judge.", tools=project_tools(folder))
    async with open_supervisor() as supervisor:
        session = await supervisor.create(agent)
        await session.send("Analyze this project for issues")
        while True:
            step = await session.step(on_chunk=show)
            if step.error:
                sys.exit(str(step.error))
            if step.is_finished:
                break
            print(f"[{step.tool_calls} tool calls, {step.usage.total_tokens} tokens]")
    print()


trio.run(main, *sys.argv[1:])

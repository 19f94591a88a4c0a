"""A model without tool calling uses a tool through text ReAct: alone, and then in a chain.

    python react_chain.py [MODEL]

With no MODEL, a script stands in for one.
"""

import sys
from collections.abc import Mapping
from typing import Any

import trio

from creche.agents import Agent, Request, TextReAct
from creche.agents.testing import ScriptedModel
from creche.supervisor import SequentialChain, open_supervisor


def upper_case(text: str) -> str:
    """Put text in upper case."""
    return text.upper()


def stand_in(request: Request) -> str:
    last = request.messages[-1].content
    if last.startswith("Observation: "):
        return f"Thought: That is it.\nFinal Answer: {last.removeprefix('Observation: ')}"
    return f"Thought: There is a tool for this.\nAction: upper_case\nAction Input: {last}"


class Exclaim:
    """Any object with this method is a chain."""

    async def invoke(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"output": f"{values['input']}!"}


async def main(spec: str | None = None) -> None:
    model = TextReAct(spec or ScriptedModel(stand_in))
    agent = Agent(model, instructions="Put the user's text in upper case.", tools=[upper_case])
    async with open_supervisor() as supervisor:
        print((await supervisor.run(agent, "hello world")).scratchpad)

        chain = SequentialChain([supervisor.chain(agent), Exclaim()])
        print(await chain.invoke({"input": "good morning"}))


trio.run(main, *sys.argv[1:])

"""One conversation of many turns, each with a tool call: `turns.py TURNS [JOURNAL]`.

It prints the CPU time of each turn, as JSON.
"""

import json
import sys
import time

import trio
from script import add

from creche.agents import Agent
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import open_supervisor


def reply(request):
    last = request.messages[-1]
    return last.content if last.role == "tool" else call("add", a=int(last.content), b=1)


async def main(turns, journal=None):
    times = []
    async with open_supervisor(journal=journal) as supervisor:
        session = await supervisor.create(Agent(ScriptedModel(reply), tools=[add]))
        for turn in range(int(turns)):
            began = time.process_time()
            result = await session.run(str(turn))
            times.append(time.process_time() - began)
            assert result.output == str(turn + 1), result
    print(json.dumps(times))


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])

"""`wide.py COUNT` holds that many sessions live at once, and prints their cost as JSON.

The model is in this process. It answers no session's first request until every session has made one.
"""

import json
import sys
import time

import trio
from measure import status
from script import add

from creche.agents import Agent, Message, Reply, ToolCall, Usage
from creche.supervisor import open_supervisor

STEPS = 2


class Model:
    def __init__(self, count):
        self.missing, self.all_here = count, trio.Event()

    async def complete(self, request, on_chunk):
        job, results = int(request.messages[0].content), request.messages[2::2]
        if not results:
            self.missing -= 1
            if not self.missing:
                self.all_here.set()
            await self.all_here.wait()
        await trio.sleep(0.05)
        if len(results) == STEPS:
            return Reply(Message("assistant", results[-1].content), Usage(60, 12), "stop")
        call = ToolCall(f"call_{len(results)}", "add", {"a": job, "b": len(results)})
        return Reply(Message("assistant", tool_calls=[call]), Usage(60, 12), "tool_calls")


async def main(count):
    agent = Agent(Model(count), tools=[add])
    async with (
        open_supervisor(max_sessions=count) as supervisor,
        supervisor.map(agent, map(str, range(count))) as results,
    ):
        async for result in results:
            if result.output != str(result.index + STEPS - 1):
                sys.exit(f"a wrong answer: {result}")


if __name__ == "__main__":
    count = int(sys.argv[1])
    trio.run(main, 1)  # So that lazy imports are not counted.
    memory, cpu = status("VmRSS"), time.process_time()
    trio.run(main, count)
    cpu = (time.process_time() - cpu) / count / (STEPS + 1) * 1e6
    print(json.dumps({"cpu": cpu, "kb": (status("VmHWM") - memory) / count}))

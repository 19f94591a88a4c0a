"""Peak memory of `creche batch` at two sizes, and the time to resume the larger once it is finished.

usage: python tests/benchmarks/batch_memory.py [SMALL LARGE]

Each row makes a tool call and then answers, against a model in the same process. The exit status is 1 if
the larger batch, or its resumption, peaks over 20% above the smaller.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

AGENT = '''
from creche.agents import Agent, Message, Reply, ToolCall, Usage

async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b

class Model:
    async def complete(self, request, on_chunk):
        if (last := request.messages[-1]).role == "tool":
            return Reply(Message("assistant", f"It is {last.content}."), Usage(60, 5))
        call = ToolCall("1", "add", {"a": len(last.content), "b": 1})
        return Reply(Message("assistant", tool_calls=[call]), Usage(40, 10), "tool_calls")

agent = Agent(Model(), tools=[add])
'''


def measure(label, folder, count):
    """Run the batch, print its figures, and return its peak resident memory in MB."""
    creche, began = Path(sys.executable).with_name("creche"), time.monotonic()
    with (folder / "log").open("w") as log:
        words = [creche, "batch", "app.py:agent", "in.jsonl", "-o", "out.jsonl"]
        process = subprocess.Popen(words, cwd=folder, stderr=log)
        _, process.returncode, used = os.wait4(process.pid, 0)
    seconds, peak = time.monotonic() - began, used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    if process.returncode:
        sys.exit((folder / "log").read_text())
    with (folder / "out.jsonl").open() as results:
        assert sum(json.loads(line)["status"] == "completed" for line in results) == count
    cpu = used.ru_utime + used.ru_stime
    print(f"{label} {count:>9,} rows: peak {peak:5.1f} MB, {seconds:5.1f} s, {cpu:5.1f} s of CPU", flush=True)
    return peak


def main(small=10_000, large=100_000):
    peaks = []
    for count in (small, large):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "app.py").write_text(AGENT)
            with (folder / "in.jsonl").open("w") as file:
                for n in range(count):
                    print(
                        json.dumps({"id": f"t{n}", "prompt": f"Ticket {n}. {'Please help. ' * 20}"}),
                        file=file,
                    )
            peaks += [measure(label, folder, count) for label in ("run   ", "resume")]
    ratio = max(peaks[2:]) / peaks[0]
    print(f"memory at {large:,} rows is {ratio:.2f} times that at {small:,}")
    return int(ratio > 1.2)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

"""Peak memory of `creche batch` at two sizes, and the time to resume a batch that is finished.

usage: python tests/benchmarks/batch_memory.py [SMALL LARGE] [--format F] [--against CRECHE]

Each row makes a tool call and then answers, against a model in the same process. The input and the output
have the same format. The exit status is 1 if the larger batch, or its resumption, peaks over 20% above the
smaller. `--against` names another installation's `creche`, such as the first release's. The larger batch
of JSON Lines must then resume in a third of the CPU time that it takes there.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

FORMATS = ("jsonl", "csv", "parquet")
CRECHE = Path(sys.executable).with_name("creche")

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

# In a process of its own, since a child's peak starts from its parent's size.
CONVERT = "import polars, sys; getattr(polars.read_ndjson('in.jsonl'), 'write_' + sys.argv[1])(sys.argv[2])"


class Figures(NamedTuple):
    peak: float
    cpu: float


def write_input(folder, format, count):
    (folder / "app.py").write_text(AGENT)
    with (folder / "in.jsonl").open("w") as file:
        for n in range(count):
            print(json.dumps({"id": f"t{n}", "prompt": f"Ticket {n}. {'Please help. ' * 20}"}), file=file)
    if format != "jsonl":
        subprocess.run([sys.executable, "-c", CONVERT, format, f"in.{format}"], cwd=folder, check=True)


def measure(creche, folder, format, count):
    """The peak resident memory in MB, and the seconds of CPU."""
    with (folder / "log").open("w") as log:
        words = [creche, "batch", "app.py:agent", f"in.{format}", "-o", f"out.{format}"]
        process = subprocess.Popen(words, cwd=folder, stderr=log)
        _, process.returncode, used = os.wait4(process.pid, 0)
    said = (folder / "log").read_text()
    if process.returncode or not re.search(f"rows?: {count:,} completed", said):
        sys.exit(said)
    peak = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Figures(peak, used.ru_utime + used.ru_stime)


def run_and_resume(creche, format, count, label):
    with tempfile.TemporaryDirectory() as name:
        write_input(Path(name), format, count)
        run = measure(creche, Path(name), format, count)
        resume = measure(creche, Path(name), format, count)
    figures = [f"{each.peak:5.1f} MB, {each.cpu:5.1f} s of CPU" for each in (run, resume)]
    print(f"{label:8}{count:>8,} rows: run {figures[0]}; resume {figures[1]}", flush=True)
    return run, resume


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("small", type=int, nargs="?", default=10_000)
    parser.add_argument("large", type=int, nargs="?", default=100_000)
    parser.add_argument("--format", choices=FORMATS, action="append")
    parser.add_argument("--against", metavar="CRECHE")
    options = parser.parse_args()
    misses = 0
    for format in options.format or FORMATS:
        small, _ = run_and_resume(CRECHE, format, options.small, format)
        large, resume = run_and_resume(CRECHE, format, options.large, format)
        growth = max(large.peak, resume.peak) / small.peak
        print(f"memory at {options.large:,} rows is {growth:.2f} times that at {options.small:,}")
        misses += growth > 1.2
        if options.against and format == "jsonl":
            _, theirs = run_and_resume(options.against, format, options.large, "against")
            print(f"a finished batch resumes {theirs.cpu / resume.cpu:.1f} times as fast as there")
            misses += theirs.cpu < 3 * resume.cpu
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())

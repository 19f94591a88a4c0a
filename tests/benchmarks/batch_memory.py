"""Peak memory of `creche batch` at two sizes, and the time to resume a batch that is finished.

usage: python tests/benchmarks/batch_memory.py [SMALL LARGE] [--against CRECHE]

Each row is one call to a model in the same process. The rows run from JSON Lines to JSON Lines. The batches
from CSV to CSV and from Parquet to Parquet then share that journal, so they read and write every row and
call no model. The exit status is 1 if any peaks over 20% higher at the larger size.

`--against` names another installation's `creche`, such as the first release's. The larger batch must then
resume in a third of the CPU time that it takes there.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

CRECHE = Path(sys.executable).with_name("creche")
STAGES = {"run": "jsonl", "resume": "jsonl", "csv": "csv", "parquet": "parquet"}

AGENT = """
from creche.agents import Agent, Message, Reply, Usage

class Model:
    async def complete(self, request, on_chunk):
        return Reply(Message("assistant", f"It is {len(request.messages[-1].content)}."), Usage(60, 5))

agent = Agent(Model())
"""

# In a process of its own, since a child's peak starts from its parent's size.
CONVERT = """
import polars
frame = polars.read_ndjson("in.jsonl")
frame.write_csv("in.csv")
frame.write_parquet("in.parquet")
"""


class Figures(NamedTuple):
    peak: float
    """Resident memory, in MB."""
    cpu: float


def write_inputs(folder, count):
    (folder / "app.py").write_text(AGENT)
    with (folder / "in.jsonl").open("w") as file:
        for n in range(count):
            print(json.dumps({"id": f"t{n}", "prompt": f"Ticket {n}.{' Please help.' * 20}"}), file=file)
    subprocess.run([sys.executable, "-c", CONVERT], cwd=folder, check=True)


def measure(creche, folder, format, count):
    with (folder / "log").open("w") as log:
        words = [creche, "batch", "app.py:agent", f"in.{format}", "-o", f"out.{format}", "--journal", "db"]
        process = subprocess.Popen(words, cwd=folder, stderr=log)
        _, process.returncode, used = os.wait4(process.pid, 0)
    said = (folder / "log").read_text()
    if process.returncode or f": {count:,} completed" not in said:
        sys.exit(said)
    peak = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Figures(peak, used.ru_utime + used.ru_stime)


def measure_stages(creche, stages, count, remark=""):
    figures = {}
    with tempfile.TemporaryDirectory() as name:
        write_inputs(Path(name), count)
        for stage in stages:
            peak, cpu = figures[stage] = measure(creche, Path(name), STAGES[stage], count)
            print(f"{stage:8}{count:>8,} rows: peak {peak:5.1f} MB, {cpu:5.1f} s of CPU{remark}", flush=True)
    return figures


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("small", type=int, nargs="?", default=10_000)
    parser.add_argument("large", type=int, nargs="?", default=100_000)
    parser.add_argument("--against", metavar="CRECHE")
    options = parser.parse_args()
    small = measure_stages(CRECHE, STAGES, options.small)
    large = measure_stages(CRECHE, STAGES, options.large)
    growth = max(large[stage].peak / small[stage].peak for stage in STAGES)
    print(f"memory at {options.large:,} rows is at most {growth:.2f} times that at {options.small:,}")
    if not options.against:
        return int(growth > 1.2)
    theirs = measure_stages(options.against, ["run", "resume"], options.large, " (--against)")
    speedup = theirs["resume"].cpu / large["resume"].cpu
    print(f"a finished batch resumes {speedup:.1f} times as fast as with --against")
    return int(growth > 1.2 or speedup < 3)


if __name__ == "__main__":
    sys.exit(main())

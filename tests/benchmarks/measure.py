"""One measurement, in a process of its own. It takes the settings as JSON, and prints the figures as JSON.

A contender's `prepare(work)` builds its agent and returns `run(work, record)`. That runs every session at
once, gives each answer to `record(job, answer)`, and may return figures of its own.
"""

import importlib
import json
import os
import signal
import sys
import time

import script

PEERS = ("pydantic-ai", "openai-agents", "langgraph", "agno", "dbos", "inspect")
MODULES = {"bare": "bare", "soak": "soak"} | dict.fromkeys(PEERS, "peers")


def status(field):
    """A figure from the kernel, such as VmRSS in kB. `getrusage` would count the parent's memory."""
    with open("/proc/self/status") as lines:  # noqa: PTH123 - the contender must pay for importing pathlib
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def main(work):
    began = time.perf_counter()
    run = importlib.import_module(MODULES.get(work.who, "ours")).prepare(work)
    figures = {"built": time.perf_counter() - began}
    if not (
        work.is_hostile or work.named
    ):  # One short session first, so that lazy imports are not counted as steps.
        first, answers = work.but(sessions=1, steps=1, latency=0, chunks=min(work.chunks, 2), ramp=0), {}
        run(first, answers.__setitem__)
        figures["answered"] = time.perf_counter() - began
        if answers != {0: first.answer(0)}:
            sys.exit(f"the first answer was wrong: {answers}")
    right, answered = bytearray(work.sessions), bytearray(work.sessions)

    def record(job, answer):
        right[job] = answer == work.answer(job)
        answered[job] = str(answer).startswith(f"Job {job} makes")
        if not right[job]:
            figures.setdefault("first_wrong", repr(answer)[:300])

    def report(finished):
        figures.update(
            finished=finished,
            cpu=(time.process_time() - cpu) / work.sessions / (work.steps + 1) * 1e6,
            seconds=time.perf_counter() - began,
            growth=status("VmHWM") - memory,
            right=sum(right),
            ended=sum(answered),
            tool_calls=next(script.tool_calls) - calls - 1,
        )
        print(json.dumps(figures), file=sys.__stdout__, flush=True)
        os._exit(0)

    signal.signal(signal.SIGALRM, lambda *_: report(finished=False))
    signal.setitimer(signal.ITIMER_REAL, work.cap)
    calls, memory = next(script.tool_calls), status("VmRSS")
    cpu, began = time.process_time(), time.perf_counter()
    figures.update((profiled(run, work, record) if work.profile else run(work, record)) or {})
    report(finished=True)


def profiled(run, work, record):
    import cProfile

    with cProfile.Profile() as profile:
        figures = run(work, record)
    profile.dump_stats(work.profile)
    return figures


if __name__ == "__main__":
    sys.stdout = sys.stderr  # What a contender logs stays apart from the figures.
    main(script.Work(**json.loads(sys.argv[1])))

"""A chat of many turns with a model whose window is 8,000 tokens, which it does not state.

    python long_chat.py TURNS [N]

It goes on where runs.db has got to, and adds each request to requests.jsonl. With N, it is killed while
its Nth summary is being written. The fact is in the first turn's answer, which only a summary can keep.
"""

import hashlib
import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import trio

from creche.agents import Agent, ProviderError
from creche.agents.testing import ScriptedModel
from creche.supervisor import Summarize, open_supervisor

WINDOW = 8000
FACT = "FACT: the locker code is 4711."


class Seen(NamedTuple):
    kind: str
    digest: str
    knows_fact: bool
    turn: int | None = None


def tokens_in(request):
    return sum(len(message.content.encode()) for message in request.messages) // 4


def is_summary(request):
    return "<transcript>" in request.messages[-1].content


def summary_of(request):
    """A summariser that keeps the facts that it reads, and nothing else."""
    return " ".join(["They talked.", *set(re.findall(r"FACT: [^.]*\.", request.messages[-1].content))])


def model(log, fatal_summary):
    summaries = 0

    def note(kind, request, turn=None):
        text = "".join(message.content for message in request.messages)
        seen = Seen(kind, hashlib.sha256(text.encode()).hexdigest(), FACT in text, turn)
        print(json.dumps(seen._asdict()), file=log, flush=True)

    def reply(request):
        nonlocal summaries
        if tokens_in(request) > WINDOW:
            note("refused", request)
            return ProviderError("too long", status=400, kind="overflow")
        if is_summary(request):
            note("summary", request)
            summaries += 1
            if summaries == fatal_summary:
                os.kill(os.getpid(), signal.SIGKILL)
            return summary_of(request)
        turn = int(request.messages[-1].content.split()[1])
        note("turn", request, turn)
        return "Noted. " * 20 if turn else FACT

    return ScriptedModel(reply)


async def main(turns, fatal_summary=None):
    with Path("requests.jsonl").open("a") as log:
        async with open_supervisor(journal="runs.db", compact=Summarize()) as supervisor:
            session = await supervisor.create(Agent(model(log, fatal_summary)), id="chat")
            if session.conversation:
                (await session.run()).raise_for_status()
            for turn in range(len(session.conversation) // 2, turns):
                (await session.run(f"Turn {turn} {'and so on ' * 20}")).raise_for_status()
            print(len(session.conversation), "messages")


if __name__ == "__main__":
    trio.run(main, *map(int, sys.argv[1:]))

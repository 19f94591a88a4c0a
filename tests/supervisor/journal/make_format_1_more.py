"""Made format_1_more.db, with the first release: `python make_format_1_more.py NEW_FILE`.

It has the states that format_1.db lacks. Never make it again: its worth is that an old release wrote it.
"""

import contextlib
import sqlite3
import sys
import tempfile

import trio
from make_format_1 import RULES, agent

from creche.agents import Agent, Message, ProviderError
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import Allow, Budget, open_supervisor, subagent
from creche.supervisor import _entries as e
from creche.supervisor._journal import open_journal


def boss(*script):
    """An agent whose subagent follows the script."""
    return over(agent(*script))


def over(clerk):
    return agent(call("clerk", task="Do it"), tools=[subagent(clerk, name="clerk")])


async def fill(journal, copy):
    async with open_supervisor(journal=journal, budget=Budget(tokens=1)) as it:
        await it.run(agent(call("charge")), "Pay", id="over budget")
    async with open_supervisor(journal=journal, permission=RULES) as it:
        model = ScriptedModel([call("clerk", task="Do it"), ProviderError("bad key", status=401)])
        await it.run(Agent(model, tools=[subagent(Agent(model), name="clerk")]), "Pay", id="paused")
        await it.run(over(boss(call("refund", amount=9))), "Pay", id="grandparent")
        for id in ("placed, waiting", "placed, approved", "placed, cancelled"):
            await it.run(over(boss(call("refund", amount=9))), "Pay", id=id)

    async with open_journal(journal) as opened:  # As a cluster's client and worker write it.
        placed = e.Placed("queue", "agent", {"priority": 2, "group": "acme"})
        await opened.post(
            "placed, queued", e.opened("agent", {}, messages=(Message("user", "Pay"),), placed=placed)
        )
        for id in ("placed, waiting", "placed, approved", "placed, cancelled"):
            claim = await opened.claim(id)
            claim.add(placed)
            await claim.release()
        await opened.post("placed, cancelled", e.Cancel(1))
        killed = await opened.claim("placed, killed")
        killed.add(e.opened("agent", {}, messages=(Message("user", "Pay"),), placed=placed))
        await killed.flush()
        await opened.claim("never written")

        async with open_supervisor(journal=journal) as it:
            [approval] = (await it.get("placed, approved")).approvals
            await it.decide(approval.id, Allow())
            await it.spawn(boss(call("ship")), "Pay", id="killed parent")
            await trio.sleep(1)
            with (
                contextlib.closing(sqlite3.connect(journal)) as db,
                contextlib.closing(sqlite3.connect(copy)) as to,
            ):
                db.backup(to)  # What a kill would leave.
            await it.drain(0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(fill, f"{folder}/runs.db", sys.argv[1])

"""Made format_1.db, with the first release: `python make_format_1.py NEW_FILE`.

Never make that file again, since its worth is that an old release wrote it. A new format gets a new file.
"""

import contextlib
import sqlite3
import sys
import tempfile

import attrs
import trio

from creche.agents import Agent, Message, ProviderError, Reply, ToolCall, Usage, VendorState, tool
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import Allow, Deny, Rules, events, open_supervisor, subagent
from creche.supervisor import _entries as e
from creche.supervisor._journal import open_journal


@attrs.frozen
class Receipt:
    total: int


async def charge(amount: int = 1) -> str:
    return f"charged {amount}"


async def refund(amount: int) -> str:
    return f"refunded {amount}"


async def ship() -> str:
    await trio.sleep_forever()


@tool(idempotent=True)
async def track() -> str:
    await trio.sleep_forever()


def agent(*script, tools=(), **options):
    return Agent(ScriptedModel(script), tools=[charge, refund, ship, track, *tools], **options)


def permission(request):
    return Allow({"amount": 5}) if request.call.arguments.get("amount") == 500 else RULES(request)


RULES = Rules(allow="*", ask="refund")
RICH = Message(
    "assistant",
    "Charging é \U0001f600 \0",
    tool_calls=[ToolCall("c1", "charge", {"amount": 500}), ToolCall("c2", "charge", unparsed='{"amo')],
    thinking="Hmm",
    state=VendorState("anthropic", [{"signature": "abc"}]),
)


async def fill(journal, copy):
    def stop_before_its_call(event):
        if isinstance(event, events.ModelCallEnded) and event.session_id == "unstarted":
            scope.cancel()

    async with open_supervisor(journal=journal, permission=permission, on_event=stop_before_its_call) as it:
        script = Reply(RICH, Usage(100, 20, 30, 40), "tool_calls"), "Paid", "Welcome"
        session = await it.create(agent(*script), id="completed", metadata={"shop": 7})
        await session.run("Pay")
        await session.send("Thanks")
        await session.run()
        await it.run(agent('{"total": 3}', output_type=Receipt), "Pay", id="typed")
        await it.run(agent(call("charge"), ProviderError("bad key", status=401)), "Pay", id="failed")
        for script in ([Reply(Message("assistant", "Pa"), Usage(), "length")], ["Paid"]):
            await it.run(agent(*script), "Pay", id="retried")
        await it.run(agent(call("charge")), "Pay", id="limited", max_iterations=1)
        for id in ("waiting", "cancelled", "approved", "denied"):
            await it.run(agent(call("refund", amount=100)), "Pay", id=id)
        await (await it.create(agent(), id="cancelled")).cancel()
        clerk = subagent(agent(call("refund", amount=9)), name="clerk")
        await it.run(agent(call("clerk", task="Refund"), tools=[clerk]), "Pay", id="parent")
        await (await it.create(agent(), id="idle")).send("Unread")
        with trio.CancelScope() as scope:
            await it.run(agent(call("charge")), "Pay", id="unstarted")
        with trio.move_on_after(1):
            await it.run(agent([call("charge"), call("ship"), call("track")]), "Pay", id="suspended")

    async with open_journal(journal) as opened:  # As a cluster's client and worker write it.
        claim = await opened.claim("placed")
        claim.add(e.Opened("agent", "0" * 16, {}, None, (Message("user", "Pay"),), e.Placed("old", "agent")))
        claim.add(e.Placed("new", "agent", {"max_iterations": 3}))
        claim.add(e.Resumed("worker-1"))
        await claim.release(e.SUSPENDED)

    async with open_supervisor(journal=journal) as it:
        ids = {approval.session_id: approval.id for approval in await it.approvals()}
        await it.decide(ids["approved"], Allow({"amount": 10}))
        await it.decide(ids["denied"], Deny("too much"))
        await it.spawn(agent(call("ship")), "Pay", id="killed")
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

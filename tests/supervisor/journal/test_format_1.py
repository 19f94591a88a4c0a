"""Every release must open format_1.db whole and continue its sessions. Change neither it nor these values."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from creche.agents import Agent, Message, ToolCall, ToolContext, Usage, VendorState, tool
from creche.agents.testing import ScriptedModel
from creche.supervisor import Allow, Rules, open_sessions, open_supervisor, subagent
from creche.supervisor._record.entries import Entry

KINDS = """opened placed began resumed mailed read said replied asked decided started unstarted answered
    cancel ended"""
CHILD = "c611dfdb93b929ad:0"
UNKNOWN = "Error: this call was interrupted. Its outcome is unknown: it may or may not have taken effect."


@pytest.fixture
def journal(tmp_path):
    return shutil.copyfile(Path(__file__).with_name("format_1.db"), tmp_path / "runs.db")


def is_within(old, new):
    """Whether JSON has kept all that it had. It may have gained fields."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def test_every_field_of_every_kind_of_entry_is_still_read(sql):
    texts = [text for (text,) in sql("SELECT entry FROM entries UNION ALL SELECT entry FROM posts")]
    assert {json.loads(text)["kind"] for text in texts} == set(KINDS.split())
    for text in texts:
        old = json.loads(text)
        if old["kind"] == "ended":  # This was a copy of what its subagents' own records say.
            old.pop("delegated", None)
        again = msgspec.json.encode(msgspec.json.decode(text, type=Entry))
        assert is_within(old, json.loads(again)), text


async def test_its_sessions_are_listed(journal):
    async with open_sessions(journal) as sessions:
        listed, counts = await sessions.list(), await sessions.counts()
    assert {status: {each.id for each in listed if each.status == status} for status in counts} == {
        "idle": {"idle"},
        "completed": {"completed", "typed", "retried"},
        "waiting": {"waiting", "approved", "denied", "parent", CHILD},
        "limited": {"limited"},
        "failed": {"failed"},
        "cancelled": {"cancelled"},
        "suspended": {"suspended", "unstarted", "placed", "killed"},
    }


async def test_its_results_are_read(journal):
    async with open_supervisor(journal=journal) as supervisor:
        completed, typed, failed = [await supervisor.get(id) for id in ("completed", "typed", "failed")]
        approvals = {each.id: each.call.arguments for each in await supervisor.approvals()}
    assert (completed.output, completed.metadata, completed.usage) == ("Welcome", {"shop": 7}, Usage(10, 5))
    assert completed.conversation[1] == Message(
        "assistant",
        "Charging é \U0001f600 \0",
        tool_calls=[ToolCall("c1", "charge", {"amount": 500}), ToolCall("c2", "charge", unparsed='{"amo')],
        thinking="Hmm",
        state=VendorState("anthropic", [{"signature": "abc"}]),
    )
    assert [message.content for message in completed.conversation[4:]] == ["Paid", "Thanks", "Welcome"]
    assert typed.output == {"total": 3}
    assert (failed.reason, failed.error.status, str(failed.error)) == ("auth", 401, "bad key")
    assert approvals == {"waiting:0-203b9f": {"amount": 100}, f"{CHILD}:0": {"amount": 9}}


@pytest.mark.parametrize(
    ("id", "calls", "output"),
    [
        ("retried", [], "Paid"),
        ("idle", [], "Unread"),
        ("placed", [], "Pay"),
        ("failed", [], "Pay | charged 1"),
        ("limited", [], "Pay | charged 1"),
        ("cancelled", [], "Pay | Error: this call was cancelled. It did not run."),
        ("waiting", ["refund 100"], "Pay | done"),
        ("approved", ["refund 10"], "done"),
        ("denied", [], "too much"),
        ("parent", ["refund 9"], "Pay | Refund | done"),
        ("unstarted", ["charge 1"], "Pay | done"),
        ("suspended", ["track 965996b9ce4c2d97:2"], f"Pay | charged 1 | {UNKNOWN} | done"),
        ("killed", [], f"Pay | {UNKNOWN}"),
    ],
)
async def test_its_sessions_go_on(journal, id, calls, output):
    def make(name):
        async def function(context: ToolContext, amount: int = 1) -> str:
            made.append(f"{name} {context.idempotency_key if name == 'track' else amount}")
            return "done"

        return tool(function, name=name, idempotent=name == "track")

    def recite(request):
        return " | ".join(each.content for each in request.messages if each.role in ("user", "tool"))

    made, tools = [], [make(name) for name in ("charge", "refund", "ship", "track")]
    clerk = subagent(Agent(ScriptedModel(recite), tools=tools), name="clerk")
    async with open_supervisor(journal=journal, permission=Rules(allow="*", ask="refund")) as supervisor:
        for approval in await supervisor.approvals():
            await supervisor.decide(approval.id, Allow())
        result = await supervisor.run(Agent(ScriptedModel(recite), tools=[*tools, clerk]), id=id, rerun=True)
    assert result.output.endswith(output)
    assert made == calls


async def test_a_field_that_a_later_release_adds_is_passed_over(journal, sql):
    later = "json_set(entry, '$.later', 1, '$.message.later', 2)"
    sql(f"UPDATE entries SET entry = {later} WHERE entry LIKE '%replied%'")
    async with open_supervisor(journal=journal) as supervisor:
        assert (await supervisor.get("typed")).output == {"total": 3}

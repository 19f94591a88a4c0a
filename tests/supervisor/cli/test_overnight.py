"""The commands of docs/overnight.md, as they stand there."""

import json
import re
import shlex
import shutil
from pathlib import Path

DOCS = Path(__file__).parents[3] / "docs"


def clerk(request):
    """Looks up the order and refunds it if it is broken. With no order, it guesses until told not to."""
    said = " ".join(message["content"] for message in request["messages"] if message["role"] == "user")
    results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
    if not (order := re.search(r"[A-Z]\d\d", said)):
        asks = json.dumps({"refunded": 0, "reply": "Which order was it?"})
        return asks if "ask the customer" in said else [("look_up_order", {"order": "lamp"})]
    if "Broken" not in said:
        return json.dumps({"refunded": 0, "reply": "Thank you."})
    if not results:
        return [("look_up_order", {"order": order[0]})]
    amount = float(re.search(r"(?:paid|refunded) ([\d.]+)", results[-1])[1])
    if len(results) == 1:
        return [("refund", {"order": order[0], "amount": amount})]
    return json.dumps({"refunded": amount, "reply": "Sorry."})


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def unrandom(text):
    """Without the ends of approvals' ids."""
    return re.sub(r"-[0-9a-f]{6}\b", "", text)


def test_the_story(creche, model):
    shutil.copytree(DOCS / "examples" / "overnight", creche.folder, dirs_exist_ok=True)
    model.reply, screen, calls = clerk, "", []
    commands = "".join(blocks("overnight.md", "sh")).replace("\\\n", "").splitlines()
    for command, status in zip(commands, [0, 0, 1, 0, 0, 0, 0, 0, 0], strict=True):
        done = creche(*shlex.split(command)[1:], status=status)
        screen += done.stdout + done.stderr
        calls.append(len(model.requests))
    assert calls == [0, 3, *[13] * 6, 16]
    for line in "".join(blocks("overnight.md", "text")).splitlines():
        assert unrandom(line) in unrandom(screen).splitlines()
    assert sorted(creche.lines("refunds.log")) == ["A17 24.0", "B20 480.0", "D44 200.0"]
    rows = creche.results("results.csv")
    assert [float(row["output.refunded"]) for row in rows.values()] == [24, 480, 0, 200, 0]
    assert rows["'005"]["output.reply"] == "Which order was it?"
    assert rows["'001"]["metadata.customer"] == "Zoë"


def test_the_manual_s_agent_file(creche, model):
    shutil.copy(DOCS / "examples" / "overnight" / "shop.py", creche.folder)
    creche.write("policies/refunds.md", "Be generous.")
    creche.write("agent.toml", *blocks("cli.md", "toml"))
    model.reply = lambda request: [("refund", {"order": "A17", "amount": 1})]
    assert "needs approval" in creche("run", "agent.toml", "go", "-m", "openai-chat:m", status=3).stderr

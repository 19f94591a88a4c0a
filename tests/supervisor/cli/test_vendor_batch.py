"""`creche batch --vendor-batch`, killed at every stage. CRECHE_VENDOR_ROWS sets the number of rows."""

import collections
import json
import os
import signal

import pytest

from batch_vendors import QUICK, HangUp, batch_vendor
from protocols import KEY

APP = f"""
import os
from creche.agents import Agent
from creche.supervisor._vendor_batches import pace

vars(pace).update({QUICK})
notes = os.open("notes", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

def die_once_if(condition, name):
    if condition and os.environ.get("MORTAL") and not os.path.exists(name):
        open(name, "w").close()
        os.kill(os.getpid(), 9)

async def note(job: str, step: int) -> str:
    "Take a note."
    os.write(notes, f"{{job}} {{step}}\\n".encode())
    die_once_if((job, step) == ("j7", 1), "died-in-a-tool")
    return "noted"

agent = Agent(os.environ["MODEL"], tools=[note])
"""
COMMAND = ("batch", "app.py:agent", "rows.jsonl", "-o", "out.jsonl", "--vendor-batch")
ROWS = int(os.environ.get("CRECHE_VENDOR_ROWS", "40"))


@pytest.fixture
def vendor(request, creche):
    with batch_vendor(getattr(request, "param", "openai")) as vendor:
        name = vendor.prefix.partition("-")[0].upper()
        creche.env |= {
            f"{name}_BASE_URL": vendor.base_url,
            f"{name}_API_KEY": KEY,
            "MODEL": f"{vendor.prefix}:m",
        }
        creche.write("app.py", APP)
        rows = ({"id": f"j{number}", "prompt": f"job=j{number} steps=3"} for number in range(ROWS))
        creche.write("rows.jsonl", "\n".join(map(json.dumps, rows)))
        yield vendor


def check_all_was_done_once(creche, vendor):
    assert {id: row["output"] for id, row in creche.results().items()} == {
        f"j{number}": f"j{number} done" for number in range(ROWS)
    }
    assert set(collections.Counter(creche.lines("notes")).values()) == {1}
    assert (len(vendor.bought), set(vendor.bought.values())) == (4 * ROWS, {1})
    assert (vendor.direct, vendor.files) == ([], {})


def test_rows_of_three_tool_steps_take_four_batches_at_half_the_price(creche, vendor):
    process = creche.start(*COMMAND, "--price", "1000000,1000000")
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    check_all_was_done_once(creche, vendor)
    assert (vendor.sizes, len(creche.lines("notes"))) == ([ROWS] * 4, 3 * ROWS)
    row = creche.results()["j0"]
    assert row["cost"] == (row["usage"]["input_tokens"] + row["usage"]["output_tokens"]) / 2


@pytest.mark.parametrize("was_priced", [True, False])
def test_rows_keep_the_batch_price_when_resumed_by_the_ordinary_route(creche, vendor, was_priced):
    price = ("--price", "1000000,1000000")
    creche.write("rows.jsonl", '{"id": "j0", "prompt": "job=j0 steps=0"}')
    creche(*COMMAND, *(price if was_priced else ()))
    summary = creche(*COMMAND[:-1], *price, "--limit", "1").stderr
    row = creche.results()["j0"]
    assert row["cost"] == (row["usage"]["input_tokens"] + row["usage"]["output_tokens"]) / 2
    assert f"${row['cost']:,.2f}" in summary


STAGES = {
    "openai": [
        ("before", "POST", "/files"),
        ("after", "POST", "/files"),
        ("after", "POST", "/batches"),
        ("before", "GET", "/batches/"),
        ("before", "GET", "/content"),
        ("after", "DELETE", "/files/"),
    ],
    "anthropic": [
        ("before", "POST", "/batches"),
        ("after", "POST", "/batches"),
        ("before", "GET", "/results"),
        ("before", "GET", "/batches/"),
    ],
}


@pytest.mark.parametrize("vendor", list(STAGES), indirect=True)
def test_a_kill_at_any_stage_repeats_no_effect_and_buys_nothing_twice(creche, vendor):
    """It starts a process for each stage, and one more dies in a tool, with other calls gathered."""
    stages = list(STAGES[vendor.prefix])

    def kill(moment, method, path):
        if stages and (moment, method) == stages[0][:2] and stages[0][2] in path:
            stages.pop(0)
            creche.processes[-1].kill()
            raise HangUp

    vendor.hook = kill
    creche.env["MORTAL"] = "1"
    endings = []
    while 0 not in endings and len(endings) < 12:
        process = creche.start(*COMMAND)
        _, errors = process.communicate()
        assert process.returncode in (0, -signal.SIGKILL), errors
        endings.append(process.returncode)
    assert (stages, (creche.folder / "died-in-a-tool").exists(), endings[-1]) == ([], True, 0)
    check_all_was_done_once(creche, vendor)
    assert len(vendor.batches) <= 6
    print(f"batches of {vendor.sizes}, through {len(endings) - 1} kills")


def test_ctrl_c_leaves_the_batch_out_and_top_shows_it_and_the_next_run_collects_it(creche, vendor):
    def interrupt(moment, method, path):
        if moment == "after" and [batch.polls for batch in vendor.batches.values()] == [20]:
            creche.processes[0].send_signal(signal.SIGINT)  # The view has been drawn anew by now.

    vendor.held, vendor.hook = True, interrupt
    screen = creche.on_terminal(*COMMAND, status=130)
    assert f"{ROWS:,} calls, in_progress, 0:0" in screen
    assert "Still at the vendor: 1 vendor batch" in screen
    assert f"1 vendor batch of {ROWS:,} calls out for 0:0" in creche("top", "--once").stdout
    vendor.held = False
    creche(*COMMAND[:-1])
    assert (vendor.sizes, len(vendor.direct), set(vendor.bought.values())) == ([ROWS], 3 * ROWS, {1})


def test_a_model_with_no_batch_api_is_an_error_before_anything_runs(creche, vendor):
    assert "no Batch API for ollama:m" in creche(*COMMAND, "--model", "ollama:m", status=2).stderr
    assert "need --vendor-batch" in creche(*COMMAND[:-1], "--stragglers", "5", status=2).stderr
    assert (vendor.calls, (creche.folder / "out.jsonl").exists()) == ([], False)

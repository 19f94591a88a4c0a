"""The benchmarks run at a tiny size, without the peers, and their checks can fail. No timing is asserted."""

import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import pytest

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs/performance.md"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


@pytest.fixture
def load(monkeypatch):
    """Imports the benchmarks' modules, whose plain names are forgotten afterwards."""
    monkeypatch.syspath_prepend(HERE)
    before = set(sys.modules)
    yield import_module
    for name in {file.stem for file in HERE.glob("*.py")} - before:
        sys.modules.pop(name, None)


def run(*words):
    return subprocess.run([sys.executable, HERE / "run.py", *words], capture_output=True, text=True)


def sections(page):
    return dict(re.findall(r"<!-- (\w+) -->(.*?)<!-- /\1 -->", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.bench
@pytest.mark.timeout(900)
def test_each_part_runs_and_rewrites_only_its_own_section(tmp_path, load):
    page, parts = Path(shutil.copy(PAGE, tmp_path)), load("run").PARTS
    chosen = [name for name in parts if name != "batch"]  # Its ratio means nothing at this size.
    done = run(*chosen, "--peers=none", "--size=0.002", "--rounds=1", "--write", f"--page={page}")
    assert done.returncode == 0, done.stdout + done.stderr
    before, after = sections(PAGE), sections(page)
    assert list(after) == list(parts)
    assert [name for name in after if after[name] != before[name]] == chosen
    assert "creche" in ElementTree.parse(tmp_path / "performance.svg").getroot().itertext()


def test_an_unknown_part_is_refused_with_the_known_ones():
    done = run("sped", "--peers=none")
    assert done.returncode == 2
    assert "'sped' is not one of speed, mix" in done.stderr


def test_the_server_fails_requests_and_counts_them(load):
    figures = load("harness").measure(sessions=10, steps=1, latency=0, faults=0.3)
    assert figures["failed"] > 0
    assert (figures["right"], figures["requests"] - figures["failed"]) == (10, 20)


def test_a_run_that_meets_its_cap_fails(load):
    harness = load("harness")
    with pytest.raises(harness.Failed, match="did not finish"):
        harness.measure(sessions=1, latency=60, cap=0.1)


@pytest.mark.parametrize("flaw", [{"right": 9}, {"invalid": 1}, {"tool_calls": 49}, {"tool_calls": 51}])
def test_work_done_wrongly_is_not_a_measurement(load, flaw):
    fault_in, work = load("harness").fault_in, load("script").Work(sessions=10)
    sound = {"finished": True, "right": 10, "invalid": 0, "tool_calls": 50}
    assert fault_in(work, sound) is None
    assert fault_in(work, sound | flaw)


@pytest.mark.parametrize("name", ["memory", "threads", "descriptors"])
def test_the_soak_tells_a_leak_from_a_plateau(load, name):
    trend = load("soak").trend
    assert trend([{name: 50 + min(n, 30)} for n in range(100)], name) == (80, 80, True)
    assert trend([{name: 50 + n} for n in range(100)], name) == (99, 137, False)

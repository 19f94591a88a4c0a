"""Users' type checkers see the installed package's types."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(600)]

PROGRAM, MISTAKES = "user_program.py", "user_mistakes.py"


def report(folder, *command):
    done = subprocess.run([sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    assert done.stdout, done.stderr
    return done.stdout


def pyright(folder, python):
    (folder / "pyrightconfig.json").write_text('{"typeCheckingMode": "strict"}')
    found = json.loads(report(folder, "pyright", "--outputjson", "--pythonpath", python))
    return {
        (Path(each["file"]).name, each["range"]["start"]["line"] + 1): each["message"]
        for each in found["generalDiagnostics"]
    }


def mypy(folder, python):
    lines = report(folder, "mypy", "--strict", "--output=json", "--python-executable", python, ".")
    found = map(json.loads, lines.strip().splitlines())
    return {(each["file"], each["line"]): each["message"] for each in found if each["severity"] == "error"}


@pytest.fixture
def folder(tmp_path):
    for name in (PROGRAM, MISTAKES):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    return tmp_path


def test_the_program_runs(plain, folder):
    assert plain.run("python", PROGRAM, cwd=folder).stdout == "done\n"


@pytest.mark.parametrize("checker", [pyright, mypy])
def test_a_checker_passes_the_program_and_flags_each_mistake(checker, plain, folder):
    lines = enumerate((folder / MISTAKES).read_text().splitlines(), 1)
    planted = {(MISTAKES, number): line for number, line in lines if line.endswith("# wrong")}
    found = checker(folder, plain.path / "bin/python")
    assert {place: message for place, message in found.items() if place not in planted} == {}
    assert [line for place, line in planted.items() if place not in found] == []
    assert planted

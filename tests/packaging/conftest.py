"""The wheel and the sdist, built from a copy of the checkout, and fresh venvs to install them in."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import attrs
import pytest

ROOT = Path(__file__).parent.parent.parent
# Each of these would let the checkout, or the venv that runs the tests, show through.
LEAKS = ("PYTHONPATH", "PYTHONHOME", "MYPYPATH", "VIRTUAL_ENV")


def run(*command, cwd, env=None, check=True):
    clean = {name: value for name, value in os.environ.items() if name not in LEAKS and name[:4] != "GIT_"}
    done = subprocess.run(
        command, cwd=cwd, env=clean | (env or {}), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if check and done.returncode:
        pytest.fail(f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}", pytrace=False)
    return done


@attrs.frozen
class Venv:
    path: Path

    def run(self, program, *arguments, cwd=None, **options):
        return run(self.path / "bin" / program, *arguments, cwd=cwd or self.path, **options)

    def install(self, *requirements):
        self.run("pip", "install", "--quiet", "--no-compile", *requirements)


@pytest.fixture(scope="session")
def project():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The checkout without what earlier builds left in it, which could stand in for a forgotten file."""
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "creche", ignore=leftovers)


@pytest.fixture(scope="session")
def dist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, source, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def wheel(dist):
    [path] = dist.glob("*.whl")
    return path


@pytest.fixture(scope="session")
def sdist(dist):
    [path] = dist.glob("*.tar.gz")
    return path


@pytest.fixture(scope="session")
def git_url(source, tmp_path_factory):
    """A repository of the files that the checkout's .gitignore lets through."""
    folder = shutil.copytree(source, tmp_path_factory.mktemp("git") / "creche")
    shutil.copy(ROOT / ".gitignore", folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--message", "Import"]):
        run(*git, *command, cwd=folder, env={"GIT_CONFIG_GLOBAL": os.devnull})
    return f"git+{folder.as_uri()}"


@pytest.fixture(scope="session")
def new_venv(tmp_path_factory):
    """`new_venv("3.13", *requirements)`, from the Python in $CRECHE_PYTHONS/3.13/bin."""

    def create(version, *requirements):
        python = (
            Path(os.environ.get("CRECHE_PYTHONS") or ROOT / ".pythons").absolute() / version / "bin/python"
        )
        if not python.exists():
            pytest.fail(f"{python} is missing: run `make test-packaging`, which installs it", pytrace=False)
        venv = Venv(tmp_path_factory.mktemp("venv"))
        run(python, "-m", "venv", venv.path, cwd=venv.path)
        assert venv.run("python", "--version").stdout.startswith(f"Python {version}.")
        venv.install(*requirements)
        return venv

    return create


@pytest.fixture(scope="session")
def plain(new_venv, wheel):
    """The wheel on Python 3.11, with no extra. Tests share it, so they install nothing in it."""
    return new_venv("3.11", wheel)

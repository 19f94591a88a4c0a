"""However it is installed, creche runs its main job away from the checkout."""

import functools
import json

import pytest
import trio
from packaging.requirements import Requirement

from support import completion, http, serving

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(600)]

AGENT = 'model = "openai-chat:any"\ntools = ["shop.py:stock"]\n'
SHOP = '''
def stock(shelf: int) -> int:
    """Count the items on a shelf.

    Args:
        shelf: The shelf's number.
    """
    return shelf * 7
'''
IMPORT_THE_CORE = """
import importlib, sys
import creche.agents, creche.supervisor

for package in (creche.agents, creche.supervisor):
    assert package.__file__.startswith(sys.prefix), package.__file__
for name in ("agents.langchain", "agents.mcp", "agents.testing", "agents.toolbox", "supervisor.events"):
    importlib.import_module(f"creche.{name}")
"""


async def model(stream, seen):
    """Asks for the prompt's shelf, first in broken JSON, and then answers with what the tool said."""
    match [message["content"] for message in seen.json["messages"]]:
        case [_]:
            reply = completion(None, ("c1", "stock", "{shelf?}"))
        case [shelf, _, _]:
            reply = completion(None, ("c2", "stock", f'{{"shelf": {shelf}}}'))
        case [*_, count]:
            reply = completion(f"{count} items")
    await stream.send_all(http(reply))


def check_the_main_job(venv, folder):
    async def batch():
        async with serving(model) as server:
            command = ["creche", "batch", "agent.toml", "shelves.jsonl", "-o", "results.jsonl"]
            env = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "none", "no_proxy": "*"}
            await trio.to_thread.run_sync(functools.partial(venv.run, *command, cwd=folder, env=env))

    (folder / "agent.toml").write_text(AGENT)
    (folder / "shop.py").write_text(SHOP)
    (folder / "shelves.jsonl").write_text("".join(f'{{"id": "s{n}", "prompt": "{n}"}}\n' for n in range(20)))
    venv.run("pip", "check")
    venv.run("python", "-c", IMPORT_THE_CORE)
    trio.run(batch)
    rows = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    assert sorted((row["id"], row["status"], row["output"]) for row in rows) == sorted(
        (f"s{n}", "completed", f"{n * 7} items") for n in range(20)
    )


def test_the_wheel_on_python_3_11(plain, tmp_path):
    check_the_main_job(plain, tmp_path)


@pytest.mark.parametrize(
    ("route", "python"), [("wheel", "3.13"), ("sdist", "3.11"), ("sdist", "3.13"), ("git_url", "3.11")]
)
def test_another_route_or_python(route, python, new_venv, request, tmp_path):
    check_the_main_job(new_venv(python, request.getfixturevalue(route)), tmp_path)


def test_the_wheel_with_all_its_extras(project, new_venv, wheel, tmp_path):
    extras = project["optional-dependencies"]
    assert Requirement(*extras["all"]).extras == extras.keys() - {"all", "dev", "docs"}
    venv = new_venv("3.11", f"{wheel}[all]")
    modules = ", ".join(f"creche.supervisor.{name}" for name in ("batch", "cluster", "console", "otel"))
    venv.run("python", "-c", f"import {modules}")
    check_the_main_job(venv, tmp_path)


def test_the_lowest_declared_versions(project, new_venv, wheel, tmp_path):
    pins = []
    for requirement in map(Requirement, project["dependencies"]):
        [floor] = [bound.version for bound in requirement.specifier if bound.operator == ">="]
        pins.append(f"{requirement.name}=={floor}")
    check_the_main_job(new_venv("3.11", wheel, *pins), tmp_path)


def test_beside_the_projects_that_own_the_names_agents_and_supervisor(new_venv, wheel, tmp_path):
    venv = new_venv("3.11", "openai-agents", "supervisor")
    venv.install(wheel)  # Last, so that its files would overwrite theirs.
    program = """
import agents, supervisor.supervisord, creche.agents, creche.supervisor
print(agents.Runner.__module__, supervisor.supervisord.Supervisor.__module__)
print(creche.agents.Agent.__module__, creche.supervisor.Supervisor.__module__)
"""
    homes = venv.run("python", "-c", program, env={"OPENAI_AGENTS_DISABLE_TRACING": "1"}).stdout.split()
    assert [home.partition(".")[0] for home in homes] == ["agents", "supervisor", "creche", "creche"]
    check_the_main_job(venv, tmp_path)

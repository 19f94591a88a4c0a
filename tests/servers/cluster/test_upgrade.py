"""A cluster that the first release started, run from its own source, goes on under this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from creche.supervisor import Allow, JournalError

pytestmark = pytest.mark.servers

FIRST_RELEASE = "911ec2d"
SPAWN = """
import sys, trio
from creche.supervisor.cluster import open_cluster

async def main(temporal, journal, queue, *prompts):
    async with open_cluster(temporal=temporal, journal=journal, task_queue=queue) as cluster:
        for prompt in prompts:
            session = await cluster.spawn("clerk", prompt, id=prompt, max_iterations=9)
            if prompt in ("pay", "delegate"):
                assert (await session.result()).status == "waiting"

trio.run(main, *sys.argv[1:])
"""


@pytest.fixture
def first_release(tmp_path):
    """The environment in which `creche` is the first release's."""
    words = ["git", "archive", "--prefix", "creche/", FIRST_RELEASE, "agents", "supervisor"]
    archive = subprocess.run(words, cwd=Path(__file__).parents[3], capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the first release's history: git fetch --unshallow")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    (tmp_path / "creche" / "__init__.py").touch()
    return {"PYTHONPATH": str(tmp_path)}


async def test_the_first_releases_parked_running_and_queued_workflows_finish(site, first_release):
    async def spawn(*prompts):
        words = [sys.executable, "-c", SPAWN, *site.settings.values(), *prompts]
        await trio.run_process(words, env=os.environ | first_release)

    site.hold.touch()
    old = site.start_worker("--heartbeat-timeout", 5, env=first_release)
    await spawn("pay", "delegate", "slow tool")
    await site.until(lambda: sum(effect.session == "slow tool" for effect in site.effects()) == 2)
    with pytest.raises(JournalError, match=r"[Ss]top"):
        async with site.client():
            pass
    old.kill()
    old.wait()
    await spawn("plain")
    site.hold.unlink()
    prompts = ["pay", "delegate", "slow tool", "plain"]
    assert await site.workflows() == dict.fromkeys(prompts, "RUNNING")

    await site.workers(1)
    async with site.client() as cluster:
        for approval in await cluster.approvals():
            await cluster.decide(approval.id, Allow())
        assert [(await cluster.sessions.result(prompt)).output for prompt in prompts] == prompts
    await site.until_no_workflow_runs()
    assert await site.workflows() == dict.fromkeys(prompts, "COMPLETED")
    effects = [effect[:2] for effect in site.effects()]
    assert len(set(effects)) == len(effects) == 19

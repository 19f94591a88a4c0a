"""`creche worker`."""

from typing import Any

import click

from ._options import agent_options, count, examples, log_option, run_async, temporal_options


@click.command(
    epilog=examples("creche worker app.py:agent --temporal localhost:7233 --journal postgresql:///jobs")
)
@click.argument("agents", metavar="AGENT...", nargs=-1, required=True)
@click.option("--journal", required=True, metavar="URL", help="The cluster's postgresql:// URL.")
@temporal_options
@click.option("--jobs", "-j", type=count, default=1000, metavar="N", help="Sessions at once. Default: 1000.")
@click.option(
    "--heartbeat-timeout", default=30.0, metavar="S", help="Silence that counts as death. Default: 30."
)
@click.option("--grace", default=20.0, metavar="S", help="Time for steps to end after SIGTERM. Default: 20.")
@agent_options
@log_option
def worker(agents: tuple[str, ...], jobs: int, **flags: Any) -> int:
    """Run a cluster's sessions until stopped.

    Clients choose an AGENT by its name. SIGTERM or Ctrl-C hands the sessions to other workers. Temporal's own
    variables apply, such as TEMPORAL_ADDRESS, TEMPORAL_API_KEY and TEMPORAL_TLS_CLIENT_CERT_PATH. The budget
    and the rate limits are for all the queue's workers together.
    """
    from .._process import prepare_process
    from .._setup import load_setup
    from .._worker import run_worker

    own = ("journal", "temporal", "namespace", "task_queue", "tls", "heartbeat_timeout", "grace", "log_json")
    options = {name: flags.pop(name) for name in own}
    prepare_process(log_json=options["log_json"])
    setups = [load_setup(agent, **flags) for agent in agents]
    for setup in setups:
        setup.check_models()
    return run_async(lambda: run_worker(setups, max_sessions=jobs, **options))

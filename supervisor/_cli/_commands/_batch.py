"""`creche batch`."""

from typing import Any

import click

from ._options import agent_options, count, examples, log_option, run_async, temporal_options


@click.command(
    epilog=examples(
        "creche batch agent.toml tasks.jsonl -o results.jsonl",
        "creche batch app.py:agent tasks.jsonl -o trial.jsonl --limit 5 --print",
        "creche batch agent.toml tickets.csv -o results.csv --budget 25 \\",
        '    --id-column ticket --prompt "{subject}: {body}"',
    )
)
@click.argument("agent")
@click.argument("input")
@click.option("--output", "-o", required=True, metavar="FILE", help="JSON Lines, or a .csv file for Excel.")
@click.option("--jobs", "-j", type=count, default=100, metavar="N", help="Rows at once. Default: 100.")
@click.option("--prompt", metavar="TEMPLATE", help="Build each prompt from {columns}.")
@click.option("--id-column", metavar="NAME", help="The column of ids. Default: id.")
@click.option("--format", metavar="FORMAT", help="The input's: json, csv or lines.")
@click.option("--encoding", metavar="NAME", help="The input's, such as cp1251.")
@click.option("--journal", metavar="PATH", help="A file or a postgresql:// URL. Default: FILE.journal.")
@click.option("--limit", type=count, metavar="N", help="Run only the first N rows.")
@click.option("--dry-run", is_flag=True, help="Check the agent and the input, and show a few prompts.")
@click.option("--rerun", is_flag=True, help="Also go on with limited and cancelled rows.")
@click.option("--print", "prints", is_flag=True, help="Print each prompt and its answer.")
@agent_options
@temporal_options
@log_option
def batch(agent: str, input: str, **flags: Any) -> int:
    """Run every row of a file. The same command resumes.

    AGENT is a .toml file, file.py:name or module:name. INPUT is JSON Lines, a JSON array, CSV, TSV or
    plain lines; - is standard input. The first Ctrl-C finishes the running rows, and the second suspends
    them. The budget covers the whole job, however often it is resumed.

    Exit status: 0 all completed, 1 some did not, 2 bad usage or input, 3 only approvals are outstanding,
    130 interrupted.
    """
    import attrs

    from ...batch import open_input
    from .._batch import Batch, open_here, run_batch
    from .._process import prepare_process
    from .._setup import load_setup

    flags["journal"] = flags["journal"] or f"{flags['output']}.journal"
    options = Batch(**{name: flags.pop(name) for name in attrs.fields_dict(Batch)})
    reading = {name: flags.pop(name) for name in ("prompt", "id_column", "format", "encoding")}
    cluster = {name: flags.pop(name) for name in ("temporal", "namespace", "task_queue", "tls")}
    prepare_process(log_json=options.log_json)
    if any(value is not None for value in cluster.values()):
        from .._worker import batch_on_cluster

        setup, opener = batch_on_cluster(agent, options, flags, cluster)
    else:
        setup, opener = load_setup(agent, **flags), open_here
        setup.check_models()
    with open_input(input, **reading) as rows:
        return run_async(run_batch, setup, rows, options, opener)

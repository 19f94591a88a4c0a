"""The `creche` command: its words and its help. Each command imports what does the work only when it runs."""

import contextlib
import io
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click
import trio

from ...agents import CrecheError
from ._terminal import safe, say, without_password

_F = TypeVar("_F", bound=Callable[..., Any])
_COUNT = click.IntRange(min=1)
_STATUSES = ("waiting", "failed", "limited", "cancelled", "running", "suspended", "idle", "completed")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        status = creche.main(prog_name="creche", standalone_mode=False)
    except click.ClickException as error:
        error.show(shown := io.StringIO())
        say(without_password(shown.getvalue()), end="")
        status = 2
    except CrecheError as error:
        say(f"Error: {without_password(str(error))}")
        status = 2
    except (click.Abort, KeyboardInterrupt):
        say("Interrupted. Nothing is lost.")
        status = 130
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Its reader has left. Python would try again on its way out, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def agent_options(command: _F) -> _F:
    """The flags that override an agent file. They are `load_setup`'s keywords."""
    options = [
        click.option("--model", "-m", metavar="MODEL", help="Such as anthropic:claude-sonnet-4-5, or local."),
        click.option("--instructions", metavar="TEXT", help="The system prompt."),
        click.option("--temperature", type=float, metavar="T", help="The model's randomness."),
        click.option("--max-tokens", type=_COUNT, metavar="N", help="Tokens in one reply."),
        click.option("--max-iterations", type=_COUNT, metavar="N", help="Model replies in one run."),
        click.option("--permission", metavar="FILE.py:NAME", help="A hook that decides each tool call."),
        click.option("--budget", metavar="CAP", help="Money (12.50) or tokens ('2M tokens')."),
        click.option("--price", metavar="IN,OUT", help="Money for a million tokens, such as 3,15."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


log_option = click.option("--log-json", is_flag=True, help="Write JSON log lines to standard error.")
_json_option = click.option("--json", "in_json", is_flag=True, help="Print JSON.")
_journal_option = click.option(
    "--journal", metavar="PATH", help="A file or a postgresql:// URL. Default: the only one in this folder."
)


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_examples(
        'creche run --model local "Name three rivers."',
        "creche batch agent.toml tickets.csv -o results.csv",
        "creche ls --status waiting",
    ),
)
@click.version_option(package_name="creche")
def creche() -> None:
    """Run LLM agents by the thousand, and lose none of them."""


@creche.command(
    epilog=_examples(
        "creche batch agent.toml tasks.jsonl -o results.jsonl",
        "creche batch app.py:agent tasks.jsonl -o trial.jsonl --limit 5 --print",
        "creche batch agent.toml tickets.csv -o results.csv --budget 25 \\",
        '    --id-column ticket --prompt "{subject}: {body}"',
    )
)
@click.argument("agent")
@click.argument("input")
@click.option("--output", "-o", required=True, metavar="FILE", help="JSON Lines, or a .csv file for Excel.")
@click.option("--jobs", "-j", type=_COUNT, default=100, metavar="N", help="Rows at once. Default: 100.")
@click.option("--prompt", metavar="TEMPLATE", help="Build each prompt from {columns}.")
@click.option("--id-column", metavar="NAME", help="The column of ids. Default: id.")
@click.option("--format", metavar="FORMAT", help="The input's: json, csv or lines.")
@click.option("--encoding", metavar="NAME", help="The input's, such as cp1251.")
@click.option("--journal", metavar="PATH", help="A file or a postgresql:// URL. Default: FILE.journal.")
@click.option("--limit", type=_COUNT, metavar="N", help="Run only the first N rows.")
@click.option("--dry-run", is_flag=True, help="Check the agent and the input, and show a few prompts.")
@click.option("--rerun", is_flag=True, help="Also go on with limited and cancelled rows.")
@click.option("--print", "prints", is_flag=True, help="Print each prompt and its answer.")
@agent_options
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

    from ._batch import Batch, run_batch
    from ._input import open_input
    from ._process import prepare_process
    from ._setup import load_setup

    flags["journal"] = flags["journal"] or f"{flags['output']}.journal"
    options = Batch(**{name: flags.pop(name) for name in attrs.fields_dict(Batch)})
    reading = {name: flags.pop(name) for name in ("prompt", "id_column", "format", "encoding")}
    prepare_process(log_json=options.log_json)
    setup = load_setup(agent, **flags)
    setup.check_models()
    with open_input(input, **reading) as rows:
        return trio.run(run_batch, setup, rows, options)

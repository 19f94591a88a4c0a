"""The `creche` command: its words and its help. Each command imports what does the work only when it runs."""

import codecs
import contextlib
import io
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click

from ._terminal import say, without_password

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
_STATUSES = ("waiting", "failed", "limited", "cancelled", "running", "suspended", "idle", "completed")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            is_unset = codecs.lookup(stream.encoding).name == "ascii"  # The C locale, as under cron.
            stream.reconfigure(encoding="utf-8" if is_unset else None, errors="replace")
    try:
        status = creche.main(prog_name="creche", standalone_mode=False)
    except click.ClickException as error:
        error.show(shown := io.StringIO())
        say(without_password(shown.getvalue()), end="")
        status = 2
    except (click.Abort, KeyboardInterrupt):
        say("Interrupted. Nothing is lost.")
        status = 130
    except Exception as error:
        from ...agents import CrecheError
        from ...agents._base import first_leaf

        if not isinstance(first := first_leaf(error), CrecheError):  # One full disk can fail many tasks.
            raise
        say(f"Error: {without_password(str(first))}")
        status = 2
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Its reader has left. Python would try again on its way out, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def _run(function: Callable[..., Awaitable[_T]], *arguments: object) -> _T:
    import trio

    return trio.run(function, *arguments)


def _count(text: str | int) -> int:
    with contextlib.suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise click.BadParameter(f"give a whole number above 0, not {text!r}")


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def agent_options(command: _F) -> _F:
    """The flags that override an agent file. They are `load_setup`'s keywords."""
    options = [
        click.option("--model", "-m", metavar="MODEL", help="Such as anthropic:claude-sonnet-4-5, or local."),
        click.option("--instructions", metavar="TEXT", help="The system prompt."),
        click.option("--temperature", type=float, metavar="T", help="The model's randomness."),
        click.option("--max-tokens", type=_count, metavar="N", help="Tokens in one reply."),
        click.option("--max-iterations", type=_count, metavar="N", help="Model replies in one run."),
        click.option("--permission", metavar="FILE.py:NAME", help="A hook that decides each tool call."),
        click.option("--budget", metavar="CAP", help="Money (12.50) or tokens ('2M tokens')."),
        click.option("--price", metavar="IN,OUT", help="Money for a million tokens, such as 3,15."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def temporal_options(command: _F) -> _F:
    """They are `open_cluster`'s keywords. An API key comes from TEMPORAL_API_KEY, which `ps` cannot show."""
    options = [
        click.option("--temporal", metavar="HOST:PORT", help="A cluster's Temporal server."),
        click.option("--namespace", metavar="NAME", help="Temporal's namespace."),
        click.option("--task-queue", metavar="NAME", help="Temporal's task queue. Default: creche."),
        click.option("--tls/--no-tls", default=None, help="Default: as TEMPORAL_TLS and the like say."),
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
@click.option("--jobs", "-j", type=_count, default=100, metavar="N", help="Rows at once. Default: 100.")
@click.option("--prompt", metavar="TEMPLATE", help="Build each prompt from {columns}.")
@click.option("--id-column", metavar="NAME", help="The column of ids. Default: id.")
@click.option("--format", metavar="FORMAT", help="The input's: json, csv or lines.")
@click.option("--encoding", metavar="NAME", help="The input's, such as cp1251.")
@click.option("--journal", metavar="PATH", help="A file or a postgresql:// URL. Default: FILE.journal.")
@click.option("--limit", type=_count, metavar="N", help="Run only the first N rows.")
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

    from ._batch import Batch, open_here, run_batch
    from ._input import open_input
    from ._process import prepare_process
    from ._setup import load_setup

    flags["journal"] = flags["journal"] or f"{flags['output']}.journal"
    options = Batch(**{name: flags.pop(name) for name in attrs.fields_dict(Batch)})
    reading = {name: flags.pop(name) for name in ("prompt", "id_column", "format", "encoding")}
    cluster = {name: flags.pop(name) for name in ("temporal", "namespace", "task_queue", "tls")}
    prepare_process(log_json=options.log_json)
    if any(value is not None for value in cluster.values()):
        from ._worker import batch_on_cluster

        setup, opener = batch_on_cluster(agent, options, flags, cluster)
    else:
        setup, opener = load_setup(agent, **flags), open_here
        setup.check_models()
    with open_input(input, **reading) as rows:
        return _run(run_batch, setup, rows, options, opener)


@creche.command(
    epilog=_examples("creche worker app.py:agent --temporal localhost:7233 --journal postgresql:///jobs")
)
@click.argument("agents", metavar="AGENT...", nargs=-1, required=True)
@click.option("--journal", required=True, metavar="URL", help="The cluster's postgresql:// URL.")
@temporal_options
@click.option("--jobs", "-j", type=_count, default=1000, metavar="N", help="Sessions at once. Default: 1000.")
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
    is this worker's alone.
    """
    from ._process import prepare_process
    from ._setup import load_setup
    from ._worker import run_worker

    own = ("journal", "temporal", "namespace", "task_queue", "tls", "heartbeat_timeout", "grace", "log_json")
    options = {name: flags.pop(name) for name in own}
    prepare_process(log_json=options["log_json"])
    setups = [load_setup(agent, **flags) for agent in agents]
    return _run(lambda: run_worker(setups, max_sessions=jobs, **options))


@creche.command(
    epilog=_examples(
        'creche run --model local "Name three rivers."',
        'creche run agent.toml "Refund order 17." --session chat',
        'creche run agent.toml "And order 18." --session chat',
    )
)
@click.argument("words", nargs=-1, metavar="[AGENT] PROMPT")
@click.option("--session", metavar="ID", help="Keep this conversation, or continue it.")
@click.option("--journal", metavar="PATH", help="Default: creche.journal, or the only one in this folder.")
@_json_option
@agent_options
@log_option
def run(
    words: tuple[str, ...],
    session: str | None,
    journal: str | None,
    in_json: bool,
    log_json: bool,
    **flags: Any,
) -> int:
    """Run one session, and stream its answer.

    AGENT is a .toml file, file.py:name or module:name; without it, give --model. A PROMPT of - is read
    from standard input. With --session and no PROMPT, the session goes on where it stopped.
    """
    from ._converse import converse, split_words
    from ._process import prepare_process
    from ._setup import load_setup

    agent, prompt = split_words(words, has_model=bool(flags["model"]), has_session=bool(session))
    again = sys.argv[1:]
    if prompt is not None:
        del again[-1 - again[::-1].index(prompt)]
    prepare_process(log_json=log_json)
    setup = load_setup(agent, **flags)
    setup.check_models()
    prompt = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if prompt == "-" else prompt
    if prompt is not None and not prompt.strip():
        raise click.UsageError("the prompt is empty; say what the agent should do")
    return _run(converse, setup, prompt, session, journal, in_json, again)


@creche.command(epilog=_examples("creche ls --status waiting", "creche ls --status failed --json"))
@click.option(
    "--status",
    "-s",
    type=click.Choice(_STATUSES),
    multiple=True,
    metavar="STATUS",
    help=", ".join(_STATUSES) + ".",
)
@click.option("--limit", type=_count, metavar="N", help="Default: 40 on a terminal, and all elsewhere.")
@_json_option
@_journal_option
def ls(status: tuple[str, ...], limit: int | None, in_json: bool, journal: str | None) -> None:
    """List sessions, those that need a person first."""
    from ._sessions import list_sessions

    _run(list_sessions, journal, list(dict.fromkeys(status or _STATUSES)), limit, in_json)


@creche.command(epilog=_examples("creche show T-1042", "creche show T-1042 --json"))
@click.argument("id")
@_json_option
@_journal_option
def show(id: str, in_json: bool, journal: str | None) -> None:
    """Print a session's conversation, and how it stands."""
    from ._sessions import show_session

    _run(show_session, journal, id, in_json)


@creche.command(
    epilog=_examples(
        "creche approve T-1042 T-1077",
        "creche approve T-1042 --set amount=50",
        """creche approve T-1042:0 --arguments '{"order": "A17", "amount": 50}'""",
    )
)
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change one argument.")
@click.option("--arguments", metavar="JSON", help="Replace all the arguments.")
@_journal_option
def approve(
    ids: tuple[str, ...], settings: tuple[str, ...], arguments: str | None, journal: str | None
) -> None:
    """Let waiting tool calls run.

    ID is an approval's, as `creche ls` shows it, or that of a session with just one. An answer is final.
    """
    from .. import Allow
    from ._decisions import answer, whole_arguments

    if settings and arguments is not None:
        raise click.UsageError("give --set or --arguments, not both")
    if (settings or arguments is not None) and len(ids) > 1:
        raise click.UsageError("edit one call at a time")
    _run(answer, journal, ids, Allow(None if arguments is None else whole_arguments(arguments)), settings)


@creche.command(epilog=_examples('creche deny T-1042 --reason "Already refunded by phone."'))
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@click.option("--reason", default="", metavar="TEXT", help="The model reads this.")
@_journal_option
def deny(ids: tuple[str, ...], reason: str, journal: str | None) -> None:
    """Refuse waiting tool calls.

    ID is an approval's, as `creche ls` shows it, or that of a session with just one. An answer is final.
    """
    from .. import Deny
    from ._decisions import answer

    _run(answer, journal, ids, Deny(reason))


@creche.command(epilog=_examples("creche top", "creche top --json --journal results.csv.journal"))
@click.option("--once", is_flag=True, help="Print one line and leave, as it does off a terminal.")
@_json_option
@_journal_option
def top(once: bool, in_json: bool, journal: str | None) -> None:
    """Watch a batch from another terminal. Ctrl-C leaves it running."""
    from . import _sessions

    with contextlib.suppress(KeyboardInterrupt):
        _run(_sessions.top, journal, once, in_json)

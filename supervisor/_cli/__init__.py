"""The `creche` command: its entry point, and how an error leaves it. `_commands` has the commands."""

import codecs
import io
import os
import sys

import click

from ._commands import COMMANDS, examples
from ._terminal import say, without_password


@click.group(
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples(
        'creche run --model local "Name three rivers."',
        "creche batch agent.toml tickets.csv -o results.csv",
        "creche ls --status waiting",
    ),
)
@click.version_option(package_name="creche")
def creche() -> None:
    """Run LLM agents by the thousand, and lose none of them."""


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

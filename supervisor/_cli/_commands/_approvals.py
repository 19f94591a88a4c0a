"""The commands that answer approvals."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ._options import examples, journal_option, run_async

_F = TypeVar("_F", bound=Callable[..., Any])


def _choice_options(command: _F) -> _F:
    """The ways to say which approvals are meant."""
    options = [
        click.argument("ids", nargs=-1, metavar="[ID]..."),
        click.option(
            "--tool", "tools", multiple=True, metavar="NAME", help="Every call to it. * is a wildcard."
        ),
        click.option(
            "--where",
            "conditions",
            multiple=True,
            metavar="KEY=VALUE",
            help="Every call with this argument or metadata.",
        ),
        click.option(
            "--yes", "-y", "is_sure", is_flag=True, help="With --tool or --where, do not ask first."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _check_choice(ids: tuple[str, ...], tools: tuple[str, ...], conditions: tuple[str, ...]) -> None:
    if bool(ids) == bool(tools or conditions):
        raise click.UsageError("give either IDs, or --tool or --where to answer many at once")


@click.command(
    epilog=examples(
        "creche approve T-1042 T-1077",
        "creche approve T-1042 --set amount=50",
        """creche approve T-1042:0 --arguments '{"order": "A17", "amount": 50}'""",
        "creche approve --tool refund --where currency=EUR",
    )
)
@_choice_options
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change one argument.")
@click.option("--arguments", metavar="JSON", help="Replace all the arguments.")
@journal_option
def approve(
    ids: tuple[str, ...],
    tools: tuple[str, ...],
    conditions: tuple[str, ...],
    is_sure: bool,
    settings: tuple[str, ...],
    arguments: str | None,
    journal: str | None,
) -> None:
    """Let waiting tool calls run.

    ID is an approval's, as `creche ls` shows it, or that of a session with just one. An answer is final.
    """
    from ... import Allow
    from .._decisions import answer, answer_matching, whole_arguments

    _check_choice(ids, tools, conditions)
    if settings and arguments is not None:
        raise click.UsageError("give --set or --arguments, not both")
    if (settings or arguments is not None) and len(ids) != 1:
        raise click.UsageError("edit one call at a time")
    if ids:
        edit = None if arguments is None else whole_arguments(arguments)
        run_async(answer, journal, ids, Allow(edit), settings)
    else:
        run_async(answer_matching, journal, Allow(), tools, conditions, is_sure)


@click.command(
    epilog=examples(
        'creche deny T-1042 --reason "Already refunded by phone."', "creche deny --tool 'delete_*' --yes"
    )
)
@_choice_options
@click.option("--reason", default="", metavar="TEXT", help="The model reads this.")
@journal_option
def deny(
    ids: tuple[str, ...],
    tools: tuple[str, ...],
    conditions: tuple[str, ...],
    is_sure: bool,
    reason: str,
    journal: str | None,
) -> None:
    """Refuse waiting tool calls.

    ID is an approval's, as `creche ls` shows it, or that of a session with just one. An answer is final.
    """
    from ... import Deny
    from .._decisions import answer, answer_matching

    _check_choice(ids, tools, conditions)
    if ids:
        run_async(answer, journal, ids, Deny(reason))
    else:
        run_async(answer_matching, journal, Deny(reason), tools, conditions, is_sure)

"""The commands that answer approvals."""

import click

from ._options import examples, journal_option, run_async


@click.command(
    epilog=examples(
        "creche approve T-1042 T-1077",
        "creche approve T-1042 --set amount=50",
        """creche approve T-1042:0 --arguments '{"order": "A17", "amount": 50}'""",
    )
)
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change one argument.")
@click.option("--arguments", metavar="JSON", help="Replace all the arguments.")
@journal_option
def approve(
    ids: tuple[str, ...], settings: tuple[str, ...], arguments: str | None, journal: str | None
) -> None:
    """Let waiting tool calls run.

    ID is an approval's, as `creche ls` shows it, or that of a session with just one. An answer is final.
    """
    from ... import Allow
    from .._decisions import answer, whole_arguments

    if settings and arguments is not None:
        raise click.UsageError("give --set or --arguments, not both")
    if (settings or arguments is not None) and len(ids) > 1:
        raise click.UsageError("edit one call at a time")
    run_async(
        answer, journal, ids, Allow(None if arguments is None else whole_arguments(arguments)), settings
    )


@click.command(epilog=examples('creche deny T-1042 --reason "Already refunded by phone."'))
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@click.option("--reason", default="", metavar="TEXT", help="The model reads this.")
@journal_option
def deny(ids: tuple[str, ...], reason: str, journal: str | None) -> None:
    """Refuse waiting tool calls.

    ID is an approval's, as `creche ls` shows it, or that of a session with just one. An answer is final.
    """
    from ... import Deny
    from .._decisions import answer

    run_async(answer, journal, ids, Deny(reason))

"""`creche run`."""

import sys
from typing import Any

import click

from ._options import agent_options, examples, json_option, log_option, run_async


@click.command(
    epilog=examples(
        'creche run --model local "Name three rivers."',
        'creche run agent.toml "What is the total?" --attach invoice.pdf',
        'creche run agent.toml "Refund order 17." --session chat',
        'creche run agent.toml "And order 18." --session chat',
    )
)
@click.argument("words", nargs=-1, metavar="[AGENT] PROMPT")
@click.option("--attach", multiple=True, metavar="FILE", help="An image, a PDF or a text file. Repeatable.")
@click.option("--session", metavar="ID", help="Keep this conversation, or continue it.")
@click.option("--journal", metavar="PATH", help="Default: creche.journal, or the only one in this folder.")
@json_option
@agent_options
@log_option
def run(
    words: tuple[str, ...],
    attach: tuple[str, ...],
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
    from .._converse import converse, message_of, split_words, without_input
    from .._process import prepare_process
    from .._setup import load_setup
    from .._stdin import text_of

    agent, prompt = split_words(words, has_model=bool(flags["model"]), has_session=bool(session))
    again = without_input(sys.argv[1:], prompt)
    prepare_process(log_json=log_json)
    setup = load_setup(agent, **flags)
    setup.check_models()
    if attach and prompt is None:
        raise click.UsageError("--attach goes with a prompt; say what the agent should do with the file")
    message = None if prompt is None else message_of(text_of(prompt, "prompt"), attach)
    return run_async(converse, setup, message, session, journal, in_json, again)

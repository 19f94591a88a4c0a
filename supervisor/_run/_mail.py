"""A tool with which a model writes to other sessions, and wakes them."""

from collections.abc import Iterable

from msgspec import Struct

from ...agents import ConfigError, Message, Tool, ToolError
from ...agents._agent import failure
from .._policy import checked_id, matches
from .._record import OpenCall
from .._record import entries as e
from .._sessions import check_mailbox, read_record
from ._context import RunContext


class Mailer(Struct, frozen=True):
    """The function of a `mail_tool`. A supervisor sees it and posts the mail itself."""

    patterns: tuple[str, ...]

    async def __call__(self, to: str, text: str) -> str:
        raise ToolError("mail can be sent only under a supervisor; use supervisor.run")


def mail_tool(to: str | Iterable[str], *, name: str = "send_mail", description: str | None = None) -> Tool:
    """A tool that sends waking mail, once for each call, to a session whose id matches one of `to`.

    The patterns are those of a shell, such as `order-*`. `Limits.max_hops` stops sessions that keep
    waking each other.
    """
    patterns = (to,) if isinstance(to, str) else tuple(to) if isinstance(to, Iterable) else ()  # pyright: ignore[reportUnnecessaryIsInstance]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ConfigError(f"mail_tool takes sessions' ids or patterns, such as 'order-*', not {to!r}")
    recipient = {"type": "string", "description": f"The session's id. It must match: {', '.join(patterns)}"}
    about = "Send a message to another session, and wake it. Any reply comes later, as a message."
    return Tool(
        name,
        about if description is None else description,
        Mailer(patterns),
        {"properties": {"to": recipient, "text": {"type": "string"}}, "required": ["to", "text"]},
        idempotent=True,  # The call's key is the mail's key.
    )


async def send_mail(run: RunContext, call: OpenCall, mailer: Mailer, to: str, text: str) -> Message:
    """Post the mail, and return the call's result. A subagent writes in the name of its root."""
    root = run.root
    hops = root.record.run.hops + 1
    most = run.config.limits.max_hops
    message = Message("user", f"Mail from session {root.id}:\n{text}")
    mail = e.Mailed(message, wake=True, key=run.record.key_of(call), sender=root.id, hops=hops)
    try:
        if not matches(to, mailer.patterns):
            raise ToolError(f"mail may go only to: {', '.join(mailer.patterns)}")
        if most is not None and hops > most:
            raise ToolError(f"sessions have woken each other {most} times in a row (max_hops); send no more")
        check_mailbox(await read_record(run.services.journal, checked_id(to)), mail)
        await run.services.journal.post(to, mail)
    except (ToolError, ConfigError) as error:
        return failure(call.call, error)
    return call.call.result(f"Sent to {to}.")

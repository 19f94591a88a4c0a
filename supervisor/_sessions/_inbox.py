"""Mail and signals for a session's inbox, checked and reviewed before anything is recorded."""

import contextlib
from collections.abc import Sequence
from typing import Any, Literal, get_args

from msgspec.structs import replace

from ...agents import ConfigError, Message
from ...agents._base import check_type, clean, dumps, loads, too_deep
from .._errors import SessionBusy
from .._journal import Journal
from .._policy import BLOCKED_TEXT, Review, ReviewHook, judge, screen
from .._record import Record, is_busy
from .._record import entries as e
from .._time import wall_time

MAX_UNREAD = 10_000
"""Messages that a session has not read, or signals that it has not waited for."""
MAX_SIGNAL_BYTES = 1_000_000
MAX_LABEL = 500

IfBusy = Literal["join", "interrupt", "refuse"]


async def post_mail(
    journal: Journal,
    record: Record,
    message: Message,
    wake: bool,
    key: str | None,
    review: Sequence[ReviewHook],
    deps: Any,
    *,
    by_run: str = "",
    if_busy: IfBusy = "join",
) -> None:
    """Check mail, put it before any `review` hooks, and record it as they left it."""
    check_mail(message, wake, key, if_busy)
    check_mailbox(record, e.Mailed(message, wake))
    (mail,) = (await screen(review, (message,), record.id, record.metadata, deps, by_run=by_run)).as_mail()
    mail = replace(mail, wake=wake, key=key)
    if if_busy == "refuse":
        await _post_unless_busy(journal, record.id, mail)
    elif if_busy == "interrupt" and is_busy(record):
        if not await _has_had(journal, record.id, mail):  # Or it would cancel its own answer.
            await journal.post_many([(record.id, e.Cancel()), (record.id, mail)])
    else:
        await journal.post(record.id, mail)


def check_mail(message: Message, wake: bool, key: str | None, if_busy: IfBusy) -> None:
    if message.role == "tool":
        raise ConfigError("mail is from the user, the system or the assistant; a tool's result is not mail")
    if if_busy not in get_args(IfBusy):
        raise ConfigError(f"if_busy is 'join', 'interrupt' or 'refuse', not {if_busy!r}")
    check_label("key", key)
    check_type("wake", wake, bool)


async def _post_unless_busy(journal: Journal, id: str, mail: e.Mailed) -> None:
    """It holds the claim meanwhile, so that of two who come at once only one gets in."""
    try:
        claim = await journal.claim(id)
        try:
            if is_busy(claim.record):
                raise SessionBusy
            await journal.post(id, mail)
        finally:
            await claim.release()
    except SessionBusy:
        if not await _has_had(journal, id, mail):
            raise SessionBusy(f"session {id!r} has a run under way; wait for it, or interrupt it") from None


async def _has_had(journal: Journal, id: str, mail: e.Mailed) -> bool:
    lines = await journal.history(id) if mail.key is not None else None
    return any(isinstance(line.entry, e.Mailed) and line.entry.key == mail.key for line in lines or ())


async def screen_signal(record: Record, signal: e.Signalled, review: Sequence[ReviewHook]) -> e.Signalled:
    """The signal as the `review` hooks leave it. Its value is to be a tool's result."""
    if not review:
        return signal
    about = Review(kind="tool_result", text=signal.text, session_id=record.id, metadata=record.metadata)
    verdict, text = await judge(review, about)
    text = BLOCKED_TEXT if verdict.word == "deny" else text
    return replace(signal if text == signal.text else _rewritten(signal, text), verdict=verdict)


def _rewritten(signal: e.Signalled, text: str) -> e.Signalled:
    """A value that the hooks saw as JSON stays a value, if they have left it JSON."""
    if not isinstance(signal.value, str):
        with contextlib.suppress(ValueError):
            return replace(signal, value=loads(text))
    return replace(signal, value=text)


def signal_of(name: str, value: Any, key: str | None, by: str | None) -> e.Signalled:
    if not name:
        raise ConfigError("a signal needs the name of the Wait that it ends")
    for what, label in (("a signal's name", name), ("key", key), ("by", by)):
        check_label(what, label)
    try:
        data = dumps(value)
        value = loads(data)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"a signal's value must be JSON: {error}") from None
    if len(data) > MAX_SIGNAL_BYTES or too_deep([value]):
        raise ConfigError(
            f"a signal's value may be {MAX_SIGNAL_BYTES:,} bytes of JSON, nested 100 deep; "
            "store the data elsewhere, and send its key"
        )
    return e.Signalled(name, value, by, key, at=wall_time())


def check_label(name: str, label: object) -> None:
    """A short text that is stored or looked up, if it is given."""
    if label is None:
        return
    if not isinstance(label, str) or len(label) > MAX_LABEL or "\0" in label or clean(label) != label:
        raise ConfigError(f"{name} must be text of at most {MAX_LABEL} characters, not {repr(label)[:80]}")


def check_mailbox(record: Record, entry: e.Mailed | e.Signalled) -> None:
    """Raises `ConfigError` if the session has no room for an entry, or could never be woken by it."""
    if isinstance(entry, e.Signalled):
        if len(record.signals) >= MAX_UNREAD:
            raise ConfigError(f"session {record.id!r} has {MAX_UNREAD:,} signals that no Wait has taken")
    elif len(record.mail) >= MAX_UNREAD:
        raise ConfigError(
            f"session {record.id!r} has {MAX_UNREAD:,} unread messages; run it before sending more"
        )
    elif entry.wake and record.is_subagent:
        raise ConfigError(
            f"session {record.id!r} is a subagent's, and cannot be woken; write to {record.parent!r}"
        )

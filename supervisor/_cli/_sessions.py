"""`creche ls`, `show` and `top`: reading a journal, with no agent. They never create one."""

import shutil
import sys
import textwrap
import time
from collections.abc import AsyncIterator, Iterator, Sequence

import attrs
import trio

from ...agents import ConfigError, Message, ToolCall
from ...agents._base import Object, clean, plain
from .. import Approval
from .._journal import Journal, Summary, open_journal
from .._journal._durable import DurableJournal
from .._journal._interface import listed_as
from .._record import Record, approvals_of, result_of, split_approval_id
from ._journals import find_journal, journal_flag, read_status
from ._progress import Snapshot, answer_of, fields_of
from ._terminal import as_json, command, is_terminal, one_line, out, plural, say, without_password
from ._view import can_draw, open_view, progress_line

_SCREENFUL = 40


async def list_sessions(given: str | None, statuses: Sequence[str], limit: int | None, in_json: bool) -> None:
    location, shown = find_journal(given), 0
    most = limit or (_SCREENFUL if is_terminal(sys.stdout) and not in_json else sys.maxsize)
    async with open_journal(location, create=False) as journal:
        counts, width = await _counts(journal), 2
        async for page in _pages(journal, statuses, most):
            records = await journal.read_many([summary.id for summary in page])
            width = max(width, *(len(one_line(summary.id, 500)[:24]) for summary in page))
            if not (shown or in_json):
                out(f"{'ID':{width}}  STATUS     UPDATED       DETAIL")
            for summary, record in zip(page, records, strict=True):
                if record and in_json:
                    out(as_json(_fields(record) | {"updated": summary.updated}))
                elif record:
                    _list(summary, record, width)
            shown += len(page)
    if not in_json:
        say(", ".join(f"{count:,} {status}" for status, count in sorted(counts.items())) or "No sessions.")
        if shown == most and (hidden := sum(counts.get(status, 0) for status in statuses) - shown) > 0:
            say(f"{hidden:,} more are not shown; raise --limit, or choose a --status.")


async def show_session(given: str | None, id: str, in_json: bool) -> None:
    async with open_journal(location := find_journal(given), create=False) as journal:
        record = await read_session(journal, id)
    fields = _fields(record)
    messages = [*record.conversation, *(call.result for call in record.calls.values() if call.result)]
    if in_json:
        conversation = [_shown(each) for each in messages]
        return out(as_json(fields | {"conversation": conversation, "mail": plain(record.mail)}, indent=2))
    for message in messages:
        out("\n".join(_transcript(message)))
    for message in record.mail:
        out(_labelled("unread", message.content))
    run, reason = record.run, f" ({fields['reason']})" * bool(fields["reason"])
    facts = {
        "id": record.id,
        "status": f"{fields['status']}{reason}",
        "error": fields["error"],
        "model": run.model,
        "last run": f"{plural(run.iterations, 'step')}, {run.usage.total_tokens:,} tokens",
        "metadata": as_json(record.metadata) if record.metadata else "",
        "parent": fields["parent"],
        "subagents": " ".join(record.children),
    }
    out("\n" + "\n".join(_labelled(name, value) for name, value in facts.items() if value))
    for approval in approvals_of(record):
        out(
            _labelled(
                "waits for",
                f"{asking(approval)}\n{command(['approve', approval.id, *journal_flag(location)])}",
            )
        )
    return None


async def top(given: str | None, once: bool, in_json: bool) -> None:
    async with open_journal(location := find_journal(given), create=False) as journal:

        async def look() -> Snapshot:
            return read_status(location) or Snapshot(
                title=without_password(location),
                counts=await _counts(journal),
                notice="No batch reports here now, so these are the journal's own counts.",
            )

        if once or in_json or not (can_draw() and is_terminal(sys.stdout)):
            return out(as_json(plain(await look())) if in_json else progress_line(await look()))
        with open_view() as draw:
            while True:
                draw(await look())
                await trio.sleep(1)


async def read_session(journal: Journal, id: str) -> Record:
    """The session that `id` names, itself or as one of its approvals. Raises `ConfigError`."""
    session_id, position = split_approval_id(id)
    for each in (id, session_id) if position >= 0 else (id,):
        if clean(each) == each and (record := await journal.read(each)):
            return record
    raise ConfigError(f"there is no session {id!r} in this journal; `creche ls` lists them")


def call_text(call: ToolCall) -> str:
    return f"{one_line(call.name)} {as_json(call.unparsed or plain(call.arguments))}"


def asking(approval: Approval) -> str:
    return call_text(approval.call) + f" ({one_line(approval.reason, 1000)})" * bool(approval.reason)


async def _counts(journal: Journal) -> dict[str, int]:
    assert isinstance(journal, DurableJournal)
    return await journal.counts()


async def _pages(journal: Journal, statuses: Sequence[str], most: int) -> AsyncIterator[Sequence[Summary]]:
    for status in statuses:
        after = ""
        while most and (page := await journal.sessions(status, after, min(most, 400))):
            after, most = page[-1].id, most - len(page)
            yield page


def _fields(record: Record) -> Object:
    status, reason = ("running", None) if record.busy else listed_as(record)
    parent = record.opened and record.opened.parent
    more = {"status": status, "reason": reason, "metadata": record.metadata, "parent": parent}
    return plain(fields_of(result_of(record)) | more)


def _list(summary: Summary, record: Record, width: int) -> None:
    """One line, and one more for each call that waits, which is never cut short."""
    result, approvals = result_of(record), approvals_of(record)
    if summary.status == "waiting":
        others = "for its subagent" if result.approvals else "answered; it goes on when it is next run"
        detail = "for approval" if approvals else others
    elif summary.status == "completed":
        detail = answer_of(result)
    else:
        detail = ": ".join(str(part) for part in (summary.reason, summary.reason and result.error) if part)
    updated = time.strftime("%b %d %H:%M", time.localtime(summary.updated))
    start = f"{one_line(summary.id, 500):{width}}  {summary.status:9}  {updated}  "
    room = shutil.get_terminal_size().columns - len(start) if is_terminal(sys.stdout) else 200
    out((start + one_line(detail, max(room, 20))).rstrip())
    for approval in approvals:
        out(f"  {one_line(approval.id, 600)}  {asking(approval)}")


def _transcript(message: Message) -> Iterator[str]:
    if message.thinking:
        yield _labelled("thinking", message.thinking)
    if message.content or not message.tool_calls:
        label = message.role if message.role != "tool" else "error" if message.is_error else "result"
        yield _labelled(label, message.content)
    for file in message.attachments:
        size = "a link" if file.url else f"{len(file.data):,} bytes"
        yield _labelled("attached", f"{file.name or 'a file'} ({file.media_type}, {size})")
    for call in message.tool_calls:
        yield _labelled("call", call_text(call))


def _shown(message: Message) -> dict[str, object]:
    """A message as JSON, without the vendor's state or the bytes of its files."""
    fields = plain(attrs.evolve(message, state=None, attachments=()))
    del fields["state"]
    fields["attachments"] = [
        {"name": file.name, "media_type": file.media_type, "bytes": len(file.data), "url": file.url}
        for file in message.attachments
    ]
    return fields


def _labelled(label: str, text: str) -> str:
    """Later lines are indented, so that no text can pass for a label."""
    return f"{label:11}{textwrap.indent(text, ' ' * 11).removeprefix(' ' * 11)}"

"""A session's history as people and programs read it, at once or as it grows."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import attrs
import trio
from msgspec.structs import astuple, replace

from ...agents import Message, ToolCall, Usage
from ...agents._base import plain
from .._errors import UnknownSession
from .._journal import Journal, Line
from .._record import Finished, Record, Suspended, approval_id
from .._record import entries as e
from ._reading import read_known, read_record
from ._watcher import Watcher

_OWN_FIELDS = {
    "message",
    "messages",
    "history",
    "result",
    "held",
    "call",
    "usage",
    "cost",
    "model",
    "by",
    "at",
}


@attrs.frozen(kw_only=True)
class Entry:
    """One thing that happened in a session. docs/journal-format.md lists the kinds, and more may come."""

    session_id: str
    number: int | None
    """Its position in the record, from 0. `None` for mail, a signal or an answer that is not yet read."""
    at: float | None
    """Seconds since 1970. `None` for an entry from a journal of format 1."""
    kind: str
    messages: tuple[Message, ...] = ()
    """The input, the mail, the reply or the result that it brought."""
    call: ToolCall | None = None
    """The call that a person was asked about."""
    model: str | None = None
    usage: Usage | None = None
    cost: float | None = None
    by: str | None = None
    """Who decided, signalled or cancelled."""
    details: Mapping[str, Any] = attrs.field(factory=dict[str, Any], hash=False)
    """Its other fields, as JSON."""


async def entries_of(journal: Journal, session_id: str, lines: Sequence[Line]) -> list[Entry]:
    """Some of a session's history, in which each `asked` has its approval's id too."""
    entries = [entry_of(session_id, line) for line in lines]
    asked = [entry for entry in entries if entry.kind == "asked"]
    opened = next((line.entry for line in lines if isinstance(line.entry, e.Opened)), None)
    if asked and opened is None:
        opened = (await read_record(journal, session_id)).opened
    for entry in asked:
        details = cast("dict[str, Any]", entry.details)
        details["approval"] = approval_id(Record(session_id, opened), details["position"])
    return entries


def entry_of(session_id: str, line: Line) -> Entry:
    fields = dict(zip(line.entry.__struct_encode_fields__, astuple(line.entry), strict=True))
    single = fields.get("message") or fields.get("result")
    return Entry(
        session_id=session_id,
        number=line.number,
        at=fields.get("at") or line.at,  # Its own is the one that `since` and `decide` give.
        kind=str(line.entry.__struct_config__.tag),
        messages=(single,) if single else (*fields.get("history", ()), *fields.get("messages", ())),
        call=fields.get("call"),
        model=fields.get("model"),
        usage=fields.get("usage"),
        cost=fields.get("cost"),
        by=fields.get("by"),
        details=plain({name: value for name, value in fields.items() if name not in _OWN_FIELDS}),
    )


class Watch:
    """From `Sessions.watch`. It holds nothing between two entries, so it can be dropped at any time.

    It can also be the subject of `async with`, as `Session.stream` is.
    """

    def __init__(self, journal: Journal, id: str, after: int, *, follow: bool, accepted_only: bool) -> None:
        self._journal = journal
        self._id = id
        self._after = after
        self._follow = follow
        self._accepted_only = accepted_only
        self._fetched = collections.deque[Entry]()
        self._may_be_over = True
        self._hides_text: bool | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Entry:
        await trio.lowlevel.checkpoint()
        if not self._fetched:
            await self._wait_for_entries()
        return self._fetched.popleft()

    async def _wait_for_entries(self) -> None:
        with Watcher(self._journal, self._id, entries=True) as watcher:
            while True:
                # In this order, so that the entries of a run that ends in between are not missed.
                is_over = self._may_be_over and not self._follow and await self._is_over()
                await self._fetch()
                if self._fetched:
                    return
                if is_over:
                    raise StopAsyncIteration
                await watcher.wait()

    async def _fetch(self) -> None:
        lines = await self._journal.history(self._id, self._after)
        if lines is None:
            raise UnknownSession(self._id)
        recorded = [line for line in lines if line.number is not None]
        self._fetched += await entries_of(self._journal, self._id, await self._as_shown(recorded))
        for line in recorded[-1:]:
            self._after = line.number or 0
            self._may_be_over = not isinstance(line.entry, (e.Replied, e.Started, e.Began, e.Resumed))

    async def _as_shown(self, lines: Sequence[Line]) -> Sequence[Line]:
        """Once any run of the session is `accepted_only`, the model's text comes only with its acceptance."""
        if self._hides_text is None:
            record = await read_record(self._journal, self._id)
            self._hides_text = any(spec and spec.accepted_only for spec in (record.first_spec, record.spec))
        specs = (getattr(line.entry, "spec", None) for line in lines)
        self._hides_text |= any(spec and spec.accepted_only for spec in specs)
        if not (self._hides_text and self._accepted_only):
            return lines
        return [line._replace(entry=await self._without_text(line.entry)) for line in lines]

    async def _without_text(self, entry: e.Entry) -> e.Entry:
        match entry:
            case e.Replied(message):
                return replace(entry, message=Message("assistant", "", tool_calls=message.tool_calls))
            case e.Answered(message=message, is_answer=True):
                return replace(entry, message=attrs.evolve(message, content="", attachments=()))
            case e.Asked(held=e.Held("answer")):
                return replace(entry, call=attrs.evolve(entry.call, arguments={}))
            case e.Compacted():
                return replace(entry, summary="")
            case e.Reviewed("answer", index, e.Verdict("allow"), None):
                record = await read_record(self._journal, self._id)
                return replace(entry, text=record.conversation[index].content)
            case e.Reviewed("answer", _, e.Verdict("revise")):
                return replace(entry, text=None)
            case _:
                return entry

    async def _is_over(self) -> bool:
        snapshot = await read_known(self._journal, self._id)
        return isinstance(snapshot.state, (Finished, Suspended)) and not snapshot.is_under_way

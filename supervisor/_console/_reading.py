"""The endpoints that change nothing. Their docstrings are the API's description."""

import re
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any
from urllib.parse import quote

import attrs
from starlette.responses import Response

from ...agents._base import dumps
from .. import Approval, Entry, Result, SessionInfo, Sessions, UnknownSession
from . import _shapes as s
from ._endpoints import Call, Endpoints
from ._events import EventStream, frame
from ._metrics import MEDIA_TYPE, metrics_text
from ._refusals import Refusal

MAX_SEARCHED = 1000
MAX_TRANSCRIPT_BYTES = 2_000_000

_SEARCHED_AT_ONCE = 100
_EXCERPT = 6

api = Endpoints()


@api.get("/api/me")
async def who_am_i(call: Call) -> s.Me:
    """Who the request comes from, and whether they may act."""
    return s.Me(name=call.user.name, read_only=call.user.read_only)


@api.get("/api/fleet")
async def get_fleet(call: Call, query: s.Lately) -> s.Figures:
    """Counts by status, what has ended lately, and what this process's supervisor is doing."""
    return await call.fleet.figures(query.span)


@api.get("/api/failures")
async def list_failures(call: Call) -> list[s.Cause]:
    """The failed and the limited sessions by cause, the commonest first."""
    return await call.fleet.causes.get()


@api.get("/api/approvals")
async def list_approvals(call: Call, query: s.Oldest) -> list[Approval]:
    """The calls and texts that wait for a person, oldest first."""
    return await call.fleet.sessions.approvals(limit=query.limit)


@api.get("/api/inbox")
async def get_inbox(call: Call) -> s.Inbox:
    """The hundred oldest approvals, and the hundred oldest questions."""
    return await call.fleet.inbox.get()


@api.get("/metrics", "text/plain")
async def get_metrics(call: Call) -> Response:
    """Prometheus text."""
    text = metrics_text(await call.fleet.counts.get(), await call.fleet.statistics())
    return Response(text, media_type=MEDIA_TYPE)


@api.get("/api/sessions")
async def list_sessions(call: Call, query: s.Search) -> s.Page:
    """A page of sessions, in the order of their ids or else newest first.

    A search for `text` reads at most 1,000 sessions for one page, which may thus be short or empty.
    """
    if query.text:
        return await _search(call.fleet.sessions, query, query.text.casefold())
    infos = await call.fleet.sessions.list(**_filters_of(query), limit=query.limit + 1, after=query.after)
    page = infos[: query.limit]
    return s.Page(sessions=page, next=page[-1].id if len(infos) > len(page) else None, searched=len(page))


def _filters_of(query: s.Search) -> dict[str, Any]:
    names = ("status", "agent", "group", "reason", "parent", "prefix", "newest_first")
    return {name: getattr(query, name) for name in names}


async def _search(sessions: Sessions, query: s.Search, wanted: str) -> s.Page:
    found: list[SessionInfo] = []
    searched, after = 0, query.after
    while infos := await sessions.list(**_filters_of(query), limit=_SEARCHED_AT_ONCE, after=after):
        for info, result in zip(infos, await sessions.results(info.id for info in infos), strict=True):
            if len(found) == query.limit or searched == MAX_SEARCHED:
                return s.Page(sessions=found, next=after, searched=searched)
            searched, after = searched + 1, info.id
            if any(wanted in text.casefold() for text in _texts_of(info, result)):
                found.append(info)
    return s.Page(sessions=found, next=None, searched=searched)


def _texts_of(info: SessionInfo, result: Result | None) -> Iterator[str]:
    yield from (info.id, info.error or "", dumps(info.metadata).decode())
    for message in result.conversation if result else ():
        yield message.content
        yield from (f"{each.name} {dumps(each.arguments).decode()}" for each in message.tool_calls)


@api.get("/api/sessions/{id}")
async def get_session(call: Call, id: str) -> s.Session:
    """How a session stands, and its `output` once it has completed."""
    return await session_of(call.fleet.sessions, id)


@api.get("/api/sessions/{id}/record")
async def get_record(call: Call, id: str, query: s.From) -> s.Transcript:
    """A session's entries, from the one that follows `after`. A page ends once it has passed 2 MB."""
    info = await info_of(call.fleet.sessions, id)
    entries = await call.fleet.sessions.record(id, after=query.after)
    page: list[s.Event] = []
    size = 0
    for entry in entries:
        if size > MAX_TRANSCRIPT_BYTES:
            break
        page.append(s.Event.of(entry))
        size += len(dumps(page[-1]))
    return s.Transcript(session=info, entries=page, more=len(page) < len(entries))


@api.get("/api/sessions/{id}/events", "text/event-stream")
async def stream_events(call: Call, id: str, query: s.Following) -> Response:
    """A session's entries as server-sent events, each named by its kind and with its number as its id.

    `Last-Event-ID` or `after` resumes the stream. When the run has ended, the event `end` gives the session.
    """
    sessions = call.fleet.sessions
    last = call.request.headers.get("last-event-id")
    if last and not re.fullmatch("[0-9]{1,9}", last):
        raise Refusal(400, "invalid", "Last-Event-ID must be the id of an event, which is a whole number")
    await info_of(sessions, id)

    async def frames() -> AsyncGenerator[bytes]:
        async for entry in sessions.watch(id, int(last) if last else query.after, follow=query.follow):
            yield frame(entry.kind, s.Event.of(entry), entry.number)
        yield frame("end", await session_of(sessions, id))

    return EventStream(frames(), call.streams)


@api.get("/api/sessions/{id}/excerpt")
async def get_excerpt(call: Call, id: str) -> s.Excerpt:
    """Enough of a session's conversation to answer it by."""
    info = await info_of(call.fleet.sessions, id)
    (result,) = await call.fleet.sessions.results([id])
    messages = [each for each in result.conversation if each.role != "system"] if result else []
    shown = messages[:1] + messages[1:][-_EXCERPT:]
    return s.Excerpt(
        agent=info.agent,
        metadata=info.metadata,
        messages=[s.Said.of(each) for each in shown],
        omitted=len(messages) - len(shown),
    )


@api.get("/api/sessions/{id}/answers")
async def list_answers(call: Call, id: str) -> list[s.Answer]:
    """Who answered a session's approvals and sent its signals, and when."""
    return answers_in(await call.fleet.sessions.record(id))


@api.get("/api/sessions/{id}/attachments/{digest}", "application/octet-stream")
async def download_attachment(call: Call, id: str, digest: str, query: s.From) -> Response:
    """An attachment's bytes, always as a download. With `after`, only later entries are looked at."""
    for entry in await call.fleet.sessions.record(id, after=query.after):
        for file in (file for message in entry.messages for file in message.attachments):
            if file.digest == digest and not file.url:
                name = quote((file.name or "attachment")[-200:], safe="")
                headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
                return Response(file.data, headers=headers, media_type="application/octet-stream")
    raise Refusal(404, "unknown_attachment", f"session {id!r} has no attachment with that digest")


async def info_of(sessions: Sessions, id: str) -> SessionInfo:
    if (info := await sessions.get(id)) is None:
        raise UnknownSession(id)
    return info


async def session_of(sessions: Sessions, id: str) -> s.Session:
    info = await info_of(sessions, id)
    (result,) = await sessions.results([id]) if info.status == "completed" else (None,)
    return s.Session(**attrs.asdict(info, recurse=False), output=result.output if result else None)


def answers_in(entries: Sequence[Entry]) -> list[s.Answer]:
    approvals = {
        each.details["position"]: each.details["approval"] for each in entries if each.kind == "asked"
    }
    answers: list[s.Answer] = []
    for entry in entries:
        if entry.kind == "decided" and entry.details["by_person"]:
            answers.append(decision_in(entry, approvals[entry.details["position"]]))
        elif entry.kind == "signalled":
            answers.append(signal_in(entry))
    return answers


def decision_in(entry: Entry, approval_id: str) -> s.Answer:
    details = entry.details
    outcome = "allowed" if details["allowed"] else "denied"
    return s.Answer(
        name=approval_id,
        outcome="expired" if details["expired"] else outcome,
        by=entry.by,
        at=entry.at,
        reason=details["reason"],
        arguments=details["arguments"],
    )


def signal_in(entry: Entry) -> s.Answer:
    details = entry.details
    return s.Answer(
        name=details["name"], outcome="signalled", by=entry.by, at=entry.at, value=details["value"]
    )

"""The JSON that the API takes and gives, besides the supervisor's own values. OpenAPI is made from these."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import attrs
from msgspec import Meta, Struct

from ...agents import Attachment, Message, ToolCall, Usage
from .. import Approval, Entry, SessionInfo, Statistics, WaitInfo

MAX_PAGE = 1000

PageSize = Annotated[int, Meta(ge=1, le=MAX_PAGE)]
EntryNumber = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Span = Literal["5m", "1h", "24h", "7d"]
Outcome = Literal["allowed", "denied", "expired", "signalled"]


class _Given(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a client sends. A misspelt field is an error."""


# Queries.


class Search(_Given, frozen=True, kw_only=True):
    status: str | None = None
    agent: str | None = None
    group: str | None = None
    reason: str | None = None
    parent: str | None = None
    prefix: Annotated[str | None, Meta(description="The start of the id.")] = None
    text: Annotated[str | None, Meta(description="Words in a session, in any case.")] = None
    newest_first: bool = False
    limit: PageSize = 100
    after: Annotated[str | None, Meta(description="The last page's `next`.")] = None


class Oldest(_Given, frozen=True):
    limit: PageSize = MAX_PAGE


class From(_Given, frozen=True):
    after: EntryNumber | None = None


class Following(From, frozen=True):
    follow: Annotated[bool, Meta(description="Whether to go on after the run has ended.")] = False


class Lately(_Given, frozen=True):
    span: Span = "1h"


# Bodies.


class Turn(_Given, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: str


class Submission(_Given, frozen=True, kw_only=True):
    """A job. The same id and input again changes nothing."""

    agent: str
    input: str | list[Turn]
    id: str | int | None = None
    delay: float = 0
    metadata: dict[str, Any] | None = None
    group: str | None = None
    priority: float | None = None
    notify: str | None = None
    tools: list[str] | None = None
    model: str | None = None
    instructions: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    tool_choice: str | None = None
    reasoning: Literal["none", "low", "medium", "high"] | None = None
    max_iterations: int | None = None


class Mail(_Given, frozen=True):
    text: Annotated[str, Meta(min_length=1)]
    wake: bool = False
    key: Annotated[str | None, Meta(description="Two with one key are one.")] = None


class Signed(_Given, frozen=True, kw_only=True):
    by: Annotated[str | None, Meta(description="Who does it. A signed-in user's own name wins.")] = None


class Signal(Signed, frozen=True, kw_only=True):
    value: Any = None
    key: Annotated[str | None, Meta(description="Two with one key are one.")] = None


class Reply(Signed, frozen=True, kw_only=True):
    """An answer to a question."""

    value: Any
    since: Annotated[float, Meta(description="The question's own, which tells it from a later one.")]


class Decision(Signed, frozen=True, kw_only=True):
    allow: bool
    arguments: Annotated[dict[str, Any] | None, Meta(description="In place of all those shown.")] = None
    reason: Annotated[str, Meta(description="What the model is told of a denial.")] = ""


# Replies.


class Done(Struct, frozen=True):
    ok: bool = True


class Me(Struct, frozen=True, kw_only=True):
    name: str | None
    read_only: bool


class Answer(Struct, frozen=True, kw_only=True):
    """What became of an approval or a question."""

    name: Annotated[str, Meta(description="The approval's id, or the signal's name.")]
    outcome: Outcome
    by: str | None
    at: float | None
    reason: str = ""
    arguments: dict[str, Any] | None = None
    value: Any = None


class Problem(Struct, frozen=True, kw_only=True, omit_defaults=True):
    error: str
    message: str
    answer: Annotated[Answer | None, Meta(description="With `already_answered`, the one that stands.")] = None


@attrs.frozen(kw_only=True)
class Session(SessionInfo):
    """How a session stands, and its answer if it has completed. Times are seconds since 1970."""

    output: Any = None


class Page(Struct, frozen=True, kw_only=True):
    sessions: list[SessionInfo]
    next: Annotated[str | None, Meta(description="The `after` of the next page, if there may be one.")]
    searched: Annotated[int, Meta(description="How many sessions were looked at.")]


class File(Struct, frozen=True, kw_only=True):
    """An attachment without its bytes, which its `digest` fetches."""

    name: str | None
    media_type: str
    size: int
    digest: str | None
    url: str | None

    @classmethod
    def of(cls, file: Attachment) -> Self:
        digest = None if file.url else file.digest
        return cls(
            name=file.name, media_type=file.media_type, size=len(file.data), digest=digest, url=file.url
        )


class Said(Struct, frozen=True, kw_only=True):
    """A message."""

    role: str
    content: str
    thinking: str
    tool_calls: tuple[ToolCall, ...]
    tool_call_id: str | None
    is_error: bool
    attachments: list[File]

    @classmethod
    def of(cls, message: Message) -> Self:
        return cls(
            role=message.role,
            content=message.content,
            thinking=message.thinking,
            tool_calls=message.tool_calls,
            tool_call_id=message.tool_call_id,
            is_error=message.is_error,
            attachments=[File.of(file) for file in message.attachments],
        )


class Event(Struct, frozen=True, kw_only=True):
    """An entry of a session's record. `number` is null for a post that no runner has taken yet."""

    number: int | None
    at: float | None
    kind: str
    messages: list[Said]
    call: ToolCall | None
    model: str | None
    usage: Usage | None
    cost: float | None
    by: str | None
    details: Mapping[str, Any]

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls(
            number=entry.number,
            at=entry.at,
            kind=entry.kind,
            messages=[Said.of(message) for message in entry.messages],
            call=entry.call,
            model=entry.model,
            usage=entry.usage,
            cost=entry.cost,
            by=entry.by,
            details=entry.details,
        )


class Transcript(Struct, frozen=True, kw_only=True):
    session: SessionInfo
    entries: list[Event]
    more: Annotated[bool, Meta(description="Whether later entries did not fit in this page.")]


class Excerpt(Struct, frozen=True, kw_only=True):
    """A conversation's first message and its last few."""

    agent: str
    metadata: Mapping[str, Any]
    messages: list[Said]
    omitted: Annotated[int, Meta(description="How many follow the first, and are left out.")]


class Inbox(Struct, frozen=True, kw_only=True):
    approvals: list[Approval]
    questions: list[WaitInfo]
    more: Annotated[bool, Meta(description="Whether others wait, besides these oldest.")]


class Period(Struct, kw_only=True):
    """The sessions whose last run ended in it."""

    start: float
    completed: int = 0
    failed: int = 0
    limited: int = 0
    cancelled: int = 0
    cost: float | None = None


class Figures(Struct, frozen=True, kw_only=True):
    counts: dict[str, int]
    every: Annotated[float, Meta(description="The seconds in a period.")]
    periods: list[Period]
    statistics: Annotated[Statistics | None, Meta(description="Those of this process's supervisor.")]


class Wording(Struct, kw_only=True):
    """Errors that differ only in their numbers and ids."""

    error: str
    session_id: str
    count: int = 0


class Cause(Struct, frozen=True, kw_only=True):
    status: str
    reason: str | None
    count: int
    sampled: Annotated[int, Meta(description="How many of the newest were read for `errors`.")]
    errors: list[Wording]

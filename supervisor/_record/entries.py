"""The entries that a session's record is made of.

Their JSON is the journal's format (docs/journal.md), and so is that of the messages in them. Add
fields with defaults; never rename or remove one. A `position` counts a session's tool calls from 0.
"""

import secrets
from typing import Any, Literal

import msgspec

from ...agents import Message, ToolCall, Usage
from ...agents._core import NO_USAGE

Status = Literal["completed", "waiting", "limited", "failed", "cancelled"]


class _Entry(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="kind", tag=str.lower):
    pass


class Placed(_Entry, frozen=True):
    """The workers of a cluster's task queue run the session, with this agent and these run options."""

    queue: str
    agent: str
    options: dict[str, Any] = {}


class Opened(_Entry, frozen=True):
    """The session exists. With `messages`, its first run begins too."""

    agent: str
    token: str
    """Random, so that idempotency keys differ between two sessions that were given one id."""
    metadata: dict[str, Any] = {}
    parent: str | None = None
    messages: tuple[Message, ...] = ()
    placed: Placed | None = None


class Began(_Entry, frozen=True):
    """A new run, with fresh counts."""

    messages: tuple[Message, ...] = ()


class Resumed(_Entry, frozen=True):
    """The last run goes on."""

    worker: str | None = None
    """The cluster's worker that took it up."""


class Mailed(_Entry, frozen=True):
    message: Message


class Read(_Entry, frozen=True):
    """The mail so far joins the conversation."""


class Said(_Entry, frozen=True):
    """The supervisor's own word to the model: a correction or a warning."""

    message: Message


class Replied(_Entry, frozen=True):
    message: Message
    stop_reason: str
    model: str
    usage: Usage = NO_USAGE


class Asked(_Entry, frozen=True):
    """A call waits for a person, who is shown `call`. Any edit of theirs must fit `schema`."""

    position: int
    reason: str
    call: ToolCall
    schema: dict[str, Any]
    rewritten: bool = False


class Decided(_Entry, frozen=True):
    position: int
    allowed: bool
    arguments: dict[str, Any] | None = None
    reason: str = ""
    by_person: bool = False


class Started(_Entry, frozen=True):
    """A call may have taken effect from here on. With `delegated`, it runs a child session."""

    position: int
    delegated: bool = False


class Unstarted(_Entry, frozen=True):
    """The run was stopped between marking a call started and making it."""

    position: int


class Answered(_Entry, frozen=True):
    """A call's result, and what its child session spent."""

    position: int
    message: Message
    usage: Usage = NO_USAGE


class Cancel(_Entry, frozen=True):
    """A request to cancel the run of this number."""

    run: int


class Delegated(msgspec.Struct, frozen=True):
    """An approval of a child session, for which its parent waits too."""

    session_id: str
    position: int
    call: ToolCall
    reason: str


class Ended(_Entry, frozen=True):
    """The run stopped. The times are those since it began or last resumed."""

    status: Status
    reason: str | None = None
    error: str | None = None
    http_status: int | None = None
    output_type: str | None = None
    delegated: tuple[Delegated, ...] = ()
    paused: bool = False
    """Whether a failure left its calls open, since a child session will go on when it does."""
    elapsed: float = 0
    worked: float = 0
    """The part of `elapsed` that counts against `run_timeout`."""


Post = Opened | Mailed | Decided | Cancel
"""What anyone may add to a record. The rest is for its runner alone."""

Entry = (
    Post | Placed | Began | Resumed | Read | Said | Replied | Asked | Started | Unstarted | Answered | Ended
)

COMPLETED = Ended("completed")
WAITING = Ended("waiting", "approval")
CANCELLED = Ended("cancelled", "cancelled")
SUSPENDED = Ended("cancelled", "suspended")
OVER_BUDGET = Ended("limited", "budget")


def opened(agent: str, metadata: dict[str, Any], **fields: Any) -> Opened:
    return Opened(agent, secrets.token_hex(8), metadata, **fields)

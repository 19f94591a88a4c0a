"""What a journal's index says of a session, so that sessions can be found without reading their records."""

from collections.abc import Mapping
from typing import Any

import attrs
from msgspec import Struct

from ...agents import Usage
from . import entries as e
from ._lifecycle import (
    ENDED,
    NEVER,
    Active,
    Descendants,
    Finished,
    Lifecycle,
    Queued,
    WaitInfo,
    Waiting,
    due_at,
    lifecycle,
    listed_as,
    state_after,
    state_of_run,
    waits_of,
)
from ._parts import add_costs, digest_of
from ._record import Record

_LONGEST_ERROR = 500


@attrs.frozen(kw_only=True)
class SessionInfo:
    """How a session stands. Times are seconds since 1970."""

    id: str
    agent: str
    """The name of the agent that has the conversation."""
    status: str
    """A `Result`'s status, or else `idle`, `queued`, `running` or `suspended`."""
    reason: str | None = None
    detail: str | None = None
    """For a session that is not moving, a sentence that says why."""
    error: str | None = None
    """The start of what a failed run's error said."""
    waits: tuple[WaitInfo, ...] = ()
    """What it and its subagents wait for. A job that is queued with a delay has that as a timer."""
    group: str | None = None
    parent: str | None = None
    metadata: Mapping[str, Any] = attrs.field(factory=dict[str, Any], hash=False)
    created: float | None = None
    """`None` for a session from a journal of format 1."""
    updated: float
    usage: Usage = attrs.Factory(Usage)
    cost: float | None = None
    """These two cover all its runs, and its subagents. The cost is `None` if a model had no price."""
    model: str | None = None
    """The one that gave its last reply."""
    fingerprint: str | None = None
    """A hash of the agent that last worked on it: its model, instructions, tools and output type."""
    input_digest: str | None = None
    """A hash of its first input."""

    @property
    def has_ended(self) -> bool:
        """Whether its run is over, as against queued, running, waiting or stopped until it can go on."""
        return self.status in ENDED and self.reason != "budget"


class Listing(Struct, frozen=True, kw_only=True):
    """A session's row in the index. It follows from the record, and is written along with it."""

    status: str
    reason: str | None
    detail: str | None
    """What a run that waits was told, by its provider or by a hook."""
    error: str | None
    agent: str
    fingerprint: str | None
    model: str | None
    group: str | None
    priority: float
    parent: str | None
    """The session that started it: a subagent's caller, or a workflow."""
    is_subagent: bool
    """Whether it runs inside its parent's task. Any other session is the root of its own tree of claims."""
    exclusive: str | None
    """Sessions with one value run one at a time."""
    is_unfinished: bool
    """Whether it has a run that is queued, under way or paused."""
    is_cancelling: bool
    """Whether such a run only has to be ended."""
    root: str | None
    queue: str | None
    """The cluster's task queue whose workers run it."""
    is_adoptable: bool
    """Whether a supervisor that has its agent may take it up unasked."""
    due: float | None
    """When it is next to be taken up. For a subagent's session, and for a claimed one, it is `None`."""
    countdown: int
    """How many more of a workflow's children must stop, if none is urgent, before it is due."""
    asking_since: float | None
    """When the oldest of its own open approvals and questions was put."""
    waits: tuple[WaitInfo, ...]
    metadata: dict[str, Any]
    usage: Usage
    cost: float | None
    input_digest: str | None


def listing_of(
    record: Record,
    *,
    claimed: bool = False,
    ended: e.Ended | None = None,
    descendants: Descendants | None = None,
) -> Listing:
    """The listing of a record, as it will be once `ended` has been added."""
    state = state_after(ended) if ended else lifecycle(record, claimed=claimed)
    has_finished = isinstance(state_after(ended) if ended else state_of_run(record), Finished)
    if isinstance(state, Finished) and record.is_woken:
        state = Queued()
    ended = None if isinstance(state, (Active, Queued)) else ended or record.run.ended
    said = ended.error[:_LONGEST_ERROR] if ended and ended.error else None
    status, reason = listed_as(state, ended)
    waits = waits_of(record, descendants or {}) if isinstance(state, Waiting) else _delay_of(record, state)
    options = record.spec.options if record.spec else {}
    source = record.handed_off or record.spec
    is_adoptable = may_be_adopted(record, has_finished=has_finished)
    due = due_at(record, state, descendants or {}) if is_adoptable else NEVER
    is_unfinished = record.run.number > 0 and not has_finished
    return Listing(
        status=status,
        reason=reason,
        detail=said if isinstance(state, Waiting) else None,
        error=None if isinstance(state, Waiting) else said,
        agent=record.agent,
        fingerprint=(source.fingerprint or None) if source else None,
        model=record.run.model,
        group=str(options["group"]) if "group" in options else None,
        priority=options.get("priority", 0),
        parent=record.parent,
        is_subagent=record.is_subagent,
        exclusive=options.get("exclusive"),
        is_unfinished=is_unfinished,
        is_cancelling=is_unfinished and record.run.cancelling,
        root=record.opened.root if record.opened else None,
        queue=record.queue,
        is_adoptable=is_adoptable,
        due=None if due == NEVER or claimed else due,
        countdown=record.steps.idled.countdown if record.steps and record.steps.idled else 0,
        asking_since=_asking_since(record.id, waits),
        waits=waits,
        metadata=record.metadata,
        usage=record.earlier_usage + record.run.usage,
        cost=add_costs(record.earlier_cost, record.run.cost),
        input_digest=_first_digest(record),
    )


def info_of(id: str, listing: Listing, *, created: float | None, updated: float) -> SessionInfo:
    return SessionInfo(
        id=id,
        agent=listing.agent,
        status=listing.status,
        reason=listing.reason,
        detail=listing.detail,
        error=listing.error,
        waits=listing.waits,
        group=listing.group,
        parent=listing.parent,
        metadata=listing.metadata,
        created=created,
        updated=updated,
        usage=listing.usage,
        cost=listing.cost,
        model=listing.model,
        fingerprint=listing.fingerprint,
        input_digest=listing.input_digest,
    )


def may_be_adopted(record: Record, *, has_finished: bool = False) -> bool:
    """Whether any supervisor that has its agent may claim it.

    A subagent is its parent's to run. Without a run spec, nobody knows what a run was restricted to.
    """
    if record.is_subagent or record.spec is None:
        return False
    return not record.spec.by_hand or record.is_woken or has_finished


def _delay_of(record: Record, state: Lifecycle) -> tuple[WaitInfo, ...]:
    is_new_job = isinstance(state, Queued) and not record.run.stops and not record.is_woken
    if is_new_job and record.run.not_before:
        return (WaitInfo(kind="timer", session_id=record.id, until=record.run.not_before),)
    return ()


def _asking_since(id: str, waits: tuple[WaitInfo, ...]) -> float | None:
    asking = [wait for wait in waits if wait.session_id == id and (wait.kind == "approval" or wait.prompt)]
    return min((wait.since or 0 for wait in asking), default=None)


def _first_digest(record: Record) -> str | None:
    if not record.turns:
        return None
    return record.turns[0].digest or digest_of(record.turns[0].messages)

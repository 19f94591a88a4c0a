"""Whom a run's end is told to: its monitor, and its workflow. Both hear in the commit that records it."""

from ...agents import Message
from .._journal import OutboxMessage
from .._policy import Limits, shorten
from .._record import Record, add_costs, is_reported, shows_as_ended, state_after
from .._record import entries as e
from .._time import wall_time

_LONGEST_NEWS = 100_000


def outbox_for(record: Record, ended: e.Ended, limits: Limits) -> list[OutboxMessage]:
    return _to_monitor(record, ended, limits) + _to_workflow(record, ended)


def _to_monitor(record: Record, ended: e.Ended, limits: Limits) -> list[OutboxMessage]:
    """The mail that an ending sends to the session named by `notify`. A wait or a suspension sends none."""
    monitor = record.spec.options.get("notify") if record.spec else None
    if monitor is None or not shows_as_ended(ended):
        return []
    if ended.status == "completed":
        news = f"completed. Its answer:\n{record.conversation[-1].content}"
    else:
        news = f"ended {ended.status} ({ended.reason}). {ended.error or ''}".strip()
    message = Message("user", shorten(f"Session {record.id} {news}", _LONGEST_NEWS))
    hops = record.run.hops + 1
    wake = limits.max_hops is None or hops <= limits.max_hops
    token = record.opened.token if record.opened else record.id
    key = f"notify:{token}:{record.run.number}:{record.run.stops}"
    return [(monitor, e.Mailed(message, wake, key, sender=record.id, hops=hops))]


def _to_workflow(record: Record, ended: e.Ended) -> list[OutboxMessage]:
    place = record.opened.child_of if record.opened else None
    if place is None or record.parent is None or not is_reported(state_after(ended)):
        return []
    run = record.run
    report = e.ChildStopped(
        place.position,
        place.index or 0,
        run.number,
        ended,
        urgent=place.index is None or ended.status not in ("completed", "waiting"),
        answer=record.conversation[-1].content if ended.status == "completed" else None,
        iterations=run.iterations,
        tool_calls=run.tool_calls,
        model=run.model,
        usage=record.earlier_usage + run.usage,
        cost=add_costs(record.earlier_cost, run.cost),
        unknown=tuple(e.Unknown(it.call, it.key) for it in run.unknown if not (it.result or it.is_inherited)),
        at=wall_time(),
    )
    return [(record.parent, report)]

"""Opening a supervisor: its options, and the order in which its parts start and stop."""

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import trio

from ...agents import Agent, ConfigError, CrecheError
from ...agents._agent import is_batched, is_workflow
from ...agents._base import Hook, check_number, check_type, open_plain_nursery, protected, protected_block
from ...agents.providers._transport import Connections
from .._capacity import Gates, Ledger, QuotaSync
from .._journal import Journal, Location, open_journal, read_registry
from .._log import warn
from .._policy import (
    Budget,
    Defaults,
    Limits,
    PermissionHook,
    RateLimit,
    RetryHook,
    RetryPolicy,
    ReviewHook,
    ShapeHook,
    Summarize,
    check_hook,
    checked_compact,
    checked_limits,
    config_for,
    hooks_of,
)
from .._run import DepsHook, agents_by_name, agents_within, check_models
from .._sessions import Sessions
from .._time import wall_time
from ._fleet import Fleet
from ._supervisor import Supervisor

if TYPE_CHECKING:
    from .._schedules import Schedule
    from ..events import Event

_PRUNED_AT_ONCE = 100


@protected_block
async def open_supervisor(
    *,
    max_sessions: int = 1000,
    max_queued: int = 10_000,
    limits: Limits | None = None,
    retry: RetryHook | None = None,
    permission: PermissionHook | Sequence[PermissionHook] | None = None,
    journal: Location | None = None,
    rate_limits: RateLimit | Mapping[str, RateLimit] | None = None,
    budget: Budget | None = None,
    shape: ShapeHook | None = None,
    on_event: Hook["Event", object] | Sequence[Hook["Event", object]] | None = None,
    review: ReviewHook | Sequence[ReviewHook] | None = None,
    compact: Summarize | None = None,
    agents: Agent | Iterable[Agent] | None = None,
    deps: DepsHook | None = None,
    schedules: "Iterable[Schedule]" = (),
    keep: float | None = None,
    lease: float = 30,
    task_queue: str = "creche",
) -> AsyncGenerator[Supervisor]:
    """A supervisor, for the length of the block.

    It runs `max_sessions` at once and queues `max_queued` more; beyond that, callers wait. `journal`, a
    path or a `postgresql://` URL, keeps sessions across restarts. `limits` bounds each run, and `budget`
    all of them together. `retry`, `permission`, `review`, `shape` and `on_event` are hooks.

    With `agents`, it runs their sessions by itself: each one that is submitted, suspended, woken or
    done waiting. `deps` then makes a session's live objects from its `SessionInfo`. All who share the
    journal are one pool of workers, in which one that is silent for `lease` seconds loses its sessions.
    `task_queue` is the cluster's queue whose jobs it takes too. It submits the jobs of `schedules`, and with
    `keep` forgets each tree of sessions that many seconds after it has ended.

    Leaving the block waits for running sessions, and with no journal for the jobs that are due too.
    An exception or a cancellation suspends them instead,
    and reaches the caller as it was raised.
    """
    check_number("max_sessions", max_sessions, whole=True)
    check_number("max_queued", max_queued, whole=True, zero=True)
    check_number("lease", lease)
    if not 1 <= lease <= 86_400:
        raise ConfigError(f"lease must be from 1 to 86400 seconds, not {lease}")
    check_type("task_queue", task_queue, str)
    if keep is not None:
        check_number("keep", keep)
    schedules = _schedules(schedules)
    defaults = _defaults(limits, retry, shape, review, compact)
    served = _served(agents, deps)
    rate_limits = _rate_limits(rate_limits)
    budget = _budget(budget, journal)
    permission = hooks_of("permission", permission)
    on_event = hooks_of("on_event", on_event)
    async with (
        open_journal(journal, max_kept=max(1000, max_sessions), lease=lease) as opened,
        open_plain_nursery() as nursery,
    ):
        quotas = QuotaSync(opened, nursery)
        fleet = Fleet(
            nursery,
            opened,
            Gates(rate_limits, nursery, None if journal is None else quotas),
            Ledger(budget, quotas, trio.current_time()),
            max_sessions=max_sessions,
            max_queued=max_queued,
            permission=permission,
            on_event=on_event,
            agents=served,
            deps=deps,
            defaults=defaults,
            queue=task_queue,
        )
        for agent in served.values():  # A missing key or price is raised now, and not for each session.
            check_models(config_for(agent, defaults), fleet.services)
        nursery.start_soon(fleet.scheduler.serve)
        try:
            if served:
                await opened.announce(served, task_queue)
                await _attend_to_batches(fleet)
            supervisor = Supervisor(fleet)
            if schedules or keep:
                nursery.start_soon(_do_upkeep, fleet, supervisor.sessions, schedules, keep)
            yield supervisor
            fleet.upkeep.cancel()
            if any(map(is_workflow, served.values())):
                await fleet.wait_for_callers_workflows()
            if journal is not None:  # With none, a job that was left would be lost.
                fleet.scheduler.stop_adopting()
            await fleet.wait_idle()
            if fleet.batcher and not fleet.is_closed:
                await fleet.batcher.finish(fleet.wait_idle, fleet.scheduler.attached)
        finally:
            fleet.suspend_all()
            with trio.CancelScope(shield=True):
                await fleet.wait_idle()
                fleet.gates.close()
                if fleet.batcher:
                    fleet.batcher.stop()
                await quotas.aclose()
            fleet.is_over = True
            fleet.awaiting.notice_all(is_over=True)
            Connections.current().close_idle()


@protected
async def _do_upkeep(
    fleet: Fleet, sessions: Sessions, schedules: "Sequence[Schedule]", keep: float | None
) -> None:
    from .._schedules import keep_schedule

    with fleet.upkeep:
        async with trio.open_nursery() as nursery:
            for schedule in schedules:
                nursery.start_soon(keep_schedule, schedule, fleet.journal, sessions)
            if keep:
                await _prune(fleet.journal, keep)


async def _prune(journal: Journal, keep: float) -> None:
    """A few trees at a time, so that no session waits long for the journal."""
    while True:
        try:
            while await journal.prune(wall_time() - keep, _PRUNED_AT_ONCE) == _PRUNED_AT_ONCE:
                await trio.sleep(0.01)
        except CrecheError as error:
            warn("journal.not_pruned", error=str(error))
        await trio.sleep(min(max(keep / 10, 0.1), 60))


def _schedules(given: Any) -> "Sequence[Schedule]":
    if not given:
        return ()
    from .._schedules import Schedule

    schedules: list[Any] = [*given] if hasattr(given, "__iter__") else [given]
    if not all(isinstance(each, Schedule) for each in schedules):
        raise ConfigError(f"schedules must be a list of Schedule(...), not {given!r}")
    if len({each.name for each in schedules}) < len(schedules):
        raise ConfigError("two schedules have one name; give each its own")
    return schedules


async def _attend_to_batches(fleet: Fleet) -> None:
    """The served agents' sessions may wait on vendor batches that this process has not sent."""
    agents = [each for agent in fleet.services.agents.values() for each in agents_within(agent)]
    registry = await read_registry(fleet.journal)
    if registry.batchers or registry.batches or any(is_batched(agent.model) for agent in agents):
        fleet.start_batcher().attend_all(agents)


def _defaults(
    limits: Limits | None, retry: RetryHook | None, shape: ShapeHook | None, review: object, compact: object
) -> Defaults:
    retry = RetryPolicy() if retry is None else retry
    check_hook("retry", retry)
    if shape is not None:
        check_hook("shape", shape)
    return Defaults(
        limits=checked_limits(limits or Limits()),
        retry=retry,
        shape=shape,
        review=hooks_of("review", review),
        compact=checked_compact(compact),
    )


def _served(agents: Agent | Iterable[Agent] | None, deps: DepsHook | None) -> Mapping[str, Agent]:
    if deps is not None:
        check_hook("deps", deps)
        if agents is None:
            raise ConfigError("deps= is for the sessions of agents=; give a run its own with run(deps=...)")
    if agents is None:
        return {}
    is_many = isinstance(agents, Iterable) and not isinstance(agents, str)
    return agents_by_name(cast("Iterable[Agent]", agents if is_many else [agents]))


def _budget(budget: object, journal: Location | None) -> Budget:
    if budget is not None and not isinstance(budget, Budget):
        raise ConfigError(
            f"budget must be Budget(tokens=...) or Budget(cost=..., prices=...), not {budget!r}"
        )
    if budget and budget.name and journal is None:
        raise ConfigError(f"the budget {budget.name!r} is kept in a journal; give one, or leave its name out")
    return budget or Budget()


def _rate_limits(given: Any) -> Mapping[str, RateLimit]:
    if given is None:
        return {}
    table: Any = {"*": given} if isinstance(given, RateLimit) else given
    if not hasattr(table, "values") or not all(isinstance(limit, RateLimit) for limit in table.values()):
        raise ConfigError(f"rate_limits must be RateLimit(...) or {{model: RateLimit(...)}}, not {given!r}")
    return table

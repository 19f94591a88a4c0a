"""A worker: a supervisor whose sessions come from Temporal, one activity for each."""

from collections.abc import AsyncGenerator, Iterable
from typing import Any

import attrs
import trio

from ...agents import Agent, ConfigError
from ...agents._base import check_number, open_plain_nursery, protected_block
from .. import Budget, Supervisor, open_supervisor
from .._fleet import Assignments
from ._activities import Activities
from ._temporal import Settings, check_url, connect

_FAREWELL = 10  # Seconds that Temporal gets to hear of a handover. After that, it times the activities out.


@protected_block
async def open_worker(
    agents: Agent | Iterable[Agent],
    *,
    journal: str,
    heartbeat_timeout: float = 30,
    grace: float = 20,
    deps: Any = None,
    **options: Any,
) -> AsyncGenerator[Supervisor]:
    """Run a cluster's sessions for the length of the block. The supervisor is there for its `statistics`.

    `options` are those of `open_supervisor`, and the Temporal settings of `open_cluster`. Every session
    gets `deps` as it is. A worker that is silent for `heartbeat_timeout` is replaced. Leaving the block
    hands the sessions over, each at the end of its step or after `grace` seconds; an exception or a
    cancellation does not wait for steps.
    """
    check_url(journal)
    check_number("heartbeat_timeout", heartbeat_timeout)
    check_number("grace", grace, zero=True)
    if not 1 <= heartbeat_timeout <= 86_400:
        raise ConfigError(f"heartbeat_timeout must be from 1 to 86400 seconds, not {heartbeat_timeout}")
    served = list(agents) if isinstance(agents, Iterable) else [agents]
    if not served:
        raise ConfigError("a worker needs at least one agent")
    temporal = await connect(**{name: options.pop(name, None) for name in Settings.__optional_keys__})
    budget = options.get("budget")
    if isinstance(budget, Budget) and budget.name is None:  # The workers of a queue share theirs.
        options["budget"] = attrs.evolve(budget, name=f"queue {temporal.queue!a}"[:200])
    async with (
        open_supervisor(
            journal=journal, agents=served, _lease=heartbeat_timeout / 2, **options
        ) as supervisor,
        open_plain_nursery() as nursery,
    ):
        name = temporal.client.identity
        assignments = Assignments(supervisor, temporal, worker=name, deps=deps, grace=grace)
        activities = Activities(temporal, assignments, nursery, heartbeat_timeout)
        nursery.start_soon(activities.poll)
        nursery.start_soon(activities.keep_pulse)
        nursery.start_soon(assignments.relay)
        try:
            yield supervisor
            activities.stop_polling()
            await assignments.let_go_of_all()
        finally:
            activities.stop_polling()
            with trio.CancelScope(shield=True):
                await supervisor.drain(0)
        with trio.move_on_after(_FAREWELL):
            await activities.over.wait()
        nursery.cancel_scope.cancel()

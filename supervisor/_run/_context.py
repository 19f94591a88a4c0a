"""All that the two halves of a step are given: what a supervisor's runs share, and what one run has."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sequence
from typing import Any, Protocol, cast

import trio
from msgspec import Struct, field

from ...agents import Agent, Message
from ...agents._base import Hook
from .._capacity import Gates, Ledger, Rank, Slots
from .._journal import Claim, Journal
from .._policy import Audience, Intent, PermissionHook, Repeats, RunConfig, ending_for, needs_isolation
from .._record import UNREAD, Record, Result
from .._record import entries as e
from .._streams import Outlet
from ._clock import Clock
from ._deps import DepsMaker
from ._listeners import Listeners
from ._permits import Permits
from ._state import SessionState

_NOT_ISOLATED = contextlib.nullcontext()


class BatchRoute(Protocol):
    """All that a run knows of vendors' batches."""

    async def ask(
        self,
        run: "RunContext",
        choices: Sequence[Any],
        messages: Sequence[Message],
        keep: Callable[[Any], None],
    ) -> e.Ended | None:
        """As `ask_model`, but it may end the run with a wait, whose outcome a later call takes."""
        ...


class Services(Struct, eq=False, kw_only=True):
    """One for each supervisor."""

    journal: Journal
    gates: Gates
    ledger: Ledger
    queue_permits: Slots
    run_permits: Slots
    """A session needs the first to be recorded and queued, and then the second to run."""
    permission: Sequence[PermissionHook]
    on_event: Sequence[Hook[Any, object]]
    agents: Mapping[str, Agent]
    """Those whose sessions the supervisor answers for, by name."""
    deps: DepsMaker | None
    """For the sessions of those agents."""
    run_child: Callable[[SessionState, RunConfig, Intent, "RunContext"], Awaitable[Result]]
    attach_child: Callable[[SessionState, RunConfig, bool], None]
    """Have a workflow's child go on in this process. The flag says whether the child is new."""
    leave_room: Callable[[str], None]
    """A session that the scheduler claimed for `agents=` no longer counts toward `max_sessions`."""
    batcher: Callable[[], "BatchRoute"]
    """It is started when it is first asked for."""
    outlet: Outlet
    stray_threads: dict[str, str] = field(default_factory=dict[str, str])
    """By idempotency key, the root session of each `sequential` call whose thread was left running."""
    isolation: trio.Lock = field(default_factory=trio.Lock)
    """Held by the one session that is suspected of killing its process, and is at work."""
    has_told_of_stale: bool = False


class Program(Protocol):
    """What a workflow has in place of a model."""

    @property
    def description(self) -> str: ...

    async def take_pass(self, run: "RunContext") -> e.Ended | None:
        """Record its answer, or return how the run ends or pauses without one."""


def program_of(agent: Agent) -> Program:
    return cast("Program", agent.model)


class RunContext(Struct, eq=False, kw_only=True):
    """One for each time that a run starts or resumes."""

    id: str
    session: SessionState
    services: Services
    parent: "RunContext | None"
    claim: Claim
    record: Record
    config: RunConfig
    agent: Agent
    """The one at work, with its instructions written. After a handoff it is not the config's."""
    rank: Rank
    audience: Audience
    """Who waits for it, which decides how long it waits for a provider. A subagent's is its root's."""
    clock: Clock
    permits: Permits
    listeners: Listeners
    error: Exception | None = None
    """The exception behind a failure."""
    output: Any = UNREAD
    """The last answer, as it passed validation."""
    children: "dict[str, RunContext] | None" = None
    """The subagents whose spending is not in this record yet."""
    subagents_at_work: int = 0
    """At the root, how many subagents are running on all levels."""
    is_handing_over: bool = False
    """Whether it is to be suspended as soon as none of its calls is running."""
    on_change: Callable[[], None] = lambda: None
    """Called when that is set, and when the record has taken an inbox entry."""
    _repeats: Repeats | None = None

    @property
    def lineage(self) -> tuple["RunContext", ...]:
        """This run, its parent, and so on up to the root."""
        return (self, *self.parent.lineage) if self.parent else (self,)

    @property
    def root(self) -> "RunContext":
        return self.parent.root if self.parent else self

    @property
    def total_tokens(self) -> int:
        """What the run has spent, with its subagents that are still at work."""
        at_work = self.children.values() if self.children else ()
        return self.record.run.usage.total_tokens + sum(child.total_tokens for child in at_work)

    @property
    def is_out_of_tokens(self) -> bool:
        """A subagent is held to the limit of every run above it too."""
        limit = self.config.limits.max_total_tokens
        if limit is not None and self.total_tokens >= limit:
            return True
        return self.parent is not None and self.parent.is_out_of_tokens

    def ending_by_record(self) -> e.Ended | None:
        return ending_for(self.record, self.config.limits, self.repeats())

    def repeats(self) -> int:
        """How often its latest call has had its latest result, if there is a limit on that."""
        if not self.config.limits.max_repeats:
            return 0
        self._repeats = self._repeats or Repeats()
        return self._repeats.count(self.record)

    @contextlib.contextmanager
    def waiting_for_model(self) -> Generator[None]:
        """Mark a block that waits on a throttled or failing model.

        The wait does not count against `run_timeout`, here or in any parent. Meanwhile a session on
        another model may borrow the permits of this run's root.
        """
        with self.root.permits.lent(), self.clock:
            yield

    def isolated_if_suspect(
        self, *, is_model_call: bool = False
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """A block of work that might kill the process. Suspects take turns, so a death names its cause."""
        if self.record.run.deaths and needs_isolation(
            self.record, self.config.limits, is_model_call=is_model_call
        ):
            return self._isolated()
        return _NOT_ISOLATED

    @contextlib.asynccontextmanager
    async def _isolated(self) -> AsyncGenerator[None]:
        with self.clock:
            await self.services.isolation.acquire()
        try:
            self.claim.add(e.Isolated())
            await self.claim.flush()
            yield
        finally:
            self.claim.add(e.Isolated(survived=True))  # It is written no later than the next one's mark.
            self.services.isolation.release()

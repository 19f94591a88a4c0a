"""A cluster's client. It writes to the journal, wakes workflows, and reads results from the journal."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any, Generic, Unpack

from msgspec.structs import replace

from ...agents import Agent, ConfigError, Message
from ...agents._agent import output_of
from ...agents._base import OutputT, check_number, protected_block
from ...agents._core import Role
from ...agents._schema import Output
from .._errors import ClusterError, SessionBusy, UnknownSession
from .._fleet import Jobs, open_results
from .._journal import Journal, open_journal
from .._log import warn
from .._policy import (
    JOB_OPTIONS,
    RUN_OPTIONS,
    Allow,
    Deny,
    Input,
    Job,
    JobOptions,
    RunOptions,
    RunRequest,
    Screened,
    checked_id,
    given,
    messages_of,
    portable_options,
)
from .._record import Approval, Result, earlier_result, is_unfinished, result_of
from .._record import entries as e
from .._run import session_for
from .._sessions import (
    Changes,
    Host,
    Sessions,
    Standing,
    agent_name,
    check_monitor,
    open_once,
    opening_of,
    read_known,
    read_standing,
)
from ._temporal import Settings, Temporal, check_url, connect

# pyright: reportPrivateUsage=false

_NUDGE = 5  # Seconds to spend on a signal that a worker would send anyway.


class _ClusterHost(Host):
    def __init__(self, journal: Journal, temporal: Temporal) -> None:
        self._journal = journal
        self._temporal = temporal

    def place(self, opened: e.Opened) -> e.Opened:
        options = opened.terms.options if opened.terms else {}
        return replace(opened, terms=None, placed=e.Placed(self._temporal.queue, opened.agent, options))

    async def nudge(self, id: str) -> None:
        standing = await read_standing(self._journal, id)
        if standing and standing.is_under_way and self._temporal.is_ours(standing.record):
            await self.signal(id)

    async def signal(self, id: str) -> None:
        """For a change that is already safe: the workers relay any that Temporal has not heard of."""
        try:
            await self._temporal.wake(id, _NUDGE)
        except ClusterError:
            warn("session.not_signalled", session_id=id)


class Cluster:
    """Made by `open_cluster`. Its methods are a `Supervisor`'s, but a session outlives whoever started it.

    An `agent` is the name of one that the workers have. An `Agent` stands for its name and `output_type`.
    """

    def __init__(self, journal: Journal, temporal: Temporal, max_sessions: int) -> None:
        self._journal = journal
        self._temporal = temporal
        self._max_sessions = max_sessions
        self._host = _ClusterHost(journal, temporal)
        self._sessions = Sessions(journal, self._host)

    @property
    def sessions(self) -> Sessions:
        """The sessions in its journal. What is submitted here goes to the workers."""
        return self._sessions

    async def run(
        self, agent: Agent[OutputT] | str, input: Input | None = None, **options: Unpack[JobOptions]
    ) -> Result[OutputT]:
        """Run a session and wait for its result. A known `id` is joined, continued or returned."""
        job = Job(input, **options)
        id = await self._submit(agent, job.input, job.options)
        return await self._wait(id, agent, job.input)

    async def spawn(
        self, agent: Agent[OutputT] | str, input: Input | None = None, **options: Unpack[JobOptions]
    ) -> "ClusterSession[OutputT]":
        """Start a session as `run` does, and return once both the journal and Temporal have it."""
        job = Job(input, **options)
        return ClusterSession(self, await self._submit(agent, job.input, job.options), agent, job.options)

    @protected_block
    async def map(
        self, agent: Agent[OutputT] | str, jobs: Jobs, **options: Unpack[JobOptions]
    ) -> AsyncGenerator[AsyncIterator[Result[OutputT]]]:
        """Run many jobs, read lazily, and give their results as they finish.

        A job that cannot start gives a failed result. Those started go on if the block is left.
        """
        shared = given(options, JOB_OPTIONS - {"id"})
        self._placed(agent, shared)

        async def run(job: Job, index: int, _age: int) -> Result:
            id = await self._submit(agent, job.input, {**shared, **job.options})
            return await self._wait(id, agent, job.input, index)

        async with open_results(jobs, run, self._max_sessions, lambda: False) as results:
            yield results

    async def get(self, id: str | int, *, agent: Agent[OutputT] | None = None) -> Result[OutputT] | None:
        """A session's last result, or `None` if it is unknown, queued or running."""
        standing = await read_standing(self._journal, checked_id(id))
        if standing is None or not standing.record.run.number or standing.is_under_way:
            return None
        return result_of(standing.record, shape=_shape(agent, standing), below=standing.below)

    async def approvals(self) -> list[Approval]:
        """What waits for a person, on every worker, by session."""
        return sorted(await self._sessions.approvals(), key=lambda approval: approval.session_id)

    async def decide(self, id: str, decision: Allow | Deny, *, by: str | None = None) -> None:
        """Answer an approval. The same answer again changes nothing; a different one raises `ConfigError`."""
        await self._sessions.decide(id, decision, by=by)

    async def forget(self, id: str | int) -> None:
        """Delete a session's record, and its subagents'. Raises `SessionBusy` while it runs."""
        stored = await self._journal.read(checked_id(id))
        await self._sessions.forget(id)
        if stored and is_unfinished(stored.record) and self._temporal.is_ours(stored.record):
            await self._host.signal(stored.record.id)  # Its workflow then ends.

    def _placed(self, agent: Agent | str, options: Mapping[str, Any]) -> e.Placed:
        """Raises `ConfigError` for an option that is wrong, or that cannot cross."""
        return e.Placed(self._temporal.queue, agent_name(agent), portable_options(options))

    async def _submit(
        self, agent: Agent | str, messages: tuple[Message, ...], options: Mapping[str, Any]
    ) -> str:
        session = session_for(options)
        placed = self._placed(agent, options)
        if messages and (session.is_new or not await self._journal.read(session.id)):
            await check_monitor(self._journal, e.Terms(placed.agent, options=placed.options))
            opened = replace(
                opening_of(placed.agent, session.metadata, None, Screened(messages)), placed=placed
            )
            if await open_once(self._journal, session.id, opened):
                await self._temporal.wake(session.id)
                return session.id
        await self._make_due(session.id, placed, RunRequest("job", messages, options.get("rerun", False)))
        return session.id

    async def _make_due(self, id: str, placed: e.Placed, request: RunRequest) -> None:
        """Have the workers go on with a known session, unless its result stands."""
        standing = await read_standing(self._journal, id)
        if standing is None:
            raise ConfigError(f"there is no session {id!r}; give it some input to start one")
        record = standing.record
        if record.parent:
            raise ConfigError(f"session {id!r} is a subagent's; run its parent, {record.parent!r}")
        if request.start_on(record) is None:
            return
        may_join = not request.adds_input
        if not (may_join and record.placed == placed and standing.is_under_way):
            try:
                await self._reopen(id, placed, request)
            except SessionBusy:
                if not may_join:
                    raise
        await self._temporal.wake(id)

    async def _reopen(self, id: str, placed: e.Placed, request: RunRequest) -> None:
        claim = await self._journal.claim(id)
        record = claim.record
        try:
            if (start := request.start_on(record)) is None:
                return
            terms = record.terms or e.Terms(placed.agent)
            inherited = {name: value for name, value in terms.options.items() if name in start.inherits}
            placed = replace(placed, options=inherited | placed.options)
            live = tuple(name for name in terms.live if name in start.inherits and name not in placed.options)
            claim.add(placed)
            terms = e.Terms(placed.agent, options=placed.options, live=live)
            for entry in start.entries(record, Screened(start.input), terms):
                claim.add(entry)
        finally:
            await claim.release()

    async def _wait(
        self, id: str, agent: Agent | str, input: tuple[Message, ...] = (), index: int | None = None
    ) -> Result:
        """The result of the job with this input, or else of the latest run, once it has ended or paused."""
        with Changes(self._journal, id) as changes:
            while True:
                standing = await read_known(self._journal, id)
                shape = _shape(agent, standing)
                if earlier := earlier_result(standing.record, input, shape, index):
                    return earlier
                if not standing.is_under_way:
                    return result_of(standing.record, shape=shape, below=standing.below, index=index)
                await changes.wait()


class ClusterSession(Generic[OutputT]):
    """A handle on a session that the workers run."""

    def __init__(self, cluster: Cluster, id: str, agent: Agent | str, options: Mapping[str, Any]) -> None:
        self.id = id
        self._cluster = cluster
        self._agent = agent
        self._options = {name: value for name, value in options.items() if name != "notify"}

    def __repr__(self) -> str:
        return f"<ClusterSession {self.id!r}>"

    async def result(self) -> Result[OutputT]:
        """Wait for the run under way, or else return the last result."""
        return await self._cluster._wait(self.id, self._agent)

    async def send(
        self, text: str, role: Role = "user", *, wake: bool = False, key: str | None = None
    ) -> None:
        """Record mail, which is read before the next model call. With `wake`, an idle session starts a run."""
        await self._cluster.sessions.send(self.id, text, role=role, wake=wake, key=key)

    async def run(
        self, text: Input | None = None, *, rerun: bool = False, **options: Unpack[RunOptions]
    ) -> Result[OutputT]:
        """Say `text`, if any, and wait for the answer. With `text`, raises `SessionBusy` while it runs."""
        placed = self._cluster._placed(self._agent, {**self._options, **given(options, RUN_OPTIONS)})
        await self._cluster._make_due(self.id, placed, RunRequest("say", messages_of(text), rerun))
        return await self.result()

    async def cancel(self) -> None:
        """End the unfinished run for good, and wait until it has ended. If there is none, do nothing."""
        with contextlib.suppress(UnknownSession):
            await self._cluster.sessions.cancel(self.id)


@protected_block
async def open_cluster(
    *, journal: str, max_sessions: int = 1000, **settings: Unpack[Settings]
) -> AsyncGenerator[Cluster]:
    """A client, for the length of the block. Sessions go on after it.

    `max_sessions` bounds the jobs that one `map` has started and not yet delivered.
    """
    check_url(journal)
    check_number("max_sessions", max_sessions, whole=True)
    temporal = await connect(**given(settings, Settings.__optional_keys__))
    async with open_journal(journal) as opened:
        yield Cluster(opened, temporal, max_sessions)


def _shape(agent: Agent | str | None, standing: Standing) -> Output | None:
    """The caller's type of answer, unless the conversation has been handed to some other agent."""
    if not isinstance(agent, Agent) or (standing.record.handed_off and agent.name != standing.record.agent):
        return None
    return output_of(agent)

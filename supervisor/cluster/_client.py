"""A cluster's client. It writes to the journal, wakes workflows, and reads results from the journal."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any, Unpack, cast

from ...agents import Agent, ConfigError, Message
from ...agents._agent import output_of
from ...agents._base import check_number, open_plain_nursery, protected_block
from ...agents._core import Role
from .._errors import ClusterError, SessionBusy
from .._fleet import Jobs, open_results
from .._journal import open_journal
from .._journal._durable import DurableJournal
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
    given,
    mail_of,
    messages_of,
)
from .._record import Approval, Record, Result, answer_to, result_of
from .._record import entries as e
from .._run import checked_id, session_for
from .._sessions import end_run, pending_approvals, record_decision, root_of
from ._placement import place
from ._records import check_url, is_due
from ._temporal import Settings, Temporal, connect
from ._watcher import Watcher

# pyright: reportPrivateUsage=false

_NUDGE = 5  # Seconds to spend on a signal that a worker would send anyway.


class Cluster:
    """Made by `open_cluster`. Its methods are a `Supervisor`'s, but a session outlives whoever started it.

    An `agent` is the name of one that the workers have. An `Agent` stands for its name and `output_type`.
    """

    def __init__(self, journal: DurableJournal, temporal: Temporal, max_sessions: int) -> None:
        self._journal, self._temporal, self._max_sessions = journal, temporal, max_sessions
        self._watcher = Watcher(journal)

    async def run(
        self, agent: Agent | str, input: Input | None = None, **options: Unpack[JobOptions]
    ) -> Result:
        """Run a session and wait for its result. A known `id` is joined, continued or returned."""
        job = Job(input, **options)
        id = await self._submit(agent, job.input, job.options)
        return _result(await self._watcher.wait(id), agent, job.input)

    async def spawn(
        self, agent: Agent | str, input: Input | None = None, **options: Unpack[JobOptions]
    ) -> "ClusterSession":
        """Start a session as `run` does, and return once both the journal and Temporal have it."""
        job = Job(input, **options)
        return ClusterSession(self, await self._submit(agent, job.input, job.options), agent, job.options)

    @protected_block
    async def map(
        self, agent: Agent | str, jobs: Jobs, **options: Unpack[JobOptions]
    ) -> AsyncGenerator[AsyncIterator[Result]]:
        """Run many jobs, read lazily, and give their results as they finish.

        A job that cannot start gives a failed result. Those started go on if the block is left.
        """
        shared = given(options, JOB_OPTIONS - {"id"})
        place(self._temporal.queue, agent, shared)

        async def run(job: Job, index: int, _age: int) -> Result:
            id = await self._submit(agent, job.input, {**shared, **job.options})
            return _result(await self._watcher.wait(id), agent, job.input, index)

        async with open_results(jobs, run, self._max_sessions, lambda: False) as results:
            yield results

    async def get(self, id: str | int, *, agent: Agent | None = None) -> Result | None:
        """A session's last result, or `None` if it is unknown, queued or running."""
        record = await self._journal.read(checked_id(id))
        if record is None or not record.run.number or await is_due(self._journal, record):
            return None
        return _result(record, agent)

    async def approvals(self) -> list[Approval]:
        """The calls that wait for a person, on every worker."""
        return await pending_approvals(self._journal)

    async def decide(self, id: str, decision: Allow | Deny) -> None:
        """Answer an approval. The same answer again changes nothing; a different one raises `ConfigError`."""
        root = await root_of(self._journal, await record_decision(self._journal, id, decision))
        if root and await is_due(self._journal, root):
            await self._nudge(root)

    async def forget(self, id: str | int) -> None:
        """Delete a session's record, and its subagents'. Raises `SessionBusy` while it runs."""
        record = await self._journal.read(id := checked_id(id))
        await self._journal.forget(id)
        if record and record.run.is_unfinished:
            await self._nudge(record)  # Its workflow then ends.

    async def _submit(
        self, agent: Agent | str, messages: tuple[Message, ...], options: Mapping[str, Any]
    ) -> str:
        session = session_for(options)
        id, placed = session.id, place(self._temporal.queue, agent, options)
        if messages:  # For a known id, the record's first `Opened` stands.
            opened = e.opened(placed.agent, session.metadata, messages=messages, placed=placed)
            if session.is_new or not await self._journal.read(id):
                standing = await self._journal.post(id, opened)
                if isinstance(standing, e.Opened) and standing.token == opened.token:
                    await self._temporal.wake(id)
                    return id
        opening = RunRequest("job", messages, options.get("rerun", False))
        await self._open(id, placed, opening, join=True)
        return id

    async def _open(self, id: str, placed: e.Placed, opening: RunRequest, *, join: bool) -> None:
        """Make a known session due, unless its result stands. With `join`, it may be running already."""
        if (record := await self._journal.read(id)) is None:
            raise ConfigError(f"there is no session {id!r}; give it some input to start one")
        if record.opened and record.opened.parent:
            raise ConfigError(f"session {id!r} is a subagent's; run its parent, {record.opened.parent!r}")
        if opening.entries(record) is None:
            return
        if not (join and record.placed == placed and await is_due(self._journal, record)):
            try:
                await self._reopen(id, placed, opening)
            except SessionBusy:
                if not join:
                    raise
        await self._temporal.wake(id)

    async def _reopen(self, id: str, placed: e.Placed, opening: RunRequest) -> None:
        claim = await self._journal.claim(id)
        try:
            entries = opening.entries(claim.record) or []
            for entry in [placed, *entries] if entries and placed != claim.record.placed else entries:
                claim.add(entry)
        finally:
            await claim.release()

    async def _nudge(self, record: Record) -> None:
        """Signal a post that is already safe: the workers relay any that Temporal has not heard of."""
        if record.placed and record.placed.queue == self._temporal.queue:
            try:
                await self._temporal.wake(record.id, _NUDGE)
            except ClusterError:
                warn("session.not_signalled", session_id=record.id)


class ClusterSession:
    """A handle on a session that the workers run."""

    def __init__(self, cluster: Cluster, id: str, agent: Agent | str, options: Mapping[str, Any]) -> None:
        self.id, self._cluster, self._agent, self._options = id, cluster, agent, options

    def __repr__(self) -> str:
        return f"<ClusterSession {self.id!r}>"

    async def result(self) -> Result:
        """Wait for the run under way, or else return the last result."""
        return _result(await self._cluster._watcher.wait(self.id), self._agent)

    async def send(self, text: str, role: Role = "user") -> None:
        """Record mail, which is read before the next model call. It never starts an idle session."""
        await self._cluster._journal.post(self.id, mail_of(text, role))

    async def run(
        self, text: Input | None = None, *, rerun: bool = False, **options: Unpack[RunOptions]
    ) -> Result:
        """Say `text`, if any, and wait for the answer. With `text`, raises `SessionBusy` while it runs."""
        cluster, messages = self._cluster, messages_of(text)
        placed = place(cluster._temporal.queue, self._agent, {**self._options, **given(options, RUN_OPTIONS)})
        opening = RunRequest("say", messages, rerun)
        await cluster._open(self.id, placed, opening, join=not messages)
        return await self.result()

    async def cancel(self) -> None:
        """End the unfinished run for good, and wait until it has ended. If there is none, do nothing."""
        cluster, journal = self._cluster, self._cluster._journal
        if (record := await journal.read(self.id)) and record.run.is_unfinished:
            await journal.post(self.id, e.Cancel(record.run.number))
            with contextlib.suppress(SessionBusy):  # Its runner reads the post.
                await end_run(journal, record, e.CANCELLED)
            await cluster._nudge(record)
            await self.result()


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
    async with open_journal(journal) as opened, open_plain_nursery() as nursery:
        cluster = Cluster(cast("DurableJournal", opened), temporal, max_sessions)
        nursery.start_soon(cluster._watcher.watch)
        try:
            yield cluster
        finally:
            nursery.cancel_scope.cancel()


def _result(
    record: Record, agent: Agent | str | None, input: tuple[Message, ...] = (), index: int | None = None
) -> Result:
    output = output_of(agent) if isinstance(agent, Agent) else None
    return answer_to(input, result_of(record, output=output, index=index), output)

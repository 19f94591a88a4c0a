"""A cluster's client. It records jobs in the journal, tells any Temporal, and watches the records."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from ...agents import Agent, ConfigError
from ...agents._agent import input_for
from ...agents._base import OutputT, check_number, protected_block
from .. import Allow, Approval, Deny, Job, Result, Sessions
from .._errors import SessionBusy
from .._fleet import Jobs, open_results
from .._journal import Journal, Location, open_journal
from .._policy import (
    JOB_OPTIONS,
    RUN_OPTIONS,
    Input,
    Intent,
    JobOptions,
    ReviewHook,
    RunOptions,
    checked_id,
    given,
    hooks_of,
    messages_of,
)
from .._record import entries as e
from .._record import recorded_result
from .._sessions import (
    Handle,
    Host,
    check_is_root,
    new_id,
    queue_run,
    read_snapshot,
    record_job,
    spec_for,
    wait_for_job,
)
from ._settings import Settings, connect_if_named

if TYPE_CHECKING:
    from ._temporal import Temporal


class _Client(Host):
    def __init__(
        self, journal: Journal, queue: str, temporal: "Temporal | None", review: Sequence[ReviewHook]
    ) -> None:
        self.journal = journal
        self.queue = queue
        self.review = review
        self._temporal = temporal

    async def nudge(self, id: str) -> None:
        """A job from `submit` is not sent to Temporal, where a worker that lacks its agent would fail it."""
        snapshot = await read_snapshot(self.journal, id) if self._temporal else None
        if self._temporal and snapshot and snapshot.is_under_way and not snapshot.is_new_job:
            await self._temporal.try_to_wake(id)

    def spec_for(self, agent: Agent | str, options: Mapping[str, Any]) -> e.RunSpec:
        """Raises `ConfigError` for an option that is wrong, or that cannot cross."""
        spec = spec_for(agent, options, self.queue)
        if not isinstance(spec.options.get("group", ""), str):
            raise ConfigError("group crosses to another machine only as a string")
        if spec.options.get("tools") == []:
            raise ConfigError("tools crosses to another machine only with names; or use tool_choice='none'")
        return spec

    async def start(self, agent: Agent | str, job: Job, shared: Mapping[str, Any]) -> str:
        """Have the workers do a job, unless its result stands. Returns its session's id."""
        options = {**shared, **job.options}
        spec = self.spec_for(agent, options)
        if job.input:
            id, known = await record_job(self.journal, spec, job.input, options, self.review)
            if known is None:
                await self._wake(id)
                return id
        else:
            id = checked_id(options["id"]) if "id" in options else new_id()
        await self.go_on(id, spec, Intent("job", job.input, options.get("rerun", False)))
        return id

    async def go_on(self, id: str, spec: e.RunSpec, intent: Intent) -> None:
        """Have the workers go on with a known session, unless its result stands."""
        snapshot = await read_snapshot(self.journal, id)
        if snapshot is None:
            raise ConfigError(f"there is no session {id!r}; give it some input to start one")
        record = snapshot.record
        check_is_root(record)
        if intent.start_on(record) is None:
            return
        is_as_asked = record.queue == spec.queue and record.agent == spec.agent
        if intent.adds_input or not (is_as_asked and snapshot.is_under_way):
            try:
                await queue_run(self.journal, id, intent, spec, self.review)
            except SessionBusy:
                if intent.adds_input:
                    raise
        await self._wake(id)

    async def _wake(self, id: str) -> None:
        if self._temporal:
            await self._temporal.wake(id)


class Cluster:
    """Made by `open_cluster`. Its methods are a `Supervisor`'s, but a session outlives whoever started it.

    An `agent` is the name of one that the workers have. An `Agent` stands for its name and `output_type`.
    """

    def __init__(self, client: _Client, max_sessions: int) -> None:
        self._client = client
        self._sessions = Sessions(client.journal, client)
        self._max_sessions = max_sessions

    @property
    def sessions(self) -> Sessions:
        """The sessions in its journal. What is submitted here goes to the workers."""
        return self._sessions

    async def run(
        self, agent: Agent[OutputT] | str, input: Input | None = None, **options: Unpack[JobOptions]
    ) -> Result[OutputT]:
        """Run a session and wait for its result. A known `id` is joined, continued or returned."""
        job = Job(input_for(agent, input), **options)
        id = await self._client.start(agent, job, {})
        return await wait_for_job(self._client.journal, id, agent, job.input)

    async def spawn(
        self, agent: Agent[OutputT] | str, input: Input | None = None, **options: Unpack[JobOptions]
    ) -> "ClusterSession[OutputT]":
        """Start a session as `run` does, and return once the journal has it, and any Temporal too."""
        job = Job(input_for(agent, input), **options)
        id = await self._client.start(agent, job, {})
        return ClusterSession(self._client, id, agent, job.options)

    @protected_block
    async def map(
        self, agent: Agent[OutputT] | str, jobs: Jobs, **options: Unpack[JobOptions]
    ) -> AsyncGenerator[AsyncIterator[Result[OutputT]]]:
        """Run many jobs, read lazily, and give their results as they finish.

        A job that cannot start gives a failed result. Those started go on if the block is left.
        """
        shared = given(options, JOB_OPTIONS - {"id"})
        self._client.spec_for(agent, shared)  # A mistake is raised now, and not for each job.

        async def run(job: Job, index: int, _age: int) -> Result:
            id = await self._client.start(agent, job, shared)
            return await wait_for_job(self._client.journal, id, agent, job.input, index)

        async with open_results(agent, jobs, run, self._max_sessions, lambda: False) as results:
            yield results

    async def get(self, id: str | int, *, agent: Agent[OutputT] | None = None) -> Result[OutputT] | None:
        """A session's last result, or `None` if it is unknown, queued or running."""
        snapshot = await read_snapshot(self._client.journal, checked_id(id))
        if snapshot is None or not snapshot.record.run.number or snapshot.is_under_way:
            return None
        return recorded_result(snapshot.record, snapshot.descendants, agent)

    async def approvals(self) -> list[Approval]:
        """What waits for a person, on every worker, by session."""
        return sorted(await self.sessions.approvals(), key=lambda approval: approval.session_id)

    async def decide(self, id: str, decision: Allow | Deny, *, by: str | None = None) -> None:
        """Answer an approval. The same answer again changes nothing; a different one raises `ConfigError`."""
        await self.sessions.decide(id, decision, by=by)

    async def forget(self, id: str | int) -> None:
        """Delete a session's record, and its subagents'. Raises `SessionBusy` while it runs."""
        await self.sessions.forget(id)


class ClusterSession(Handle[OutputT]):
    """A handle on a session that the workers run."""

    def __init__(self, client: _Client, id: str, agent: Agent | str, options: Mapping[str, Any]) -> None:
        super().__init__(client.journal, client, id, agent)
        self._client = client
        self._options = {name: value for name, value in options.items() if name != "notify"}

    async def run(
        self, text: Input | None = None, *, rerun: bool = False, **options: Unpack[RunOptions]
    ) -> Result[OutputT]:
        """Say `text`, if any, and wait for the answer. With `text`, raises `SessionBusy` while it runs."""
        spec = self._client.spec_for(self._agent, {**self._options, **given(options, RUN_OPTIONS)})
        await self._client.go_on(self.id, spec, Intent("say", messages_of(text), rerun))
        return await self.result()


@protected_block
async def open_cluster(
    *,
    journal: Location,
    max_sessions: int = 1000,
    review: ReviewHook | Sequence[ReviewHook] | None = None,
    **settings: Unpack[Settings],
) -> AsyncGenerator[Cluster]:
    """A client, for the length of the block. Sessions go on after it.

    `max_sessions` bounds the jobs that one `map` has started and not yet delivered. `review` hooks see this
    client's input and mail before the journal does, in place of the workers' own.
    """
    check_number("max_sessions", max_sessions, whole=True)
    hooks = hooks_of("review", review)
    queue, temporal = await connect_if_named(journal, **given(settings, Settings.__optional_keys__))
    async with open_journal(journal) as opened:
        yield Cluster(_Client(opened, queue, temporal, hooks), max_sessions)

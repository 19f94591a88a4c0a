"""`Sessions`: the one way to read and steer a journal's sessions. It needs no agent and no key."""

import builtins
import contextlib
import secrets
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import attrs
import trio
from msgspec.structs import replace

from ...agents import Agent, Attachment, ConfigError, Message
from ...agents._agent import input_for
from ...agents._base import OutputT, check_number, protected, protected_block, suggest
from ...agents._core import Role
from .._errors import SessionBusy, UnknownSession
from .._journal import Filter, Journal, Line, Location, VendorBatch, WorkerInfo, open_journal, read_registry
from .._policy import (
    Allow,
    Deny,
    Input,
    Intent,
    Job,
    JobOptions,
    SessionOptions,
    check_input,
    checked_id,
)
from .._record import (
    ENDED,
    STATUSES,
    Approval,
    Record,
    Result,
    SessionInfo,
    Spending,
    Total,
    WaitInfo,
    Waiting,
    amended,
    approvals_of,
    listed_as,
    listing_of,
    recorded_result,
    result_of,
    waits_of,
)
from .._record import entries as e
from .._time import wall_time
from ._approvals import questions_of, record_decision, still_open
from ._cancel import ask_to_cancel, wait_until_cancelled
from ._forks import fork_opening
from ._history import Entry, Watch, entries_of, entry_of
from ._host import Host
from ._inbox import IfBusy, check_label, check_mail, check_mailbox, post_mail, screen_signal, signal_of
from ._jobs import check_agent, check_is_root, open_chat, open_once, queue_run, record_job, spec_for
from ._reading import (
    Snapshot,
    check_not_awaited,
    read_descendants,
    read_known,
    read_record,
    root_of,
    snapshot_of,
)
from ._reasons import NOT_MOVING, explained
from ._schedules import ScheduleInfo, read_schedules
from ._watcher import Watcher

if TYPE_CHECKING:
    from .._capacity._spent import Spent
    from .._streams._reader import Stream
    from ._steps import StepInfo

MAX_PAGE = 10_000

_ALL_TIME = 1e11  # Seconds in a period that holds every session.


class Sessions:
    """Reads and steers sessions by their ids. Made by `open_sessions`, or found at `supervisor.sessions`.

    A method that is given an id which the journal does not know raises `UnknownSession`, unless it says
    otherwise. One that changes a session returns once the change is recorded; on an error, nothing is.
    """

    def __init__(self, journal: Journal, host: Host) -> None:
        self._journal = journal
        self._host = host

    # Reading.

    async def get(self, id: str | int) -> SessionInfo | None:
        """How a session stands, or `None` if it is unknown."""
        (info,) = await self.get_many([id])
        return info

    async def get_many(self, ids: Iterable[str | int]) -> builtins.list[SessionInfo | None]:
        """As `get` for each, at far less cost."""
        await trio.lowlevel.checkpoint()
        infos = await self._journal.infos(_checked_ids(ids))
        current = await self._brought_up_to_date([info for info in infos if info])
        by_id = {info.id: info for info in current}
        return [by_id[info.id] if info else None for info in infos]

    async def list(
        self,
        *,
        status: str | None = None,
        agent: str | None = None,
        group: str | None = None,
        reason: str | None = None,
        parent: str | None = None,
        prefix: str | None = None,
        text: str | None = None,
        created_before: float | None = None,
        created_after: float | None = None,
        newest_first: bool = False,
        limit: int = 100,
        after: str | None = None,
    ) -> builtins.list[SessionInfo]:
        """A page of sessions, in the order of their ids. For the next page, give the last id as `after`.

        `text` finds those that have all its words, and those whose id starts with it.
        """
        if status is not None and status not in STATUSES:
            raise ConfigError(f"there is no status {status!r}; {suggest(str(status), STATUSES)}")
        check_number("limit", limit, whole=True)
        if limit > MAX_PAGE:
            raise ConfigError(f"a page holds at most {MAX_PAGE:,} sessions; ask for the rest with after=")
        texts = {"agent": agent, "group": group, "reason": reason, "parent": parent, "prefix": prefix}
        texts["text"] = text or None
        for name, text in {**texts, "after": after}.items():
            check_label(name, text)
        filter = Filter(status=status, created_before=created_before, created_after=created_after, **texts)
        await trio.lowlevel.checkpoint()
        page = await self._journal.list(filter, after=after, limit=limit, newest_first=newest_first)
        return await self._brought_up_to_date(page)

    async def counts(
        self, *, agent: str | None = None, group: str | None = None, parent: str | None = None
    ) -> dict[str, int]:
        """How many sessions there are of each status that has any."""
        check_label("agent", agent)
        check_label("group", group)
        check_label("parent", parent)
        await trio.lowlevel.checkpoint()
        return dict(await self._journal.counts(agent=agent, group=group, parent=parent))

    async def totals(
        self, *, status: str | None = None, ended_after: float = 0, every: float | None = None
    ) -> builtins.list[Total]:
        """The sessions whose last run has ended, counted by status and reason, oldest first.

        With `every`, each period of that many seconds from `ended_after` is counted apart. It reads one
        entry of the index for each session.
        """
        if status is not None and status not in ENDED:
            raise ConfigError(f"no run ends with the status {status!r}; {suggest(str(status), ENDED)}")
        check_number("ended_after", ended_after, zero=True)
        if every is not None:
            check_number("every", every)
        await trio.lowlevel.checkpoint()
        statuses = ENDED if status is None else (status,)
        period = min(every or _ALL_TIME, _ALL_TIME)
        totals = await self._journal.totals(statuses, float(min(ended_after, _ALL_TIME)), float(period))
        return sorted(totals, key=lambda total: (total.start, total.status, total.reason or ""))

    async def spent(self, name: str, group: str | None = None) -> "Spent":
        """What a named budget, or one group under it, has spent in this period, and what is left."""
        from .._capacity._spent import read_spent

        return await read_spent(self._journal, name, group)

    async def budgets(self) -> builtins.list["Spent"]:
        """As `spent`, for every named budget in the journal, by name."""
        from .._capacity._spent import read_budgets

        return await read_budgets(self._journal)

    async def steps(self, id: str | int) -> builtins.list["StepInfo"]:
        """A workflow's steps, in the order in which they began. Any other session has none."""
        from ._steps import read_steps

        await trio.lowlevel.checkpoint()
        return await read_steps(self._journal, await self._read(id))

    async def record(self, id: str | int, *, after: int | None = None) -> builtins.list[Entry]:
        """All that has happened in a session, oldest first, less the entries numbered up to `after`."""
        if after is not None:
            check_number("after", after, whole=True, zero=True)
        await trio.lowlevel.checkpoint()
        id = checked_id(id)
        lines = await self._journal.history(id, -1 if after is None else after)
        if lines is None:
            raise UnknownSession(id)
        return await entries_of(self._journal, id, lines)

    def watch(
        self, id: str | int, after: int | None = None, *, follow: bool = False, accepted_only: bool = True
    ) -> Watch:
        """The entries numbered above `after`, as they are recorded, for `async for`.

        It goes on through waits, and stops when the run has ended. With `follow` it never stops.
        Where a review hook judges answers, replies come without their text, unless `accepted_only` is false.
        """
        if after is not None:
            check_number("after", after, whole=True, zero=True)
        return Watch(
            self._journal,
            checked_id(id),
            -1 if after is None else after,
            follow=follow,
            accepted_only=accepted_only,
        )

    def stream(self, id: str | int, after: str | None = None) -> "Stream":
        """The events of the run under way, or else of the last, up to its `RunEnded`, for `async for`.

        It starts nothing, and works in any process. It begins at the start of the run, or with an event's
        `cursor` as `after`, just past that event. Subagents' events come too, with their own ids.
        """
        from .._streams._reader import Stream

        return Stream(self._journal, checked_id(id), after, self._host.agents, read_known)

    async def result(
        self, id: str | int, *, agent: Agent[OutputT] | None = None, through_waits: bool = True
    ) -> Result[OutputT]:
        """Wait until the session's run has ended, in whichever process. It waits through waits.

        Without `through_waits`, it also returns once the run waits for something that has yet to happen,
        other than a vendor's batch.
        A typed output is an instance of its type if this process has imported that, or `agent` is given.
        """
        await trio.lowlevel.checkpoint()

        def is_enough(snapshot: Snapshot) -> bool:
            return snapshot.has_result and not (through_waits and isinstance(snapshot.state, Waiting))

        with Watcher(self._journal, checked_id(id)) as watcher:
            if self._journal.is_as_submitted(watcher.id):
                await watcher.wait()
            return self._result_of(await watcher.until(is_enough), agent)

    async def results(
        self, ids: Iterable[str | int], *, agent: Agent[OutputT] | None = None
    ) -> builtins.list[Result[OutputT] | None]:
        """Each session's result as it stands, with no waiting. It is `None` for a session that is unknown.

        One whose run has yet to end or wait is `waiting`, with the reason `idle`, `queued`, `running` or
        `suspended`.
        """
        await trio.lowlevel.checkpoint()
        found = await self._journal.read_many(_checked_ids(ids))
        snapshots = [await snapshot_of(self._journal, each) if each else None for each in found]
        return [self._result_of(snapshot, agent) if snapshot else None for snapshot in snapshots]

    async def spending(self) -> Spending:
        """What all the journal's sessions have spent, ended or not. A running one's part lags by seconds."""
        await trio.lowlevel.checkpoint()
        return await self._journal.spending()

    async def approvals(self, *, limit: int | None = None) -> builtins.list[Approval]:
        """The calls and texts that wait for a person, oldest first."""
        await trio.lowlevel.checkpoint()
        return await still_open(self._journal, approvals_of, limit)

    async def questions(self, *, limit: int | None = None) -> builtins.list[WaitInfo]:
        """The waits that have a `prompt`, oldest first. Answer one with `signal(session_id, name, value)`."""
        await trio.lowlevel.checkpoint()
        return await still_open(self._journal, questions_of, limit)

    async def workers(self) -> builtins.list[WorkerInfo]:
        """The living processes that run this journal's sessions."""
        await trio.lowlevel.checkpoint()
        return [*await self._journal.workers()]

    async def schedules(self) -> builtins.list[ScheduleInfo]:
        """Each schedule that a worker has had, by name, with its last and next times."""
        await trio.lowlevel.checkpoint()
        return await read_schedules(self._journal)

    async def batches(self) -> builtins.list[VendorBatch]:
        """The vendor batches that are out, oldest first, as they stood when they were last polled."""
        await trio.lowlevel.checkpoint()
        registry = await read_registry(self._journal)
        return [batch.info for batch in registry.batches.values() if not batch.is_read]

    # Steering.

    @protected
    async def submit(
        self, agent_name: Agent | str, input: Input, *, delay: float = 0, **options: Unpack[JobOptions]
    ) -> str:
        """Record a job for whichever supervisor has the agent of that name, and return its id.

        It is queued until then, and for at least `delay` seconds. Its options must be JSON. The same id
        and input again changes nothing.
        """
        check_number("delay", delay, zero=True)
        agent = self._host.agents.get(agent_name) if isinstance(agent_name, str) else agent_name
        job = Job(input_for(agent, input), **options)
        if not any(message.content or message.attachments for message in job.input):
            raise ConfigError("a job needs some input")
        if job.options.get("rerun"):
            raise ConfigError("submit takes no rerun=; to have a session go on, use resume(id)")
        spec = spec_for(agent_name, job.options, self._host.queue)
        not_before = wall_time() + min(delay, 1e300) if delay else None
        await trio.lowlevel.checkpoint()
        id, known = await record_job(
            self._journal, spec, job.input, job.options, self._host.review, not_before=not_before
        )
        if known:
            check_input(known, job.input)
            check_agent(known, spec.agent)
        await self._host.nudge(id)
        return id

    @protected
    async def resume(self, id: str | int) -> None:
        """Queue a failed or limited session to go on from its last step, with fresh counts.

        One that is going on already is left to it. For any other, this raises `ConfigError`.
        """
        await trio.lowlevel.checkpoint()
        record = await self._read(id)
        check_is_root(record)
        if Intent("resume").start_on(record):
            with contextlib.suppress(SessionBusy):
                await queue_run(self._journal, record.id, Intent("resume"), None, ())
            await self._host.nudge(record.id)

    @protected
    async def send(
        self,
        id: str | int,
        text: str,
        *,
        agent: Agent | str | None = None,
        if_busy: IfBusy = "join",
        wake: bool = False,
        key: str | None = None,
        role: Role = "user",
        attachments: Iterable[Attachment] = (),
        **options: Unpack[SessionOptions],
    ) -> None:
        """Record mail, which the session reads before its next model call.

        With `wake`, a session that has no run under way starts one. Two sends with one `key` are one.
        With `agent` it wakes the session, and first makes it, with the job `options`, if it is new.
        A run under way reads the mail, unless `if_busy` is `interrupt`, which cancels that run and starts
        another, or `refuse`, which raises `SessionBusy`.
        """
        message = Message(role, text, attachments=tuple(attachments))
        check_mail(message, wake, key, if_busy)
        if options and agent is None:
            raise ConfigError(
                f"send takes {next(iter(options))}= only with agent=, for a session that is new"
            )
        await trio.lowlevel.checkpoint_if_cancelled()
        if agent is None:
            record = await self._read(id)
        else:
            record = await open_chat(self._journal, checked_id(id), agent, options, self._host.queue)
        wake = wake or agent is not None or if_busy != "join"
        await post_mail(self._journal, record, message, wake, key, self._host.review, None, if_busy=if_busy)
        if wake:
            await self._host.nudge(record.id)
        await trio.lowlevel.cancel_shielded_checkpoint()

    @protected
    async def signal(
        self,
        id: str | int,
        name: str,
        value: Any = None,
        *,
        key: str | None = None,
        by: str | None = None,
        position: int | None = None,
    ) -> None:
        """End the session's `Wait` of this name, with `value` as its result. An early one is kept for it.

        If it is one of the session's subagents that waits, that one gets it. Two with one `key` are one.
        With the `position` of one of the session's own waits, it ends that wait and no other.
        """
        if position is not None:
            check_number("position", position, whole=True, zero=True)
        signal = replace(signal_of(name, value, key, by), position=position)
        await trio.lowlevel.checkpoint()
        record = await self._read(id)
        check_mailbox(record, signal)
        await self._journal.post(record.id, await screen_signal(record, signal, self._host.review))
        await self._host.nudge(await root_of(self._journal, record))

    @protected
    async def decide(self, id: str, decision: Allow | Deny, *, by: str | None = None) -> Entry:
        """Answer an approval, and return the answer that stands, with who gave it and when.

        The same answer again changes nothing. A different one, or a late one, raises `AlreadyDecided`.
        """
        check_label("by", by)
        await trio.lowlevel.checkpoint()
        record, decided = await record_decision(self._journal, id, decision, by)
        await self._host.nudge(await root_of(self._journal, record))
        return entry_of(record.id, Line(None, decided.at, decided))

    @protected
    async def cancel(self, id: str | int, *, by: str | None = None) -> None:
        """End the unfinished run for good, and wait until it has ended. If there is none, do nothing."""
        check_label("by", by)
        await trio.lowlevel.checkpoint()
        id = checked_id(id)
        if await ask_to_cancel(self._journal, self._host, id, by):
            await wait_until_cancelled(self._journal, self._host, id)

    @protected
    async def forget(self, id: str | int) -> None:
        """Delete a session, if there is one, and its subagents.

        Raises `SessionBusy` while it runs, and for a subagent's session while its parent waits for it.
        """
        await trio.lowlevel.checkpoint()
        id = checked_id(id)
        await check_not_awaited(self._journal, id)
        await self._journal.forget(id)
        await self._host.nudge(id)

    @protected
    async def fork(
        self,
        id: str | int,
        *,
        step: int | None = None,
        turn: int | None = None,
        new_id: str | int | None = None,
    ) -> str:
        """Make an idle session with this one's conversation up to the end of a step, and return its id.

        Steps count the model's replies from 1. With `turn`, it ends just before the user's message of that
        number. No recorded call runs again, and its options carry over.
        """
        fork_id = secrets.token_hex(8) if new_id is None else checked_id(new_id)
        await trio.lowlevel.checkpoint()
        record = await self._read(id)
        opened = fork_opening(record, step, turn)
        if await self._journal.read(fork_id) or not await open_once(self._journal, fork_id, opened):
            raise ConfigError(f"session {fork_id!r} already exists; give the fork another new_id")
        return fork_id

    async def _read(self, id: str | int) -> Record:
        return await read_record(self._journal, checked_id(id))

    async def _brought_up_to_date(self, infos: Sequence[SessionInfo]) -> builtins.list[SessionInfo]:
        """The index lags in what a session still waits for, in why, and in what it has spent so far."""
        current = {info.id: info for info in infos}
        lagging = [info.id for info in infos if info.status in ("waiting", "running")]
        for stored in filter(None, await self._journal.read_many(lagging) if lagging else ()):
            record = stored.record
            info = current[record.id]
            if info.status == "waiting":
                info = attrs.evolve(
                    info, waits=waits_of(record, await read_descendants(self._journal, record))
                )
            listing = listing_of(record, claimed=True)
            current[record.id] = attrs.evolve(
                info, usage=listing.usage, cost=listing.cost, model=listing.model
            )
        workers = await self._journal.workers() if any(info.status in NOT_MOVING for info in infos) else ()
        return [explained(current[info.id], workers, wall_time()) for info in infos]

    def _result_of(self, snapshot: Snapshot, agent: Agent | None) -> Result:
        record = snapshot.record
        status, _ = listed_as(snapshot.state, record.run.ended)
        if status in ENDED or status == "waiting":
            return recorded_result(record, snapshot.descendants, agent or self._host.agents.get(record.agent))
        return amended(result_of(record, ended=e.SUSPENDED), status="waiting", reason=status)


def _checked_ids(ids: Iterable[str | int]) -> list[str]:
    if isinstance(ids, str):
        raise ConfigError(f"ids must be a list: write [{ids[:80]!r}]")
    return [checked_id(id) for id in ids]


@protected_block
async def open_sessions(
    journal: Location, *, create: bool = True, read_only: bool = False
) -> AsyncGenerator[Sessions]:
    """The sessions in a journal, for the length of the block. Any number of processes can do this at once.

    Without `create`, a journal that does not exist is a `JournalError`. With `read_only` it must exist,
    nothing can be changed, and one of an older format is read as it is.
    """
    if journal is None:  # pyright: ignore[reportUnnecessaryComparison]
        raise ConfigError("open_sessions takes a journal: a path or a postgresql:// URL")
    async with open_journal(journal, create=create and not read_only, read_only=read_only) as opened:
        yield Sessions(opened, Host())

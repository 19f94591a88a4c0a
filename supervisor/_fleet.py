"""What a supervisor's sessions share: the journal, the queues, the gates, and who is running or parked."""

import collections
import contextlib
import contextvars
import secrets
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import trio

from ..agents import Agent, CrecheError, Provider
from ..agents._agent import output_of, providers_of
from ..agents._hooks import Hook
from ..agents._model import info_of
from . import _entries as e
from ._errors import Closed, SessionBusy
from ._gate import Gate
from ._journal import Journal
from ._limits import RateLimit, for_model
from ._listeners import EventStream
from ._log import warn
from ._model_calls import Choice
from ._options import Plan
from ._permissions import PermissionHook
from ._queue import Slots
from ._record import Record
from ._result import Result, approvals_of, result_of
from ._run import Run
from ._state import SessionState
from ._statistics import Ledger
from ._verdict import Opening, open_job
from .events import Event

_IDLE_GATES = 256  # How many keep what they have learnt while no run uses them.


class Parked(NamedTuple):
    """A session that waits for approval: all that is needed to resume it, and no task."""

    session: SessionState
    plan: Plan
    context: contextvars.Context
    askers: frozenset[str]
    """It, and those of its subagents, that asked."""


class Fleet:
    def __init__(
        self,
        nursery: trio.Nursery,
        journal: Journal,
        ledger: Ledger,
        *,
        max_sessions: int,
        max_queued: int,
        permission: Sequence[PermissionHook],
        on_event: Sequence[Hook[Event, object]],
        rate_limits: Mapping[str, RateLimit],
    ) -> None:
        self.nursery, self.journal, self.ledger = nursery, journal, ledger
        self.permission, self.on_event, self._rate_limits = permission, on_event, rate_limits
        self.max_sessions, self.max_queued = max_sessions, max_queued
        self.slots, self._room = Slots(max_sessions), Slots(max_sessions + max_queued)
        self.live: dict[str, Run] = {}
        self.running = 0
        self.parked: dict[str, Parked] = {}
        self.streams: dict[str, list[EventStream]] = {}
        self.gates = weakref.WeakValueDictionary[Hashable, Gate]()
        self.closed = self.is_over = False
        """It is closed once it takes no more work, and over once its block has ended."""
        self.take_over = False
        """Set by a cluster's worker, for which Temporal has already chosen the runner."""
        self.resumes_parked = True
        """Unset by a worker, which leaves that to Temporal."""
        self.confirm_within: float | None = None
        """Set by a worker, which may be replaced while paused. See `Claim.confirm`."""
        self._recent_gates = collections.deque[Gate](maxlen=_IDLE_GATES)
        self._roots: dict[str, str] = {}  # From each session that asked, to the parked one that waits.
        self._unfinished: set[Run] = set()
        journal.on_post = self._on_post

    # Starting and ending runs.

    async def start(
        self, session: SessionState, plan: Plan, opening: Opening, *, parent: Run | None = None
    ) -> Run | Result:
        """Claim a session and open a run on it, or return its last result if that stands."""
        if not parent:
            self.check_open()
        if not session.is_new and session.id not in self.live:
            record = await self.journal.read(session.id)
            if record and record.run.number and opening(record) is None:
                session.record = record
                self.unpark(session.id)  # Another process may have finished it.
                return result_of(record, output=output_of(plan.agent), index=session.index)
        run = Run(self, session, plan, parent)
        self._check_free(session.id)
        if not parent:
            await self._prepare(run)
            await self._room.acquire(session.rank, run.choices[0].gate)
            run.holds_room = True
        return await self.claim(run, opening, is_new_work=not parent)

    async def claim(self, run: Run, opening: Opening, *, is_new_work: bool = False) -> Run | Result:
        session = run.session
        try:
            if is_new_work:
                self.check_open()
            self._check_free(run.id)
            self.live[run.id] = run
            self._unfinished.add(run)
            run.claim = await self.journal.claim(run.id, take_over=self.take_over)
            run.record = session.record = record = run.claim.record
            try:
                entries = opening(record)
                if record.opened is None:
                    token, parent = secrets.token_hex(8), run.parent and run.parent.id
                    run.claim.add(e.Opened(run.plan.agent.name, token, session.metadata, parent))
                for entry in entries or ():
                    run.claim.add(entry)
            except BaseException:
                await run.claim.release()
                raise
            session.is_new = False
            if entries is not None:
                self.unpark(run.id)
                return run
            await run.claim.release()
        except BaseException:
            self.leave(run)
            self.finish(run)
            raise
        self.leave(run)
        self.finish(run)
        return result_of(record, output=output_of(run.plan.agent), index=session.index)

    def leave(self, run: Run) -> None:
        """The run has given up its claim: free its places, and park it if it waits."""
        if self.live.get(run.id) is run:
            del self.live[run.id]
        if run.holds_room:
            self._room.release()
        if run.holds_slot:
            self.slots.release()
        self.running -= run.admitted_at is not None
        if result := run.result:
            run.session.result = result
            self.ledger.ended["suspended" if result.reason == "suspended" else result.status] += 1
            if result.status == "waiting" and not run.parent and run.resumes_itself:
                askers = frozenset([run.id, *(approval.session_id for approval in result.approvals)])
                self.parked[run.id] = Parked(run.session, run.plan, contextvars.copy_context(), askers)
                self._roots.update(dict.fromkeys(askers, run.id))
                self._on_post(run.id)  # An answer may have come while it was parking.

    def finish(self, run: Run) -> None:
        """The run's listeners have heard the last of it."""
        self._unfinished.discard(run)
        run.done.set()

    def check_open(self) -> None:
        if self.closed:
            raise Closed("this supervisor takes no more work: it was drained, or its block has ended")

    async def wait_idle(self) -> None:
        while self._unfinished:
            for run in list(self._unfinished):
                await run.done.wait()

    async def suspend_all(self) -> None:
        self.closed = True
        for run in list(self.live.values()):
            if not run.parent:
                run.stop(e.SUSPENDED)
        with trio.CancelScope(shield=True):
            await self.wait_idle()

    def _check_free(self, id: str) -> None:
        if id in self.live:
            raise SessionBusy(f"session {id!r} is already running; wait for its result, or send() it mail")

    async def _prepare(self, run: Run) -> None:
        """Let a model that must load do so now, off every clock."""
        if prepare := getattr(run.choices[0].provider, "prepare", None):
            await prepare()

    # Parked sessions.

    async def wake(self, id: str) -> None:
        """Resume the parked session that waits on session `id`, if it has all its answers."""
        if (parked := self.parked.get(self._roots.get(id, ""))) is None:
            return
        records = [record for record in await self.journal.read_many(list(parked.askers)) if record]
        root = parked.session.id
        cancelled = any(record.id == root and record.run.cancelling for record in records)
        if self.closed or self.parked.get(root) is not parked or root in self.live:
            return
        if cancelled or not any(map(approvals_of, records)):
            self.unpark(root)
            run = Run(self, parked.session, parked.plan)
            run.is_resumption = True
            with contextlib.suppress(SessionBusy):  # Another process got there first.
                if await self.claim(run, _resume) is run:
                    parked.context.run(self.nursery.start_soon, run.execute)

    async def settle_cancel(self, session: SessionState, plan: Plan) -> None:
        """Carry out the cancel that was posted to a session with no runner. Raises `SessionBusy`."""
        if isinstance(run := await self.claim(Run(self, session, plan), _resume), Run):
            result = await run.execute()
            if result.reason == "journal" and result.error:
                raise result.error

    def unpark(self, id: str) -> None:
        if parked := self.parked.pop(id, None):
            for asker in parked.askers:
                self._roots.pop(asker, None)

    def _on_post(self, id: str) -> None:
        run = self.live.get(id)
        if run and hasattr(run, "record") and run.record.run.cancelling:
            run.stop(e.CANCELLED)
        elif id in self._roots and not self.closed:
            self.nursery.start_soon(self._wake_quietly, id)

    async def _wake_quietly(self, id: str) -> None:
        try:
            await self.wake(id)
        except CrecheError as error:
            warn("session.not_resumed", session_id=id, error=str(error))

    # Models.

    def choices_for(self, agent: Agent) -> list[Choice]:
        """Raises `ConfigError` if a model has no key, or no price in the budget."""
        return [self._choice(provider) for provider in providers_of(agent)]

    def _choice(self, provider: Provider) -> Choice:
        info = info_of(provider)
        key = id(provider) if info.gate_key is None else info.gate_key
        if (gate := self.gates.get(key)) is None:
            self.ledger.check_priced(info.name)
            limit = for_model(self._rate_limits, info.name) or RateLimit()
            self.gates[key] = gate = Gate(info, limit, self.nursery, keep=provider)
            self._recent_gates.append(gate)
        return Choice(provider, info, gate)

    def stall(self, lane: Gate | None, change: int) -> None:
        if lane:
            self.slots.stall(lane, change)
            self._room.stall(lane, change)


def _resume(record: Record) -> list[e.Entry] | None:
    return open_job(record, (), rerun=False) if record.run.is_unfinished else None

"""The one scheduler: it claims the sessions that are due, and has each one run.

They are those that are attached here, and with `agents=` those of its agents, from any process. To choose
a session is to claim it, so any number of schedulers may share a journal. None keeps anything that a crash
could lose.
"""

import collections
import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

import trio

from ...agents import ConfigError, CrecheError
from ...agents._base import describe, protected
from .._errors import SessionBusy
from .._journal import Claim, Taken
from .._log import warn
from .._policy import Defaults, Intent, config_for
from .._record import NEVER, Record, Result, Suspended, listing_of, may_be_adopted, state_of_run
from .._run import Runner, RunRequest, Services, SessionState, ages, provider_problem
from .._time import Alarm, wall_time
from ._attached import Attached

_FIRST_PAGE = 32  # Small, so that a burst is spread over the workers.
_LARGEST_PAGE = 512  # Pages grow while they come back full, so that a backlog shares its commits.
_ATTACHED_PAGE = 1000
BACK_OFF = 30  # Seconds for which a session that could not go on here is left to other workers.
_MAX_BACKED_OFF = 1000
_AFTER_AN_ERROR = 1
_HELD_UP_CHECK = 1
_OTHERS_FIRST = 1  # Seconds between the claims of a worker whose budget is spent.


class Scheduler:
    """`start` gives a session its runner at once, and returns the function that runs it."""

    def __init__(
        self,
        nursery: trio.Nursery,
        services: Services,
        live: Mapping[str, Runner],
        start: Callable[[RunRequest], Callable[[], Awaitable[Result]]],
        on_detach: Callable[[str], None],
        *,
        defaults: Defaults,
        max_sessions: int,
        queue: str | None,
    ) -> None:
        self._alarm = Alarm()
        self.attached = Attached(services.journal, self._alarm.ring)
        self._nursery = nursery
        self._services = services
        self._journal = services.journal
        self._live = live
        self._start = start
        self._on_detach = on_detach
        self._defaults = defaults
        self._max_sessions = max_sessions
        self._queue = queue
        self._is_adopting = bool(services.agents)
        self._is_closed = False
        self._adopted: set[str] = set()
        """Those that count toward `max_sessions`."""
        self._is_full = False
        self._taken_in_full_pages = 0
        self._last_took_at = 0.0
        self._context = contextvars.copy_context()
        self._backed_off: dict[str, float] = {}
        """Until when each is passed over."""
        self._next_claims: dict[str, Claim] = {}
        """Those that were claimed while a runner here had yet to let go, or to find them claimed."""
        self._poll: trio.Event | None = None
        self._next_poll = trio.Event()
        """Each is set when that poll is over: the one under way, and the one after it."""
        if self._is_adopting:
            self._journal.on_due = self._alarm.ring
            services.gates.on_change = self._alarm.ring

    @protected
    async def serve(self) -> None:
        """Work until `close`."""
        try:
            while not self._is_closed:
                await self._alarm.sleep_until(await self._poll_once())
        finally:
            self.close()
            self._next_poll.set()

    def will_run(self, record: Record) -> bool:
        """Whether it claims the session when that is due."""
        if record.id in self.attached or record.id in self._next_claims:
            return not self._is_closed
        is_served = record.agent in self._services.agents and record.queue in (None, self._queue)
        return self._is_adopting and is_served and may_be_adopted(record)

    def poll_soon(self, id: str) -> None:
        """The session has changed, so any reason to pass it over may have gone."""
        self.attached.mark_changed(id)
        if self._backed_off.pop(id, None):
            self._alarm.ring()

    @property
    def is_polling(self) -> bool:
        return self._poll is not None or (self._alarm.has_rung and not self._is_closed)

    async def wait_polled(self) -> None:
        """Wait until what was due when this was called has been claimed and made live, if there is room."""
        if self._alarm.has_rung and not self._is_closed:
            await self._next_poll.wait()
        elif self._poll is not None:
            await self._poll.wait()

    def let_go(self, runner: Runner) -> None:
        """The runner's claim has ended, and its session is no longer live."""
        self.leave_room(runner.id)
        if runner.request.is_adopted and runner.could_not_go_on:
            self._back_off(runner.id, wall_time() + BACK_OFF)
        if claim := self._next_claims.pop(runner.id, None):
            self._dispatch(claim)

    def leave_room(self, id: str) -> None:
        if id in self._adopted:
            self._adopted.remove(id)
            if self._is_full:
                self._alarm.ring()

    def stop_adopting(self) -> None:
        """Claim only attached sessions from here on."""
        self._is_adopting = False

    def close(self) -> None:
        """Claim no more sessions. They stay as they are in the journal."""
        self._is_adopting = False
        self._is_closed = True
        self._alarm.ring()

    # Claiming.

    async def _poll_once(self) -> float:
        """Returns when to poll again."""
        self._alarm.reset()
        self._poll, self._next_poll = self._next_poll, trio.Event()
        try:
            await self._claim_attached()
            next_at = await self._claim_for_agents() if self._is_adopting else NEVER
        except CrecheError as error:
            warn("scheduler.failed", error=str(error))
            next_at = wall_time() + _AFTER_AN_ERROR
        finally:
            self._poll.set()
            self._poll = None
        return min(next_at, self.attached.next_due)

    async def _claim_attached(self) -> None:
        ids = self.attached.pop_worth_polling(wall_time())
        try:
            while ids:
                await self._claim_those_due(ids[:_ATTACHED_PAGE])
                del ids[:_ATTACHED_PAGE]
        finally:
            for id in ids:
                self.attached.set_due(id, wall_time() + _AFTER_AN_ERROR)

    async def _claim_those_due(self, ids: Sequence[str]) -> None:
        never_due: list[str] = []
        for id, answer in zip(ids, await self._journal.take_these(ids), strict=True):
            if answer is None or answer == NEVER:
                never_due.append(id)
            elif isinstance(answer, (int, float)):
                self.attached.set_due(id, answer)
            else:
                self._dispatch(answer)
        for id, info in zip(
            never_due, await self._journal.infos(never_due) if never_due else (), strict=True
        ):
            is_over = info is None or info.has_ended or info.status == "idle"
            if is_over and id not in self.attached.changed:  # Another has run, cancelled or forgotten it.
                self.attached.remove(id)
                self._on_detach(id)

    async def _claim_for_agents(self) -> float:
        now = wall_time()
        self._backed_off = {id: until for id, until in self._backed_off.items() if until > now}
        problems = self._provider_problems()
        agents, room = self._room([name for name in self._services.agents if name not in problems])
        next_turn = self._last_took_at + _OTHERS_FIRST
        if self._services.ledger.is_all_spent and self._journal.poll_interval != NEVER and now < next_turn:
            return next_turn
        self._last_took_at = now
        if others := self._services.agents.keys() - agents:  # A cancel needs no room, and no provider.
            await self._take(others, 0)
        taken = await self._take(agents, room) if agents else Taken((), NEVER)
        self._is_full = len(self._adopted) >= self._max_sessions
        has_had_fill = len(taken.claims) >= room
        self._taken_in_full_pages = self._taken_in_full_pages + room if has_had_fill else 0
        if room and has_had_fill and not self._is_full:
            return now
        next_at = min(now + self._journal.poll_interval, *self._backed_off.values(), NEVER)
        if self._is_full and len(self._services.agents) > 1:
            # Nothing rings when a run begins to wait for its model.
            next_at = min(next_at, now + _HELD_UP_CHECK)
        return next_at if self._is_full else min(next_at, taken.next_at)

    async def _take(self, agents: Collection[str], limit: int) -> Taken:
        taken = await self._journal.take(agents=agents, queue=self._queue, limit=limit, skip=self._backed_off)
        for claim in taken.claims:
            self._dispatch(claim)
        return taken

    def _provider_problems(self) -> dict[str, str]:
        """By agent. It leaves the sessions of those agents to other workers, and tells them why."""
        found = {
            name: provider_problem(agent, self._services) for name, agent in self._services.agents.items()
        }
        problems = {name: problem for name, problem in found.items() if problem}
        self._journal.set_problems(problems)
        return problems

    def _room(self, agents: Collection[str]) -> tuple[Collection[str], int]:
        """Those of these agents whose sessions there is room for, and for how many.

        A run that waits for a throttled or failing model leaves room for the sessions of other agents.
        """
        page = min(max(_FIRST_PAGE, self._taken_in_full_pages // 2), _LARGEST_PAGE)
        free = self._max_sessions - len(self._adopted)
        if free > 0:
            return agents, min(free, page)
        adopted = (runner for runner in self._live.values() if runner.request.is_adopted)
        held_up = collections.Counter(each.run.record.agent for each in adopted if each.is_waiting_for_model)
        rooms = {name: free + held_up.total() - held_up[name] for name in agents}
        roomy = {name: room for name, room in rooms.items() if room > 0}
        return roomy, min([*roomy.values(), page]) if roomy else 0

    # Running what it has claimed.

    def _dispatch(self, claim: Claim) -> None:
        record = claim.record
        if record.id in self._live:
            self._next_claims[record.id] = claim
        elif not self.will_run(record):
            self._nursery.start_soon(self._give_back, claim)
        elif attached := self.attached.remove(record.id):
            request = RunRequest(attached.session, attached.config, Intent("due"), None, claim)
            attached.context.run(self.run_soon, request)
        elif record.id in self._backed_off:
            self._nursery.start_soon(self._give_back, claim)
        elif state_of_run(record) == Suspended("budget") and not record.run.cancelling:
            self._nursery.start_soon(self._adopt_if_there_is_money, claim)
        else:
            self._adopt(claim)

    def _adopt(self, claim: Claim) -> None:
        record = claim.record
        session = SessionState(record.id, False, record.metadata, None, next(ages), uses_deps_hook=True)
        config = config_for(self._services.agents[record.agent], self._defaults)
        request = RunRequest(session, config, Intent("due"), None, claim, is_adopted=True)
        self._context.run(self.run_soon, request)

    @protected
    async def _adopt_if_there_is_money(self, claim: Claim) -> None:
        """That is not in the record, and another worker's cap may be higher."""
        id = claim.record.id
        until = wall_time() + _AFTER_AN_ERROR
        try:
            with contextlib.suppress(CrecheError):
                until = await self._services.ledger.spent_until(listing_of(claim.record).group)
        finally:
            if until or id in self._live or not self._is_adopting:
                self._back_off(id, until)
                await self._give_back(claim)
            else:
                self._adopt(claim)

    def run_soon(self, request: RunRequest) -> None:
        try:
            execute = self._start(request)
        except ConfigError as error:
            self._give_up(request, error)
            if request.claim:
                self._back_off(request.session.id, wall_time() + BACK_OFF)
                self._nursery.start_soon(self._give_back, request.claim)
            return
        if request.is_adopted:
            self._adopted.add(request.session.id)
        self._nursery.start_soon(self._run, request, execute)

    @protected
    async def _run(self, request: RunRequest, execute: Callable[[], Awaitable[Result]]) -> None:
        try:
            await execute()
        except SessionBusy:  # It came with no claim, and another worker has it.
            self.attached.add(request.session, request.config)
        except CrecheError as error:
            self._give_up(request, error)

    def _give_up(self, request: RunRequest, error: CrecheError) -> None:
        warn("session.not_resumed", session_id=request.session.id, error=describe(error))
        self._on_detach(request.session.id)

    @protected
    async def _give_back(self, claim: Claim) -> None:
        try:
            await claim.release()
        except CrecheError as error:
            warn("scheduler.failed", error=str(error))

    def _back_off(self, id: str, until: float) -> None:
        """Pass a session over for a while. If there are too many to remember, every worker does."""
        self._backed_off[id] = until
        if len(self._backed_off) > _MAX_BACKED_OFF:
            oldest = next(iter(self._backed_off))
            del self._backed_off[oldest]
            self._nursery.start_soon(self._postpone, oldest, wall_time() + BACK_OFF)
        self._alarm.ring()

    @protected
    async def _postpone(self, id: str, until: float) -> None:
        with contextlib.suppress(CrecheError):  # It is then claimed again, and backed off again.
            if stored := await self._journal.read(id):
                await self._journal.postpone(id, until, stored.version)

"""The sessions that an app serves, and the figures about all of them that its readers share."""

import functools
import re
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, TypeVar

import anyio
import anyio.to_thread

from ...agents import ConfigError
from .. import AsyncioPool, Sessions, Statistics, Supervisor
from ._shapes import Cause, Figures, Inbox, Period, Span, Wording

if TYPE_CHECKING:
    from ..cluster import Cluster

Source: TypeAlias = "Supervisor | AsyncioPool | Cluster | Sessions"

INBOX_SIZE = 100

_SPANS: dict[Span, tuple[int, int]] = {"5m": (60, 5), "1h": (60, 60), "24h": (48, 1800), "7d": (56, 10_800)}
"""How many periods each has, and the seconds in one."""
_SAMPLE = 100
_VARYING = re.compile(r"[\w-]*\d[\w-]*")

_T = TypeVar("_T")


class Shared(Generic[_T]):
    """An answer that may take a while to find, as in a journal of a million. All readers get one copy.

    It is kept for a second, or else for ten times as long as it took, up to a minute. So however many
    consoles are open, they leave the journal to the sessions.
    """

    _value: _T

    def __init__(self, find: Callable[[], Awaitable[_T]]) -> None:
        self._find = find
        self._lock = anyio.Lock()
        self._good_until = 0.0
        self._is_outdated = False

    async def get(self) -> _T:
        async with self._lock:
            began = time.monotonic()
            if self._is_outdated or began >= self._good_until:
                self._is_outdated, self._good_until = False, 0.0
                self._value = await self._find()
                took = time.monotonic() - began
                self._good_until = began + took + min(max(0.9, 10 * took), 60)
            return self._value

    def outdate(self) -> None:
        self._is_outdated = True


async def _no_statistics() -> None:
    """For a process that runs no sessions."""


class Fleet:
    """`agents` are those that a job may name. With `None`, it may name any."""

    def __init__(
        self,
        sessions: Callable[[], Any],
        statistics: Callable[[], Awaitable[Statistics | None]] = _no_statistics,
        agents: Collection[str] | None = None,
    ) -> None:
        self._sessions = sessions
        self.statistics = statistics
        self.agents = agents
        self.counts = Shared(lambda: self.sessions.counts())
        self.inbox = Shared(self._find_inbox)
        self.causes = Shared(self._find_causes)
        self._periods = {span: Shared(functools.partial(self._find_periods, span)) for span in _SPANS}

    @classmethod
    def of(cls, source: Source, agents: Collection[str] | None = None) -> Self:
        if isinstance(source, Sessions):
            return cls(lambda: source)
        if isinstance(source, AsyncioPool):  # Its `statistics` blocks.
            return cls(lambda: source.sessions, lambda: anyio.to_thread.run_sync(source.statistics))
        if isinstance(source, Supervisor):

            async def statistics() -> Statistics:
                return source.statistics()

            return cls(lambda: source.sessions, statistics, agents)
        if not isinstance(getattr(source, "sessions", None), Sessions):
            raise ConfigError(
                "the console serves an AsyncioPool, or under Trio a Supervisor, a Cluster or a Sessions, "
                f"not a {type(source).__name__}"
            )
        return cls(lambda: source.sessions)

    @property
    def sessions(self) -> Sessions:
        """Or a pool's, which has the same methods for asyncio."""
        return self._sessions()

    async def figures(self, span: Span) -> Figures:
        return Figures(
            counts=await self.counts.get(),
            every=_SPANS[span][1],
            periods=await self._periods[span].get(),
            statistics=await self.statistics(),
        )

    async def _find_periods(self, span: Span) -> list[Period]:
        """The last of them is still going on."""
        count, every = _SPANS[span]
        since = (time.time() // every - count + 1) * every
        periods = [Period(start=since + index * every) for index in range(count)]
        for total in await self.sessions.totals(ended_after=since, every=every):
            period = periods[min(round((total.start - since) / every), count - 1)]
            setattr(period, total.status, getattr(period, total.status) + total.count)
            if total.cost is not None:
                period.cost = (period.cost or 0) + total.cost
        return periods

    async def _find_inbox(self) -> Inbox:
        approvals = await self.sessions.approvals(limit=INBOX_SIZE + 1)
        questions = await self.sessions.questions(limit=INBOX_SIZE + 1)
        more = max(len(approvals), len(questions)) > INBOX_SIZE
        return Inbox(approvals=approvals[:INBOX_SIZE], questions=questions[:INBOX_SIZE], more=more)

    async def _find_causes(self) -> list[Cause]:
        causes: list[Cause] = []
        for status in ("failed", "limited"):
            for total in await self.sessions.totals(status=status):
                newest = await self.sessions.list(
                    status=status, reason=total.reason, newest_first=True, limit=_SAMPLE
                )
                errors = _commonest([(info.id, info.error) for info in newest if info.error])
                causes.append(
                    Cause(
                        status=status,
                        reason=total.reason,
                        count=total.count,
                        sampled=len(newest),
                        errors=errors,
                    )
                )
        return sorted(causes, key=lambda cause: -cause.count)


def _commonest(errors: Sequence[tuple[str, str]]) -> list[Wording]:
    """The few commonest of some sessions' errors, each in the words of the first session that had it."""
    wordings: dict[str, Wording] = {}
    for session_id, error in errors:
        wordings.setdefault(_VARYING.sub("", error), Wording(error=error, session_id=session_id)).count += 1
    return sorted(wordings.values(), key=lambda wording: -wording.count)[:3]

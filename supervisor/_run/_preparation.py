"""Getting a run ready to work: its permit, its deps, and the agent that its record names."""

import contextlib
from collections.abc import Sequence

from msgspec import Struct

from ...agents import Agent, ConfigError
from ...agents._agent import HookedTools, has_session_hooks, instructed
from ...agents._base import describe
from .._log import warn
from .._policy import is_killer
from .._record import entries as e
from .._sessions import expire_approvals
from ._authorisation import check_has_tools
from ._context import RunContext
from ._model import Choice, choices_for
from ._request import RunRequest, agent_at_work
from ._reviews import answer_awaits_review


class Preparation(Struct, eq=False):
    """One run's."""

    _request: RunRequest
    choices: Sequence[Choice]
    """The models of the agent at work."""
    teardown: contextlib.AsyncExitStack | None = None
    """Close it when the run stops, to leave the deps hook's block."""
    _handed_off: e.HandedOff | None = None
    _is_for_work: bool = False
    """A run that only has to end gets no permit, and none of its hooks is asked."""

    def is_ready(self, run: RunContext) -> bool:
        """It is not after a handoff, nor if the run had only to end and then mail came."""
        return self._is_for_work and run.record.handed_off is self._handed_off

    async def get_ready(self, run: RunContext) -> e.Ended | None:
        """Returns how the run ends or pauses, if it cannot be got ready."""
        record = run.record
        if record.run.cancelling:
            return None
        if record.calls or record.holds:
            await expire_approvals(run.services.journal, record)
        agent = run.agent = agent_at_work(record, run.config, run.services)
        if agent is not self._request.config.agent or self._handed_off:
            self.choices = choices_for(agent, run.services)
        self._handed_off = record.handed_off
        self._is_for_work = has_work(run) and not is_killer(record, run.config.limits)
        if not self._is_for_work:
            return None
        if run.parent is None and not run.permits.is_running:
            with run.clock:
                await run.permits.run(run.rank)
        if run.session.uses_deps_hook and (ending := await self._make_deps(run)):
            return ending
        return await self._ask_session_hooks(run, agent) if has_session_hooks(agent) else None

    async def _make_deps(self, run: RunContext) -> e.Ended | None:
        """If the hook fails, the session waits for another try, here or on another worker."""
        maker = run.services.deps
        if maker is None or self.teardown:
            return None
        await run.claim.flush()  # If the hook kills the process, the record must show that this had begun.
        (info,) = await run.services.journal.infos([run.id])
        assert info
        self.teardown = contextlib.AsyncExitStack()
        try:
            async with run.isolated_if_suspect():
                run.session.deps = await maker.make(info, self.teardown)
        except Exception as error:
            return _wait_for_hook(run, f"the deps hook raised {describe(error)}")
        return None

    async def _ask_session_hooks(self, run: RunContext, agent: Agent) -> e.Ended | None:
        """A tools hook is like the deps hook: a submitted session waits for it to be mended."""
        may_wait = isinstance(agent.tools, HookedTools) and self._request.is_adopted
        try:
            async with run.isolated_if_suspect():
                run.agent = await instructed(agent, run.id, run.record.metadata, run.session.deps)
        except Exception as error:
            if not may_wait:
                raise
            return _wait_for_hook(run, f"the agent's hook raised {describe(error)}")
        try:
            check_has_tools(run.record, run.agent)
        except ConfigError as error:
            if may_wait:
                return _wait_for_hook(run, str(error))
            return e.Ended("failed", "config", str(error), paused=True)
        return None


def has_work(run: RunContext) -> bool:
    """Whether it may run a hook, a tool or a model, and does not only have to end."""
    return run.ending_by_record() in (None, e.AWAITING_APPROVAL) or answer_awaits_review(run)


def _wait_for_hook(run: RunContext, problem: str) -> e.Ended:
    warn("session.not_resumed", session_id=run.id, error=problem)
    return e.Ended("waiting", "deps", problem)

"""The steps that have children: `flow.run` and `flow.map`. Each child is a session of its own."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import trio
from msgspec.structs import replace

from ...agents import Agent, ConfigError, Message
from ...agents._agent import children_of, output_of
from ...agents._base import check_number, check_type
from .._errors import SessionBusy
from .._policy import Intent, Job, RunConfig, backoff, checked, config_for
from .._record import NEVER, NOW, Result, Step, result_of_child, shows_as_ended
from .._record import entries as e
from .._run import RunContext, SessionState, check_models
from .._sessions import cancel_children, queue_run
from .._time import wall_time
from ._errors import ChildFailed, StepTimeout
from ._request import Moment

_INHERITED = ("group", "priority", "limits", "retry", "shape", "review", "compact")
_NOBODYS = "(attached)"
_LONGEST_PREFIX = 300
_PAGE = 500
_SOONEST_RECHECK = 5
_LATEST_RECHECK = 600
"""Seconds. A child that only this process can run is lost with it, until a pass attaches it elsewhere."""


class Children:
    """One step's. What it is given here counts only for children that the record does not have yet."""

    def __init__(
        self,
        run: RunContext,
        name: str,
        agent: Agent,
        jobs: Sequence[Job],
        options: Mapping[str, Any],
        *,
        is_map: bool,
        tolerate: int,
        restarts: int,
        timeout: float | None,
    ) -> None:
        check_type("its agent", agent, Agent)
        check_number("tolerate", tolerate, whole=True, zero=True)
        check_number("restarts", restarts, whole=True, zero=True)
        if timeout is not None:
            check_number("timeout", timeout)
        self._run = run
        self._journal = run.services.journal
        self._name = name
        self._agent = agent
        self._jobs = jobs
        self._options = options
        self._is_map = is_map
        self._tolerate = tolerate
        self._restarts = restarts
        self._timeout = timeout or NEVER
        self._is_attached = False
        self._last_seen: Moment | None = None
        """That of the last report which it has acted on."""
        self._failures_seen = 0
        self._given_up: dict[int, None] = {}
        self._recheck_at = NEVER
        self._began: e.StepBegan | None = None
        if not (run.record.steps and name in run.record.steps.by_name):
            self._began = self._entry()  # So that a mistake is raised in the function.

    def begin(self) -> None:
        assert self._began
        self._run.claim.add(replace(self._began, at=wall_time(), trace=self._run.listeners.trace_context()))

    async def advance(self, step: Step) -> None:
        self._last_seen = step.reports.last
        is_new = not step.is_spawned
        if is_new:
            await self._spawn(step)
        if not self._is_attached:
            self._is_attached = True
            self._attach(
                step, [it for it in step.not_completed() if it not in step.reports.failed], is_new=is_new
            )
        if (one_too_many := await self._deal_with_failures(step)) is not None:
            await self.cancel(step)
            self._run.claim.add(e.StepEnded(step.name, "failed", one_too_many))
        elif not (step.moving or step.reports.paused):
            self._run.claim.add(e.StepEnded(step.name, "done"))
        elif wall_time() >= step.since + self._timeout:
            await self.cancel(step)
            self._run.claim.add(e.StepEnded(step.name, "timed_out"))
        elif self._recheck_at <= wall_time():
            self._put_off_recheck(step)

    async def cancel(self, step: Step) -> None:
        await cancel_children(self._journal, self._run.id, [step])

    def due_at(self, step: Step) -> float:
        return NOW if self._has_news(step) else min(step.since + self._timeout, self._recheck_at)

    def came_at(self, step: Step) -> Moment:
        return step.reports.last if self._has_news(step) else (self.due_at(step), 0)

    def _has_news(self, step: Step) -> bool:
        return self._last_seen != step.reports.last

    def outcome(self, step: Step) -> Result | list[Result]:
        assert step.ended
        if step.ended.how == "timed_out":
            raise StepTimeout(step.name, "timed out, and its children were cancelled")
        if step.ended.index is not None:
            raise ChildFailed(step.name, self._result(step, step.ended.index))
        results = [self._result(step, index) for index in range(len(step.began.jobs))]
        misfits = [result for result in results if result.reason == "output_type"]
        if misfits:  # A deploy has changed the type since they answered.
            raise ChildFailed(step.name, misfits[0])
        return results if self._is_map else results[0]

    # Opening them.

    def _entry(self) -> e.StepBegan:
        record = self._run.record
        turn = f"~{record.earlier_turns_with_steps + 1}" if record.earlier_turns_with_steps else ""
        prefix = f"{record.id}{turn}/{self._name}"
        if len(prefix) > _LONGEST_PREFIX:
            prefix = _token_of(prefix)
        jobs = tuple(map(self._child_job, self._jobs))
        kind = "map" if self._is_map else "run"
        return e.StepBegan(self._name, kind, 0, None, jobs, self._spec(self._options), prefix)

    def _child_job(self, job: Job) -> e.ChildJob:
        if not job.input:
            raise ConfigError("a child needs some input")
        options = {**self._options, **job.options}
        metadata = checked(options, "metadata")
        spec = self._spec(options) if job.options.keys() - {"id", "metadata"} else None
        return e.ChildJob(job.input, checked(options, "id"), spec, metadata)

    def _config(self, options: Mapping[str, Any]) -> RunConfig:
        """The workflow's hooks, limits, group and priority hold for its children."""
        above = self._run.config
        inherited = {name: above.options[name] for name in _INHERITED if name in above.options}
        own = {
            name: value
            for name, value in options.items()
            if name != "exclusive" or value not in self._holds()
        }
        if "review" in own:
            own["review"] = (*inherited.get("review", ()), *checked(own, "review"))
        return config_for(self._agent, above.defaults).with_options(inherited).with_options(own)

    def _spec(self, options: Mapping[str, Any]) -> e.RunSpec:
        """A child that other workers could not run from its record goes on a queue that none serves."""
        run, config = self._run, self._config(options)
        check_models(config, run.services)
        spec = config.spec(has_permission=bool(run.services.permission))
        is_known = self._agent in (run.services.agents.get(self._agent.name), *children_of(run.agent))
        has_deps = "deps" in options or (run.session.deps is not None and not run.session.uses_deps_hook)
        is_portable = is_known and not spec.live and not has_deps
        above = run.root.record.queue
        return replace(spec, queue=(None if above == _NOBODYS else above) if is_portable else _NOBODYS)

    def _holds(self) -> tuple[str, ...]:
        root = self._run.root
        place = root.record.opened.child_of if root.record.opened else None
        own = root.config.options.get("exclusive")
        return (*(place.holds if place else ()), *([own] if own else ()))

    async def _spawn(self, step: Step) -> None:
        """The step is on disk before any child is, so no child is an orphan."""
        await self._run.claim.flush()
        for start in range(0, len(step.began.jobs), _PAGE):
            indices = range(start, min(start + _PAGE, len(step.began.jobs)))
            page = [(step.child_id(index), self._opening(step, index)) for index in indices]
            await self._run.claim.confirm()
            firsts: Sequence[e.InboxEntry] = ()
            with trio.CancelScope(shield=True):  # A cancel must find all that this opens.
                firsts = await self._journal.post_many(page)
            for (id, opened), first in zip(page, firsts, strict=True):
                if not (isinstance(first, e.Opened) and first.token == opened.token):
                    raise ConfigError(
                        f"some other session has the id {id!r}; give its child another, with id="
                    )
        self._run.claim.add(e.Spawned(step.position))

    def _opening(self, step: Step, index: int) -> e.Opened:
        run, job = self._run, step.began.jobs[index]
        spec = job.spec or step.began.spec
        assert spec
        assert run.record.opened
        return e.Opened(
            spec.agent,
            _token_of(f"{run.record.opened.token}:{step.position}:{index}"),
            self._metadata(job),
            parent=run.id,
            messages=job.messages,
            spec=spec,
            child_of=e.ChildOf(
                step.name,
                step.position,
                index if self._is_map else None,
                run.audience,
                self._holds(),
                step.began.trace,
            ),
            unknown=tuple(e.Unknown(each.call, each.key) for each in run.root.record.run.unknown),
        )

    def _metadata(self, job: e.ChildJob) -> dict[str, Any]:
        return self._run.record.metadata | (job.metadata or {})

    # Keeping them going.

    def _attach(self, step: Step, indices: Sequence[int], *, is_new: bool) -> None:
        """Those that this supervisor would not claim by itself go on here all the same."""
        run = self._run
        shared = self._config(self._options)
        name = self._agent.name
        is_served = run.services.agents.get(name) is self._agent
        is_spent = run.services.ledger.is_spent_for(run.rank.group)
        for index in indices:
            spec = step.began.jobs[index].spec or step.began.spec
            is_paused = index in step.reports.paused
            is_over_budget = is_spent and is_paused and step.reports.latest[index].ended.reason == "budget"
            if is_over_budget or (is_served and spec and spec.queue != _NOBODYS and spec.agent == name):
                continue
            own = self._options_of(step.began.jobs[index], index)
            options = {**self._options, **own}
            session = SessionState(step.child_id(index), False, {}, options.get("deps"), run.session.age)
            session.root = run.root.session.root or run.root.session
            session.root.descendants = session.root.descendants or set()
            session.root.descendants.add(session.id)
            if "deps" not in options:
                session.uses_deps_hook = run.root.session.uses_deps_hook
                session.deps = None if session.uses_deps_hook else run.session.deps
            run.services.attach_child(session, self._config(options) if own else shared, is_new)
            self._put_off_recheck(step)

    def _options_of(self, child: e.ChildJob, index: int) -> Mapping[str, Any]:
        """Those of this pass's job for a recorded child. The inputs may have come in another order."""
        if index < len(self._jobs) and self._jobs[index].input == child.messages:
            return self._jobs[index].options
        return self._options_by_input.get(child.messages, {})

    @functools.cached_property
    def _options_by_input(self) -> dict[tuple[Message, ...], Mapping[str, Any]]:
        return {job.input: job.options for job in self._jobs if job.options}

    def _put_off_recheck(self, step: Step) -> None:
        if self._journal.poll_interval != NEVER:
            now = wall_time()
            self._recheck_at = now + min(max(_SOONEST_RECHECK, now - step.since), _LATEST_RECHECK)

    async def _deal_with_failures(self, step: Step) -> int | None:
        """Restart the children that have failed, or give them up. Returns any that is not tolerated."""
        while self._failures_seen < len(step.reports.failures):
            index = step.reports.failures[self._failures_seen]
            self._failures_seen += 1
            if index in step.reports.failed and self._may_restart(step, index):
                await self._restart(step, index)
            elif index in step.reports.failed:
                self._given_up[index] = None
            if len(self._given_up) > self._tolerate:  # Unless someone has resumed one of them since.
                self._given_up = {each: None for each in self._given_up if each in step.reports.failed}
            if len(self._given_up) > self._tolerate:
                return index
        return None

    def _may_restart(self, step: Step, index: int) -> bool:
        """One that was cancelled goes on only if the workflow has been resumed since."""
        report = step.reports.latest[index]
        used = report.run - step.reports.first_runs.get(index, 1)
        allowed = 0 if report.ended.status == "cancelled" else self._restarts
        return used < allowed and report.ended.reason != "blocked"

    async def _restart(self, step: Step, index: int) -> None:
        id, number = step.child_id(index), step.reports.latest[index].run
        attempt = number - step.reports.first_runs.get(index, 1) + 1
        policy = self._run.config.policy
        not_before = (
            wall_time() + backoff(attempt, policy.initial_delay, policy.max_delay) if attempt else None
        )
        while await self._is_still_failed(id, number):
            await self._run.claim.confirm()
            try:
                with trio.CancelScope(shield=True):
                    await queue_run(
                        self._journal, id, Intent("resume", rerun=True, not_before=not_before), None, ()
                    )
            except SessionBusy:
                await trio.sleep(0.1)
        self._run.claim.add(e.Restarted(step.position, index, number))
        self._attach(step, [index], is_new=True)

    async def _is_still_failed(self, id: str, number: int) -> bool:
        """Someone may have resumed it, as a pass that then crashed may have."""
        stored = await self._journal.read(id)
        if stored is None:
            raise ConfigError(
                f"its child {id!r} has been forgotten, and cannot go on; give the step a new name"
            )
        run = stored.record.run
        return (
            run.number == number
            and run.ended is not None
            and run.ended.status != "completed"
            and shows_as_ended(run.ended)
        )

    def _result(self, step: Step, index: int) -> Result:
        job = step.began.jobs[index]
        shape = output_of(self._agent)
        return result_of_child(
            step.child_id(index), job.messages, step.outcomes[index], shape, self._metadata(job)
        )


def _token_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

"""Opening a run on a claimed record: holding it to its run spec, and writing its first entries."""

from msgspec import Struct
from msgspec.structs import replace

from ...agents import Agent, ConfigError, Message
from ...agents._agent import (
    HookedTools,
    fingerprint_of,
    is_other_agent,
    is_workflow,
    providers_of,
    tools_of,
)
from .._errors import CannotResume, SessionBusy
from .._journal import Claim
from .._log import warn
from .._policy import AGENT_OPTIONS, RESTRICTIONS, Intent, RunConfig, Start, config_for, screen
from .._record import Descendants, Record, Result, amended, earlier_result, is_unfinished, recorded_result
from .._record import entries as e
from .._sessions import check_monitor, new_id, read_descendants
from ._authorisation import check_has_tools
from ._context import RunContext, Services
from ._handoff import find_agent
from ._state import SessionState
from ._subagent import Delegate


class RunRequest(Struct, eq=False):
    """One caller's wish to run one session."""

    session: SessionState
    config: RunConfig
    intent: Intent
    parent: RunContext | None = None
    claim: Claim | None = None
    """The scheduler comes with this. For anyone else, the runner claims the session."""
    is_adopted: bool = False
    """Whether it was claimed for `agents=`, so that all it needs is in its record."""

    def must_queue(self, config: RunConfig) -> bool:
        """Whether its run is only recorded, since the scheduler alone can give it its turn at `exclusive`."""
        return "exclusive" in config.options and self.claim is None

    def recorded_result(self, record: Record, descendants: Descendants, services: Services) -> Result:
        """What the caller gets when there is nothing to run."""
        agent = answering_agent(record, self.config, services)
        result = recorded_result(record, descendants, agent, self._job_input, self.session.index)
        return amended(result, stale=True) if self._is_stale(record, result, services) else result

    def _is_stale(self, record: Record, result: Result, services: Services) -> bool:
        """Whether another agent gave a job's recorded answer. A supervisor warns of the first."""
        if self.intent.kind != "job" or result.status not in ("completed", "limited") or not record.spec:
            return False
        is_stale = is_other_agent(record.spec.fingerprint, fingerprint_of(self.config.agent))
        if is_stale and not services.has_told_of_stale:
            services.has_told_of_stale = True
            advice = "an earlier agent gave this answer, as Result.stale says; for a new one, use a new id"
            warn("session.stale", session_id=record.id, advice=advice)
        return is_stale

    def earlier_result(self, record: Record) -> Result | None:
        """A job's own result, if its session has since had further turns."""
        return earlier_result(record, self.config.agent, self._job_input, self.session.index)

    @property
    def _job_input(self) -> tuple[Message, ...]:
        return self.intent.messages if self.intent.kind == "job" else ()

    async def open(self, claim: Claim, services: Services) -> RunConfig | None:
        """Add the entries that start or resume the run, and return the config that it runs under.

        It returns `None` if a result that the record has stands. Then, or if it raises, it adds nothing.
        """
        record = claim.record
        start = self.intent.start_on(record)
        if start is None:
            return None
        if record.run.cancelling and not start.is_new_run:  # It only has to end, which needs nothing.
            if start.input:
                raise SessionBusy(f"session {record.id!r} is being cancelled; await its cancel() first")
            return self.config
        descendants: Descendants = (
            await read_descendants(services.journal, record) if record.calls or record.steps else {}
        )
        config, spec = self._under_spec(record, descendants, start, services)
        if self._has_deps(services) and "deps" not in spec.live:
            spec = replace(spec, live=(*spec.live, "deps"))
        if "notify" in self.config.options and start.is_new_run:
            await check_monitor(services.journal, spec)
        is_relabelled = self.intent.kind == "job" and self.session.metadata not in ({}, record.metadata)
        metadata = self.session.metadata if is_relabelled or record.opened is None else record.metadata
        input = await screen(
            config.review, start.input, record.id, metadata, self.session.deps, by_run=config.review_token
        )
        if record.opened is None:
            claim.add(self._first_entry(config))
        elif is_relabelled:
            claim.add(e.Relabelled(metadata))
        if claim.calls_may_run_since is not None:
            for call in record.unanswered():
                if call.is_in_doubt:
                    claim.add(e.Abandoned(call.position, claim.calls_may_run_since))
        if record.handed_off and find_agent(record.agent, config, services.agents) is None:
            claim.add(e.HandedOff(config.agent.name, fingerprint_of(config.agent)))
        queued = self.must_queue(config)
        for entry in start.entries(record, input, spec, after_death=claim.was_abandoned, queued=queued):
            claim.add(entry)
        return config

    def _under_spec(
        self, record: Record, descendants: Descendants, start: Start, services: Services
    ) -> tuple[RunConfig, e.RunSpec]:
        """The config with what the record restores, and the run spec to record. Raises `CannotResume`."""
        by_hand = self.intent.kind == "step"
        has_permission = bool(services.permission)
        if record.opened is None:
            return self.config, self.config.spec(by_hand=by_hand, has_permission=has_permission)
        try:
            if record.is_subagent and self.parent is None:
                root = record.opened.root or record.parent
                raise ConfigError(f"it is a subagent's. Run session {root!r}, which goes on with it")
            self._check_has_deps(record, start, services)
            _check_has_hooks(record, self.config, services)
            if record.steps and not is_workflow(agent_at_work(record, self.config, services)):
                raise ConfigError(f"it is a workflow's, and {self.config.agent.name!r} is no workflow")
            config, spec = _restore(self.config, record, start, services)
            if start.is_new_run:
                config = _under_own_options(config, record, start.lasting)
            else:
                _check_tree_has_tools(record, descendants, config, services)
        except ConfigError as error:
            raise CannotResume(f"session {record.id!r} was left as it is: {error}") from None
        if not (start.is_new_run or record.handed_off) and record.agent != config.agent.name:
            warn("session.agent_changed", session_id=record.id, was=record.agent, now=config.agent.name)
        return config, spec or config.spec(by_hand=by_hand, has_permission=has_permission)

    def _has_deps(self, services: Services) -> bool:
        return (services.deps if self.session.uses_deps_hook else self.session.deps) is not None

    def _check_has_deps(self, record: Record, start: Start, services: Services) -> None:
        """A caller who begins a new run may do without them. A run that goes on may not."""
        if self._has_deps(services) or record.spec is None or "deps" not in record.spec.live:
            return
        if self.session.uses_deps_hook:
            raise ConfigError("it was run with deps=; give the supervisor a deps hook that makes them again")
        if not start.is_new_run:
            raise ConfigError("it was run with deps=, which a record cannot hold; give that again")

    def _first_entry(self, config: RunConfig) -> e.Opened:
        opened = e.Opened(config.agent.name, new_id(), self.session.metadata)
        if self.parent is None:
            return opened
        return replace(opened, parent=self.parent.id, root=self.parent.root.id)


def _restore(
    config: RunConfig, record: Record, start: Start, services: Services
) -> tuple[RunConfig, e.RunSpec | None]:
    """The config over the recorded options, and the record's own run spec if that is to stay as it is."""
    spec = record.spec
    if spec is None:
        return config, None
    is_handed_on = record.handed_off is not None and config.agent.name != spec.agent
    if not is_handed_on or start.input:
        return config.restored(spec, start.inherits), None
    # The options that set an agent's fields are the first agent's, should the conversation go back to it.
    if first := find_agent(spec.agent, config, services.agents):
        config = config_for(first, config.defaults).with_options(config.options)
        return config.restored(spec, start.inherits), None
    return config.restored(spec, start.inherits - AGENT_OPTIONS), None if start.is_new_run else spec


def _under_own_options(config: RunConfig, record: Record, names: frozenset[str]) -> RunConfig:
    """Those that a session was made with hold for all its runs."""
    spec = record.first_spec
    if spec is None:
        return config
    is_handed_on = record.handed_off is not None and config.agent.name != spec.agent
    return config.restored(spec, names - AGENT_OPTIONS if is_handed_on else names)


def _check_has_hooks(record: Record, config: RunConfig, services: Services) -> None:
    """Without them, the model could do what they have denied."""
    here = {"permission": services.permission, "review": config.review}
    for name in record.spec.hooks if record.spec else ():
        if not here.get(name):
            raise ConfigError(
                f"it was run under a {name} hook, and this supervisor has none. Give it the same one, "
                f"or if the session needs none any more, {name}=lambda _: Allow()"
            )


def _check_tree_has_tools(
    record: Record, descendants: Descendants, config: RunConfig, services: Services
) -> None:
    """As `check_has_tools`, for a session and for the subagents that it waits for."""
    agent = agent_at_work(record, config, services)
    if is_workflow(agent) or isinstance(agent.tools, HookedTools):  # Only running its code finds its tools.
        return
    check_has_tools(record, agent)
    for call in record.unanswered():
        child = descendants.get(record.key_of(call))
        tool = tools_of(agent).get(call.call.name)
        if child and tool and isinstance(tool.function, Delegate) and is_unfinished(child):
            _check_tree_has_tools(child, descendants, config.for_subagent(tool.function.agent), services)


def agent_at_work(record: Record, config: RunConfig, services: Services) -> Agent:
    """The config's agent, or the one that it has handed off to, as that was last restricted.

    Raises `ConfigError`.
    """
    if record.handed_off is None:
        return config.agent
    agent = find_agent(record.agent, config, services.agents)
    if agent is None:
        raise ConfigError(f"it was handed off to {record.agent!r}, and there is no such agent here")
    providers_of(agent)
    is_given_tools = agent is config.agent and "tools" in config.options
    for spec in record.earlier_specs:
        if spec.agent == agent.name and not is_given_tools:
            return config_for(agent, config.defaults).restored(spec, RESTRICTIONS & AGENT_OPTIONS).agent
    return agent


def answering_agent(record: Record, config: RunConfig, services: Services) -> Agent | None:
    """The one whose type the session's answer has, if this process has it."""
    return find_agent(record.agent, config, services.agents) if record.handed_off else config.agent

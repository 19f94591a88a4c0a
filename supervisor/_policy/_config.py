"""All that governs one run, and how it is recorded as a run spec and restored from them. Pure.

Resuming never widens what a run may do. An option that is given again wins, and one that is not is
restored from the record. If a restriction, a model or instructions cannot be restored,
 the run is not resumed.
"""

import secrets
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
from msgspec import Struct
from msgspec.structs import replace

from ...agents import Agent, Chunk, ConfigError, Tool
from ...agents._agent import HookedTools, as_tools, fingerprint_of, is_workflow, providers_of
from ...agents._base import Hook, Json, check_type, suggest
from .._record import entries as e
from ._compaction import Summarize
from ._hooks import ShapeHook
from ._limits import Limits, merged
from ._options import LIVE, OPTIONS, checked
from ._retry import RetryHook, RetryPolicy
from ._review import ReviewHook, judges

if TYPE_CHECKING:
    from ..events import ToolCallEnded, ToolCallStarted

_DEFAULT_POLICY = RetryPolicy()
AGENT_OPTIONS = frozenset(name for name, option in OPTIONS.items() if option.sets == "agent")
_RECORDED = frozenset(name for name, option in OPTIONS.items() if option.sets != "session")

OF_THE_SESSION = frozenset({"priority", "group", "exclusive"})
RESTRICTIONS = OF_THE_SESSION | {name for name, option in OPTIONS.items() if option.restricts}
EVERYTHING = _RECORDED
LASTING = EVERYTHING - {"notify"}
"""These four are the sets of options that a run can take over from the last."""


class Defaults(Struct, frozen=True, kw_only=True):
    """The supervisor's settings, which a run's options are laid over."""

    limits: Limits
    retry: RetryHook
    shape: ShapeHook | None = None
    review: Sequence[ReviewHook] = ()
    review_token: str = ""
    """Random, if a run has review hooks of its own. It marks their verdicts, as no name of a hook could."""
    compact: Summarize | None = None


class RunConfig(Defaults, frozen=True, kw_only=True, eq=False):
    """Made by `config_for`. Every field but the last three follows from those."""

    agent: Agent
    accepted_only: bool | None = None
    streamed: bool = False
    awaited: bool = False
    on_chunk: Hook[Chunk, object] | None = None
    on_phase: Hook[str, object] | None = None
    on_tool_progress: Hook["ToolCallStarted | ToolCallEnded", object] | None = None
    given_agent: Agent
    defaults: Defaults
    options: Mapping[str, Any] = {}

    @property
    def policy(self) -> RetryPolicy:
        """What bounds an outage: the run's policy, or under a retry hook the default one."""
        return self.retry if isinstance(self.retry, RetryPolicy) else _DEFAULT_POLICY

    @property
    def hides_text(self) -> bool:
        """Whether readers get only an accepted answer. By default they do if hooks judge answers."""
        if self.accepted_only is None:
            return bool(self.review) and any(judges(hook, "answer") for hook in self.review)
        return self.accepted_only

    def with_options(self, options: Mapping[str, Any]) -> "RunConfig":
        """This under further options. Raises `ConfigError`, for a missing key too."""
        if _RECORDED.isdisjoint(options):
            return self
        new = _normalised(options)
        every = _joined(self.options, new)
        changes = {name: value for name, value in new.items() if OPTIONS[name].sets == "run"}
        if "limits" in new:
            changes["limits"] = merged(self.defaults.limits, every["limits"])
        if "review" in new:
            changes["review"] = (*self.defaults.review, *new["review"])
            changes["review_token"] = secrets.token_hex(4)
        if not AGENT_OPTIONS.isdisjoint(new):
            changes["agent"] = _agent_under(self.given_agent, every)
        return replace(self, options=every, **changes)

    def restored(self, spec: e.RunSpec, names: frozenset[str]) -> "RunConfig":
        """This over those of a record's options that are among `names`. Raises `ConfigError`."""
        for name in spec.live:
            is_needed = name in RESTRICTIONS or (
                name in AGENT_OPTIONS and spec.agent == self.given_agent.name
            )
            if name in names and is_needed and name not in self.options:
                raise ConfigError(f"it was run with {name}=, which a record cannot hold; give that again")
        recorded = {name: value for name, value in _from_json(spec.options).items() if name in names}
        if spec.agent != self.given_agent.name:  # They were another agent's, so only restrictions apply.
            unfit = AGENT_OPTIONS - RESTRICTIONS
            recorded = {name: value for name, value in recorded.items() if name not in unfit}
        if not recorded:
            return self
        config = config_for(self.given_agent, self.defaults).with_options(_joined(recorded, self.options))
        return replace(config, review_token=self.review_token)

    def spec(self, *, by_hand: bool = False, has_permission: bool = False) -> e.RunSpec:
        """What the record keeps of this."""
        options = dict(self.options)
        if "tools" in options:
            options["tools"] = [_as_name(tool, self.given_agent) for tool in self.agent.tools]
            if isinstance(self.agent.tools, HookedTools):
                options["tools"] += self.agent.tools.only or ()
        plain, live = _as_json(options)
        hooks = ("permission",) * has_permission + ("review",) * bool(self.defaults.review)
        fingerprint = fingerprint_of(self.agent)
        return e.RunSpec(self.agent.name, fingerprint, plain, live, by_hand, None, hooks, self.hides_text)

    def for_subagent(self, agent: Agent) -> "RunConfig":
        """A subagent is under its parent's limits and hooks, and has none of its callbacks."""
        inherited = {name: getattr(self, name) for name in Defaults.__struct_fields__}
        return config_for(agent, Defaults(**inherited))


def config_for(agent: Agent, defaults: Defaults) -> RunConfig:
    check_type("the first argument", agent, Agent)
    inherited = {name: getattr(defaults, name) for name in Defaults.__struct_fields__}
    return RunConfig(agent=agent, given_agent=agent, defaults=defaults, **inherited)


def spec_under(spec: e.RunSpec, earlier: e.RunSpec | None, names: frozenset[str]) -> e.RunSpec:
    """`RunConfig.restored`, with no agent at hand: `spec` over those of an earlier one's options."""
    if earlier is None:
        return spec
    if earlier.agent != spec.agent:
        names -= AGENT_OPTIONS - RESTRICTIONS
    names -= {*spec.options, *spec.live}
    options = {name: value for name, value in earlier.options.items() if name in names} | spec.options
    live = tuple(sorted({*spec.live, *(name for name in earlier.live if name in names | {"deps"})}))
    hooks = tuple(sorted({*spec.hooks, *earlier.hooks}))
    return replace(
        spec,
        options=options,
        live=live,
        hooks=hooks,
        accepted_only=spec.accepted_only or earlier.accepted_only,
    )


def portable_options(options: Mapping[str, Any]) -> dict[str, Json]:
    """A job's options as JSON, for another process to run it with. Raises `ConfigError` for a live one."""
    recorded = _normalised(options)
    plain, live = _as_json(recorded)
    for name in (*live, *options.keys() & {"deps"}):
        raise ConfigError(f"{name} cannot cross to another machine or process; {OPTIONS[name].elsewhere}")
    # Only the process with the agent knows its tools. The other fields can be checked here.
    fields = {name: recorded[name] for name in AGENT_OPTIONS - {"tools", "tool_choice"} if name in recorded}
    if fields:
        Agent(fields.pop("model", "local"), **fields)
    check_type("tool_choice", recorded.get("tool_choice", ""), str)
    return plain


def _normalised(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are recorded, checked, with `max_iterations` as one of the `limits`."""
    result = {name: checked(options, name) for name in options if name in _RECORDED}
    if "max_iterations" in result:
        cap = Limits(max_iterations=result.pop("max_iterations"))
        result["limits"] = merged(result.get("limits", Limits()), cap)
    return result


def _joined(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Limits join field by field. Of any other option, the one that is `over` wins."""
    both = {**under, **over}
    if "limits" in under and "limits" in over:
        both["limits"] = merged(under["limits"], over["limits"])
    return both


def _as_json(options: Mapping[str, Any]) -> tuple[dict[str, Json], tuple[str, ...]]:
    """The options that JSON can hold, and the names of the rest."""
    encoded = {name: OPTIONS[name].as_json(value) for name, value in options.items()}
    plain = {name: value for name, value in encoded.items() if value is not LIVE}
    return plain, tuple(sorted(encoded.keys() - plain.keys()))


def _from_json(options: Mapping[str, Json]) -> dict[str, Any]:
    try:
        return _normalised({name: OPTIONS[name].from_json(value) for name, value in options.items()})
    except (KeyError, TypeError) as error:
        raise ConfigError(f"this creche does not know one of its options ({error}); upgrade it") from None


def _agent_under(agent: Agent, options: Mapping[str, Any]) -> Agent:
    fields = {name: options[name] for name in AGENT_OPTIONS if name in options}
    if is_workflow(agent):
        raise ConfigError(
            f"the workflow {agent.name} takes no {min(fields)}=; give that to its agents or its steps"
        )
    if "tools" in fields:
        fields["tools"] = _tools_under(agent, fields["tools"])
    changed = attrs.evolve(agent, **fields)
    providers_of(changed)
    return changed


def _tools_under(agent: Agent, given: Sequence[Any]) -> Sequence[Any]:
    """The tools that a run's `tools=` stands for. A name may be of one that a hook has yet to give."""
    own = agent.tools
    if not isinstance(own, HookedTools):
        return [_tool_named(each, agent) if isinstance(each, str) else each for each in given]
    names = [each for each in given if isinstance(each, str)]
    beside = [
        *(each for each in own if each.name in names),
        *(each for each in given if not isinstance(each, str)),
    ]
    return HookedTools(own.hook, names, as_tools(beside))


def _tool_named(name: str, agent: Agent) -> Tool:
    tools = {tool.name: tool for tool in agent.tools}
    if name not in tools:
        raise ConfigError(f"the agent {agent.name!r} has no tool {name!r}; {suggest(name, tools)}")
    return tools[name]


def _as_name(tool: Tool, agent: Agent) -> Tool | str:
    """Its name, if that would find it again. Another tool of the same name might do more."""
    is_own = any(own.name == tool.name and own.function == tool.function for own in agent.tools)
    return tool.name if is_own else tool

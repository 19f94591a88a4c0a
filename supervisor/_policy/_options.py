"""The options that callers give for a job or a run, checked and merged into a `RunConfig`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import attrs
from msgspec import Struct
from msgspec.structs import replace

from ...agents import Agent, Chunk, ConfigError, Message
from ...agents._agent import Model, ToolLike, providers_of
from ...agents._base import Hook, check_type, suggest
from ...agents._core import Role, as_messages
from .._record.entries import Mailed
from ._limits import Limits, merged
from ._retry import RetryHook, RetryPolicy

if TYPE_CHECKING:
    from ..events import ToolCallEnded, ToolCallStarted

Input = str | Iterable[Message]


@attrs.frozen(kw_only=True)
class Outgoing:
    """What a `shape` hook is given. It returns the messages to send; the record keeps them all."""

    messages: list[Message]
    """The conversation, without the agent's instructions."""
    session_id: str
    metadata: Mapping[str, Any]
    deps: Any = attrs.field(repr=False)


ShapeHook = Hook[Outgoing, Iterable[Message]]


class RunOptions(TypedDict, total=False):
    """For one run only. `None` leaves an option as it was."""

    model: Model | None
    tools: Iterable[ToolLike] | None
    instructions: str | None
    temperature: float | None
    max_tokens: int | None
    tool_choice: str | None
    max_iterations: int | None
    limits: Limits | None
    retry: RetryHook | None
    shape: ShapeHook | None
    on_chunk: Hook[Chunk, object] | None
    on_phase: Hook[str, object] | None
    on_tool_progress: Hook["ToolCallStarted | ToolCallEnded", object] | None


class JobOptions(RunOptions, total=False):
    id: str | int | None
    metadata: Mapping[str, Any] | None
    """JSON that is recorded with the session, and shown to its tools, hooks and approvers."""
    deps: Any
    """Live objects for its tools and hooks. They are never stored."""
    priority: float | None
    """Higher goes first. The default is 0."""
    group: str | None
    """Groups of one priority take turns."""
    rerun: bool | None
    """Whether a known session that was limited or cancelled goes on."""


RUN_OPTIONS, JOB_OPTIONS = RunOptions.__optional_keys__, JobOptions.__optional_keys__
_AGENT_OPTIONS = ("model", "tools", "instructions", "temperature", "max_tokens", "tool_choice")
_DEFAULT_POLICY = RetryPolicy()
_HOOKS = ("retry", "shape", "on_chunk", "on_phase", "on_tool_progress")


@attrs.frozen(init=False)
class Job:
    """One piece of work for `map`. Its options beat those given to `map`."""

    input: tuple[Message, ...]
    options: Mapping[str, Any] = attrs.field(repr=False, hash=False)

    def __init__(self, input: Input | None, **options: Unpack[JobOptions]) -> None:
        object.__setattr__(self, "input", messages_of(input))
        object.__setattr__(self, "options", given(options, JOB_OPTIONS))

    @property
    def id(self) -> str | int | None:
        return self.options.get("id")


def messages_of(input: Input | None) -> tuple[Message, ...]:
    return () if input is None else as_messages(input)


def mail_of(text: str, role: Role) -> Mailed:
    if role == "tool":
        raise ConfigError("mail is from the user, the system or the assistant; a tool's result is not mail")
    return Mailed(Message(role, text))


def given(options: Mapping[str, Any], known: frozenset[str]) -> dict[str, Any]:
    """The options that are set. Raises `ConfigError` for a name that is not `known`."""
    for name in options:
        if name not in known:
            raise ConfigError(f"there is no option {name!r} here; {suggest(name, known)}")
    return {name: value for name, value in options.items() if value is not None}


def hooks_of(name: str, hooks: Any) -> Sequence[Any]:
    """An option that takes a hook or a list of hooks, as a list."""
    many: list[Any] = list(hooks) if isinstance(hooks, (list, tuple)) else [] if hooks is None else [hooks]  # pyright: ignore
    for hook in many:
        check_hook(name, hook)
    return many


def check_hook(name: str, hook: object) -> None:
    if isinstance(hook, type) and name in ("retry", "permission"):
        raise ConfigError(f"{name} takes an instance: write {hook.__name__}(...)")
    if not callable(hook):
        raise ConfigError(f"{name} must be a function of one argument, not {hook!r}")


class RunConfig(Struct, frozen=True, kw_only=True, eq=False):
    """Everything that governs one run."""

    agent: Agent
    limits: Limits
    retry: RetryHook
    shape: ShapeHook | None = None
    on_chunk: Hook[Chunk, object] | None = None
    on_phase: Hook[str, object] | None = None
    on_tool_progress: Hook["ToolCallStarted | ToolCallEnded", object] | None = None
    replaces_system: bool = False
    """Whether the agent's instructions stand in for the conversation's own system prompt."""

    @property
    def policy(self) -> RetryPolicy:
        """What bounds an outage: the run's policy, or under a retry hook the default one."""
        return self.retry if isinstance(self.retry, RetryPolicy) else _DEFAULT_POLICY

    def with_options(self, options: Mapping[str, Any]) -> "RunConfig":
        """This plan under the run options among `options`. Raises `ConfigError`, for a missing key too."""
        plan = self
        check_type("the first argument", self.agent, Agent)
        if not RUN_OPTIONS.isdisjoint(options):
            changes: dict[str, Any] = {name: options[name] for name in _HOOKS if name in options}
            for name, hook in changes.items():
                check_hook(name, hook)
            if fields := {name: options[name] for name in _AGENT_OPTIONS if name in options}:
                changes["agent"] = attrs.evolve(self.agent, **fields)
            limits = merged(self.limits, checked_limits(options["limits"])) if "limits" in options else None
            if "max_iterations" in options:
                limits = attrs.evolve(limits or self.limits, max_iterations=options["max_iterations"])
            replaces = self.replaces_system or "instructions" in options
            plan = replace(self, limits=limits or self.limits, replaces_system=replaces, **changes)
        providers_of(plan.agent)
        return plan


def checked_limits(limits: object) -> Limits:
    if not isinstance(limits, Limits):
        raise ConfigError(f"limits must be Limits(...), not {limits!r}")
    return limits

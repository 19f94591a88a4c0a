"""The seam between an agent and its model: a request goes in, and a reply comes out."""

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal, Protocol, get_args

import attrs

from .._base import NO_USAGE, Allowance, ConfigError, Usage
from ._messages import Message
from ._tools import Tool

Reasoning = Literal["none", "low", "medium", "high"]


def check_reasoning(reasoning: object) -> None:
    """Refuse anything but a level of `Reasoning`, or `None`, which leaves it to the model."""
    if reasoning is not None and reasoning not in get_args(Reasoning):
        raise ConfigError(f'reasoning must be "none", "low", "medium" or "high", not {reasoning!r}')


@attrs.frozen
class Chunk:
    """A piece of a streamed reply.

    `kind` is `content`, `thinking`, `tool_call` (a fragment of a name or of arguments), or `reset`:
    forget this reply's chunks, as the attempt failed or its answer was not accepted.
    """

    kind: str
    text: str = ""


OnChunk = Callable[[Chunk], Awaitable[None]]


@attrs.frozen(kw_only=True)
class Request:
    """Everything that a model is asked. `messages` starts with the system prompt, if there is one."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: str = "auto"
    temperature: float | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    output_schema: Mapping[str, Any] | None = None
    reasoning: Reasoning | None = None
    defaults: frozenset[str] = frozenset()
    """Which of `temperature` and `max_tokens` the user did not set, so that a provider may change them."""
    extra: Mapping[str, Any] = attrs.field(factory=dict[str, Any])
    vendor_tools: Sequence[Mapping[str, Any]] = ()
    """Tools that the vendor runs, in its own words."""
    deferred_tools: Sequence[Tool] = ()
    """All that a search can find. Those found so far are in `tools` too, so a provider may ignore this."""


@attrs.frozen
class Reply:
    """A model's reply.

    `stop_reason` is `stop`, `tool_calls`, `length` (cut off), `refusal`, `pause` (call again to go
    on) or `malformed`, in which case `correction` is what the model is told next. A provider may also
    give `overflow`, for a reply that the end of the model's window cut off.
    """

    message: Message
    usage: Usage = NO_USAGE
    stop_reason: str = "stop"
    allowances: Sequence[Allowance] = attrs.field(default=(), kw_only=True)
    correction: str = attrs.field(default="", kw_only=True)
    output: Any = attrs.field(default=None, kw_only=True, eq=False, repr=False)
    """A final answer as the agent's `output_type`, or its text. `call_model` sets it; providers do not."""


is_sent = ContextVar("creche.is_sent", default=True)
"""Whether the task's latest request may have reached its vendor, who may then bill it.

A caller sets it before `complete`. A provider that knows better clears it until the first byte leaves.
"""


class Provider(Protocol):
    """A model. It may also have an `info` attribute that holds a `ModelInfo`."""

    async def complete(self, request: Request, on_chunk: OnChunk | None) -> Reply:
        """Make one attempt, streamed if `on_chunk` is given. Raises `ProviderError`."""
        ...


@attrs.frozen
class ModelInfo:
    """What a provider says about itself."""

    name: str
    gate_key: Hashable = attrs.field(default=None, kw_only=True, repr=False)
    """Providers with equal keys share a rate limit. With none, the provider has a limit of its own."""
    max_concurrency: int | None = attrs.field(default=None, kw_only=True)
    temperature: float | None = attrs.field(default=0.7, kw_only=True)
    """For agents that set none. `None` leaves it to the vendor."""
    max_tokens: int | None = attrs.field(default=4096, kw_only=True)
    context_window: int | None = attrs.field(default=None, kw_only=True)
    """The most tokens that a request and its reply may hold together, if that is known."""
    vendor: object = attrs.field(default=None, kw_only=True, repr=False, eq=False)
    """creche's own providers put here what they know of the vendor's rules."""
    takes_probes: bool = attrs.field(default=True, kw_only=True)
    """Whether a supervisor may send it requests of its own: probes, and repairs that are only guesses."""


def info_of(provider: Provider) -> ModelInfo:
    info = getattr(provider, "info", None)
    return info if isinstance(info, ModelInfo) else ModelInfo(type(provider).__name__)

"""Chains: steps from one mapping to another, for composing agents with each other and with plain code."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Protocol

import attrs
import trio

from ..agents import ConfigError, Message
from ..agents._checks import number
from ..agents._json import dumps
from ._result import Result


class Chain(Protocol):
    """Anything with this one method. By custom it reads `input` and gives `output`."""

    async def invoke(self, values: Mapping[str, Any]) -> dict[str, Any]: ...


@attrs.frozen
class AgentChain:
    """From `supervisor.chain`. Each call is a new session; messages under `history` go before the input."""

    _run: Callable[[list[Message]], Awaitable[Result]]

    async def invoke(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Raises `RunError` unless the run completes."""
        result = await self._run([*values.get("history", ()), Message("user", _text(_input(values)))])
        return {"output": result.raise_for_status().output}


def _chains(given: Iterable[Chain]) -> tuple[Chain, ...]:
    chains = tuple(given) if isinstance(given, Iterable) else ()  # pyright: ignore[reportUnnecessaryIsInstance]
    if not chains or not all(hasattr(chain, "invoke") for chain in chains):
        raise ConfigError(
            "give a list of chains, such as [supervisor.chain(first), supervisor.chain(second)]"
        )
    return chains


@attrs.frozen
class SequentialChain:
    """Chains in a row. Each one's `output` is the next one's `input`, and other keys are carried along."""

    chains: tuple[Chain, ...] = attrs.field(converter=_chains)

    async def invoke(self, values: Mapping[str, Any]) -> dict[str, Any]:
        given, made = dict(values), dict[str, Any]()
        for chain in self.chains:
            made |= await chain.invoke(given)
            given |= {**made, "input": made.get("output", given.get("input"))}
        return made


@attrs.define(eq=False)
class ConversationalChain:
    """A chain with a memory: it passes on the latest `max_turns` inputs and outputs as `history`."""

    chain: Chain
    max_turns: int = attrs.field(default=100, kw_only=True, validator=number(whole=True, optional=False))
    history: list[Message] = attrs.field(factory=list[Message], kw_only=True)
    _lock: trio.Lock = attrs.field(factory=trio.Lock, init=False, repr=False)

    async def invoke(self, values: Mapping[str, Any]) -> dict[str, Any]:
        asked = Message("user", _text(_input(values)))
        async with self._lock:
            made = await self.chain.invoke({**values, "history": list(self.history)})
            answered = Message("assistant", _text(made.get("output", "")))
            self.history = [*self.history, asked, answered][-2 * self.max_turns :]
        return made


def _input(values: Mapping[str, Any]) -> Any:
    if not isinstance(values, Mapping) or "input" not in values:  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ConfigError('a chain takes a mapping with an input: invoke({"input": "..."})')
    return values["input"]


def _text(value: object) -> str:
    return value if isinstance(value, str) else dumps(value).decode()

"""An agent and all that supervises it, as AGENT and the flags describe them."""

import contextlib
import re
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from ...agents import Agent, ConfigError, Tool, Usage
from ...agents._agent import providers_of
from ...agents._core import info_of
from .. import Budget, Limits, Price, RateLimit, RetryPolicy, Summarize
from ..batch import Spending
from ._agent_file import Hook, agent_at, check_rules, hook_at, read_agent_file

_BUDGET = re.compile(r"\$?(\d+\.?\d*|\.\d+)|(\d+\.?\d*) ?([km]?) ?(?:tokens?)?", re.IGNORECASE)


@attrs.frozen(kw_only=True)
class Setup:
    agent: Agent
    """Without the tools of its MCP servers, which `open_agent` adds."""
    tool_choice: str | None = None
    servers: Sequence[Mapping[str, Any]] = ()
    limits: Limits = attrs.Factory(Limits)
    retry: RetryPolicy = attrs.Factory(RetryPolicy)
    permission: Sequence[Hook] = ()
    review: Sequence[Hook] = ()
    compact: Summarize | None = None
    rate_limits: Mapping[str, RateLimit] | None = None
    budget: Budget = attrs.Factory(Budget)

    @property
    def options(self) -> dict[str, Any]:
        """For `open_supervisor`."""
        names = ("limits", "retry", "permission", "review", "compact", "rate_limits", "budget")
        return {name: getattr(self, name) for name in names}

    def batched(self, stragglers: int | None, seconds: int | None) -> "Setup":
        """With its model's calls sent in vendor batches, for at most `seconds`. Raises `ConfigError`."""
        from ...agents import Batched

        model = self.agent.model
        model = model if isinstance(model, Batched) else Batched(model)
        if stragglers:
            model = attrs.evolve(model, stragglers=stragglers)
        if seconds:
            model = attrs.evolve(model, deadline=time.time() + min(seconds, 1e300))
        return attrs.evolve(self, agent=attrs.evolve(self.agent, model=model))

    def check_models(self) -> None:
        """Raises `ConfigError` if a model has no key, or no price under a cap on money."""
        spending = Spending(self.budget)
        for name in (info_of(provider).name for provider in providers_of(self.agent)):
            if self.budget.cost is not None and spending.price(name, Usage()) is None:
                raise ConfigError(
                    f"the budget has no price for {name}; add --price INPUT,OUTPUT for a million tokens, or "
                    "[prices] in the agent file. `pip install 'creche[prices]'` has the vendors' prices. "
                    "Or cap tokens, as in --budget '2M tokens'"
                )

    @contextlib.asynccontextmanager
    async def open_tools(self) -> AsyncGenerator["Setup"]:
        """The same setup with its MCP servers running, and with an `agent` that is whole."""
        async with contextlib.AsyncExitStack() as stack:
            agent = self.agent
            tools = list[Tool](agent.tools)
            for server in self.servers:
                from ...agents.mcp import open_mcp_tools

                tools += await stack.enter_async_context(open_mcp_tools(**server))
            if self.servers or self.tool_choice:
                agent = attrs.evolve(agent, tools=tools, tool_choice=self.tool_choice or agent.tool_choice)
            check_rules(self.permission, agent)
            yield attrs.evolve(self, agent=agent, servers=(), tool_choice=None)

    @contextlib.asynccontextmanager
    async def open_agent(self) -> AsyncGenerator[Agent]:
        """The whole agent, with its MCP servers running and its model loaded."""
        async with self.open_tools() as whole:
            if prepare := getattr(providers_of(whole.agent)[0], "prepare", None):
                await prepare()
            yield whole.agent


def shared_options(setups: Sequence[Setup], remedy: str) -> dict[str, Any]:
    """Those of one supervisor for several agents. Raises `ConfigError` if their files disagree."""
    if any(setup.options != setups[0].options for setup in setups):
        raise ConfigError(
            "agents in one process share their limits, retry, hooks, compaction, rate limits and budget, "
            f"and these files differ; {remedy}"
        )
    return setups[0].options


def load_setup(
    source: str | None,
    *,
    max_iterations: int | None = None,
    permission: str | None = None,
    budget: str | None = None,
    price: str | None = None,
    **fields: Any,
) -> Setup:
    """Read AGENT, and lay the flags over it. `fields` are the agent's own. Raises `ConfigError`."""
    fields = {name: value for name, value in fields.items() if value is not None}
    if source is None:
        parts: dict[str, Any] = {"agent": Agent(**fields)}
    elif source.lower().endswith(".toml"):
        parts = read_agent_file(Path(source), fields)
    elif ":" in source or source.endswith(".py"):
        parts = {"agent": attrs.evolve(agent_at(source, Path()), **fields)}
    else:
        raise ConfigError(f"{source!r} is no agent; name a .toml file, file.py:name or module:name")
    if max_iterations is not None:
        parts["limits"] = attrs.evolve(parts.get("limits", Limits()), max_iterations=max_iterations)
    if permission is not None:
        parts["permission"] = [hook_at(permission, Path())]
    caps, prices = parts.pop("budget", {}), parts.pop("prices", {})
    caps, prices = _caps(caps if budget is None else budget), prices if price is None else _prices(price)
    return Setup(**parts, budget=Budget(**caps, prices=prices))


def _caps(text: str | dict[str, Any]) -> dict[str, Any]:
    if not isinstance(text, str):
        return text
    if not (found := _BUDGET.fullmatch(text.strip().replace("_", ""))):
        raise ConfigError(f"a budget is money, such as 12.50, or tokens, such as '2M tokens'; not {text!r}")
    if found[1]:
        return {"cost": float(found[1])}
    return {"tokens": round(float(found[2]) * {"": 1, "k": 1e3, "m": 1e6}[found[3].lower()])}


def _prices(text: str) -> dict[str, Price]:
    try:
        input, output = map(float, text.split(","))
        return {"*": Price(input, output)}
    except ValueError:
        raise ConfigError(f"--price is INPUT,OUTPUT for a million tokens, as in 3,15; not {text!r}") from None

"""Which of an agent's models a call goes to: its first, a fallback, or a member of a `Balanced`."""

import math
import zlib
from collections.abc import Sequence

from msgspec import Struct

from ....agents import Agent, ModelInfo, Provider
from ....agents._agent import is_batched, is_workflow, members_of, providers_of
from ....agents._agent._repair import Search
from ....agents._core import info_of
from ..._capacity import Caller, Gate
from ..._policy import RetryDeadline, RunConfig, own_summariser
from .._context import Services

_TOO_LONG = 300  # A model that asks for a longer wait than this is as good as down.


class Choice(Struct, eq=False):
    """One of an agent's models, as one run has found it."""

    provider: Provider
    info: ModelInfo
    gate: Gate
    tier: int = 0
    """0 for the agent's model, 1 for its first fallback, and so on. A `Balanced`'s members share one."""
    answered_at: float = -math.inf
    shunned_until: float = -math.inf
    search: Search | None = None
    """For repairs, once the model has refused the call under way."""
    stateless: bool = False
    """Whether the vendor has refused the conversation's reasoning state."""


class Try(Struct, eq=False):
    """One call's dealings with one model."""

    choice: Choice
    caller: Caller
    deadline: RetryDeadline
    not_before: float = -math.inf
    is_refused: bool = False
    """Whether its last error was one that only evidence of another's fault makes worth a retry."""


def choices_for(agent: Agent, services: Services) -> list[Choice]:
    """Raises `ConfigError` if a model has no key, or no price in the budget."""
    choices: list[Choice] = []
    for tier, model in enumerate(() if is_workflow(agent) else providers_of(agent)):
        for provider in members_of(_by_the_ordinary_route(model, tier)):
            info = info_of(provider)
            services.ledger.check_priced(info.name)
            choices.append(Choice(provider, info, services.gates.gate_for(provider, info), tier))
    return choices


def check_models(config: RunConfig, services: Services) -> list[Choice]:
    """As `choices_for` the config's agent, and it raises for the model that writes summaries too."""
    if summariser := own_summariser(config.compact):
        choices_for(summariser, services)
    return choices_for(config.agent, services)


def _by_the_ordinary_route(model: Provider, tier: int) -> Provider:
    """A `Batched` model's stragglers and summaries go by that."""
    if not is_batched(model):
        return model
    from ....agents.providers._batches import ordinary_route

    return ordinary_route(model, is_fallback=tier > 0)


def provider_problem(agent: Agent, services: Services) -> str | None:
    """Why this process cannot serve an agent now, in its provider's words: none of its models answers."""
    problems = [choice.gate.problem for choice in choices_for(agent, services)]
    return problems[0] if problems and all(problems) else None


def candidates(tries: Sequence[Try], now: float) -> Sequence[Try]:
    """The models to ask, best first: down to the first tier that has one up. Those above may get a try."""
    if len(tries) == 1:
        return tries
    usable = [each for each in tries if each.choice.shunned_until <= now] or tries
    last_tier = min((each.choice.tier for each in usable if _is_up(each, now)), default=math.inf)
    chosen = [each for each in usable if each.choice.tier <= last_tier]
    if len(chosen) == 1:
        return chosen
    home = home_of(chosen)
    least = min(_load(each) for each in chosen if each.choice.tier == home.choice.tier)
    if _load(home) > 1.25 * least + 4:  # A cached prompt is worth some imbalance, but not more.
        home = None

    def order(this: Try) -> tuple[int, bool, bool, float]:
        return this.choice.tier, not this.choice.gate.is_due_a_try(now), this is not home, _load(this)

    return sorted(chosen, key=order)


def home_of(tries: Sequence[Try]) -> Try:
    """Where the session's prompt may be cached: where it was last answered, or else as its id has it."""
    first_tier = min(each.choice.tier for each in tries)
    members = [each for each in tries if each.choice.tier == first_tier]
    latest = max(members, key=lambda each: each.choice.answered_at)
    if latest.choice.answered_at > -math.inf:
        return latest
    return members[zlib.crc32(latest.caller.session_id.encode()) % len(members)]


def _is_up(this: Try, now: float) -> bool:
    gate = this.choice.gate
    free_at = max(this.not_before, gate.throttle.held_until)
    return not gate.is_down and free_at - now <= min(_TOO_LONG, this.deadline.policy.max_outage)


def _load(this: Try) -> float:
    gate = this.choice.gate
    return math.inf if gate.is_down else gate.throttle.in_flight

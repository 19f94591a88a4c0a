"""Supervision trees: a tool that runs a child session inside its parent's task."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from msgspec import Struct

from ...agents import Agent, ConfigError, Message, Tool, ToolError, Usage
from ...agents._agent import failure, text_instructions_of
from ...agents._base import Object
from ...agents._core import NO_USAGE
from .._errors import JournalError, RunError, SessionBusy
from .._record import PendingCall, split_approval_id
from .._record import entries as e
from ._attempts import choices_for

if TYPE_CHECKING:
    from ._runner import Runner

_TASK = {"type": "string", "description": "The whole task. The agent sees nothing else of this conversation."}
_OF_THE_ENDPOINT = ("auth", "quota", "outage", "unreachable")


class Delegate(Struct, frozen=True):
    """The function of a `subagent` tool. A supervisor sees it and runs the child itself."""

    agent: Agent

    async def __call__(self, task: str) -> str:
        raise ToolError("a subagent runs only under a supervisor; use supervisor.run")


def subagent(agent: Agent, *, name: str | None = None, description: str | None = None) -> Tool:
    """A tool that hands a `task` to `agent`, under its caller's cancellation, limits and permissions."""
    if not isinstance(agent, Agent):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ConfigError(f"subagent takes an Agent, not {agent!r}")
    about = f"Hand a task to the agent {agent.name!r}, and get its answer. "
    about += text_instructions_of(agent)[:300]
    return Tool(
        name or re.sub(r"[^A-Za-z0-9_-]+", "_", agent.name)[:64],
        about.strip() if description is None else description,
        Delegate(agent),
        {"properties": {"task": _TASK}, "required": ["task"]},
        idempotent=True,  # Running it again reattaches the same child.
    )


async def delegate(
    runner: Runner, pending: PendingCall, to: Delegate, arguments: Object
) -> tuple[Message, Usage] | None:
    """The child's answer and usage, or `None` if it has paused, which pauses its parent too."""
    limits, root = runner.plan.limits, runner.lineage[-1]
    try:
        if limits.max_depth and len(runner.lineage) > limits.max_depth:
            raise ToolError(f"subagents may be {limits.max_depth} deep (max_depth); do this task yourself")
        if limits.max_children and root.descendants >= limits.max_children:
            raise ToolError(f"at most {limits.max_children} subagents run at once (max_children); try later")
        root.descendants += 1
        try:
            result = await runner.run_child(pending, to.agent, arguments["task"])
        finally:
            root.descendants -= 1
    except (ToolError, ConfigError) as error:
        return failure(pending.call, error), NO_USAGE
    except (JournalError, SessionBusy) as error:
        return runner.end_after_step(e.Ended("failed", "journal", str(error)))
    if result.status == "completed":
        return pending.call.result(result.conversation[-1].content), result.usage
    if result.status == "waiting":
        asked = [e.Delegated(*split_approval_id(a.id), a.call, a.reason) for a in result.approvals]
        return runner.end_after_step(e.Ended("waiting", "approval", delegated=tuple(asked)))
    if result.reason in ("budget", "suspended", "journal"):
        return runner.end_after_step(
            e.Ended(result.status, result.reason, result.error and str(result.error))
        )
    if result.reason in _OF_THE_ENDPOINT and _shares_its_only_model(runner, to.agent):
        # The parent would fail too, and once resumed would hand the task to a new child, to be done again.
        runner.error = result.error
        return runner.end_after_step(e.Ended("failed", result.reason, str(result.error), paused=True))
    return failure(pending.call, RunError(result)), result.usage


def _shares_its_only_model(runner: Runner, child: Agent) -> bool:
    return {each.gate for each in runner.choices} <= {each.gate for each in choices_for(child, runner.fleet)}

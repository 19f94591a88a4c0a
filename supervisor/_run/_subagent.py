"""Supervision trees: a tool that runs a child session inside its parent's task."""

import itertools
import re

from msgspec import Struct
from msgspec.structs import replace

from ...agents import Agent, ConfigError, Message, Tool, ToolError
from ...agents._agent import failure, is_workflow, text_instructions_of
from ...agents._base import describe
from .._errors import CannotResume, JournalError, SessionBusy
from .._policy import Intent
from .._record import Descendants, OpenCall, Result, RunError, waits_to_forward_to
from .._record import entries as e
from .._sessions import read_descendants
from ._context import RunContext, program_of
from ._model import choices_for
from ._state import SessionState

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
    about += program_of(agent).description if is_workflow(agent) else text_instructions_of(agent)[:300]
    return Tool(
        name or as_tool_name(agent.name),
        about.strip() if description is None else description,
        Delegate(agent),
        {"properties": {"task": _TASK}, "required": ["task"]},
        idempotent=True,  # Running it again reattaches the same child.
    )


def as_tool_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:64]


async def delegate(run: RunContext, call: OpenCall, to: Delegate, task: str) -> Message | e.Ended:
    """The call's result, or if the child has only paused, the ending with which its parent pauses too."""
    try:
        await _forward_signals(run, call)
        result = await _run_child(run, run.record.key_of(call), to.agent, task)
    except (JournalError, SessionBusy) as error:
        return e.Ended("failed", "journal", str(error))
    except CannotResume as error:
        run.error = error
        return e.Ended("failed", "config", str(error), paused=True)
    except (ToolError, ConfigError) as error:
        return failure(call.call, error)
    if result.status == "completed":
        return call.call.result(result.conversation[-1].content)
    if result.status == "waiting" or result.reason in ("budget", "suspended", "journal"):
        return e.Ended(result.status, result.reason, str(result.error) if result.error else None)
    if isinstance(result.error, AssertionError):  # A user's test must not pass over it.
        run.error = result.error
        return e.Ended("failed", "crash", describe(result.error))
    if result.reason in _OF_THE_ENDPOINT and _shares_its_only_model(run, to.agent):
        # The parent would fail too, and once resumed would hand the task to a new child, to be done again.
        run.error = result.error
        return e.Ended("failed", result.reason, str(result.error), paused=True)
    return failure(call.call, RunError(result))


async def collect_signals(run: RunContext) -> None:
    """Bring into a run's record each signal for its waits that has been sent so far, to it or above it."""
    await run.claim.flush()
    for below, above in itertools.pairwise(run.lineage):
        await above.claim.take_inbox()
        for call in above.record.unanswered():
            if above.record.key_of(call) == below.id:
                await _forward_signals(above, call)
    await run.claim.take_inbox()


async def _forward_signals(run: RunContext, call: OpenCall) -> None:
    """Pass on the signals that the call's subagents wait for. Across a crash, each still arrives once.

    The record first sets a signal aside for one of them, and that is then posted under a key.
    """
    record, journal = run.record, run.services.journal
    descendants: Descendants = await read_descendants(journal, record) if record.signals else {}
    if child := descendants.get(record.key_of(call)):
        for wait in waits_to_forward_to(record, child, descendants):
            # An earlier wait may have had the only one.
            if wait.name and record.signal_named(wait.name, deadline=wait.until):
                run.claim.add(e.Forwarded(call.position, wait.name, wait.session_id))
        await run.claim.flush()
    for number, (to, signal) in enumerate(call.forwarded):
        await journal.post(to, replace(signal, key=f"{record.key_of(call)}:{number}"))


async def _run_child(run: RunContext, id: str, agent: Agent, task: str) -> Result:
    limits = run.config.limits
    root = run.root
    if limits.max_depth and len(run.lineage) > limits.max_depth:
        raise ToolError(f"subagents may be {limits.max_depth} deep (max_depth); do this task yourself")
    if limits.max_children and root.subagents_at_work >= limits.max_children:
        raise ToolError(f"at most {limits.max_children} subagents run at once (max_children); try later")
    child = SessionState(id, False, run.record.metadata, run.session.deps, run.session.age)
    intent = Intent("job", (Message("user", task),))
    root.subagents_at_work += 1
    try:
        return await run.services.run_child(child, run.config.for_subagent(agent), intent, run)
    finally:
        root.subagents_at_work -= 1


def _shares_its_only_model(run: RunContext, child: Agent) -> bool:
    parents = {choice.gate for choice in choices_for(run.agent, run.services)}
    return parents <= {choice.gate for choice in choices_for(child, run.services)}

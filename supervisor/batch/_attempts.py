"""A row's attempts. Each is a session of its own, so a redo leaves the earlier ones in the journal."""

from collections.abc import AsyncIterator, Sequence

from ...agents import Agent
from ...agents._agent import tools_of
from ...agents._schema import context_parameter
from .. import SessionInfo, Sessions


def session_id(row_id: str, attempt: int) -> str:
    """Attempts count from 1, and the first has the row's own id."""
    return row_id if attempt == 1 else f"{row_id}~redo{attempt - 1}"


async def attempts_of(sessions: Sessions | None, row_ids: Sequence[str]) -> list[list[SessionInfo]]:
    """Each row's attempts, oldest first."""
    attempts: list[list[SessionInfo]] = [[] for _ in row_ids]
    open_ended = list(range(len(row_ids)))
    number = 1
    while sessions and open_ended:
        infos = await sessions.get_many([session_id(row_ids[at], number) for at in open_ended])
        found = [(at, info) for at, info in zip(open_ended, infos, strict=True) if info]
        for at, info in found:
            attempts[at].append(info)
        open_ended = [at for at, _ in found]
        number += 1
    return attempts


async def side_effects_of(sessions: Sessions, id: str, agent: Agent) -> AsyncIterator[str]:
    """The tool of each call that a session or its subagents made, and that a new session might repeat.

    A tool that is idempotent by its context's key counts, since a new session has new keys.
    """
    names: list[str] = []
    started: dict[int, bool | None] = {}
    has_children = False
    for entry in await sessions.record(id):
        if entry.kind == "replied":
            names += [call.name for call in entry.messages[0].tool_calls]
        elif entry.kind == "started" and entry.details.get("delegated"):
            has_children = True
        elif entry.kind == "started":
            started[entry.details["position"]] = entry.details.get("idempotent")
        elif entry.kind == "unstarted":
            started.pop(entry.details["position"], None)
    for position, was_idempotent in started.items():
        tool = tools_of(agent).get(names[position])
        if was_idempotent is None:  # A journal of format 1 does not say.
            was_idempotent = tool is not None and tool.idempotent
        if not was_idempotent or (tool is not None and context_parameter(tool.function)):
            yield names[position]
    after = None
    while has_children and (children := await sessions.list(parent=id, after=after)):
        after = children[-1].id
        for child in children:
            async for name in side_effects_of(sessions, child.id, agent):
                yield name

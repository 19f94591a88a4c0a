"""Sessions that wait for approval. Each is all that is needed to resume it, and holds no task."""

import contextvars
from typing import NamedTuple

from .._policy import RunConfig
from .._record import Result
from .._run import SessionState


class Parked(NamedTuple):
    session: SessionState
    plan: RunConfig
    context: contextvars.Context
    askers: frozenset[str]
    """Its id, and those of its subagents that asked."""


class Parking:
    def __init__(self) -> None:
        self.by_asker: dict[str, Parked] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, session: SessionState, plan: RunConfig, result: Result) -> None:
        self.remove(session.id)
        askers = frozenset([session.id, *(approval.session_id for approval in result.approvals)])
        self.by_asker.update(dict.fromkeys(askers, Parked(session, plan, contextvars.copy_context(), askers)))
        self._count += 1

    def remove(self, id: str) -> None:
        if (parked := self.by_asker.get(id)) and parked.session.id == id:
            self._count -= 1
            for asker in parked.askers:
                self.by_asker.pop(asker, None)

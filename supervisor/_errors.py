"""The supervisor's errors. The whole tree is drawn in `creche.agents._base._errors`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..agents import CrecheError

if TYPE_CHECKING:
    from ._record import Result


class JournalError(CrecheError):
    """The journal cannot be opened, read or written."""


class NoJournal(JournalError):
    """A reader found no journal, where a runner would make one."""


class SessionBusy(CrecheError):
    """The session has another runner, in this process or in another."""


class Closed(CrecheError):
    """The supervisor or pool takes no more work."""


class ClusterError(CrecheError):
    """Temporal cannot be reached, or refuses a request."""

    kind = "temporal"
    """The `reason` of a job that it kept from starting."""


class RunError(CrecheError):
    """A run did not complete. `result` says how far it got."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        result = self.result
        detail = f": {result.error}" if result.error else ""
        return f"session {result.session_id!r} ended {result.status} ({result.reason}){detail}"

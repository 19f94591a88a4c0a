"""What the process that holds a `Sessions` adds to it."""

from collections.abc import Mapping, Sequence

from ...agents import Agent
from .._policy import ReviewHook
from .._record import Record


class Host:
    """This one adds nothing. A supervisor's is in `_fleet/_supervisor.py`, and a cluster's in its client.

    Every change is written to the journal first. A host only makes it take effect sooner.
    """

    agents: Mapping[str, Agent] = {}
    """By name, for the types of their answers."""
    review: Sequence[ReviewHook] = ()
    """For input, before it is stored. What is not reviewed here is reviewed by the session's runner."""
    queue: str | None = None
    """The cluster's task queue that its jobs go to."""

    def will_run(self, record: Record) -> bool:
        """Whether this process claims the session when it is due."""
        return False

    async def nudge(self, id: str) -> None:
        """The session at the top of a tree has changed, and may have something to do."""

    async def wait_for_opening(self, id: str) -> None:
        """Return once any run that a caller here has asked for is in the record."""

    async def wait_for_cancelling(self, id: str) -> None:
        """Return once this process has claimed the session if it is due, and ended any cancelled run."""

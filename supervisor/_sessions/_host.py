"""What the process that holds a `Sessions` adds to it."""

from collections.abc import Mapping, Sequence

from ...agents import Agent
from .._policy import ReviewHook
from .._record import entries as e


class Host:
    """This one adds nothing. A supervisor and a cluster each have their own."""

    agents: Mapping[str, Agent] = {}
    """By name, for the types of their answers."""
    review: Sequence[ReviewHook] = ()
    """For input, before it is stored. What is not reviewed here is reviewed by the session's runner."""

    def place(self, opened: e.Opened) -> e.Opened:
        """A submitted job, marked for whoever is to run it."""
        return opened

    async def nudge(self, id: str) -> None:
        """The session at the top of a tree has changed, and may have something to do."""

"""A workflow's place among `max_sessions`. It keeps that only for calls, or it could starve its children."""

import trio

from .._run import RunContext


class Slot:
    def __init__(self, run: RunContext) -> None:
        self.calls = 0
        """How many are under way, or wait for the slot."""
        self._run = run
        self._root = run.root
        self._taking = trio.Lock()

    async def take(self) -> None:
        """For a call that is counted in `calls`. The wait is off the run's clock."""
        permits = self._root.permits
        if not permits.is_running:
            with self._run.clock:
                async with self._taking:
                    if not permits.is_running:
                        await permits.run(self._root.rank)

    def leave_if_unused(self) -> None:
        if not self.calls:
            self._root.permits.release()
            self._root.services.leave_room(self._root.id)

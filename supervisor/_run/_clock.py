"""The time that a run has worked, which `run_timeout` bounds."""

import math

import trio
from msgspec import Struct


class Clock(Struct, eq=False):
    """Cancels `scope` when the allowance is used. `with clock:` stops it, and its parent's, for a wait."""

    _scope: trio.CancelScope
    _parent: "Clock | None"
    _allowance: float = math.inf
    _worked: float = 0
    _since: float | None = None
    _pauses: int = 1
    started_at: float | None = None

    @property
    def elapsed(self) -> float:
        return 0 if self.started_at is None else trio.current_time() - self.started_at

    @property
    def worked(self) -> float:
        return self._worked + (0 if self._since is None else trio.current_time() - self._since)

    def start(self, allowance: float) -> None:
        self._allowance, self.started_at = allowance, trio.current_time()
        self._go()

    def __enter__(self) -> None:
        self._pauses += 1
        self._worked, self._since, self._scope.deadline = self.worked, None, math.inf
        if self._parent:
            self._parent.__enter__()

    def __exit__(self, *_: object) -> None:
        self._go()
        if self._parent:
            self._parent.__exit__()

    def _go(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._since = trio.current_time()
            self._scope.deadline = self._since + self._allowance - self._worked

"""Sending one request to a model, under `model_timeout` and, if it is streamed, `stall_timeout`."""

import math

import trio
from msgspec import Struct

from ....agents import Chunk, ProviderError, Reply, Request
from ....agents._base import interruptible
from ....agents._core import NO_USAGE, is_sent
from .._context import RunContext
from ._billing import estimate
from ._choices import Choice


class Sending(Struct, eq=False):
    """One attempt's. However that ends, it says how far the request got."""

    _run: RunContext
    is_sent: bool = False
    """Whether it may have reached its vendor."""
    received: int = 0
    """The characters that were streamed."""
    _scope: trio.CancelScope | None = None
    _deadline: float = math.inf
    _stall: float = math.inf
    _heard_at: float = 0

    @interruptible
    async def complete(self, choice: Choice, request: Request, timeout: float) -> Reply:
        """Raises `ProviderError`."""
        run = self._run
        on_chunk = None
        self._heard_at = run.clock.now()
        self._deadline = deadline = self._heard_at + timeout
        if run.listeners.is_delivering:
            on_chunk = self._take_chunk
            self._stall = run.config.limits.stall_timeout or math.inf
            deadline = min(deadline, self._heard_at + self._stall)
        with trio.CancelScope(deadline=deadline) as self._scope:
            is_sent.set(True)
            try:
                return await choice.provider.complete(request, on_chunk)
            finally:
                self.is_sent = is_sent.get()
        if self._scope.deadline < self._deadline:
            what = f"was silent for {self._stall:g} s (stall_timeout)"
        else:
            what = f"timed out after {timeout:g} s (model_timeout)"
        usage = estimate(request, 0) if self.is_sent else NO_USAGE
        raise ProviderError(f"{choice.info.name} {what}", retryable=True, usage=usage)

    async def _take_chunk(self, chunk: Chunk) -> None:
        if chunk.text or chunk.kind == "reset":
            self.received += len(chunk.text)
            self._run.listeners.chunk(chunk)
        now = self._run.clock.now()
        if self._scope and now - self._heard_at > self._stall / 100:  # Moving a deadline is dear.
            self._heard_at = now
            self._scope.deadline = min(self._deadline, now + self._stall)

"""One cap on spending, in tokens or in money.

A call reserves its likely cost before it starts. It may start while what is spent and reserved is below the
cap, so the cap is passed by one call at most, and by what calls cost beyond their reservations.
"""

import trio

from ._queue import FairQueue, Rank, Waiter


class Account:
    def __init__(self, cap: float) -> None:
        self.cap = cap
        self.spent = 0.0
        self.reserved = 0.0
        self.wanted = 0.0
        """What those who wait would reserve."""
        self.calls = 0
        """Those that hold a reservation."""
        self._queue = FairQueue[bool]()

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.cap

    @property
    def has_room(self) -> bool:
        return self.spent + self.reserved < self.cap

    def reserve_nowait(self, amount: float) -> bool:
        if self._queue.peek() or not self.has_room:
            return False
        self._take(amount)
        return True

    async def reserve(self, rank: Rank, amount: float) -> bool:
        """Wait until calls in flight have left room. Returns `False` if they have spent it all."""
        waiter = Waiter[bool](rank, amount)
        self._queue.push(waiter)
        self.wanted += amount
        try:
            self.serve()
            await trio.lowlevel.cancel_shielded_checkpoint()
            return await waiter.wait()
        finally:
            self.wanted -= amount

    def release(self, reserved: float) -> None:
        self.calls -= 1
        self.reserved = self.reserved - reserved if self.calls else 0  # Rounding errors must not add up.
        self.serve()

    def charge(self, cost: float) -> None:
        self.spent += cost
        self.serve()

    def serve(self) -> None:
        while (self.is_spent or self.has_room) and (waiter := self._queue.pop()):
            if not self.is_spent:
                self._take(waiter.wish)
            waiter.serve(not self.is_spent)

    def _take(self, amount: float) -> None:
        self.calls += 1
        self.reserved += amount

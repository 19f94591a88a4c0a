"""How large a request one model takes, as its refusals have shown. Pure."""

import math
from collections.abc import Hashable

_MOST = 10_000


class Rooms:
    """Sizes that are known to fit, each under a key for the requests that it holds for."""

    __slots__ = ("_rooms",)

    def __init__(self) -> None:
        self._rooms: dict[Hashable, int] = {}

    def __bool__(self) -> bool:
        return bool(self._rooms)

    def get(self, key: Hashable) -> float:
        """Infinite if nothing is known."""
        return self._rooms.get(key, math.inf)

    def learn(self, key: Hashable, room: int) -> None:
        """Take in a size, unless a smaller one is known. Only the keys that were taught last are kept."""
        self._rooms[key] = min(room, self._rooms.pop(key, room))
        if len(self._rooms) > _MOST:
            del self._rooms[next(iter(self._rooms))]

"""What the supervisor asks of a journal.

Only a session's runner, who holds its `Claim`, adds entries. Everyone else posts, and the runner takes
the posts into the record. A record that is read includes the posts that no runner has taken yet.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from .._record import Record
from .._record import entries as e


class Summary(NamedTuple):
    id: str
    status: str
    """A `Result`'s status, or `running`, `suspended` or `idle`."""
    reason: str | None
    parent: str | None
    updated: float
    """Seconds since 1970."""


class Claim(Protocol):
    record: Record

    def add(self, entry: e.Entry) -> None:
        """Apply an entry to the record, and start to write it."""

    async def flush(self) -> None:
        """Wait until all that was added is durable. Raises `JournalError`, or `SessionBusy` if replaced."""

    async def confirm(self, within: float) -> None:
        """Return once the claim is known to have stood less than `within` seconds ago. Raises as `flush`."""

    async def release(self, ended: e.Ended | None = None) -> bool:
        """Flush, add `ended` and give the session up. It cannot be cancelled, and raises as `flush` does.

        A run may not complete over a post that came at the last moment. Then this takes the post,
        keeps the claim and returns false.
        """
        ...


class Journal(Protocol):
    def watch(self, on_post: Callable[[str], None], parked: Collection[str]) -> None:
        """Have `on_post` called with a session's id when a post comes for one that is claimed or `parked`."""

    async def claim(self, id: str, *, take_over: bool = False) -> Claim:
        """Become a session's runner. Raises `SessionBusy` if another lives, unless `take_over`."""
        ...

    async def post(self, id: str, entry: e.Post) -> e.Post:
        """Record a post, durably. Returns it, or the earlier decision that stands in its place."""
        ...

    async def read(self, id: str) -> Record | None: ...

    async def forget(self, id: str) -> None:
        """Delete a session and its children. Raises `SessionBusy` while it runs."""

    async def sessions(
        self, status: str | None = None, after: str = "", limit: int = 500
    ) -> Sequence[Summary]:
        """One page of sessions, in the order of their ids."""
        ...

    async def read_many(self, ids: Sequence[str]) -> Sequence[Record | None]: ...


def listed_as(record: Record, ended: e.Ended | None = None) -> tuple[str, str | None]:
    """The status and reason under which a session without a runner is listed."""
    ended = ended or record.run.ended
    if ended is None or (ended.status, ended.reason) == (e.SUSPENDED.status, e.SUSPENDED.reason):
        return "suspended" if record.run.number else "idle", None
    return ended.status, ended.reason

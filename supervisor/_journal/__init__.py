"""Where records are kept: in memory, in SQLite or in PostgreSQL, behind one interface."""

import contextlib
import os
from collections.abc import AsyncGenerator

import trio

from ...agents import ConfigError
from ._interface import Claim, Journal, Summary
from ._memory import MemoryJournal

__all__ = ["Claim", "Journal", "Location", "Summary", "open_journal"]

Location = str | os.PathLike[str]


@contextlib.asynccontextmanager
async def open_journal(
    location: Location | None, *, create: bool = True, max_kept: int = 1000
) -> AsyncGenerator[Journal]:
    """The journal at a path or a `postgresql://` URL. Leaving finishes its writes, even if cancelled."""
    if location is None:
        yield MemoryJournal(max_kept)
        return
    if not isinstance(location, (str, os.PathLike)) or not location:  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ConfigError(f"journal must be a path or a postgresql:// URL, not {location!r}")
    from ._durable import DurableJournal
    from ._store import open_store

    store = await trio.to_thread.run_sync(open_store, os.fspath(location), create)
    journal = DurableJournal(store)
    trio.lowlevel.spawn_system_task(journal.serve)  # It must outlast the cancellation of those who write.
    try:
        yield journal
    finally:
        with trio.CancelScope(shield=True):
            await journal.aclose()

"""What clients and workers both read from the journal."""

from ...agents import ConfigError
from .._journal import Journal
from .._record import Record
from .._record import entries as e
from .._sessions import awaits_people


def check_url(journal: object) -> None:
    if not isinstance(journal, str) or not journal.startswith(("postgresql://", "postgres://")):
        raise ConfigError("a cluster's journal must be a postgresql:// URL that every machine can reach")


async def is_due(journal: Journal, record: Record) -> bool:
    """Whether a session is a worker's to run. Until that is false, its run has no result."""
    run = record.run
    if not run.is_unfinished:
        return False
    if run.cancelling or run.ended is None or run.ended.reason == e.SUSPENDED.reason:
        return True
    return run.ended.status == "waiting" and not await awaits_people(journal, record)

"""What clients and workers both read from the journal, and write to it."""

from ...agents import ConfigError
from .. import _entries as e
from .._ending import close_calls
from .._journal import Journal
from .._record import Record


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
    if run.ended.status != "waiting" or any(call.is_waiting for call in record.calls.values()):
        return False
    for asked in run.ended.delegated:
        child = await journal.read(asked.session_id)
        if child and (call := child.calls.get(asked.position)) and call.is_waiting:
            return False
    return True


async def root_of(journal: Journal, id: str) -> Record | None:
    """The session whose workflow runs session `id`: itself, unless it is a subagent's."""
    record = await journal.read(id)
    while record and record.opened and record.opened.parent:
        record = await journal.read(record.opened.parent)
    return record


async def end_run(journal: Journal, record: Record, ended: e.Ended, *, take_over: bool = False) -> None:
    """End the record's run, if it is still unfinished, with no agent at hand. Raises `SessionBusy`."""
    claim, ending = await journal.claim(record.id, take_over=take_over), None
    try:
        if claim.record.run.is_unfinished and claim.record.run.number == record.run.number:
            await close_calls(journal, claim, ended)
            ending = ended
    finally:
        await claim.release(ending)

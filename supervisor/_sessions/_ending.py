"""Ending a run for good: every open call gets its result, and every child session is cancelled."""

import contextlib

from ...agents import Usage
from ...agents._core import NO_USAGE
from .._errors import SessionBusy
from .._journal import Claim, Journal
from .._record import Record
from .._record import entries as e


async def close_calls(journal: Journal, claim: Claim, ended: e.Ended) -> None:
    why = "cancelled" if ended.status == "cancelled" else f"cancelled, as the run ended ({ended.reason})"
    for pending in claim.record.unanswered():
        usage = NO_USAGE
        if pending.started and pending.started.delegated:
            usage = await _cancel_child(journal, claim.record.key_of(pending))
        claim.add(e.Answered(pending.position, pending.cut_short(why), usage))


async def end_run(journal: Journal, record: Record, ended: e.Ended, *, take_over: bool = False) -> Record:
    """End the record's run, if it is still unfinished, with no agent at hand. Raises `SessionBusy`."""
    claim, ending = await journal.claim(record.id, take_over=take_over), None
    try:
        if claim.record.run.is_unfinished and claim.record.run.number == record.run.number:
            await close_calls(journal, claim, ended)
            ending = ended
    finally:
        await claim.release(ending)
    return claim.record


async def _cancel_child(journal: Journal, id: str) -> Usage:
    if (record := await journal.read(id)) is None:
        return NO_USAGE
    if record.run.is_unfinished:
        with contextlib.suppress(SessionBusy):
            record = await end_run(journal, record, e.CANCELLED)
    return record.run.usage

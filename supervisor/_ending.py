"""Ending a run for good: every open call gets its result, and every child session is cancelled."""

import contextlib

from ..agents import Usage
from ..agents._messages import NO_USAGE
from . import _entries as e
from ._errors import SessionBusy
from ._journal import Claim, Journal


async def close_calls(journal: Journal, claim: Claim, ended: e.Ended) -> None:
    why = "cancelled" if ended.status == "cancelled" else f"cancelled, as the run ended ({ended.reason})"
    for open in claim.record.unanswered():
        usage = NO_USAGE
        if open.started and open.started.delegated:
            usage = await _cancel_child(journal, claim.record.key_of(open))
        claim.add(e.Answered(open.position, open.cut_short(why), usage))


async def _cancel_child(journal: Journal, id: str) -> Usage:
    if (record := await journal.read(id)) is None:
        return NO_USAGE
    if record.run.is_unfinished:
        with contextlib.suppress(SessionBusy):
            claim = await journal.claim(id)
            await close_calls(journal, claim, e.CANCELLED)
            await claim.release(e.CANCELLED)
            record = claim.record
    return record.run.usage

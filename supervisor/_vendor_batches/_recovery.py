"""Noticing that a batcher has gone, and settling what it left.

A batcher holds a claim in the journal, on an id that is no session's. Like any claim it lapses the moment
that its process dies, so whoever can take it knows that the batcher is gone.
"""

from collections.abc import AsyncIterator, Sequence

from msgspec.structs import replace

from .._errors import SessionBusy
from .._journal import Claim, Filter, Journal
from .._record import SessionInfo
from .._sessions import Register, change_register, read_register
from ._calls import Again, Member, tell
from ._courier import read_members

_PAGE = 1000


async def claim_post(journal: Journal, batcher_id: str) -> Claim:
    """Raises `SessionBusy` while that batcher lives."""
    return await journal.claim(f"creche-batcher-{batcher_id}")


async def wind_up_if_gone(journal: Journal, batcher_id: str, by: str) -> None:
    """Have the sessions whose calls it never sent make them again, and leave its batches for others."""
    try:
        claim = await claim_post(journal, batcher_id)
    except SessionBusy:
        return
    try:
        register = await read_register(journal)
        if batcher_id in register.batchers:  # Otherwise someone else has just done this.
            await _recall_unsent(journal, register, batcher_id, by)
            await strike_off(journal, batcher_id)
    finally:
        await claim.release()


async def _recall_unsent(journal: Journal, register: Register, batcher_id: str, by: str) -> None:
    sent: set[str] = set()
    for nonce, batch in register.batches.items():
        if batch.owner == batcher_id and not batch.is_read:
            sent.update(member.wait for member in await read_members(journal, nonce))
    async for waits in _batch_waits(journal):
        unsent = [(id, name) for id, name in waits if name.startswith(batcher_id) and name not in sent]
        await tell(journal, by, [(Member(id, name, None, 0, 0), Again()) for id, name in unsent])


async def strike_off(journal: Journal, batcher_id: str) -> None:
    """Take out of the register a batcher that holds no call, and leave its batches for others."""

    def change(register: Register) -> None:
        register.batchers = [each for each in register.batchers if each != batcher_id]
        for nonce, batch in register.batches.items():
            if batch.owner == batcher_id:
                register.batches[nonce] = replace(batch, owner=None)

    await change_register(journal, change)


async def _batch_waits(journal: Journal) -> AsyncIterator[list[tuple[str, str]]]:
    """Pages of session ids, each with the name of its wait for a batch.

    The index has the waits only of sessions that have paused for them. One may also have been stopped just
    before it could, or be taking its mail, so the running are read both before and after the others.
    """
    for status in ("running", "suspended", "waiting", "running", "failed"):
        filter = Filter(status=status, reason={"waiting": "batch", "failed": "crash"}.get(status))
        after = None
        while page := await journal.list(filter, after=after, limit=_PAGE):
            after = page[-1].id
            yield _listed_waits(page) if status == "waiting" else await _recorded_waits(journal, page)


def _listed_waits(infos: Sequence[SessionInfo]) -> list[tuple[str, str]]:
    waits = (wait for info in infos for wait in info.waits)
    return [(wait.session_id, wait.name) for wait in waits if wait.kind == "batch" and wait.name]


async def _recorded_waits(journal: Journal, infos: Sequence[SessionInfo]) -> list[tuple[str, str]]:
    records = [each.record for each in await journal.read_many([info.id for info in infos]) if each]
    return [(each.id, each.awaited_reply.name or "") for each in records if each.awaited_reply]

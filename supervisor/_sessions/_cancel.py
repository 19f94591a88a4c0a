"""The one way to cancel: add `Cancel` to the inbox, and see that someone ends the run.

A supervisor that has the session's agent ends it, so that its hooks and statistics hear of it. If there
is none, the caller does. However a run ends for good, each open call gets its result, and all that the run
has started is cancelled first.
"""

import contextlib
from collections.abc import Iterable

import trio

from ...agents._base import open_plain_nursery
from ...agents._core import NO_USAGE
from .._errors import SessionBusy, UnknownSession
from .._journal import Claim, Journal, OutboxMessage
from .._policy import Limits, blocking_unpassed_answer
from .._record import Active, Record, Step, is_busy, is_unfinished, may_be_adopted
from .._record import entries as e
from ._host import Host
from ._outbox import outbox_for
from ._reading import Snapshot, read_record, root_of
from ._watcher import Watcher

_LEFT_TO_A_WORKER = 2  # Seconds.
_PAGE = 500


async def ask_to_cancel(journal: Journal, host: Host, id: str, by: str | None) -> bool:
    """Record the request. Returns false if there is nothing to cancel."""
    await host.wait_for_opening(id)
    record = await read_record(journal, id)
    if _needs_cancel(record):
        await journal.post(id, e.Cancel(by=by))
    return is_busy(record)


async def wait_until_cancelled(journal: Journal, host: Host, id: str) -> None:
    """Return once the run that a recorded `Cancel` is for has ended."""

    def has_ended(snapshot: Snapshot) -> bool:
        return not (snapshot.record.run.cancelling and is_unfinished(snapshot.record))

    def is_unclaimed(snapshot: Snapshot) -> bool:
        return has_ended(snapshot) or not isinstance(snapshot.state, Active)

    with Watcher(journal, id) as watcher, contextlib.suppress(UnknownSession):
        snapshot = await watcher.read()
        await host.nudge(await root_of(journal, snapshot.record))
        await host.wait_for_cancelling(id)
        if not has_ended(snapshot) and await _has_a_worker(journal, host, snapshot.record):
            with trio.move_on_after(_LEFT_TO_A_WORKER):
                await watcher.until(has_ended)
        while not has_ended(snapshot := await watcher.until(is_unclaimed)):
            with contextlib.suppress(SessionBusy):
                await end_run(journal, snapshot.record, e.CANCELLED)


def _needs_cancel(record: Record) -> bool:
    return record.is_woken or (is_unfinished(record) and not record.run.cancelling)


async def _has_a_worker(journal: Journal, host: Host, record: Record) -> bool:
    if host.will_run(record):
        return True
    return may_be_adopted(record) and any(record.agent in each.agents for each in await journal.workers())


# Ending a run for good.


async def close_calls(journal: Journal, claim: Claim, ended: e.Ended, root: Claim) -> None:
    """Answer the open calls of a run that is about to end, and cancel the subagents that they run.

    Those that had started are noted as unknown in `root`, the highest claim in the tree that is at hand.
    """
    how = "cancelled" if ended.status == "cancelled" else f"cancelled, as the run ended ({ended.reason})"
    record = claim.record
    may_be_reviewed_later = ended.status == "failed" and not record.holds
    if ended.status != "completed" and not may_be_reviewed_later:
        for entry in blocking_unpassed_answer(record, how):
            claim.add(entry)
    steps = list(record.steps.open.values()) if record.steps else []
    if record.steps:  # A child that a step has done with may have been resumed since.
        with_children = steps if ended.status == "completed" else record.steps.by_position.values()
        await cancel_children(journal, record.id, with_children)
    has_result = {call.position for call in record.calls.values() if call.result}
    for call in record.unanswered():
        if steps and call.outcome:  # Its step keeps that.
            continue
        if call.is_in_doubt or (steps and call.started):  # A step that is reopened makes its call afresh.
            root.add(e.Unknown(call.as_run, record.key_of(call)))
        child = await _cancel_subagent(journal, record.key_of(call), root) if call.is_delegated else None
        usage, cost = (child.run.usage, child.run.cost) if child else (NO_USAGE, None)
        claim.add(e.Answered(call.position, call.cut_short(how), usage, cost))
    for step in steps:
        if ended.status == "completed" or step.position not in has_result:  # A later pass gives a result.
            claim.add(e.StepEnded(step.name, "cancelled"))
    if steps and ended.status != "completed":
        claim.add(e.Escaped())


async def end_run(journal: Journal, record: Record, ended: e.Ended, root: Claim | None = None) -> Record:
    """End the record's run, if it is still unfinished, with no agent at hand. Raises `SessionBusy`."""
    claim = await journal.claim(record.id)
    ending, outbox = None, list[OutboxMessage]()
    try:
        if is_unfinished(claim.record) and claim.record.run.number == record.run.number:
            await close_calls(journal, claim, ended, root or claim)
            ending, outbox = ended, outbox_for(claim.record, ended, Limits())
    finally:
        await claim.release(ending, outbox=outbox)
    return claim.record


async def _cancel_subagent(journal: Journal, id: str, root: Claim) -> Record | None:
    if (stored := await journal.read(id)) is None:
        return None
    if is_unfinished(stored.record):
        with contextlib.suppress(SessionBusy):
            return await end_run(journal, stored.record, e.CANCELLED, root)
    return stored.record


async def cancel_children(journal: Journal, parent: str, steps: Iterable[Step]) -> None:
    """Cancel those of some steps' children that exist and have not ended, and wait until they have."""
    ids = [step.child_id(index) for step in steps for index in step.not_completed()]
    asked: list[str] = []
    for start in range(0, len(ids), _PAGE):
        found = await journal.read_many(ids[start : start + _PAGE])
        records = [each.record for each in found if each and each.record.parent == parent]
        await journal.post_many([(record.id, e.Cancel()) for record in records if _needs_cancel(record)])
        asked += [record.id for record in records if is_busy(record)]
    for start in range(0, len(asked), _PAGE):
        async with open_plain_nursery() as nursery:
            for id in asked[start : start + _PAGE]:
                nursery.start_soon(wait_until_cancelled, journal, Host(), id)

"""Claiming sessions, writing their entries, and giving them up.

Every write checks that its runner is still the claimant, so a replaced runner changes nothing. It also
compares the row's version with the last that the runner saw, and so learns of any new posts.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from ..._errors import JournalError, SessionBusy
from ..._record import NOW, Listing, Record
from ..._record import entries as e
from ._blobs import drop_blobs, store_blobs
from ._database import execute_in, insert
from ._edit import Edit
from ._encoding import Encoded
from ._posts import NewPost, add_posts
from ._records import Loaded, Posted
from ._rows import Row


class ClaimRequest(NamedTuple):
    id: str
    take_over: bool
    at: float


class Claimed(NamedTuple):
    loaded: Loaded
    version: int
    was_abandoned: bool


class Release(NamedTuple):
    ended: Encoded | None = None
    is_completion: bool = False
    outbox: Sequence[NewPost] = ()


class Write(Struct, gc=False):
    id: str
    version: int
    """The last that the runner has seen."""
    start: int
    """The number of the first entry."""
    entries: Sequence[Encoded] = ()
    taken: Sequence[int] = ()
    """The numbers of the posts that are among the entries."""
    listing: Listing | None = None
    """The session's new listing. A release without one has it worked out from what is stored."""
    release: Release | None = None


class Written(NamedTuple):
    version: int
    posts: Sequence[Posted] = ()
    """Those that the runner has yet to take."""
    is_released: bool = False


def claim(edit: Edit, requests: Sequence[ClaimRequest]) -> list[Claimed | Exception]:
    edit.lock((each.id for each in requests), create={each.id: each.at for each in requests})
    rows = [edit.rows[each.id] for each in requests]
    orphans = edit.runners.orphans(rows)
    granted = {
        row.id: row
        for row, request in zip(rows, requests, strict=True)
        if row.claimant in (None, edit.runners.me) or row.id in orphans or request.take_over
    }
    loaded = edit.records.load(
        {id: row.incarnation for id, row in granted.items() if row.is_session}, keep=True
    )
    answers: list[Claimed | Exception] = []
    for row in rows:
        found = loaded.get(row.id) or Loaded(Record(row.id), 0, ())
        if row.id not in granted:
            answers.append(_busy(row.id))
        elif isinstance(found, JournalError):
            answers.append(found)
        else:
            _grant(edit, row, is_orphan=row.id in orphans)
            answers.append(Claimed(found, row.version, bool(row.abandoned)))
    return answers


def _grant(edit: Edit, row: Row, *, is_orphan: bool) -> None:
    if row.is_session:
        is_taken_over = row.claimant not in (None, edit.runners.me)
        row.abandoned = int(row.abandoned or is_orphan or is_taken_over)
        row.status = "running"
        row.reason = None
    row.claimant = edit.runners.me
    row.released_by = None
    row.due = None
    edit.touch(row)


def write(edit: Edit, writes: Sequence[Write]) -> list[Written | Exception]:
    recipients = [letter.id for each in writes if each.release for letter in each.release.outbox]
    edit.lock([*(each.id for each in writes), *recipients])
    mine = [
        each for each in writes if each.id in edit.rows and edit.rows[each.id].claimant == edit.runners.me
    ]
    taken = [number for each in mine for number in each.taken]
    execute_in(edit.db, "UPDATE posts SET taken = 1 WHERE number IN ({})", taken)
    untaken = edit.records.untaken(each.id for each in mine if each.version != edit.rows[each.id].version)

    answers: dict[str, Written] = {}
    for each in mine:
        posts = untaken.get(each.id, ())
        posts = () if isinstance(posts, JournalError) else posts  # The session's next reader is told.
        is_released = each.release is not None and not _is_held_back(each.release, posts)
        answers[each.id] = Written(edit.rows[each.id].version, posts, is_released)

    _add_entries(edit, mine, answers)
    _update_rows(edit, mine, answers)
    releases = [each.release for each in mine if each.release and answers[each.id].is_released]
    if letters := [letter for release in releases for letter in release.outbox]:
        add_posts(edit, letters)
    return [answers.get(each.id) or _not_mine(edit, each) for each in writes]


def _is_held_back(release: Release, posts: Sequence[Posted]) -> bool:
    return release.is_completion and any(isinstance(each.entry, (e.Mailed, e.Cancel)) for each in posts)


def _add_entries(edit: Edit, writes: Sequence[Write], answers: dict[str, Written]) -> None:
    added: list[tuple[str, int, Encoded]] = []
    for each in writes:
        entries = each.entries
        if each.release and each.release.ended and answers[each.id].is_released:
            entries = [*entries, each.release.ended]
        if entries:
            edit.news.written.add(each.id)
            added += [(each.id, seq, entry) for seq, entry in enumerate(entries, each.start)]
    insert(edit.db, "entries (session, seq, entry, at)", [(id, seq, it.text, it.at) for id, seq, it in added])
    store_blobs(edit.db, ((id, entry.files) for id, _, entry in added if entry.files))


def _update_rows(edit: Edit, writes: Sequence[Write], answers: dict[str, Written]) -> None:
    stale: list[Row] = []
    released: list[Row] = []
    for each in writes:
        row = edit.rows[each.id]
        answer = answers[each.id]
        if answer.is_released:
            row.claimant = None
            row.released_by = edit.runners.me
            row.abandoned = 0
            if row.is_session:
                row.status = "suspended"  # Unless its record can be read, and says otherwise.
            released.append(row)
        elif each.listing is None:
            continue
        if each.listing is None or answer.posts:  # The runner's listing knows nothing of those posts.
            stale.append(row)
        else:
            row.set_listing(each.listing)
            row.make_due_by(each.listing.due, edit.now)
        row.updated = edit.now
        edit.save(row)
    edit.relist(stale)
    for row in released:
        edit.touch(row)
    _delete(edit, [row.id for row in released if not row.is_session])


def _not_mine(edit: Edit, write: Write) -> Written | SessionBusy:
    row = edit.rows.get(write.id)
    was_released = row.released_by == edit.runners.me if row else not (write.start or write.entries)
    if write.release and was_released:  # The transaction is being repeated.
        return Written(write.version, is_released=True)
    return SessionBusy(f"session {write.id!r} was taken over by another runner, so this one has stopped")


def free_orphans(edit: Edit, ids: Sequence[str]) -> None:
    """Take from sessions the claims of runners that are gone, and make them due."""
    edit.lock(ids)
    for id in sorted(edit.runners.orphans(edit.rows[id] for id in ids if id in edit.rows)):
        row = edit.rows[id]
        row.claimant = None
        if row.is_session:
            row.abandoned = 1
            row.status = "suspended"
            row.make_due_by(NOW, edit.now)
        edit.touch(row)


def set_aside(edit: Edit, ids: Sequence[str]) -> None:
    """Have the trees of damaged sessions due no more, or a scheduler would meet the damage at every look."""
    edit.lock(ids)
    for root in {edit.lineage(edit.rows[id])[-1] for id in ids if id in edit.rows}:
        if root.due is not None and edit.records.is_damaged(root.id):
            root.due = None
            edit.save(root)


def forget(edit: Edit, ids: Sequence[str]) -> list[Exception | None]:
    edit.lock(ids)
    rows = [edit.rows[id] for id in ids if id in edit.rows]
    running = {row.id for row in rows if row.claimant} - edit.runners.orphans(rows)
    doomed = [row.id for row in rows if row.id not in running]
    while doomed:
        _delete(edit, doomed)
        sql = "SELECT id FROM sessions WHERE parent IN ({}) " + edit.db.for_update
        doomed = [id for (id,) in execute_in(edit.db, sql, doomed)]
    return [_busy(id) if id in running else None for id in ids]


def _delete(edit: Edit, ids: Sequence[str]) -> None:
    execute_in(edit.db, "DELETE FROM entries WHERE session IN ({})", ids)
    execute_in(edit.db, "DELETE FROM posts WHERE session IN ({})", ids)
    drop_blobs(edit.db, ids)
    edit.delete_rows(ids)
    for id in ids:
        edit.records.drop(id)


def _busy(id: str) -> SessionBusy:
    return SessionBusy(f"session {id!r} is running under another supervisor; wait for it, or stop that one")

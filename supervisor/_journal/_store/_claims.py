"""Claiming sessions: by id, by id if they are due, or whichever are next in turn."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._errors import JournalError, SessionBusy
from ..._log import warn
from ..._record import NEVER, NOW, Record, due_at, lifecycle, open_children
from ._database import placeholders
from ._due import MOST_AT_ONCE, Schedule, Wanted
from ._edit import Edit
from ._exclusive import unfilled_vacancies
from ._records import Loaded
from ._rows import Row

_LOOK_AGAIN = 0.5  # Seconds, for a session whose worker's lease has run out and is not yet revoked.


class ClaimRequest(NamedTuple):
    id: str
    at: float


class Claimed(NamedTuple):
    loaded: Loaded
    """Its record has had its inbox applied."""
    worker: str
    version: int
    was_abandoned: bool
    lapsed_at: float | None


class Chosen(NamedTuple):
    claims: Sequence[Claimed]
    next_at: float


class Overdue(SessionBusy):
    """The session's worker has let its lease run out. Soon it will have renewed it, or lost it."""


def claim(edit: Edit, requests: Sequence[ClaimRequest]) -> list[Claimed | Exception]:
    rows = [edit.rows[each.id] for each in requests]
    refusals = free_or_refuse(edit, rows)
    loaded = _load(edit, [row for row in rows if row.id not in refusals])
    answers: list[Claimed | Exception] = []
    for row in rows:
        if row.id in edit.claimed:  # Two callers have asked at once.
            refusals[row.id] = _running_here(row.id)
        found = refusals.get(row.id) or loaded.get(row.id) or Loaded(Record(row.id), 0, ())
        answers.append(found if isinstance(found, Exception) else _grant(edit, row, found))
    return answers


def take_these(edit: Edit, ids: Sequence[str]) -> list[Claimed | float | None]:
    rows = {id: edit.rows[id] for id in ids if id in edit.rows and edit.rows[id].is_session}
    refusals = free_or_refuse(edit, list(rows.values()))
    answers = _claim_if_due(edit, [row for id, row in rows.items() if id not in refusals])
    for id, refusal in refusals.items():
        answers[id] = edit.now + _LOOK_AGAIN if isinstance(refusal, Overdue) else NEVER
    return [answers.pop(id, NEVER) if id in rows else None for id in ids]


def take(edit: Edit, schedule: Schedule, wanted: Wanted) -> Chosen:
    _free_sessions_of_the_gone(edit)
    ids, next_at = schedule.choose(edit, wanted)
    if not ids:
        return Chosen((), next_at)
    edit.lock(ids, roots=ids)
    answers = _claim_if_due(edit, [edit.rows[id] for id in ids])
    claims = [answer for id in ids if isinstance(answer := answers[id], Claimed)]
    edit.is_any_left |= 0 < wanted.limit <= len(ids)
    return Chosen(claims, next_at if len(claims) == len(ids) else edit.now)


def _free_sessions_of_the_gone(edit: Edit) -> None:
    edit.flush()
    gone = [id for id, absence in edit.workers.revoke_lapsed().items() if absence.is_final]
    if gone:
        condition = f"adoptable = 1 AND claimant IN ({placeholders(gone)}) LIMIT {MOST_AT_ONCE}"
        free_or_refuse(edit, edit.lock_where(condition, gone))
    edit.lines.update(unfilled_vacancies(edit.db))
    edit.flush()


def free_or_refuse(edit: Edit, rows: Sequence[Row]) -> dict[str, SessionBusy]:
    """Take from sessions the claims of workers that are gone. Gives an error for each that stays claimed."""
    workers = edit.workers
    absent = workers.revoke_lapsed({row.claimant for row in rows if row.claimant})
    refusals: dict[str, SessionBusy] = {}
    freed: list[Row] = []
    for row in rows:
        absence = absent.get(row.claimant or "")
        if row.id in workers.held or row.id in edit.claimed:
            refusals[row.id] = _running_here(row.id)
        elif absence and absence.is_final:
            row.abandoned = int(row.is_session)
            row.lapsed_at = absence.lapsed_at or row.lapsed_at
            freed.append(row)
        elif workers.is_stranded(row):
            freed.append(row)
        elif row.claimant == workers.me:
            refusals[row.id] = _running_here(row.id)
        elif row.claimant:
            refusals[row.id] = (Overdue if absence else SessionBusy)(
                f"session {row.id!r} is running under another supervisor; wait for it, or stop that one"
            )
    for row in freed:
        row.claimant = None
        if row.is_session:
            row.status = "suspended"  # Unless its record can be read, and says otherwise.
        edit.touch(row)
    edit.relist(freed)
    return refusals


def _claim_if_due(edit: Edit, rows: Sequence[Row]) -> dict[str, Claimed | float]:
    """For each of these unclaimed sessions, its claim, or else when it will be due."""
    answers: dict[str, Claimed | float] = dict.fromkeys((row.id for row in rows), NEVER)
    due: list[tuple[Row, Loaded]] = []
    for id, loaded in _load(edit, rows).items():
        row = edit.rows[id]
        time = _due_at(edit, loaded)
        if isinstance(time, JournalError) or isinstance(loaded, JournalError):
            warn("session.not_resumed", session_id=id, error=str(time))
            row.due = None  # Until its next inbox entry, or a worker would meet the damage at every look.
        elif time <= edit.now:
            row.set_due(time if row.due is None else NOW, edit.now)
            due.append((row, loaded))
        else:
            answers[id] = time
            if row.due is None or row.due > edit.now:
                continue
            row.set_due(time, edit.now)
        edit.save(row, wake=False)
    if any(row.is_held_back for row, _ in due):
        edit.flush()  # They join their lines, and those that are first get their values.
    answers.update((row.id, _grant(edit, row, loaded)) for row, loaded in due if not row.is_held_back)
    return answers


def _due_at(edit: Edit, loaded: Loaded | JournalError) -> float | JournalError:
    if isinstance(loaded, JournalError):
        return loaded
    trees = edit.records.trees(dict.fromkeys(open_children(loaded.record)))
    descendants: dict[str, Record] = {}
    for id, record in trees.items():
        if isinstance(record, JournalError):
            return record
        descendants[id] = record
    return due_at(loaded.record, lifecycle(loaded.record), descendants)


def _running_here(id: str) -> SessionBusy:
    return SessionBusy(f"session {id!r} is already running; wait for its result")


def _load(edit: Edit, rows: Sequence[Row]) -> dict[str, Loaded | JournalError]:
    generations = {row.id: row.generation for row in rows if row.is_session}
    return edit.records.load(generations, keep=edit.news.written.isdisjoint(generations))


def _grant(edit: Edit, row: Row, loaded: Loaded) -> Claimed:
    """Only those who follow the session's entries hear of it. To the rest it is under way, as it was."""
    if row.is_session:
        row.status = "running"
    if row.refusal is None:
        row.reason = None
    row.claimant = edit.workers.me
    row.version += 1
    row.updated = edit.now
    edit.save(row)
    edit.claimed.add(row.id)
    edit.news.written.add(row.id)
    return Claimed(loaded, row.claimant, row.version, bool(row.abandoned), row.lapsed_at)

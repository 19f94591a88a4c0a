"""A session's row in the table `sessions`: its listing, who has claimed it, and when it is due."""

import hashlib
import itertools
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from ....agents import Usage
from ....agents._base import clean, dumps
from ....agents._core import NO_USAGE
from ..._record import NEVER, NOW, Listing, SessionInfo, WaitInfo
from ._database import Database, execute_in, insert

UNOPENED = "unopened"
"""The status of a row that a claim has made and not yet written to. It is no session."""

_LONGEST_KEY = 100


class Details(Struct, frozen=True, omit_defaults=True):
    """The part of a listing that no query looks at. It is stored as JSON."""

    agent: str = ""
    group: str | None = None
    error: str | None = None
    waits: tuple[WaitInfo, ...] = ()
    metadata: dict[str, Any] = {}
    usage: Usage = NO_USAGE
    cost: float | None = None
    model: str | None = None
    fingerprint: str | None = None
    input_digest: str | None = None


_decode_details = msgspec.json.Decoder(Details).decode


class Row(Struct, eq=False, gc=False):
    """Its fields are the table's columns. Flags are 0 or 1."""

    id: str
    incarnation: int
    """It tells this session from a forgotten one with its id. It is negative for one from format 1."""
    version: int
    created: float
    """For one from format 1, when it was last updated in that format."""
    updated: float
    status: str = UNOPENED
    """With a claimant it is `running`, whether or not that lives."""
    reason: str | None = None
    parent: str | None = None
    agent: str = ""
    group_name: str = ""
    queue: str = ""
    """These three are as `key_of` gives them."""
    priority: float = 0.0
    adoptable: int = 0
    due: float | None = None
    ready: int | None = None
    """1 once `due` has been seen to pass, and 0 before. `None` if it is not for a scheduler to take."""
    asking_since: float | None = None
    claimant: str | None = None
    """The runner that has claimed it."""
    released_by: str | None = None
    """By this a runner knows its own release, when a lost connection has it repeat one."""
    abandoned: int = 0
    """Whether a claimant has died or been replaced since the last release."""
    details: str = "{}"
    cost: float | None = None
    """For sums, so a subagent's session has none: its parent's includes it."""

    @property
    def is_session(self) -> bool:
        return self.status != UNOPENED

    def set_listing(self, listing: Listing) -> None:
        """All of it but `due`, in which posts have a say too."""
        self.status = "running" if self.claimant else listing.status
        self.reason = None if self.claimant or listing.reason is None else clean(listing.reason)
        self.parent = listing.parent
        self.agent = key_of(listing.agent)
        self.group_name = key_of(listing.group)
        self.queue = key_of(listing.queue)
        self.priority = float(listing.priority)
        self.adoptable = int(listing.is_adoptable)
        self.asking_since = listing.asking_since
        self.cost = None if listing.parent else listing.cost
        details = Details(
            agent=listing.agent,
            group=listing.group,
            error=listing.error,
            waits=listing.waits,
            metadata=listing.metadata,
            usage=listing.usage,
            cost=listing.cost,
            model=listing.model,
            fingerprint=listing.fingerprint,
            input_digest=listing.input_digest,
        )
        self.details = dumps(details).decode()

    def make_due_by(self, time: float | None, now: float) -> None:
        """Bring `due` forward to `time`. `NOW` is stored as the real time, so that the oldest goes first."""
        if time is None or time == NEVER:
            return
        time = now if time == NOW else time
        self.due = time if self.due is None else min(self.due, time)

    def info(self, *, is_orphan: bool) -> SessionInfo:
        """An orphan is a session whose claimant is dead."""
        details = _decode_details(self.details)
        status = "suspended" if is_orphan else self.status
        return SessionInfo(
            id=self.id,
            agent=details.agent,
            status=status,
            reason=self.reason,
            error=None if status in ("running", "suspended") else details.error,
            waits=details.waits if status in ("waiting", "queued") else (),
            group=details.group,
            parent=self.parent,
            metadata=details.metadata,
            created=self.created if self.incarnation >= 0 else None,
            updated=self.updated,
            usage=details.usage,
            cost=details.cost,
            model=details.model,
            fingerprint=details.fingerprint,
            input_digest=details.input_digest,
        )


COLUMNS = ", ".join(Row.__struct_fields__)
_INTO = f"sessions ({COLUMNS})"
_OVERWRITE = "(id) DO UPDATE SET " + ", ".join(
    f"{name} = excluded.{name}" for name in Row.__struct_fields__[2:]
)


def key_of(name: str | None) -> str:
    """A name as an index holds it. No name is the empty text, and one too long for an index is hashed."""
    if name is None:
        return ""
    name = clean(name)
    if 0 < len(name) <= _LONGEST_KEY:
        return name
    return f"sha256:{hashlib.sha256(name.encode()).hexdigest()}"


def new_incarnations() -> Iterator[int]:
    """They rise, so they order sessions that were made at one instant.

    A session's versions count up from its incarnation. These are far apart, so that it does not repeat
    the versions of a forgotten session with its id.
    """
    return itertools.count(secrets.randbits(62), 1 << 20)


def read_rows(db: Database, ids: Iterable[str], *, lock: bool = False) -> dict[str, Row]:
    """Rows are locked in the order of their ids, so that two transactions do not wait for each other."""
    sql = f"SELECT {COLUMNS} FROM sessions WHERE id IN ({{}})"
    if lock and db.for_update:
        sql += f" ORDER BY id {db.for_update}"
    return {values[0]: Row(*values) for values in execute_in(db, sql, sorted(set(ids)))}


def add_rows(db: Database, rows: Iterable[Row]) -> None:
    """Those that exist are left as they are."""
    insert(db, _INTO, list(map(msgspec.structs.astuple, rows)))


def save_rows(db: Database, rows: Iterable[Row], now: float) -> None:
    values: list[tuple[Any, ...]] = []
    for row in rows:
        is_for_scheduler = row.adoptable and row.claimant is None
        row.ready = int(row.due <= now) if is_for_scheduler and row.due is not None else None
        values.append(msgspec.structs.astuple(row))
    insert(db, _INTO, values, _OVERWRITE)

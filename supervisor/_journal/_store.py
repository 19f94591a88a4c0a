"""A journal in a database: the SQL, which SQLite and PostgreSQL share. It runs in one thread at a time.

An operation takes a list and answers each item, in one transaction and a few statements however long the
list. Each is safe to repeat, because a lost connection leaves it unknown whether a commit went through.
"""

import collections
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import attrs
import msgspec

from ...agents import ConfigError
from ...agents._base import dumps
from .._errors import JournalError, SessionBusy
from .._record import Record
from .._record import entries as e
from ._interface import Summary

VERSION = 1

SCHEMA = (
    """CREATE TABLE sessions (
        id TEXT PRIMARY KEY, status TEXT NOT NULL, reason TEXT, parent TEXT, runner TEXT,
        updated DOUBLE PRECISION NOT NULL)""",
    """CREATE TABLE entries (
        session TEXT NOT NULL, seq INTEGER NOT NULL, entry TEXT NOT NULL, PRIMARY KEY (session, seq))""",
    """CREATE TABLE posts (
        number {serial}, session TEXT NOT NULL, key TEXT NOT NULL, entry TEXT NOT NULL,
        taken INTEGER NOT NULL DEFAULT 0, UNIQUE (session, key))""",
    "CREATE INDEX sessions_by_status ON sessions (status, id)",
    "CREATE INDEX sessions_by_parent ON sessions (parent) WHERE parent IS NOT NULL",
    "CREATE INDEX posts_untaken ON posts (session) WHERE taken = 0",
)

_T = TypeVar("_T")
_ROWS = 400  # In one statement.
# A claim makes a row, which is no session if the claim ends before anything is written.
_LISTED = """sessions WHERE (status NOT IN ('running', 'suspended', 'idle')
    OR EXISTS (SELECT 1 FROM entries WHERE session = id)
    OR EXISTS (SELECT 1 FROM posts WHERE session = id))"""
_UNTAKEN = "SELECT number, session, entry FROM posts WHERE taken = 0 AND session IN ({})"
_decode: Callable[[str | bytes], e.Entry] = msgspec.json.Decoder(e.Entry).decode
_decode_post: Callable[[str], e.Post] = msgspec.json.Decoder(e.Post).decode

Rows = Sequence[Sequence[Any]]


class Database(Protocol):
    """What differs between the two databases."""

    name: str
    """For messages, so it holds no password."""
    for_update: str
    """The end of a SELECT that locks its rows."""

    def transact(self, work: Callable[[], _T], *, write: bool) -> _T:
        """Call `work` in one transaction, perhaps more than once. Raises `JournalError`."""
        ...

    def execute(self, sql: str, values: Sequence[Any] = ()) -> Rows:
        """Run a statement whose placeholders are question marks."""
        ...

    def announce(self, runner: str) -> None:
        """In a write transaction: have `runner` count as alive until this closes or the process dies."""

    def is_alive(self, runner: str) -> bool: ...

    def close(self) -> None: ...


class Posted(NamedTuple):
    number: int
    id: str
    entry: e.Post
    taken: bool = False
    earlier: Sequence["Posted"] = ()
    """Posts to the same session that this runner has yet to take, and must take first."""


class Loaded(NamedTuple):
    record: Record
    length: int
    posts: list[Posted]
    """Those that no runner has taken."""


@attrs.define
class Write:
    id: str
    start: int
    entries: list[bytes]
    taken: list[int]
    listing: tuple[str, str | None] | None = None
    """With this, the runner gives the session up."""
    ended: bytes | None = None
    parent: str | None = None


def encode(entry: e.Entry) -> bytes:
    """Raises `ConfigError` for an entry that could not be read back, which would lose its session."""
    try:
        _decode(data := dumps(entry))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ConfigError(f"the journal cannot store this: {error}; use JSON of the declared types") from None
    return data


def open_store(location: str, create: bool) -> "Store":
    if location.startswith(("postgresql://", "postgres://")):
        from ._postgres import Postgres

        return Store(Postgres(location, create=create))
    if "://" in location:
        scheme = location.partition("://")[0]
        raise ConfigError(f"a journal is a file's path or a postgresql:// URL, not a {scheme}:// one")
    from ._sqlite import SQLite

    return Store(SQLite(location, create=create))


class Store:
    def __init__(self, database: Database) -> None:
        self._db, self._runner = database, secrets.token_hex(8)

    def close(self) -> None:
        self._db.close()

    def claim(self, wanted: list[tuple[str, bool]]) -> list[Loaded | Exception]:
        def work() -> list[Loaded | Exception]:
            self._db.announce(self._runner)
            ids = [id for id, _ in wanted]
            self._add_sessions(ids)
            others = self._running_elsewhere(self._lock(ids))
            granted = [id for id, take_over in wanted if take_over or id not in others]
            loaded = self._load(granted)
            self._each(
                "UPDATE sessions SET status = 'running', reason = NULL, runner = ?, updated = ? "
                "WHERE id IN ({})",
                [id for id in granted if isinstance(loaded[id], Loaded)],
                (self._runner, time.time()),
            )
            return [loaded.get(id) or _busy(id) for id in ids]

        return self._db.transact(work, write=True)

    def write(self, writes: list[Write]) -> list[Sequence[Posted] | Exception]:
        def work() -> list[Sequence[Posted] | Exception]:
            sessions = self._lock([write.id for write in writes])
            mine = {id: status for id, status, runner in sessions if runner == self._runner}
            accepted = [write for write in writes if mine.get(write.id) == "running"]  # Or else a repeat.
            self._each(
                "UPDATE posts SET taken = 1 WHERE number IN ({})", [n for w in accepted for n in w.taken]
            )
            late = self._untaken([w.id for w in accepted if w.ended and w.listing == ("completed", None)])
            rows, listings = list[tuple[str, int, str]](), collections.defaultdict[Any, list[str]](list)
            for write in accepted:
                entries = write.entries
                if write.listing and write.id not in late:
                    entries = [*entries, write.ended] if write.ended else entries
                    listings[write.listing].append(write.id)
                rows += [(write.id, seq, data.decode()) for seq, data in enumerate(entries, write.start)]
                if write.parent:
                    self._db.execute("UPDATE sessions SET parent = ? WHERE id = ?", (write.parent, write.id))
            self._insert("entries (session, seq, entry)", rows)
            for listing, ids in listings.items():
                sql = "UPDATE sessions SET status = ?, reason = ?, updated = ? WHERE id IN ({})"
                self._each(sql, ids, (*listing, time.time()))
            return [late.get(w.id, ()) if w.id in mine else _replaced(w.id) for w in writes]

        return self._db.transact(work, write=True)

    def post(self, posts: list[tuple[str, e.Post]]) -> list[Posted | Exception]:
        keys = [_key(entry) for _, entry in posts]

        def standing(id: str, key: str, untaken: Sequence[Posted]) -> Posted | Exception:
            sql = "SELECT number, entry, taken FROM posts WHERE session = ? AND key = ?"
            for number, text, taken in self._db.execute(sql, (id, key)):
                return Posted(number, id, _decode_post(text), bool(taken), untaken)
            return ConfigError(f"there is no session {id!r}; it may have been forgotten")

        def work() -> list[Posted | Exception]:
            self._add_sessions(opened := {id for id, entry in posts if isinstance(entry, e.Opened)})
            held = self._lock(ids := list({id for id, _ in posts}))
            known = opened | {id for (id,) in self._each(f"SELECT id FROM {_LISTED} AND id IN ({{}})", ids)}
            untaken = self._untaken([id for id, *holder in held if holder == ["running", self._runner]])
            rows = [(id, key, dumps(entry).decode()) for (id, entry), key in zip(posts, keys, strict=True)]
            self._insert("posts (session, key, entry)", [row for row in rows if row[0] in known])
            return [standing(id, key, untaken.get(id, ())) for id, key, _ in rows]

        return self._db.transact(work, write=True)

    def read(self, ids: list[str]) -> list[Loaded | Exception]:
        def work() -> list[Loaded | Exception]:
            sessions = self._each("SELECT id, status, runner FROM sessions WHERE id IN ({})", ids)
            loaded, others = self._load([id for id, _, _ in sessions]), self._running_elsewhere(sessions)
            for id in others:
                if isinstance(each := loaded[id], Loaded):
                    each.record.busy = True
            return [loaded.get(id) or Loaded(Record(id), 0, []) for id in ids]

        # Two who read one session each get a record of their own.
        if len(set(ids)) < len(ids):
            return [self.read([id])[0] for id in ids]
        return self._db.transact(work, write=False)

    def untaken(self, any_parked: list[bool]) -> list[tuple[list[Posted], dict[int, str]] | Exception]:
        """The posts for the sessions that this runner holds, and if it has parked any, the `unheard`."""
        sql = """SELECT number, session, entry FROM posts JOIN sessions ON id = session
            WHERE taken = 0 AND status = 'running' AND runner = ?"""
        rows = self._db.transact(lambda: self._db.execute(sql, (self._runner,)), write=False)
        return [(_posted(rows)[0], self.unheard() if any_parked[0] else {})]

    def still_waiting(self, ids: list[str]) -> list[bool | Exception]:
        statuses = self.statuses(ids)
        return [statuses.get(id) == "waiting" for id in ids]

    def forget(self, ids: list[str]) -> list[Exception | None]:
        def work() -> list[Exception | None]:
            others = self._running_elsewhere(self._lock(ids))
            doomed = [id for id in ids if id not in others]
            while doomed:
                for table, column in (("entries", "session"), ("posts", "session"), ("sessions", "id")):
                    self._each(f"DELETE FROM {table} WHERE {column} IN ({{}})", doomed)
                doomed = [id for (id,) in self._each("SELECT id FROM sessions WHERE parent IN ({})", doomed)]
            return [_busy(id) if id in others else None for id in ids]

        return self._db.transact(work, write=True)

    def sessions(self, status: str | None, after: str, limit: int) -> list[Summary]:
        def work() -> list[Summary]:
            dead = self._dead_runners()
            among = f"runner IN ({_marks(dead) or 'NULL'})"
            shown = f"CASE WHEN status = 'running' AND {among} THEN 'suspended' ELSE status END"
            sql, values = (
                f"SELECT id, {shown}, reason, parent, updated FROM {_LISTED} AND id > ?",
                [*dead, after],
            )
            if status in ("running", "suspended"):
                sql, values = f"{sql} AND {shown} = ?", [*values, *dead, status]
            elif status:
                sql, values = f"{sql} AND status = ?", [*values, status]
            return [Summary(*row) for row in self._db.execute(f"{sql} ORDER BY id LIMIT ?", (*values, limit))]

        return self._db.transact(work, write=False)

    def counts(self) -> dict[str, int]:
        def work() -> dict[str, int]:
            counts, dead = collections.Counter[str](), self._dead_runners()
            sql = f"SELECT status, runner, count(*) FROM {_LISTED} GROUP BY status, runner"
            for status, runner, count in self._db.execute(sql):
                counts["suspended" if status == "running" and runner in dead else status] += count
            return counts

        return self._db.transact(work, write=False)

    def statuses(self, ids: Sequence[str]) -> dict[str, str]:
        sql = "SELECT id, status FROM sessions WHERE id IN ({})"
        return {row[0]: row[1] for row in self._db.transact(lambda: self._each(sql, ids), write=False)}

    def unheard(self) -> dict[int, str]:
        sql = """SELECT number, session FROM posts JOIN sessions ON id = session
            WHERE taken = 0 AND status IN ('waiting', 'limited')"""
        return {row[0]: row[1] for row in self._db.transact(lambda: self._db.execute(sql), write=False)}

    def _dead_runners(self) -> list[str]:
        runners = self._db.execute("SELECT DISTINCT runner FROM sessions WHERE status = 'running'")
        return [runner for (runner,) in runners if runner != self._runner and not self._db.is_alive(runner)]

    def _running_elsewhere(self, sessions: Rows) -> set[str]:
        held = {
            id: runner for id, status, runner in sessions if status == "running" and runner != self._runner
        }
        alive = set(filter(self._db.is_alive, set(held.values())))
        return {id for id, runner in held.items() if runner in alive}

    def _add_sessions(self, ids: Iterable[str]) -> None:
        self._insert("sessions (id, status, updated)", [(id, "idle", time.time()) for id in sorted(ids)])

    def _lock(self, ids: Iterable[str]) -> Rows:
        sql = "SELECT id, status, runner FROM sessions WHERE id IN ({}) ORDER BY id " + self._db.for_update
        return self._each(sql, sorted(ids))

    def _load(self, ids: list[str]) -> dict[str, Loaded | Exception]:
        texts: dict[str, list[tuple[int, str]]] = {id: [] for id in ids}
        for id, seq, text in self._each("SELECT session, seq, entry FROM entries WHERE session IN ({})", ids):
            texts[id].append((seq, text))
        posts, damaged = _posted(self._each(_UNTAKEN, ids))
        loaded = {id: self._replay(id, sorted(texts[id])) for id in ids}
        for posted in posts:
            if isinstance(each := loaded[posted.id], Loaded):
                each.posts.append(posted)
        return loaded | {id: self._damaged(id, "a post", error) for id, error in damaged.items()}

    def _replay(self, id: str, texts: list[tuple[int, str]]) -> Loaded | Exception:
        record = Record(id)
        for expected, (seq, text) in enumerate(texts):
            try:
                if seq != expected:
                    raise ValueError("it is missing")
                record.apply(_decode(text))
            except (ValueError, KeyError, TypeError) as error:
                return self._damaged(id, f"entry {expected}", error)
        return Loaded(record, len(texts), [])

    def _damaged(self, id: str, where: str, error: Exception) -> JournalError:
        return JournalError(
            f"{self._db.name} is damaged at {where} of session {id!r} ({error}); "
            "restore it from a backup, or forget that session"
        )

    def _untaken(self, ids: list[str]) -> dict[str, list[Posted]]:
        posts: dict[str, list[Posted]] = {}
        for posted in _posted(self._each(_UNTAKEN, ids))[0]:
            posts.setdefault(posted.id, []).append(posted)
        return posts

    def _each(self, sql: str, keys: Sequence[Any], first: Sequence[Any] = ()) -> Rows:
        """Run `sql` with `keys` in place of its braces."""
        rows: list[Sequence[Any]] = []
        for start in range(0, len(keys), _ROWS):
            part = keys[start : start + _ROWS]
            rows += self._db.execute(sql.format(_marks(part)), (*first, *part))
        return rows

    def _insert(self, table: str, rows: Rows) -> None:
        for start in range(0, len(rows), _ROWS):
            part = rows[start : start + _ROWS]
            marks = ", ".join([f"({_marks(part[0])})"] * len(part))
            sql = f"INSERT INTO {table} VALUES {marks} ON CONFLICT DO NOTHING"
            self._db.execute(sql, [value for row in part for value in row])


def _posted(rows: Rows) -> tuple[list[Posted], dict[str, Exception]]:
    """The posts in their order, and the sessions with one that cannot be read. Those harm no others."""
    posts, damaged = list[Posted](), dict[str, Exception]()
    for number, id, text in sorted(map(tuple, rows)):
        try:
            posts.append(Posted(number, id, _decode_post(text)))
        except (ValueError, TypeError) as error:
            damaged[id] = error
    return posts, damaged


def _marks(values: Sequence[Any]) -> str:
    return ", ".join("?" * len(values))


def _key(entry: e.Post) -> str:
    """Of two posts to a session with one key, only the first stands."""
    if isinstance(entry, e.Decided):
        return f"decided:{entry.position}"
    return "opened" if isinstance(entry, e.Opened) else secrets.token_hex(8)


def _busy(id: str) -> SessionBusy:
    return SessionBusy(f"session {id!r} is running under another supervisor; wait for it, or stop that one")


def _replaced(id: str) -> SessionBusy:
    return SessionBusy(f"session {id!r} was taken over by another runner, so this one has stopped")

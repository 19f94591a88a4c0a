"""From format 1 to format 2. No entry or post is rewritten: the index is made anew from them."""

import itertools
import time

from ..._errors import JournalError
from ._database import Database
from ._format_1 import COLUMNS, convert
from ._records import Records
from ._rows import save_rows
from ._schema import NEW_INDEXES, NEW_TABLES

_PAGE = 256

_MAKE_WAY = (
    "ALTER TABLE entries ADD COLUMN at DOUBLE PRECISION",
    "ALTER TABLE posts ADD COLUMN at DOUBLE PRECISION",
    "DROP INDEX sessions_by_status",
    "DROP INDEX sessions_by_parent",
    "ALTER TABLE sessions RENAME TO old_sessions",
)


def migrate(db: Database) -> None:
    """Call it inside a write transaction that keeps out every other, once no runner of format 1 lives."""
    for statement in (*_MAKE_WAY, *NEW_TABLES):
        db.define(statement)
    records = Records(db, max_kept=0)
    incarnations = itertools.count(-(1 << 62))
    old_rows = db.execute(f"SELECT {COLUMNS} FROM old_sessions ORDER BY id LIMIT {_PAGE}")
    while old_rows:
        rows = convert(db, records, old_rows)
        for row in rows:
            row.incarnation = next(incarnations)
        save_rows(db, rows, time.time())
        sql = f"SELECT {COLUMNS} FROM old_sessions WHERE id > ? ORDER BY id LIMIT {_PAGE}"
        old_rows = db.execute(sql, [old_rows[-1][0]])
    for statement in ("DROP TABLE old_sessions", *NEW_INDEXES):
        db.define(statement)


def refusal_to_migrate(db: Database) -> JournalError:
    return JournalError(
        f"{db.name} has format 1, and a supervisor or worker of an older creche is still using it. "
        "Stop every one of those, then run again: the journal is upgraded as it is opened"
    )

"""A journal's tables, and the SQL that SQLite and PostgreSQL share. It runs in one thread at a time."""

from ._changes import Marks, mark_of
from ._claims import Claimed, ClaimRequest, Release, Write, Written
from ._database import Database, Rows, Snapshot
from ._due import Wanted
from ._edit import News
from ._encoding import Encoded, encode
from ._migration import migrate, refusal_to_migrate
from ._posts import NewPost
from ._records import Posted
from ._schema import TABLES, VERSION, create_tables
from ._shared import Update
from ._store import Postponement, Store

__all__ = [
    "TABLES",
    "VERSION",
    "ClaimRequest",
    "Claimed",
    "Database",
    "Encoded",
    "Marks",
    "NewPost",
    "News",
    "Posted",
    "Postponement",
    "Release",
    "Rows",
    "Snapshot",
    "Store",
    "Update",
    "Wanted",
    "Write",
    "Written",
    "create_tables",
    "encode",
    "mark_of",
    "migrate",
    "refusal_to_migrate",
]

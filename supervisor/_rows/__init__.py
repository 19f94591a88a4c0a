"""Rows of a table as jobs: which columns make the prompt, the id and the metadata. It opens no table."""

from ._cells import MAX_ROW, TOO_LARGE, BadRow, as_text, column_name, no_such_column, spread, tidy, value_at
from ._columns import Columns, content_id
from ._extra import import_for_tables
from ._frames import FrameJobs

__all__ = [
    "MAX_ROW",
    "TOO_LARGE",
    "BadRow",
    "Columns",
    "FrameJobs",
    "as_text",
    "column_name",
    "content_id",
    "import_for_tables",
    "no_such_column",
    "spread",
    "tidy",
    "value_at",
]

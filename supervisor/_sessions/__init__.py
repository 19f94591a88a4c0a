"""Reading and steering the sessions in a journal, with no agent at hand."""

from ._approvals import awaits_people, pending_approvals, record_decision, root_of
from ._ending import close_calls, end_run

__all__ = [
    "awaits_people",
    "close_calls",
    "end_run",
    "pending_approvals",
    "record_decision",
    "root_of",
]

"""What happened in a session, and the state that this adds up to. Pure."""

from ._record import PendingCall, Record, is_pause
from ._result import (
    Approval,
    Result,
    answer_to,
    approval_id,
    approvals_of,
    output_name,
    result_of,
    split_approval_id,
)

__all__ = [
    "Approval",
    "PendingCall",
    "Record",
    "Result",
    "answer_to",
    "approval_id",
    "approvals_of",
    "is_pause",
    "output_name",
    "result_of",
    "split_approval_id",
]

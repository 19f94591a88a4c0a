"""Who may go next, and what has been spent."""

from ._gates import Caller, Gate, Gates, Ticket
from ._ledger import Ledger
from ._queue import Rank, Slots

__all__ = [
    "Caller",
    "Gate",
    "Gates",
    "Ledger",
    "Rank",
    "Slots",
    "Ticket",
]

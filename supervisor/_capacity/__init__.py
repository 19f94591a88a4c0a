"""Who may go next, and what has been spent."""

from ._commons import Commons
from ._gate import Caller, Gate, Ticket, enter_any
from ._gates import Gates
from ._ledger import Ledger, Reservation
from ._queue import Rank
from ._slots import Slots

__all__ = [
    "Caller",
    "Commons",
    "Gate",
    "Gates",
    "Ledger",
    "Rank",
    "Reservation",
    "Slots",
    "Ticket",
    "enter_any",
]

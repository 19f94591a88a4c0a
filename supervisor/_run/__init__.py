"""One claimed session, from its turn in the queue to its result."""

from ._attempts import choices_for
from ._runner import Runner, current_session
from ._state import SessionState, ages, checked_id, session_for
from ._subagent import Delegate, subagent

__all__ = [
    "Delegate",
    "Runner",
    "SessionState",
    "ages",
    "checked_id",
    "choices_for",
    "current_session",
    "session_for",
    "subagent",
]

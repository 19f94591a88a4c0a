"""Many sessions over time: the supervisor, and what is set on it or comes out of it."""

from typing import TYPE_CHECKING

from . import events
from ._chains import Chain, ConversationalChain, SequentialChain
from ._errors import Closed, JournalError, RunError, SessionBusy
from ._limits import Budget, Limits, Price, RateLimit
from ._options import Job, Outgoing
from ._permissions import Allow, Ask, Deny, PermissionRequest, Rules
from ._result import Approval, Result
from ._retry import Failure, GiveUp, Retry, RetryPolicy
from ._session import Session
from ._statistics import Statistics
from ._subagent import subagent
from ._supervisor import Supervisor, open_supervisor

if TYPE_CHECKING:
    from ._pools import AsyncioPool, AsyncioSession, Pool, PoolSession
else:

    def __getattr__(name: str) -> object:
        """The pools load when they are first named, since asyncio is slow to import."""
        if name not in ("AsyncioPool", "AsyncioSession", "Pool", "PoolSession"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _pools

        return getattr(_pools, name)


__all__ = [
    "Allow",
    "Approval",
    "Ask",
    "AsyncioPool",
    "AsyncioSession",
    "Budget",
    "Chain",
    "Closed",
    "ConversationalChain",
    "Deny",
    "Failure",
    "GiveUp",
    "Job",
    "JournalError",
    "Limits",
    "Outgoing",
    "PermissionRequest",
    "Pool",
    "PoolSession",
    "Price",
    "RateLimit",
    "Result",
    "Retry",
    "RetryPolicy",
    "Rules",
    "RunError",
    "SequentialChain",
    "Session",
    "SessionBusy",
    "Statistics",
    "Supervisor",
    "events",
    "open_supervisor",
    "subagent",
]

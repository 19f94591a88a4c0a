"""Many sessions over time: the supervisor, and what is set on it or comes out of it."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import events
    from ._errors import Closed, JournalError, RunError, SessionBusy
    from ._fleet import Session, Supervisor, open_supervisor
    from ._fleet._chains import Chain, ConversationalChain, SequentialChain
    from ._fleet._statistics import GateStatistics, Statistics
    from ._policy import (
        Allow,
        Ask,
        Budget,
        Deny,
        Failure,
        GiveUp,
        Job,
        Limits,
        Outgoing,
        PermissionRequest,
        Price,
        RateLimit,
        Retry,
        RetryPolicy,
        Rules,
    )
    from ._pools import AsyncioPool, AsyncioSession, Pool, PoolSession
    from ._record import Approval, Result
    from ._run import subagent
else:
    # Those that most programs need come first. The pools come last, since asyncio is slow to import.
    _MODULES = (
        "_errors",
        "_record",
        "_policy",
        "_run",
        "_fleet",
        "_fleet._statistics",
        "_fleet._chains",
        "_pools",
    )

    def __getattr__(name: str) -> object:
        """A name loads when it is first used, so that `creche --help` need not wait for any."""
        if name == "events":
            return importlib.import_module(".events", __name__)
        for module in _MODULES if name in __all__ else ():
            if found := vars(importlib.import_module(f".{module}", __name__)).get(name):
                return globals().setdefault(name, found)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
    "GateStatistics",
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

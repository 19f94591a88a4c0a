"""The supervisor on a background thread, for programs that are not written for Trio.

`_bridge` owns the thread and carries calls to it. `_host` sends users' hooks the other way. `_blocking`
and `_asyncio` differ only in how they wait, and take each method's signature from the supervisor's own.
"""

from ._asyncio import AsyncioPool, AsyncioSession, AsyncioSessions
from ._blocking import Pool, PoolSession, PoolSessions

__all__ = ["AsyncioPool", "AsyncioSession", "AsyncioSessions", "Pool", "PoolSession", "PoolSessions"]

"""A nursery that its callers need not know about."""

import contextlib
from collections.abc import AsyncGenerator

import trio


@contextlib.asynccontextmanager
async def open_plain_nursery() -> AsyncGenerator[trio.Nursery]:
    """A nursery that raises a lone exception as itself, so that a plain `except` catches it."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        lone, *others = group.exceptions
        if others:
            raise
    else:
        return
    raise lone  # Outside the handler, so that the group does not become its context.

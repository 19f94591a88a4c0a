"""A nursery that its callers need not know about."""

import contextlib
from collections.abc import AsyncGenerator

import trio


@contextlib.asynccontextmanager
async def open_plain_nursery() -> AsyncGenerator[trio.Nursery]:
    """A nursery that raises a lone exception as itself, so that a plain `except` catches it.

    So too Ctrl-C and `SystemExit`, whichever task they land in.
    """
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        fatal = group.subgroup((KeyboardInterrupt, SystemExit))
        if not fatal and len(group.exceptions) > 1:
            raise
        lone = first_leaf(fatal) if fatal else next(iter(group.exceptions))
    else:
        return
    context = lone.__context__
    try:
        raise lone
    finally:
        lone.__context__ = context  # Raising made the group its context.


def first_leaf(error: BaseException) -> BaseException:
    members: tuple[BaseException, ...] = getattr(error, "exceptions", ())
    return first_leaf(members[0]) if members else error

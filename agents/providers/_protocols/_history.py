"""Fitting a conversation to a protocol that is strict about its history."""

from collections.abc import Sequence

import attrs

from ..._base import Object
from ..._core import Message


def with_distinct_ids(messages: Sequence[Message]) -> list[Message]:
    """The messages, with a new id for each call that reuses an earlier one's, and for its result."""
    distinct = list(messages)
    seen: set[str] = set()
    renamed: dict[str | None, str] = {}
    for position, message in enumerate(messages):
        if message.tool_calls:
            renamed = {call.id: f"{call.id}_{position}" for call in message.tool_calls if call.id in seen}
            seen.update([call.id for call in message.tool_calls])
            if renamed:
                calls = [attrs.evolve(call, id=renamed.get(call.id, call.id)) for call in message.tool_calls]
                distinct[position] = attrs.evolve(message, tool_calls=calls)
        elif message.tool_call_id in renamed:
            distinct[position] = attrs.evolve(message, tool_call_id=renamed[message.tool_call_id])
    return distinct


def replayed(parts: Sequence[Object] | None, kind: str, calls: Sequence[Object]) -> list[Object] | None:
    """A reply's parts as its vendor sent them, but with the `calls` that the record holds.

    Those may have had a name cleaned or an id minted. If they are not one for each part of that
    `kind`, the parts no longer describe the message, and there is nothing to replay.
    """
    if not parts or sum(part.get("type") == kind for part in parts) != len(calls):
        return None
    rest = iter(calls)
    return [part | next(rest) if part.get("type") == kind else part for part in parts]

"""Fitting a conversation to a protocol that is strict about its history."""

from collections.abc import Sequence

import attrs

from ..._base import Object
from ..._core import Message, ToolCall


def with_distinct_ids(messages: Sequence[Message]) -> Sequence[Message]:
    """The messages, with a new id for each call that reuses an earlier one's, and for its result.

    A new id depends only on what came before it, so a growing conversation keeps its cached prefix.
    """
    # Each call has one result, and a result's id is far quicker to reach in a long conversation.
    ids = [message.tool_call_id for message in messages if message.tool_call_id is not None]
    if len(set(ids)) == len(ids):
        return messages
    distinct: list[Message] = []
    seen: set[str] = set()
    awaited: dict[str | None, list[str]] = {}  # For each id in the last reply, those that its calls now have.
    for message in messages:
        if message.tool_calls:
            awaited = {}
            calls = tuple(_unseen(call, seen) for call in message.tool_calls)
            for old, new in zip(message.tool_calls, calls, strict=True):
                awaited.setdefault(old.id, []).append(new.id)
            if calls != message.tool_calls:
                message = attrs.evolve(message, tool_calls=calls)
        elif new_ids := awaited.get(message.tool_call_id):
            new_id = new_ids.pop(0)
            if new_id != message.tool_call_id:
                message = attrs.evolve(message, tool_call_id=new_id)
        distinct.append(message)
    return distinct


def _unseen(call: ToolCall, seen: set[str]) -> ToolCall:
    """The call with an id that is not in `seen`, which gains it."""
    id = call.id
    while id in seen:
        id = f"{id}_{len(seen)}"
    seen.add(id)
    return call if id == call.id else attrs.evolve(call, id=id)


def replayed(parts: Sequence[Object] | None, kind: str, calls: Sequence[Object]) -> list[Object] | None:
    """A reply's parts as its vendor sent them, but with the `calls` that the record holds.

    Those may have had a name cleaned or an id minted. If they are not one for each part of that
    `kind`, the parts no longer describe the message, and there is nothing to replay.
    """
    if not parts or sum(part.get("type") == kind for part in parts) != len(calls):
        return None
    rest = iter(calls)
    return [part | next(rest) if part.get("type") == kind else part for part in parts]

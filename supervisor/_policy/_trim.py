"""Making text and conversations shorter. Pure."""

from collections.abc import Iterable, Sequence

import attrs

from ...agents import Message
from ...agents._base import dumps

_SHORTEST_RESULT = 200


def shorten(text: str, limit: int | None) -> str:
    """`text`, or `limit` characters from its two ends with a note between them."""
    if limit is None or len(text) <= limit:
        return text
    tail = limit // 4
    note = f"\n[truncated: {len(text) - limit:,} characters were cut here]\n"
    return text[: limit - tail] + note + text[len(text) - tail :]


def size(messages: Iterable[Message]) -> int:
    """Roughly how many characters a model would read."""
    return sum(
        20 + len(m.content) + sum(len(call.unparsed or dumps(call.arguments)) for call in m.tool_calls)
        for m in messages
    )


def trim(messages: Sequence[Message], room: int) -> list[Message]:
    """A conversation cut toward `room` characters: first the oldest turns, then the longest tool results.

    A reply and its results stay or go together. The system messages, the first and the last user
    message, and the latest turn always stay.
    """
    turns: list[list[Message]] = []
    for message in messages:
        if message.role == "tool":
            turns[-1].append(message)
        else:
            turns.append([message])
    users = [index for index, turn in enumerate(turns) if turn[0].role == "user"]
    staying = {*users[:1], *users[-1:], len(turns) - 1}
    excess, kept = size(messages) - room, list[Message]()
    for index, turn in enumerate(turns):
        if excess <= 0 or index in staying or turn[0].role == "system":
            kept += turn
        else:
            excess -= size(turn)
    results = [len(message.content) for message in kept if message.role == "tool"]
    if excess <= 0 or not results:
        return kept
    share = max(_SHORTEST_RESULT, (sum(results) - excess) // len(results))
    return [attrs.evolve(m, content=shorten(m.content, share)) if m.role == "tool" else m for m in kept]

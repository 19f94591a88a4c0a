"""Deferred tools: the search that finds them, and which ones a conversation has found.

A search's result has a line for each tool, which starts with its name. So what has been found follows
from the conversation alone, in any process and for any model.
"""

import collections
import functools
import math
import re
from collections.abc import Sequence

from ._messages import Message
from ._tools import Tool

SEARCH = "search_tools"
"""The name of the tool that an agent with deferred tools is given."""

_MOST_FOUND = 5
_LONGEST_SUMMARY = 200
_NAME_WEIGHT = 3
_STEM = 5  # Letters. "invoices" finds "invoice", and "creating" finds "create".
# A word, or a hump of one. Chinese, Japanese and Korean are matched a character at a time.
_WORD = r"[\u2e80-\ud7af]|[A-Z]+(?![a-z])|[A-Z]?[^\W_A-Z\u2e80-\ud7af]+"  # Too slow to compile on import.

_ABOUT = (
    "Find more tools. You have many that are not listed, so search before you say that something cannot be "
    "done. Those that it finds can be called from then on."
)
_QUERY = {"type": "string", "description": "Keywords for what you need to do, or a tool's name."}


def search_tool(deferred: Sequence[Tool]) -> Tool:
    """The tool that searches the names, descriptions and parameters of `deferred`."""
    index = functools.cache(lambda: {tool: _weights_of(tool) for tool in deferred})

    async def search(query: str) -> str:
        lines = [f"{tool.name}: {_summary(tool)}" for tool in _best(query, index())]
        return "\n".join(lines) or "No tool matches. Try other keywords, such as more general ones."

    parameters = {"properties": {"query": _QUERY}, "required": ["query"]}
    return Tool(SEARCH, _ABOUT, search, parameters, idempotent=True, loop="trio")


def found_by_searches(messages: Sequence[Message], deferred: Sequence[Tool]) -> dict[int, list[Tool]]:
    """The tools that each search found, by the index of its result. One that found none is left out."""
    by_name = {tool.name: tool for tool in deferred}
    searches: set[str | None] = set()
    found: dict[int, list[Tool]] = {}
    for index, message in enumerate(messages):
        if message.tool_calls:
            searches = {call.id for call in message.tool_calls if call.name == SEARCH}
        elif message.tool_call_id in searches and not message.is_error:
            names = (line.partition(":")[0] for line in message.content.splitlines())
            if tools := [by_name[name] for name in names if name in by_name]:
                found[index] = tools
    return found


def found_in(messages: Sequence[Message], deferred: Sequence[Tool]) -> list[Tool]:
    """The deferred tools that a conversation has found, in that order, and then any that it has called."""
    found = [tool for tools in found_by_searches(messages, deferred).values() for tool in tools]
    called = {call.name for message in messages for call in message.tool_calls}
    return list(dict.fromkeys([*found, *(tool for tool in deferred if tool.name in called)]))


def _best(query: str, index: dict[Tool, dict[str, int]]) -> list[Tool]:
    """Tools that the query names come first. Among the rest, a rare word counts for most."""
    names = set(re.findall(r"[\w-]+", query))
    scores = collections.defaultdict[Tool, float](
        float, {tool: math.inf for tool in index if tool.name in names}
    )
    for stem in _stems(query):
        holders = [tool for tool, weights in index.items() if stem in weights]
        for tool in holders:
            scores[tool] += index[tool][stem] * math.log(1 + len(index) / len(holders))
    return sorted(scores, key=lambda tool: (-scores[tool], tool.name))[:_MOST_FOUND]


def _weights_of(tool: Tool) -> dict[str, int]:
    about = " ".join([tool.description, *tool.parameters["properties"]])
    return dict.fromkeys(_stems(about), 1) | dict.fromkeys(_stems(tool.name), _NAME_WEIGHT)


def _stems(text: str) -> list[str]:
    return list(dict.fromkeys(word.lower().removesuffix("s")[:_STEM] for word in re.findall(_WORD, text)))


def _summary(tool: Tool) -> str:
    return " ".join(tool.description.split())[:_LONGEST_SUMMARY]

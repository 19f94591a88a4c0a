"""Worked examples of tool calls, without which SmolLM2 makes none.

They go into each request, between the system prompt and the conversation, and never into the record.
"""

from collections.abc import Sequence

import attrs

from ..._base import Object
from ..._core import Message, Request, Tool, ToolCall


def _example(question: str, tool: str, arguments: Object, result: str) -> list[Message]:
    call = ToolCall("example", tool, arguments)
    return [
        Message("user", question),
        Message("assistant", tool_calls=[call]),
        call.result(result),
        Message("assistant", f"The answer is {result}."),
    ]


def _sum(question: str, expression: str, result: str) -> list[Message]:
    return _example(question, "calculator", {"expression": expression}, result)


# These tools need not exist: llama.cpp's grammar holds a call to the tools of the request.
_ANY_TOOL = (
    *_example("What is the population of Lyon?", "population", {"city": "Lyon"}, "522250"),
    *_example(
        "Say 'good night' in German.", "translate", {"text": "good night", "to": "German"}, "gute Nacht"
    ),
    *_example("Who owns ticket 481?", "ticket_owner", {"number": 481}, "the billing team"),
)
_CALCULATOR = (
    *_sum("What is 38 * 27?", "38 * 27", "1026"),
    *_sum("Divide 918 by 34.", "918 / 34", "27"),
    *_sum("A shelf holds 260 books and 74 are lent out. How many are left?", "260 - 74", "186"),
    *_sum("What is (15 + 46) times 8?", "(15 + 46) * 8", "488"),
)


def with_examples(request: Request) -> Request:
    """The request with examples that suit its tools, and with one call a reply, as more are repeats."""
    if not request.tools or request.tool_choice == "none":
        return request
    messages = request.messages
    start = int(bool(messages) and messages[0].role == "system")
    return attrs.evolve(
        request,
        messages=[*messages[:start], *_examples(request.tools), *messages[start:]],
        extra={"parallel_tool_calls": False, **request.extra},
    )


def _examples(tools: Sequence[Tool]) -> Sequence[Message]:
    sums = [tool.name == "calculator" and "expression" in tool.parameters["properties"] for tool in tools]
    return (*(() if all(sums) else _ANY_TOOL), *(_CALCULATOR if any(sums) else ()))

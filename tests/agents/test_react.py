import itertools
import sys

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from creche.agents import (
    Agent,
    Chunk,
    ConfigError,
    Message,
    Reply,
    Request,
    TextReAct,
    ToolCall,
    call_model,
    execute_step,
    provider_for,
)
from creche.agents.testing import ScriptedModel
from support import completion, http, serving, sse


async def search(query: str, limit: int = 5):
    """Search the web."""
    return f"found {query}"


async def add(a: int, b: int):
    return a + b


async def get_time():
    return "noon"


async def total(numbers: list[int]):
    return sum(numbers)


TOOLS = [search, add, get_time, total]
OWLS, SUM = ("search", {"query": "owls"}), ("add", {"a": 1, "b": 2})


def query(text):
    return ("search", {"query": text})


CASES = [
    *[
        (text, OWLS)
        for text in [
            "Thought: Hm.\r\nAction: search\r\nAction Input: owls\r\n",
            "**Action**: search\n**Action Input**: owls",
            "**Action: search**\n**Action Input: owls**",
            "### Thought\nHm.\n### Action\nsearch\n### Action Input\nowls",
            "1. Thought: Hm.\n2. Action: search\n3. Action Input: owls",
            "- **Action:** `search`\n- **Action Input:** `owls`",
            "> ACTION : Search.\n> ACTION_INPUT : 'owls'",
            "Action 2: [search]\nAction 2 Input: \u201cowls\u201d",
            "Tool: functions.search\nInput: owls",
            "Action: Use the search tool\nAction Input: owls",
            "Action: search<|channel|>commentary\nAction Input: owls<|im_end|>",
            "Action: search()\nAction Input: owls",
            "Action:\n```\nsearch\n```\nAction Input:\n```text\nowls\n```",
            "Thought: Hm. Action: search Action Input: owls Observation: none",
            "Thought: Hm. Action: search\nAction Input: owls\nObservation: x\nFinal Answer: y",
            "Thought: Not Action: add with Action Input: 1 now.\nAction: search\nAction Input: owls",
            "Thought: Is it this?\nAnswer: perhaps\nAction: search\nAction Input: owls",
            "Action: I should look it up\nAction: search\nAction Input: owls",
            "Action: search, Action Input: owls",
            "Action:\xa0search\nAction\xa0Input:\xa0owls",
            "Action: search\nAction Input: owls\n\n---\n",
            "Action: search[owls]\nObservation: [none]",
            "Action: search(owls)",
            "Action: `search(query='owls')`",
            "Action: search: owls",
            'Action: search "owls"',
            'Action: search\n{"query": "owls"}',
            'Action: search\nAction Input: query="owls"',
            'Action: search\nAction Input: "owls" (the birds)',
            'Action: search\nAction Input: "{\\"query\\": \\"owls\\"}"',
            "Action: search\nAction Input: owls\n\nI will wait for the result.",
            "Action: search\nAction Input: owls\nAction: search\nAction Input: bats",
            "Action: search\nAction Input: owls\n**Observation:** none\n**Final Answer:** no",
            "```\nAction: search\nAction Input: owls\n```\nThat should do.",
            *[f"Action: search\nAction Input: owls\n{'Observation:'[:n]}" for n in (1, 6, 11, 12)],
            'Action:\n```json\n{"action": "search", "action_input": "owls"}\n```',
            'Thought: Hm.\n```json\n{\n "action": "search",\n "action_input": {"query": "owls"}\n}\n```',
            '<tool_call>{"name": "search", "arguments": {"query": "owls"}}</tool_call>',
            "<thinking>\nFinal Answer: no\n</thinking>Action: search\nAction Input: owls",
            "Final Answer: no\nWait.</think>\nAction: search\nAction Input: owls",
        ]
    ],
    *[
        (f"Action: add\nAction Input: {text}", SUM)
        for text in [
            '{"a": 1, "b": 2,}',
            "{a: 1, b: 2}",
            '{{"a": 1, "b": 2}}',
            '{"a": 1, // first\n "b": 2 /* second */} # done',
            '`{"a": 1, "b": 2}`',
            '```{"a": 1, "b": 2}```',
            '```json\n{"a": 1, "b": 2}',
            "a=1, b=2",
            "\n  a: 1\n  b: 2",
        ]
    ],
    ("Action: add(1, b=2)", SUM),
    ('Action: add({"a": 1, "b": 2})', SUM),
    ('Action: add {"a": 1, "b": 2}', SUM),
    ("Action: get\\_time", ("get_time", {})),
    ("Action: Get Time\nAction Input: N/A", ("get_time", {})),
    ("Action: total\nAction Input: [1, 2]", ("total", {"numbers": [1, 2]})),
    *[
        (f"Action: search\nAction Input: {text}", query(text))
        for text in [
            '"barn owl" OR "tawny owl"',
            "'tis the season",
            "3.10",
            "true",
            "[draft] notes",
            "{x} in sets",
            "what does Final Answer: mean",
            "x = 1\n\nInput: 2",
        ]
    ],
    ("Action: search('a :) b')", query("a :) b")),
    ("Action: search[owl [bird]]", query("owl [bird]")),
    (
        'Action: search\nAction Input: {"query": "a\nObservation: </think> b"}',
        query("a\nObservation: </think> b"),
    ),
    ('Action: search\nAction Input: {"query": "\\d \\ud83e\\udd89"}', query("\\d \U0001f989")),
    *[
        (text, "42")
        for text in [
            "Thought: Done. Final Answer: 42",
            "**Final Answer: 42**",
            "## Final Answer\n42",
            "Thought: Done.\nAnswer: 42",
            "Final Answer: Final Answer: 42",
            "Action: Finish[42]",
            "Action: Final Answer\nAction Input: 42",
            "Action: Final Answer\nFinal Answer: 42",
            "Action: N/A\nObservation: none\nFinal Answer: 42",
            "Action: Reply to the user\nFinal Answer: 42",
            '{"action": "Final Answer", "action_input": "42"}',
            "Final Answer: 42\n\nQuestion: And then?\nThought: Hm.",
            "```text\nFinal Answer: 42\n```",
        ]
    ],
    *[
        (f"Thought: Done.\nFinal Answer: {text}", text)
        for text in [
            "```py\nx = 1\n```",
            "**bold** and `code`",
            '"quoted"',
            "It ends with </think>",
            "Write:\n```\nAction: search\nAction Input: owls\n```",
        ]
    ],
    *[
        (text, None)
        for text in [
            "",
            "It is 42.",
            "Thought: I must find the final answer: it is hard.",
            'Thought: I will write "Final Answer: 42" later.',
            "Thought: Hm.\nAction: None",
            "Final Answer:",
            "Action: search\nAction Input:",
            "Action: search\nAction Input: None",
            "Action: search (to find owls)",
            "Action: search\nObservation: none\nFinal Answer: 42",
            "Action: search or add\nAction Input: owls",
            "<think>\nFinal Answer: 42",
        ]
    ],
    *[
        (text, "unparsed")
        for text in [
            'Action: add\nAction Input: {"a": 1, "b": 2',
            'Action: add\nAction Input: {"a": 1 + 1, "b": 2}',
            "Action: add\nAction Input: 1, 2",
            'Action: search\nAction Input: "cut of',
            'Action: search("cut of',
        ]
    ],
]


class Pieces:
    """A model that streams exactly these pieces."""

    def __init__(self, pieces):
        self.pieces = pieces

    async def complete(self, request, on_chunk):
        for piece in self.pieces if on_chunk else ():
            await on_chunk(Chunk("content", piece))
        return Reply(Message("assistant", "".join(self.pieces)))


def shown(chunks, kind):
    start = max((n for n, chunk in enumerate(chunks) if chunk.kind == "reset"), default=0)
    return "".join(chunk.text for chunk in chunks[start:] if chunk.kind == kind)


async def read(pieces):
    chunks = []
    reply = await call_model(Agent(TextReAct(Pieces(pieces)), tools=TOOLS), "Go", on_chunk=chunks.append)
    assert shown(chunks, "content") == reply.message.content
    assert shown(chunks, "thinking") == reply.message.thinking
    return reply, chunks


def meaning(reply):
    for call in reply.message.tool_calls:
        return (call.name, call.arguments) if call.unparsed is None else "unparsed"
    return None if reply.stop_reason == "malformed" else reply.message.content


@pytest.mark.parametrize(("text", "expected"), CASES)
async def test_text_is_read_as_the_model_meant_it(text, expected):
    for pieces in ([text], list(text)):
        assert meaning((await read(pieces))[0]) == expected


WORDS = [
    *("Thought:", "Action:", "Action Input:", "Final Answer:", "Observation:", "Question:", "Finish"),
    *("search", "add", "None", "<think>", "</think>", "```", "**", '{"action":', "a=", "1", "\n", "\n"),
    *" \"'{}[](),:\\",
]


@settings(max_examples=200, deadline=None, database=None, derandomize=True)
@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=25), st.integers(1, 9))
def test_any_text_gives_one_result_however_it_is_split(words, size):
    text = "".join(words)
    whole, _ = trio.run(read, [text])
    split, _ = trio.run(read, [text[n : n + size] for n in range(0, len(text), size)])
    assert (meaning(whole), whole.message.thinking) == (meaning(split), split.message.thinking)


def work(text):
    """How many lines of Python it takes to stream and read `text`."""
    lines, previous = itertools.count(), sys.gettrace()

    def count(frame, event, argument):
        next(lines)
        return count

    sys.settrace(count)
    try:
        trio.run(read, [text[n : n + 20] for n in range(0, len(text), 20)])
    finally:
        sys.settrace(previous)
    return next(lines)


PHRASES = st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map("".join)


@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(PHRASES, PHRASES)
def test_work_grows_in_step_with_the_text(start, unit):
    assert work(start + unit * 400) < 5 * work(start + unit * 100)


@pytest.mark.parametrize("start", ["", "Action: search", "Action: add\nAction Input: {", "Final Answer: "])
@pytest.mark.parametrize("unit", [" ", "\n", "{", '("', "Action: None\n", "<think></think>\n", "x Action: "])
async def test_a_long_degenerate_reply_is_read_to_its_end(start, unit):
    reply, _ = await read([start, unit * (60_000 // len(unit))])
    assert not any(call.unparsed is None for call in reply.message.tool_calls)


async def test_thought_and_answer_stream_apart_as_they_come():
    text = "Thought: I have all that I need.\nFinal Answer: Owls hunt at night."
    _, chunks = await read(list(text))
    assert [chunk.kind for chunk in chunks] == ["thinking"] * 18 + ["content"] * 16
    assert (shown(chunks, "thinking"), shown(chunks, "content")) == ("I have all that I need.", text[-19:])


async def test_text_that_is_held_back_still_sends_heartbeats():
    chunks = []

    async def listen(chunk):
        chunks.append(chunk)

    await TextReAct(Pieces(["Action: se", "arch\n", "Action"])).complete(Request(messages=[]), listen)
    assert [chunk.text for chunk in chunks[:3]] == ["", "", ""]


async def test_a_round_trip_over_http_drops_what_was_invented():
    first = "Thought: Sum.\nAction: add\nAction Input: a=1, b=2\nObservation: 99\nFinal Answer: 99"
    events = [{"choices": [{"delta": {"content": piece}}]} for piece in ("Final Ans", "wer: 3")]
    async with serving(http(completion(first)), http(sse(*events, "[DONE]"))) as server:
        inner = provider_for("openai-chat:m", base_url=server.url)
        agent = Agent(TextReAct(inner), instructions="Be brief.", tools=TOOLS)
        step = await execute_step(agent, "1 + 2?")
        step = await execute_step(agent, step.conversation, on_chunk=lambda chunk: None)
    body = server.requests[1].json
    system, *turns = [message["content"] for message in body["messages"]]
    assert step.final_result == "3"
    assert agent.model.info is inner.info
    assert (body["stop"], "tools" in body) == (["\nObservation:"], False)
    assert system.startswith("Be brief.")
    assert "search: Search the web." in system
    assert turns == ["1 + 2?", 'Thought: Sum.\nAction: add\nAction Input: {"a":1,"b":2}', "Observation: 3"]


async def test_another_providers_history_is_rendered_in_alternating_turns():
    calls = [ToolCall("1", "get_time"), ToolCall("2", "add", unparsed="1, 2")]
    history = [Message("user", "Go"), Message("assistant", "Both.", tool_calls=calls)]
    history += [calls[0].result("noon"), calls[1].result("Error", True), Message("user", "Hurry")]
    model = ScriptedModel(["Final Answer: ok"])
    await call_model(Agent(TextReAct(model), tools=TOOLS), history)
    assert [(m.role, m.content) for m in model.requests[0].messages[2:]] == [
        ("assistant", "Thought: Both.\nAction: get_time\nAction Input: {}"),
        ("user", "Observation: noon"),
        ("assistant", "Action: add\nAction Input: 1, 2"),
        ("user", "Observation: Error\n\nHurry"),
    ]


async def test_reasoning_is_shown_but_not_sent_back():
    model = ScriptedModel([Message("assistant", "Thought: Ask.\nAction: get_time", thinking="Long"), "x"])
    agent, chunks = Agent(TextReAct(model), tools=TOOLS), []
    step = await execute_step(agent, "Go", on_chunk=chunks.append)
    await execute_step(agent, step.conversation)
    assert step.conversation[1].thinking == shown(chunks, "thinking") == "Long\nAsk."
    assert "Long" not in model.requests[1].messages[2].content


async def test_a_thought_alone_gets_a_reminder():
    step = await execute_step(Agent(TextReAct(ScriptedModel(["Thought: Hm."])), tools=TOOLS), "Go")
    assert not step.is_finished
    assert "Action Input:" in step.conversation[-1].content


@pytest.mark.parametrize(
    ("choice", "words", "calls"),
    [("any", "must use a tool", 1), ("get_time", "must use the tool get_time", 1), ("none", "Do not use", 0)],
)
async def test_tool_choice_is_in_the_prompt(choice, words, calls):
    model = ScriptedModel(["Action: get_time"])
    step = await execute_step(Agent(TextReAct(model), tools=TOOLS, tool_choice=choice), "Go")
    assert words in model.requests[0].messages[0].content
    assert step.tool_calls == calls


@pytest.mark.parametrize(
    ("text", "ran"),
    [
        ("Final Answer: It i", False),
        ("Action: search\nAction Input: ow", False),
        ("Action: search[owls]\nObservation: a", True),
    ],
)
async def test_what_was_cut_off_is_neither_run_nor_an_answer(text, ran):
    model = ScriptedModel([Reply(Message("assistant", text), stop_reason="length")])
    step = await execute_step(Agent(TextReAct(model), tools=TOOLS), "Go")
    assert (step.is_finished, step.errors) == (False, int(not ran))


@pytest.mark.parametrize("text", ["Final Answer: [1]", "[1]"])
async def test_typed_output_is_read_from_the_answer(text):
    model = ScriptedModel([text])
    assert (await execute_step(Agent(TextReAct(model), output_type=list[int]), "Go")).final_result == [1]
    assert model.requests[0].output_schema is None


def test_a_model_string_is_checked_at_once():
    with pytest.raises(ConfigError, match="unknown model"):
        TextReAct("gpt")


async def test_prepare_reaches_the_wrapped_model_if_it_has_one():
    class Loading(Pieces):
        async def prepare(self):
            self.pieces = ["Final Answer: loaded"]

    model = TextReAct(Loading([]))
    await model.prepare()
    await TextReAct(Pieces([])).prepare()
    assert (await execute_step(Agent(model), "Go")).final_result == "loaded"


async def test_a_reset_from_the_wrapped_model_starts_the_preview_afresh():
    class Restarting(Pieces):
        async def complete(self, request, on_chunk):
            await on_chunk(Chunk("content", "Final Answer: wrong"))
            await on_chunk(Chunk("reset"))
            return await super().complete(request, on_chunk)

    chunks = []
    await call_model(Agent(TextReAct(Restarting(["Final Answer: right"]))), "Go", on_chunk=chunks.append)
    assert chunks == [Chunk("content", "wrong"), Chunk("reset"), Chunk("content", "right")]

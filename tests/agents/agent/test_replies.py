"""What a reply's text amounts to: an answer, a draft, or a call that its server failed to parse."""

import attrs
import pytest

from creche.agents import Agent, Message, ToolCall, call_model, execute_step
from creche.agents.testing import ScriptedModel
from creche.supervisor import open_supervisor


async def add(a: int, b: int):
    return a + b


async def search(query: str):
    return query


async def charge():
    return "charged"


@attrs.frozen
class Verdict:
    spam: bool


@attrs.frozen
class Plan:
    name: str
    arguments: dict[str, int]


async def reply_to(text, **options):
    return await call_model(Agent(ScriptedModel([text]), tools=[add, search, charge], **options), "Go")


CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
BAR, LOW = "\uff5c", "\u2581"


@pytest.mark.parametrize("output_type", [None, dict])
@pytest.mark.parametrize(
    "text",
    [
        CALL,
        f"<tool_call>{CALL}</tool_call>",
        f"I'll add them.\n<tool_call>\n{CALL}\n</tool_call>",
        f"Let me see.\n```json\n{CALL}\n```",
        f"`{CALL}`",
        f"[{CALL}, {CALL}]",
        f"<tool_call>{CALL[:-9]}",
        "{'name': 'add', 'arguments': {'a': 1, 'b': 2}}",
        '<tool_call>{"name": "charge"}</tool_call>',
        '{"arguments": "{}", "name": "functions.charge"}',
        '<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": 1, "b": 2}}',
        '<|python_tag|>search.call(query="owls")',
        '<function=add>{"a": 1, "b": 2}</function>',
        "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
        f"[TOOL_CALLS][{CALL}]",
        '[TOOL_CALLS]add[ARGS]{"a": 1, "b": 2}',
        f'<{BAR}tool{LOW}call{LOW}begin{BAR}>function<{BAR}tool{LOW}sep{BAR}>add\n```json\n{{"a": 1}}\n```',
        f'<{BAR}DSML{BAR}invoke name="add">',
        '<|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|>',
        '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1, "b": 2}',
        '<function_calls>\n<invoke name="add">\n<parameter name="a">1</parameter>\n</invoke>',
        "<start_function_call>call:add{a:1,b:2}<end_function_call>",
        "```tool_code\nprint(default_api.add(a=1, b=2))\n```",
        "<|tool_call_start|>[add(a=1, b=2)]<|tool_call_end|>",
        '[add(a=1, b=2), search(query="owls")]',
        "Sure.\n[add(a=1, b=2)]",
        "charge()",
        'add{"a": 1, "b": 2}',
        'Let me see.\nsearch\n{"query": "owls"}',
        "{'args': {'a': 1, 'b': 2}, 'name': 'add'}",
        "<add>\n<a>1</a>\n<b>2</b>\n</add>",
        f'{{"tool_calls": [{{"id": "1", "type": "function", "function": {CALL}}}]}}',
        '{"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1, "b": 2}}',
        '{"functionCall": {"name": "add", "args": {"a": 1}}}',
        'Action: ```json\n[{"tool_name": "add", "parameters": {"a": 1}}]\n```',
        'Thought: I need the sum.\nAction: add\nAction Input: {"a": 1, "b": 2}',
    ],
)
async def test_a_call_written_as_text_is_never_the_answer(text, output_type):
    reply = await reply_to(text, output_type=output_type)
    assert (reply.stop_reason, reply.message.tool_calls) == ("malformed", ())
    assert "as text, so it did not run" in reply.correction


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "arguments": {"for": 1}}',
        '{"name": "add", "age": 3}',
        '{"name": "add"}',
        '{"search": {"hits": 3}}',
        'search\n{"hits": 3}',
        '{"name": "add", "description": "Adds.", "parameters": {"type": "object"}}',
        '{"action": "search", "confidence": 0.9}',
        '{"note": "<tool_call>add"}',
        "I used add(a=1, b=2), and it gave 3.",
        "3, from add(1, 2)",
        f"You could send `{CALL}` to the API.",
        "The <tool_call> tag is how Qwen would ask to add numbers.",
        "```python\ndef add(a, b):\n    return a + b\n\nadd(1, 2)\n```",
        "<search>\n<form></form>\n</search>",
        "Action: add the invoice to the books.",
    ],
)
async def test_other_text_stays_an_answer(text):
    reply = await reply_to(text)
    assert (reply.stop_reason, reply.output) == ("stop", text)


async def test_a_tools_name_over_its_arguments_is_a_call_unless_the_answer_is_typed():
    text = '{"add": {"a": 1, "b": 2}}'
    assert (await reply_to(text)).stop_reason == "malformed"
    assert (await reply_to(text, output_type=dict)).stop_reason == "stop"


async def test_an_answer_whose_type_is_shaped_like_a_call_stays_an_answer():
    assert (await reply_to(CALL, output_type=Plan)).output == Plan("add", {"a": 1, "b": 2})


async def test_the_model_that_wrote_a_call_as_text_is_asked_again_and_the_call_runs_once():
    model = ScriptedModel([CALL, ToolCall("1", "add", {"a": 1, "b": 2}), "3"])
    async with open_supervisor() as supervisor:
        result = await supervisor.run(Agent(model, tools=[add]), "Go")
    assert (result.output, [m.content for m in result.conversation if m.role == "tool"]) == ("3", ["3"])


@pytest.mark.parametrize(
    "filler", ["<tool_call>", "{'", '["', "`", "<add>\n", "Action: ", "[add(", " ", "[1] "]
)
async def test_a_long_and_repetitive_reply_is_judged(filler):
    reply = await reply_to(f"They add up: {filler * 30_000}.", output_type=Verdict)
    assert reply.stop_reason == "malformed"


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (Verdict, '```json\n{"spam": true}\n```\nOn reflection: {"spam": false}'),
        (Verdict, '```json\n{"spam": true}\n```\nNo:\n```json\n{"spam": false}\n```'),
        (Verdict, '{"spam": false}. Spam would have been {"spam": true}.'),
        (Verdict, '```json\n{"spam": true}\n```\nOn reflection: {"spam": "no"}'),
        (Verdict, "```json\n{\"spam\": true}\n```\nOn reflection: {'spam': False}"),
        (Verdict, '```json\n{"spam": true}\n```\nOn reflection: {"spam": fal'),
        (Verdict, '<think>Maybe {"spam": true}</think>It is not spam.'),
        (Verdict | None, '{"spam": true}\nOn reflection: null'),
        (list[int], "```json\n[1, 2]\n```\nOr rather [3]"),
        (int, "```json\n3\n```\nOn reflection: 4"),
    ],
)
async def test_a_draft_or_an_example_is_never_the_output(kind, text):
    assert (await reply_to(text, output_type=kind)).stop_reason == "malformed"


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (Verdict, '<think>Maybe {"spam": true}</think>\n{"spam": false}', Verdict(False)),
        (Verdict, 'I think {"spam": false}. Yes:\n```json\n{"spam":false}\n```', Verdict(False)),
        (Verdict, 'For {name} [see 1, 2]: {"spam": false} [3]', Verdict(False)),
        (list[str], 'As [1] says: ["a}", "]"]', ["a}", "]"]),
        (int, "It is:\n```json\n3\n```", 3),
        (Verdict | None, "As [1, 2] show:\n```json\nnull\n```", None),
    ],
)
async def test_one_value_among_words_is_the_output(kind, text, expected):
    step = await execute_step(Agent(ScriptedModel([text]), output_type=kind), [Message("user", "Go")])
    assert (step.is_finished, step.final_result) == (True, expected)

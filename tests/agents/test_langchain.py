import asyncio
import threading
from decimal import Decimal
from typing import Annotated, Literal

import httpx
import pytest
import trio
from langchain_core import exceptions
from langchain_core.language_models import BaseChatModel, FakeListChatModel, FakeStreamingListLLM
from langchain_core.messages import AIMessage, AIMessageChunk, convert_to_openai_messages
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, ToolException
from langchain_core.tools import Tool as SimpleTool
from langchain_core.tools import tool as langchain_tool
from pydantic import BaseModel, BeforeValidator, SecretStr

from creche.agents import (
    Agent,
    Attachment,
    ConfigError,
    Message,
    TextReAct,
    ToolCall,
    Usage,
    call_model,
    execute_step,
)
from creche.agents.langchain import from_chat_model, from_tool
from creche.agents.testing import ScriptedModel, call


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


class Blocking(BaseChatModel):
    """A chat model that can neither stream nor wait. It plays `script` and notes what it was asked."""

    script: list
    asked: list = []  # noqa: RUF012
    api_key: SecretStr = SecretStr("sk-hush")

    @property
    def _llm_type(self):
        return "test"

    def bind_tools(self, tools, **options):
        return self.bind(tools=tools, **options)

    def _generate(self, messages, stop=None, run_manager=None, **options):
        self.asked.append((messages, options | ({"stop": stop} if stop else {})))
        if isinstance(line := self.script.pop(0), Exception):
            raise line
        return ChatResult(generations=[ChatGeneration(message=line)])


class Streaming(Blocking):
    """Streams all of `script` as one reply. A number is a pause."""

    async def _astream(self, messages, stop=None, run_manager=None, **options):
        try:
            for line in self.script:
                if isinstance(line, Exception):
                    raise line
                await asyncio.sleep(line if isinstance(line, int) else 0)
                yield ChatGenerationChunk(message=line)
        finally:
            self.asked.append("closed")


async def add(a: int, b: int):
    """Add."""
    return a + b


COUNTS = {"input_tokens": 9, "output_tokens": 4, "total_tokens": 13, "input_token_details": {"cache_read": 3}}
SUM = {"id": "c1", "name": "add", "args": {"a": 1, "b": 2}}


def fragment(args, name=None, index=0):
    return AIMessageChunk(
        "", tool_call_chunks=[{"index": index, "id": name and f"c{index}", "name": name, "args": args}]
    )


async def step_of(model, streamed=True, **options):
    chunks = []
    agent = Agent(from_chat_model(model), tools=[add], **options)
    step = await execute_step(agent, "Go", on_chunk=chunks.append if streamed else None)
    return step, [(chunk.kind, chunk.text) for chunk in chunks]


@pytest.mark.parametrize("on_chunk", [None, lambda chunk: None])
async def test_a_tool_round_trip(on_chunk):
    model = Blocking(script=[AIMessage("", tool_calls=[SUM], usage_metadata=COUNTS), AIMessage("3")])
    agent = Agent(from_chat_model(model), instructions="Be brief.", tools=[add], tool_choice="add")
    first = await execute_step(agent, "1 + 2?", on_chunk=on_chunk)
    second = await execute_step(agent, first.conversation, on_chunk=on_chunk)
    assert (first.usage, second.final_result) == (Usage(9, 4, 3), "3")
    (_, forced), (messages, free) = model.asked
    assert (forced["tool_choice"], list(free)) == ("add", ["tools"])
    assert free["tools"][0]["function"]["parameters"]["required"] == ["a", "b"]
    assert [message.type for message in messages] == ["system", "human", "ai", "tool"]
    assert messages[2].tool_calls == [SUM | {"type": "tool_call"}]
    assert (messages[3].tool_call_id, messages[3].content) == ("c1", "3")


async def test_the_agents_settings_are_passed_on():
    model = Blocking(script=[AIMessage("ok")])
    await step_of(model, temperature=0, max_tokens=7, tool_choice="none", extra={"seed": 1})
    assert model.asked[0][1] == {"temperature": 0, "max_tokens": 7, "seed": 1}


async def test_a_stream_gives_chunks_calls_and_usage():
    script = [AIMessageChunk("", additional_kwargs={"reasoning_content": "Hm"}), AIMessageChunk("Sum")]
    script += [fragment('{"a": 1,', "add"), fragment(' "b": 2}'), AIMessageChunk("", usage_metadata=COUNTS)]
    step, chunks = await step_of(Streaming(script=script))
    assert chunks[:2] == [("thinking", "Hm"), ("content", "Sum")]
    assert chunks[2:] == [("tool_call", text) for text in ("add", '{"a": 1,', ' "b": 2}')]
    assert (step.conversation[1].thinking, step.conversation[2].content) == ("Hm", "3")
    assert step.usage == Usage(9, 4, 3)


async def test_cut_off_arguments_never_run_though_langchain_would_complete_them():
    script = [fragment('{"a": 1, "b": 2}', "add"), fragment('{"a": 1, "b": 20', "add", index=1)]
    step, _ = await step_of(Streaming(script=script))
    assert [message.is_error for message in step.conversation[2:]] == [False, True]


async def test_an_invalid_call_gets_a_parse_error():
    invalid = {"id": "c2", "name": "add", "args": "a = 1", "error": None}
    step, _ = await step_of(Blocking(script=[AIMessage("", tool_calls=[SUM], invalid_tool_calls=[invalid])]))
    assert step.conversation[2].content == "3"
    assert "could not parse" in step.conversation[3].content


async def test_signed_reasoning_goes_back_only_to_its_own_kind_of_model():
    blocks = [{"type": "reasoning", "reasoning": "Hm", "signature": "s"}, {"type": "text", "text": "Hi"}]
    own, other = Blocking(script=[AIMessage(blocks), AIMessage("x")]), Streaming(script=[AIMessage("x")])
    step, _ = await step_of(own)
    for model in (own, other):
        await call_model(Agent(from_chat_model(model)), [*step.conversation, Message("user", "More")])
    assert (step.final_result, step.conversation[1].thinking) == ("Hi", "Hm")
    assert (own.asked[1][0][1].content, other.asked[0][0][1].content) == (blocks, "Hi")


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"finish_reason": "length"}, "length"),
        ({"stop_reason": "max_tokens"}, "length"),
        ({"finish_reason": "SAFETY"}, "refusal"),
        ({"stop_reason": "end_turn"}, "stop"),
    ],
)
async def test_stop_reasons(metadata, reason):
    model = Blocking(script=[AIMessage("It is", response_metadata=metadata)])
    assert (await call_model(Agent(from_chat_model(model)), "Go")).stop_reason == reason


def refusal(status, text="no", **headers):
    request = httpx.Request("POST", "http://127.0.0.1")
    return httpx.HTTPStatusError(text, request=request, response=httpx.Response(status, headers=headers))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (refusal(429), "throttled"),
        (refusal(429, "insufficient_quota"), "quota"),
        (refusal(503), "transient"),
        (refusal(401, "bad key sk-hush"), "auth"),
        (refusal(400), "refused"),
        (refusal(400, "prompt is too long"), "overflow"),
        (exceptions.ContextOverflowError("big"), "overflow"),
        (exceptions.ModelRateLimitError("slow"), "throttled"),
        (exceptions.ModelAPIError("oops"), "transient"),
        (httpx.ConnectError("down"), "unreachable"),
        (httpx.RemoteProtocolError("cut"), "transient"),
        (TimeoutError(), "transient"),
        (KeyError("bug"), "refused"),
    ],
)
async def test_errors_are_sorted(error, kind, streamed):
    model = Streaming(script=[AIMessageChunk("It"), error] if streamed else [error])
    step, _ = await step_of(model, streamed)
    assert (step.error.kind, len(step.conversation)) == (kind, 1)
    assert "sk-hush" not in f"{step.error} {step.error.__cause__}"


async def test_retry_after_is_kept():
    step, _ = await step_of(Blocking(script=[refusal(429, **{"Retry-After": "7"})]))
    assert (step.error.status, step.error.retry_after) == (429, 7)


async def test_chunks_come_as_they_are_made_and_cancelling_closes_the_stream():
    model = Streaming(script=[AIMessageChunk("It"), 1000])
    with trio.CancelScope() as scope:
        await call_model(Agent(from_chat_model(model)), "Go", on_chunk=lambda chunk: scope.cancel())
    assert (scope.cancelled_caught, model.asked) == (True, ["closed"])


async def test_a_listeners_error_is_not_taken_for_the_models():
    agent = Agent(from_chat_model(Streaming(script=[AIMessageChunk("It"), 1000])))
    with pytest.raises(ZeroDivisionError):
        await call_model(agent, "Go", on_chunk=lambda chunk: 1 / 0)


async def test_a_model_without_tools_is_pointed_to_text_react():
    step, _ = await step_of(FakeListChatModel(responses=["x"]))
    assert "use TextReAct(from_chat_model(FakeListChatModel))" in str(step.error)


@pytest.mark.parametrize("on_chunk", [None, lambda chunk: None])
@pytest.mark.parametrize("kind", [FakeListChatModel, FakeStreamingListLLM])
async def test_text_react_drives_chat_and_completion_models(kind, on_chunk):
    model = TextReAct(from_chat_model(kind(responses=["Action: add(1, 2)"])))
    step = await execute_step(Agent(model, tools=[add]), "Go", on_chunk=on_chunk)
    assert step.conversation[-1].content == "3"


class Place(BaseModel):
    city: str


@langchain_tool
def weather(place: Place, days: int = 1) -> str:
    """Forecast."""
    assert threading.current_thread() is not threading.main_thread()
    return f"{place.city}: " + "sun " * days


@langchain_tool(response_format="content_and_artifact")
async def fetch(key: str):
    """Fetch."""
    await asyncio.sleep(0.001)
    if key == "gone":
        raise ToolException("no such key")
    return key.upper(), object()


class Handled(BaseTool):
    name: str = "handled"
    description: str = "Always fails."
    handle_tool_error: bool = True

    def _run(self):
        raise ToolException("try later")


class Waiting(Handled):
    name: str = "waiting"

    async def _arun(self):
        return await asyncio.sleep(0.001, {"done": True})


@pytest.mark.parametrize(
    ("tool", "arguments", "content"),
    [
        (weather, {"place": {"city": "Oslo"}, "days": "2"}, "Oslo: sun sun "),
        (
            weather,
            {"place": {}},
            'Error: Invalid arguments for weather: place: "city" is a required property',
        ),
        (fetch, {"key": "a"}, "A"),
        (fetch, {"key": "gone"}, "Error: no such key"),
        (Handled(), {}, "Error: try later"),
        (Waiting(), {}, '{"done": true}'),
        (SimpleTool("shout", str.upper, "Shout."), {"__arg1": "hi"}, "HI"),
    ],
)
async def test_tools(tool, arguments, content):
    agent = Agent(ScriptedModel([call(tool.name, **arguments)]), tools=[from_tool(tool)])
    assert (await execute_step(agent, "Go")).conversation[-1].content == content


def test_a_tool_takes_options():
    made = from_tool(weather, name="sky", timeout=3, idempotent=True)
    assert (made.name, made.description, made.timeout, made.idempotent) == ("sky", "Forecast.", 3, True)


@pytest.mark.parametrize(
    ("adapt", "wrong"), [(from_tool, add), (from_chat_model, "gpt"), (from_chat_model, fetch)]
)
def test_the_wrong_kind_of_object_is_refused(adapt, wrong):
    with pytest.raises(ConfigError, match="takes a LangChain"):
        adapt(wrong)


async def test_attachments_are_langchains_standard_blocks():
    image, pdf = Attachment(b"png", "image/png"), Attachment(b"pdf", "application/pdf", name="a.pdf")
    draw = ToolCall("c1", "draw")
    history = [
        Message("user", "Read it.", attachments=[pdf, Attachment(b"a note", "text/plain")]),
        Message("assistant", tool_calls=[draw]),
        draw.result("Drawn.", attachments=[image]),
    ]
    model = Blocking(script=[AIMessage("ok")])
    await call_model(Agent(from_chat_model(model)), history)
    asked, _, result, shown = convert_to_openai_messages(model.asked[0][0])
    assert "a note" in asked["content"][1]["text"]
    assert asked["content"][0]["file"] == {
        "filename": "a.pdf",
        "file_data": "data:application/pdf;base64,cGRm",
    }
    assert result["content"].startswith("Drawn.")
    assert shown["content"][0]["image_url"] == {"url": "data:image/png;base64,cG5n"}
    zipped = [Message("user", attachments=[Attachment(b"PK", "application/zip")])]
    assert "it is application/zip" in str((await execute_step(Agent(from_chat_model(model)), zipped)).error)


async def test_a_langchain_tool_may_return_an_image():
    @langchain_tool
    def draw() -> list:
        """Draw."""
        return [
            {"type": "text", "text": "Drawn."},
            {"type": "image", "base64": "cG5n", "mime_type": "image/png"},
        ]

    step = await execute_step(Agent(ScriptedModel([call("draw")]), tools=[from_tool(draw)]), "Go")
    result = step.conversation[-1]
    assert (result.content, result.attachments) == ("Drawn.", (Attachment(b"png", "image/png"),))


async def test_reasoning_reaches_a_model_that_has_an_effort_and_is_counted():
    class Thinker(Blocking):
        reasoning_effort: str | None = None

    counts = COUNTS | {"output_token_details": {"reasoning": 2}}
    model = Thinker(script=[AIMessage("ok", usage_metadata=counts)])
    reply = await call_model(Agent(from_chat_model(model), reasoning="high"), "Go")
    assert (model.asked[0][1], reply.usage.reasoning_tokens) == ({"reasoning_effort": "high"}, 2)
    step = await execute_step(Agent(from_chat_model(Blocking(script=[])), reasoning="high"), "Go")
    assert "set it on the LangChain model" in str(step.error)


async def result_of(function, arguments="{}"):
    made = from_tool(langchain_tool(function, description="Do it."))
    model = ScriptedModel([ToolCall.parse("1", made.name, arguments)])
    return (await execute_step(Agent(model, tools=[made]), "Go")).conversation[-1]


@pytest.mark.parametrize(
    ("make", "content"),
    [
        (lambda: ["one", "two"], '["one","two"]'),
        (lambda: {"rows": iter([1])}, '{"rows":[1]}'),
        (lambda: b"\x00\xff", "[2 bytes of binary data: 00ff]"),
        (lambda: [{"type": "text", "text": "a"}, {"type": "text", "text": "b", "id": "1"}], "a\nb"),
        (
            lambda: [{"type": "text", "text": "a"}, {"type": "json", "json": 1}],
            '["a",{"type":"json","json":1}]',
        ),
        (lambda: [{"type": "text", "text": "a", "by": "Ada"}], '[{"type":"text","text":"a","by":"Ada"}]'),
        (
            lambda: [{"type": "file", "size": 3}, {"type": "image"}],
            '[{"type":"file","size":3},{"type":"image"}]',
        ),
    ],
)
async def test_a_langchain_tools_result_is_read_as_any_tools_is(make, content):
    def give():
        return make()

    assert (await result_of(give)).content == content


async def test_a_langchain_tools_validators_and_decimals_get_what_the_model_wrote():
    def pay(level: Annotated[Literal["high"], BeforeValidator(str.lower)], amount: Decimal):
        return f"{level} {amount}"

    result = await result_of(pay, '{"level": "HIGH", "amount": 12345678901234567.89}')
    assert result.content == "high 12345678901234567.89"


async def test_a_model_cannot_set_an_injected_argument():
    def whoami(id: Annotated[str, InjectedToolCallId], user: Annotated[str, InjectedToolArg] = "guest"):
        return user

    assert (await result_of(whoami, '{"user": "root"}')).content == "guest"


async def test_a_model_cannot_set_an_injected_argument_of_a_tool_class():
    class Stamped(BaseTool):
        name: str = "stamped"
        description: str = "Stamp it."

        def _run(self, text: str, user: Annotated[str, InjectedToolArg] = "guest"):
            return f"{text} {user}"

    agent = Agent(ScriptedModel([call("stamped", text="a", user="root")]), tools=[from_tool(Stamped())])
    assert (await execute_step(agent, "Go")).conversation[-1].content == "a guest"

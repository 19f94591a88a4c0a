import asyncio
import contextvars
import datetime
import functools
import sys
import threading

import pydantic
import pytest
import trio

from creche.agents import Agent, ConfigError, Message, Tool, ToolCall, ToolContext, ToolError, run_tools, tool
from creche.agents.testing import ScriptedModel

REQUEST_ID = contextvars.ContextVar("request_id")


async def results(function, times=1, /, **arguments):
    agent = Agent(ScriptedModel([]), tools=[function])
    calls = [ToolCall(str(n), agent.tools[0].name, arguments) for n in range(times)]
    return [result.content for result in await run_tools(agent, [Message("assistant", tool_calls=calls)])]


def search(query: str, limit: int = 5):
    return f"{query} {limit}"


@pytest.mark.parametrize(
    "parameters",
    [
        "Args:\n    query: What to\n        look for.",
        ":param query: What to look for.",
        "Parameters\n----------\nquery : str\n    What to look for.",
    ],
)
def test_the_docstring_describes_the_tool_and_its_parameters(parameters, monkeypatch):
    monkeypatch.setattr(search, "__doc__", f"Search.\n\nIt is slow.\n\n{parameters}")
    made = tool(search)
    assert (made.name, made.description) == ("search", "Search.\n\nIt is slow.")
    assert made.parameters == {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "What to look for."},
            "limit": {"type": "integer", "default": 5},
        },
        "required": ["query"],
        "additionalProperties": False,
    }


def test_a_decorated_function_takes_options_and_can_still_be_called():
    made = tool(name="find", description="Find.", timeout=2, idempotent=True)(search)
    assert (made.name, made.description, made.timeout, made.idempotent) == ("find", "Find.", 2, True)
    assert made("owls", 1) == "owls 1"


async def test_a_tool_made_from_a_tool_keeps_what_is_not_changed():
    raw = Tool(
        "raw", "Raw.", lambda **given: given, {"properties": {"a": {"type": "integer"}}}, idempotent=True
    )
    made = tool(raw, name="renamed", timeout=2)
    assert (made.name, made.description, made.timeout, made.idempotent) == ("renamed", "Raw.", 2, True)
    assert not tool(raw, idempotent=False).idempotent
    assert await results(made, a="1") == ['{"a":1}']


class Index:
    async def __call__(self, query: str):
        return f"{query} 5"

    def look(self, query: str):
        return f"{query} 5"


def wrapped(function):
    return functools.wraps(function)(lambda **arguments: function(**arguments))


@pytest.mark.parametrize(
    "function",
    [
        search,
        Index(),
        Index().look,
        functools.partial(search, limit=5),
        functools.cache(search),
        wrapped(Index().__call__),
    ],
)
async def test_any_typed_callable_is_a_tool(function):
    assert await results(function, query="owls") == ["owls 5"]


async def test_the_model_cannot_override_what_a_partial_has_bound():
    [result] = await results(functools.partial(search, limit=1), query="owls", limit=99)
    assert "'limit' was unexpected" in result


def untyped(query): ...
def starred(*words: str): ...
def binary(data: bytes): ...
def fielded(days: int = pydantic.Field(3)): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tool(untyped), "needs a type hint on 'query'"),
        (lambda: tool(starred), "by name"),
        (lambda: tool(binary), r"binary\(\), parameter data: JSON cannot hold a bytes"),
        (lambda: tool(fielded), "Annotated"),
        (lambda: tool(generator), "generator"),
        (lambda: tool(lambda: 1), "name="),
        (lambda: tool("search"), "a function or a Tool"),
        (lambda: tool(search, name="web search"), "letters, digits"),
        (lambda: tool(search, idempotant=True), "did you mean 'idempotent'"),
        (lambda: tool(search, timeout=0), "timeout"),
        (lambda: tool(search, idempotent="no"), "True or False"),
        (lambda: tool(search, loop="uvloop"), "'trio' or 'asyncio'"),
        (lambda: Tool("t", "", None), "needs a function"),
        (lambda: Tool("t", "", print, {"type": "array"}), '"object"'),
        (lambda: Tool("t", "", print, Index), '"object"'),
        (lambda: Tool("t", "", print, {"required": "a"}), "not a valid JSON Schema"),
    ],
)
def test_a_bad_tool_is_refused_at_once(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("as it is", "as it is"),
        (None, "null"),
        ({"on": datetime.date(2030, 1, 31)}, '{"on":"2030-01-31"}'),
        (b"caf\xe9", "caf\ufffd"),
        ("\ud800", "\ufffd"),
        (1j, "1j"),
        (float("inf"), "inf"),
    ],
    ids=ascii,
)
async def test_a_result_becomes_text(value, text):
    assert await results(tool(lambda: value, name="t")) == [text]


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (ToolError("No such order."), "No such order."),
        (KeyError("id"), "KeyError: 'id'"),
        (SystemExit(2), "SystemExit: 2"),
        (BaseExceptionGroup("", [OSError("a"), SystemExit(2)]), "OSError: a; SystemExit: 2"),
        (StopIteration(), "StopIteration"),
        (ExceptionGroup("", [OSError("a"), OSError("b")]), "OSError: a; OSError: b"),
    ],
)
async def test_an_exception_is_a_result(error, text):
    def fail():
        raise error

    for result in await results(fail, 2):
        assert result.startswith("Error: ")
        assert text in result


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_timeout_leaves_the_outcome_unknown_unless_idempotent(idempotent, autojump_clock):
    async def slow():
        await trio.sleep(6)

    [result] = await results(tool(slow, timeout=5, idempotent=idempotent))
    assert (trio.current_time(), "outcome is unknown" in result) == (5, not idempotent)
    assert result.startswith("Error: slow timed out after 5 s.")


async def test_the_context_is_hidden_from_the_model_and_differs_for_each_call():
    async def key(context: ToolContext):
        return context.idempotency_key

    assert tool(key).parameters["properties"] == {}
    assert len({*await results(key, 2), *await results(key, 2)}) == 4
    assert "unexpected" in (await results(key, context="mine"))[0]


async def test_a_tool_cannot_change_the_conversation():
    def drain(items: list):
        items[0].clear()

    for each in (drain, Tool("raw", "", drain)):
        items = [[1]]
        assert (await results(each, items=items), items) == (["null"], [[1]])


async def test_blocking_tools_run_side_by_side_and_see_context_variables():
    barrier = threading.Barrier(100)

    def meet():
        barrier.wait(30)
        return REQUEST_ID.get()

    REQUEST_ID.set("r1")
    assert await results(meet, 100) == ["r1"] * 100


async def test_a_blocking_tool_that_times_out_is_abandoned_and_does_not_hold_up_exit():
    program = """
import threading, trio
from creche.agents import Agent, execute_step, tool
from creche.agents.testing import ScriptedModel, call
hang = tool(lambda: threading.Event().wait(), name="hang", timeout=0.05)
agent = Agent(ScriptedModel([call("hang")]), tools=[hang])
print(trio.run(execute_step, agent, "Go").conversation[-1].content)
"""
    assert (
        b"timed out" in (await trio.run_process([sys.executable, "-c", program], capture_stdout=True)).stdout
    )


async def test_marked_asyncio_tools_share_one_loop_and_see_context_variables():
    barrier = asyncio.Barrier(3)

    @tool(loop="asyncio")
    async def meet():
        await barrier.wait()
        return REQUEST_ID.get()

    REQUEST_ID.set("r2")
    assert await results(meet, 3) == ["r2"] * 3


@pytest.mark.parametrize("seconds", [0, 0.01])
async def test_an_unmarked_asyncio_tool_is_told_how_to_be_marked(seconds):
    async def nap():
        await asyncio.sleep(seconds)

    assert await results(nap) == ['Error: nap uses asyncio; mark it with @tool(loop="asyncio")']


async def test_cancellation_reaches_an_asyncio_tool_and_waits_for_its_cleanup():
    token, cleaned = trio.lowlevel.current_trio_token(), []

    @tool(loop="asyncio")
    async def hang():
        try:
            token.run_sync_soon(scope.cancel)
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    with trio.CancelScope() as scope:
        await results(hang)
    assert (scope.cancelled_caught, cleaned) == (True, [True])


@pytest.mark.parametrize("error", [KeyError("id"), SystemExit(2), asyncio.CancelledError()])
async def test_an_asyncio_tools_failure_is_a_result_and_its_loop_lives_on(error):
    @tool(loop="asyncio", timeout=10)
    async def fail(really: bool):
        if really:
            raise error
        return "fine"

    assert "timed out" not in (failed := (await results(fail, really=True))[0])
    assert failed.startswith("Error: ")
    assert await results(fail, really=False) == ["fine"]


def test_a_callable_object_is_described_by_its_class_or_by_what_it_wraps():
    class Search:
        """Search the catalogue."""

        def __call__(self, query: str): ...

    class Counted:
        def __init__(self, function):
            functools.update_wrapper(self, function)

        def __call__(self, *args, **kwargs): ...

    @Counted
    def find(query: str):
        """Find one."""

    assert tool(Search()).description == "Search the catalogue."
    made = tool(find)
    assert (made.name, made.description, made.parameters["required"]) == ("find", "Find one.", ["query"])


def test_a_reference_in_a_draft_7_tuple_is_kept():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"pair": {"type": "array", "items": [{"$ref": "#/definitions/count"}]}},
        "definitions": {"count": {"type": "integer"}},
    }
    assert Tool("take", "", dict, schema).parameters["properties"]["pair"]["items"] == [{"type": "integer"}]

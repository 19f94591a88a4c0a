"""What a model reads of whatever a tool returns."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import io
import itertools
import json
import re
import sqlite3
import threading
import time
import types

import pydantic
import pytest
import trio

from creche.agents import (
    Agent,
    Attachment,
    ConfigError,
    Message,
    ToolCall,
    ToolContext,
    Wait,
    run_tools,
    tool,
)
from creche.agents._base import _threads
from creche.agents.testing import ScriptedModel

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
IMAGE = Attachment(PNG, "image/png", name="chart.png")


async def results_of(*tools):
    calls = [ToolCall(str(n), each.name) for n, each in enumerate(tools)]
    agent = Agent(ScriptedModel([]), tools=set(tools))
    return await run_tools(agent, [Message("assistant", tool_calls=calls)])


@pytest.fixture(params=["def", "async def"])
def result_of(request):
    """The result of a tool that returns what `make` does."""

    async def run(make, **options):
        async def in_loop():
            return make()

        function = make if request.param == "def" else in_loop
        [result] = await results_of(tool(function, name="make", **options))
        return result

    return run


@dataclasses.dataclass
class Box:
    inside: object


class Listing(pydantic.BaseModel):
    rows: collections.abc.Iterable[int]
    secret: str = pydantic.Field("hidden", exclude=True)


class Pages:
    def __iter__(self):
        yield "one"


class Table(Pages):
    def __str__(self):
        return "a table"


async def fetch():
    await trio.sleep(0)
    return "fetched"


async def stream():
    for number in itertools.count():
        yield str(number) * 100


def broken():
    yield 1
    raise ValueError("the disk failed")


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: (n for n in range(2)), "[0,1]"),
        (lambda: {"a": [Box(map(str, [1]))]}, '{"a":[{"inside":["1"]}]}'),
        (lambda: (zip([n], "a", strict=True) for n in range(2)), '[[[0,"a"]],[[1,"a"]]]'),
        (lambda: [range(2), {"k": 1}.keys(), collections.deque("a")], '[[0,1],["k"],["a"]]'),
        (lambda: {"pages": Pages(), "table": Table()}, '{"pages":["one"],"table":"a table"}'),
        (lambda: [Listing(rows=range(2))], '[{"rows":[0,1]}]'),
        (lambda: Table(), "a table"),
        (lambda: re.finditer("a", "a"), "[\"<re.Match object; span=(0, 1), match='a'>\"]"),
        (lambda: io.StringIO("one\ntwo"), "one\ntwo"),
        (lambda: fetch(), "fetched"),
        (lambda: "café".encode(), "café"),
        (lambda: {"text": bytearray(b"ok")}, '{"text":"ok"}'),
        (lambda: b"\x00\xff", "[2 bytes of binary data: 00ff]"),
    ],
)
async def test_a_lazy_value_is_read_wherever_it_sits(result_of, make, text):
    result = await result_of(make)
    assert (result.content, result.is_error) == (text, False)


async def test_a_glob_gives_its_paths(result_of, tmp_path):
    (tmp_path / "a.md").touch()
    assert json.loads((await result_of(lambda: tmp_path.glob("*.md"))).content) == [str(tmp_path / "a.md")]


async def test_a_cursor_is_read_in_the_thread_that_made_it():
    [result] = await results_of(tool(lambda: sqlite3.connect(":memory:").execute("select 1"), name="query"))
    assert result.content == "[[1]]"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: {"page": fetch()}, "must await it"),
        (lambda: [stream()], "must await it"),
        (lambda: concurrent.futures.Future(), "must await it"),
        (lambda: fetch, "never called"),
        (lambda: ["Sent.", Wait("paid")], "return it alone"),
        (lambda: [functools.partial(print)], "never called"),
        (lambda: types.SimpleNamespace(rows=iter([1])), "lazy"),
        (lambda: {(1, 2): broken()}, "lazy"),
        (lambda: {"rows": broken()}, "ValueError: the disk failed"),
    ],
)
async def test_what_cannot_be_read_is_an_error_that_says_why(result_of, make, words):
    result = await result_of(make)
    assert result.is_error
    assert words in result.content


@pytest.mark.parametrize(
    "make",
    [
        lambda: itertools.count(),
        lambda: {"all": range(10**12)},
        lambda: stream(),
        lambda: Listing(rows=itertools.count()),
    ],
)
async def test_an_endless_result_is_cut_off(result_of, make):
    result = await result_of(make)
    assert "[truncated" in result.content[-50:]
    assert 100_000 < len(result.content) < 1_100_000


async def test_a_slow_iterator_times_out_and_is_then_left_alone(result_of):
    ended = threading.Event()

    def slow():
        try:
            while True:
                yield time.sleep(0.005)
        finally:
            ended.set()

    assert "timed out after 0.3 s" in (await result_of(lambda: slow(), timeout=0.3)).content
    assert await trio.to_thread.run_sync(ended.wait, 20)


@pytest.mark.parametrize("make", [lambda: PNG, lambda: {"image": [memoryview(PNG)]}, lambda: io.BytesIO(PNG)])
async def test_binary_data_is_a_short_note(result_of, make):
    text = (await result_of(make)).content
    assert "264 bytes of binary data" in text
    assert len(text) < 120


async def test_attachments_come_with_the_result(result_of):
    assert await result_of(lambda: IMAGE) == ToolCall("0", "make").result("", attachments=[IMAGE])
    result = await result_of(lambda: ["Sales:", IMAGE, {"total": 3}, IMAGE])
    assert (result.content, result.attachments) == ('Sales:\n{"total":3}', (IMAGE, IMAGE))
    invoked = await tool(lambda: ["Sales:", IMAGE], name="chart").invoke({}, ToolContext())
    assert invoked == "Sales:\n[attachment: chart.png]"


async def test_an_attachment_deep_in_a_result_is_shown_and_named_in_its_place(result_of):
    link = Attachment.from_url("https://example.com/a.png?signature=1")
    result = await result_of(lambda: {"chart": Box(IMAGE), "links": [link]})
    assert json.loads(result.content) == {
        "chart": {"inside": "[attachment: chart.png]"},
        "links": ["[attachment: a.png]"],
    }
    assert result.attachments == (IMAGE, link)


async def test_a_subclass_of_a_scalar_is_that_scalar(result_of):
    values = [type("Sub", (type(value),), {})(value) for value in ("text", 3, 1.5)]
    result = await result_of(lambda: [*values, collections.UserString("more")])
    assert result.content == '["text",3,1.5,"more"]'


async def test_rows_and_series_keep_their_labels(result_of):
    pandas = pytest.importorskip("pandas")
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        rows = [database.execute(query).fetchone() for query in ("select 1 id, 2 n", "select 1 id, 2 id")]
    result = await result_of(lambda: [*rows, pandas.Series([*"aab"]).value_counts(), pandas.Series([7])])
    assert json.loads(result.content) == [{"id": 1, "n": 2}, [["id", 1], ["id", 2]], {"a": 2, "b": 1}, [7]]


async def test_a_wait_needs_a_supervisor(result_of):
    result = await result_of(lambda: Wait("paid"))
    assert result.is_error
    assert "needs a supervisor" in result.content


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"name": ""},
        {"name": 17},
        {"name": "a" * 501},
        {"timeout": -1},
        {"timeout": float("inf")},
        {"timeout": 1, "prompt": "OK?"},
    ],
)
def test_a_wait_that_could_never_end_well_is_refused(options):
    with pytest.raises(ConfigError):
        Wait(**options)


async def test_sequential_tools_take_turns_in_order_while_others_run_beside_them(autojump_clock):
    def napper(name, seconds, **options):
        async def nap():
            await trio.sleep(seconds)
            if name == "fails":
                raise ValueError
            return trio.current_time()

        return tool(nap, name=name, **options)

    slow, fails = napper("slow", 3, sequential=True), napper("fails", 1, sequential=True)
    free = napper("free", 2)
    results = await results_of(slow, free, fails, free, slow)
    assert [each.content for each in results] == ["3.0", "2.0", "Error: ValueError", "2.0", "7.0"]


async def test_one_tools_hung_threads_do_not_disable_another(monkeypatch):
    monkeypatch.setattr(_threads, "MAX_THREADS", 8)
    release = threading.Event()
    hang = tool(lambda: release.wait(), name="hang", timeout=0.2)
    try:
        assert all("timed out" in result.content for result in await results_of(*[hang] * 12))
        [result] = await results_of(tool(lambda: "ran", name="other", timeout=20))
        assert result.content == "ran"
    finally:
        release.set()

"""Schemas, coercion and typed answers. Every annotation here is postponed."""

from __future__ import annotations

import dataclasses
import datetime as dt
import enum
import json
import uuid
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict, TypeVar

import attrs
import pydantic
import pytest

from creche.agents import Agent, ConfigError, Message, Tool, ToolCall, execute_step, run_tools, tool
from creche.agents.testing import ScriptedModel

T = TypeVar("T")
UserId = NewType("UserId", int)


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1


@attrs.frozen
class Item:
    name: str = attrs.field(converter=str.strip)
    count: int = attrs.field(default=1, validator=attrs.validators.gt(0))
    _tags: list[str] = attrs.Factory(list)


@dataclasses.dataclass
class Order:
    items: list[Item]
    due: dt.date | None = None


class Filter(TypedDict):
    color: Color
    limit: NotRequired[Annotated[int, "At most."]]


class Point(NamedTuple):
    x: int
    y: int = 0


class Street(pydantic.BaseModel):
    number: int = pydantic.Field(gt=0, alias="no")


class Person(pydantic.BaseModel):
    street: Street
    friends: list[Person] = []


@dataclasses.dataclass
class Node:
    value: int
    children: list[Node] = dataclasses.field(default_factory=list)


@attrs.frozen
class Cat:
    kind: Literal["cat"]
    lives: int


@attrs.frozen
class Dog:
    kind: Literal["dog"]
    lives: str


@dataclasses.dataclass
class Page(Generic[T]):
    rows: list[T]


@dataclasses.dataclass
class Seeded:
    seed: dataclasses.InitVar[int]
    double: int = dataclasses.field(init=False)

    def __post_init__(self, seed):
        self.double = 2 * seed


def taking(kind, got=None):
    async def take(x):
        got.append(x)

    take.__annotations__ = {"x": kind}
    return tool(take)


async def given(kind, value):
    """What a parameter of this type receives, or else the error that the model reads."""
    got = []
    agent = Agent(ScriptedModel([]), tools=[taking(kind, got)])
    [result] = await run_tools(
        agent, [Message("assistant", tool_calls=[ToolCall("1", "take", {"x": value})])]
    )
    assert result.is_error == (not got)
    return got[0] if got else result


@pytest.mark.parametrize(
    ("kind", "schema"),
    [
        (int, {"type": "integer"}),
        (Any, {}),
        (Literal["a", "b"], {"type": "string", "enum": ["a", "b"]}),
        (Color, {"type": "string", "enum": ["red", "blue"]}),
        (int | None, {"anyOf": [{"type": "integer"}, {"type": "null"}]}),
        (list[bool], {"type": "array", "items": {"type": "boolean"}}),
        (dict[str, float], {"type": "object", "additionalProperties": {"type": "number"}}),
        (dt.date, {"type": "string", "format": "date"}),
        (
            Annotated[int, pydantic.Field(ge=1, description="Days.")],
            {"type": "integer", "minimum": 1, "description": "Days."},
        ),
        (
            Filter,
            {
                "type": "object",
                "properties": {
                    "color": {"type": "string", "enum": ["red", "blue"]},
                    "limit": {"type": "integer", "description": "At most."},
                },
                "required": ["color"],
                "additionalProperties": False,
            },
        ),
    ],
)
def test_a_type_has_its_schema(kind, schema):
    assert taking(kind).parameters["properties"]["x"] == schema


ID = "12345678-1234-5678-1234-567812345678"


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (int, "3", 3),
        (int, 3.0, 3),
        (int, "3.0", 3),
        (int, 10**30, 10**30),
        (float, 3, 3.0),
        (float, "2.5", 2.5),
        (bool, "false", False),
        (bool, "True", True),
        (str, 1984, "1984"),
        (str, "3", "3"),
        (UserId, "7", 7),
        (Any, {"a": [1]}, {"a": [1]}),
        (int | str, "3", "3"),
        (float | int, 3, 3),
        (int | None, None, None),
        (int | None, "3", 3),
        (dt.date | str, "2030-01-31", dt.date(2030, 1, 31)),
        (dt.date | str, "soon", "soon"),
        (Literal[1, 2], "2", 2),
        (Literal["a", None], None, None),
        (Literal[Color.RED], "red", Color.RED),
        (Color, "red", Color.RED),
        (Level, "1", Level.LOW),
        (list, [1, "a"], [1, "a"]),
        (list[int], '["1", 2]', [1, 2]),
        (Sequence[int], [1], (1,)),
        (set[int], [1], {1}),
        (frozenset[Color], ["red"], frozenset([Color.RED])),
        (tuple[int, str], ["1", 2], (1, "2")),
        (tuple[int, ...], [1, 2], (1, 2)),
        (dict, {"a": 1}, {"a": 1}),
        (dict[int, Color], {"1": "red"}, {1: Color.RED}),
        (Mapping[str, int], {"a": "1"}, {"a": 1}),
        (dt.datetime, "2030-01-31T09:30:00Z", dt.datetime(2030, 1, 31, 9, 30, tzinfo=dt.UTC)),
        (dt.time, "09:30:00", dt.time(9, 30)),
        (dt.time, "09:30", dt.time(9, 30)),
        (dt.datetime, "2030-01-31T09:30", dt.datetime(2030, 1, 31, 9, 30)),
        (dt.timedelta, "PT90S", dt.timedelta(seconds=90)),
        (uuid.UUID, ID, uuid.UUID(ID)),
        (Decimal, 0.1, Decimal("0.1")),
        (Decimal, "19.90", Decimal("19.90")),
        (Path, "a/b", Path("a/b")),
        (Item, {"name": " nail ", "tags": ["a"]}, Item("nail", 1, ["a"])),
        (Item, {"name": "nail", "count": None}, Item("nail")),
        (Item, '{"name": "nail"}', Item("nail")),
        (Order, {"items": [{"name": "a", "count": "2"}], "due": None}, Order([Item("a", 2)])),
        (Filter, {"color": "red", "limit": "2"}, {"color": Color.RED, "limit": 2}),
        (Point, {"x": 1}, Point(1)),
        (Person, {"street": {"no": "4"}}, Person(street=Street(no=4))),
        (list[Street] | None, [{"no": 4}], [Street(no=4)]),
        (Node, {"value": 1, "children": [{"value": "2"}]}, Node(1, [Node(2)])),
        (Cat | Dog, {"kind": "dog", "lives": 1}, Dog("dog", "1")),
        (Cat | Dog, {"kind": "cat", "lives": "9"}, Cat("cat", 9)),
        (Page[Color], {"rows": ["red"]}, Page([Color.RED])),
        (Page, {"rows": ["red"]}, Page(["red"])),
        (Seeded, {"seed": 2}, Seeded(2)),
    ],
)
async def test_a_value_arrives_as_its_type_and_is_coerced_where_nothing_is_lost(kind, value, expected):
    assert repr(await given(kind, value)) == repr(expected)


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        (int, 3.5, 'x: 3.5 is not of type "integer"'),
        (int, "3.5", "integer"),
        (int, True, "integer"),
        (int, "007", "integer"),
        (int, None, "integer"),
        (float, "NaN", "number"),
        (float, "1e999", "number"),
        (bool, "no", "boolean"),
        (bool, 1, "boolean"),
        (str, 1.10, "string"),
        (str, ["a"], "string"),
        (list[str], "a", "array"),
        (int | None, "x", '"integer" or'),
        (Color, "green", 'x: "green" is not one of ["red","blue"]'),
        (dt.date, "2030-02-31", "x"),
        (Decimal, "NaN", "finite"),
        (tuple[int, int], [1], "less than 2"),
        (dict[int, int], {"a": 1}, "x['a']"),
        (Annotated[str, pydantic.Field(max_length=2)], "abc", "longer than 2"),
        (Annotated[int | None, pydantic.Field(gt=0)], 0, "x: 0"),
        (Annotated[list[int] | None, pydantic.Field(max_length=1)], [1, 2], "more than 1"),
        (Order, {"items": [{"name": "a"}, {"count": 1}]}, 'x.items[1]: "name" is a required property'),
        (Order, {"items": [], "dew": 1}, "'dew' was unexpected"),
        (Order, {"items": [{"name": "a", "count": 0}]}, "'count' must be > 0: 0 at x.items[0]"),
        (Order, {"items": [], "due": "soon"}, "x.due"),
        (Person, {"street": {"no": 1}, "friends": [{"street": {"no": 0}}]}, "x.friends[0].street.no: 0"),
        (Cat | Dog, {"kind": "cat", "lives": []}, "x.lives"),
    ],
)
async def test_a_bad_value_never_arrives_and_its_error_names_the_path(kind, value, words):
    result = await given(kind, value)
    assert result.content.startswith("Error: Invalid arguments for take: ")
    assert words in result.content


async def test_an_error_stays_short_however_much_is_wrong():
    assert len((await given(list[int], ["x" * 10_000] * 1000)).content) < 4000


@pytest.mark.parametrize("kind", [Order, Street | Item, Filter])
def test_references_are_inlined(kind):
    assert "$" not in json.dumps(taking(kind).parameters)


def test_two_classes_of_one_name_stay_apart():
    first, second = (dataclasses.make_dataclass("Same", [(name, int)]) for name in "ab")
    items = taking(tuple[first, second]).parameters["properties"]["x"]["prefixItems"]
    assert [item["required"] for item in items] == [["a"], ["b"]]


async def test_parameters_may_be_named_like_schema_keywords():
    async def odd(
        type: str, properties: Item, required: bool, items: int, definitions: int, title: str = "t"
    ):
        return [type, properties.name, required, items, definitions, title]

    arguments = {"type": 1, "properties": {"name": "n"}, "required": "true", "items": "2", "definitions": 3}
    step = await execute_step(Agent(ScriptedModel([ToolCall("1", "odd", arguments)]), tools=[odd]), "Go")
    assert list(tool(odd).parameters["properties"]) == [*arguments, "title"]
    assert step.conversation[-1].content == '["1","n",true,2,3,"t"]'


def test_the_inliner_stops_on_a_schema_that_doubles_at_each_level():
    levels = {
        f"L{n}": {"type": "object", "properties": {side: {"$ref": f"#/$defs/L{n + 1}"} for side in "ab"}}
        for n in range(40)
    }
    made = Tool("t", "", print, {"$ref": "#/$defs/L0", "$defs": levels | {"L40": {"type": "integer"}}})
    assert len(json.dumps(made.parameters)) < 100_000
    assert made.check({"a": {"b": {}}}) == {"a": {"b": {}}}


def test_a_reference_to_another_document_is_refused():
    with pytest.raises(ConfigError, match="not a valid JSON Schema"):
        Tool("t", "", print, {"properties": {"a": {"$ref": "other.json"}}})


def test_a_hint_that_cannot_be_resolved_says_what_to_do():
    class Local: ...

    def take(x: Local): ...

    with pytest.raises(ConfigError, match=r"'Local' is not defined.*top level"):
        tool(take)


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (Item, '{"name": "nail"}', Item("nail")),
        (Item, '```json\n{"name": "nail"}\n```', Item("nail")),
        (Item, 'Here it is: {"name": "nail", "count": "2"}. Enjoy!', Item("nail", 2)),
        (Item, 'As [1] says: {"name": "nail"}', Item("nail")),
        (list[Street], '[{"no": 1}]', [Street(no=1)]),
        (int, "0", 0),
        (bool, "false", False),
        (Color, "red", Color.RED),
        (Item | None, "null", None),
        (str, '"as it is"', '"as it is"'),
        ({"type": "array", "items": {"type": "integer"}}, '["1"]', [1]),
    ],
)
async def test_the_answer_is_an_instance_of_output_type(kind, text, expected):
    step = await execute_step(Agent(ScriptedModel([text]), output_type=kind), "Go")
    assert (step.is_finished, repr(step.final_result)) == (True, repr(expected))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A nail.", "object"),
        ('{"name": []}', "name: []"),
        ('{"name": "a", "count": 0}', "> 0"),
        ("[" * 99_999, "object"),
    ],
    ids=["prose", "wrong type", "validator", "deep"],
)
async def test_an_invalid_answer_goes_back_to_the_model(text, words):
    model = ScriptedModel([text, '{"name": "nail"}'])
    agent = Agent(model, instructions="Be brief.", output_type=Item)
    step = await execute_step(agent, "Go")
    assert (step.is_finished, step.final_result, step.errors) == (False, "", 0)
    assert words in step.conversation[-1].content
    assert (await execute_step(agent, step.conversation)).final_result == Item("nail")
    assert model.requests[0].output_schema["required"] == ["name"]
    assert '"required":["name"]' in model.requests[0].messages[0].content

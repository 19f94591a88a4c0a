"""Checks in `Annotated`, users' validators, and the digits of a `Decimal`: in arguments and in answers."""

import collections
import dataclasses
import datetime as dt
import enum
import json
import re
import uuid
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NewType, TypedDict, TypeVar

import annotated_types as at
import attrs
import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StringConstraints, WrapValidator

from creche.agents import Agent, ConfigError, Message, ToolCall, call_model, execute_step, run_tools, tool
from creche.agents.testing import ScriptedModel

Fives = Annotated[int, Field(multiple_of=5)]
Positive = Annotated[Decimal, Field(gt=0)]
Level = Literal["low", "high"]


@attrs.frozen
class Refused:
    why: str


def taking(kind, got=None):
    async def take(x):
        got.append(x)

    take.__annotations__ = {"x": kind}
    return tool(take)


async def as_argument(kind, text, *, parsed=False):
    got = []
    arguments = f'{{"x": {text}}}'
    asked = ToolCall.parse("1", "take", json.loads(arguments) if parsed else arguments)
    agent = Agent(ScriptedModel([]), tools=[taking(kind, got)])
    [result] = await run_tools(agent, [Message("assistant", tool_calls=[asked])])
    return got[0] if got else Refused(result.content)


async def as_answer(kind, text):
    reply = await call_model(Agent(ScriptedModel([text]), output_type=kind), "Go")
    return reply.output if reply.stop_reason == "stop" else Refused(reply.correction)


@pytest.fixture(params=[as_argument, as_answer])
def read(request):
    return request.param


@dataclasses.dataclass
class Line:
    price: Positive


class Row(TypedDict):
    price: Positive


def odd(number):
    if number % 2 == 0:
        raise ValueError("it must be odd")
    return number


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Fives, 10, 7),
        (Annotated[float, Field(multiple_of=0.01)], 19.99, 19.995),
        (Annotated[Decimal, at.MultipleOf(Decimal("0.05"))], "0.15", "0.16"),
        (Annotated[Decimal, at.MultipleOf(3)], "9", "1e999999999"),
        (Positive, "3", "-3"),
        (Annotated[Decimal, Field(ge=0.1)], "0.1", "0.09"),
        (Annotated[Decimal, Field(le=Decimal("9.99"))], 9.99, "10"),
        (Annotated[Decimal, Field(decimal_places=2)], "1.250", "1.255"),
        (Annotated[Decimal, Field(max_digits=4, decimal_places=2)], "12.34", "123.4"),
        (Annotated[dt.date, Field(gt=dt.date(2030, 1, 1))], "2030-01-02", "2030-01-01"),
        (Annotated[dt.timedelta, at.Le(dt.timedelta(hours=1))], "PT1H", "PT2H"),
        (Annotated[dt.datetime, at.Timezone(...)], "2030-01-01T00:00Z", "2030-01-01T00:00"),
        (Annotated[dt.datetime, at.Timezone(None)], "2030-01-01T00:00", "2030-01-01T00:00Z"),
        (Annotated[dt.datetime, at.Timezone(dt.UTC)], "2030-01-01T00:00Z", "2030-01-01T00:00+01:00"),
        (Annotated[dt.datetime, msgspec.Meta(tz=True)], "2030-01-01T00:00Z", "2030-01-01T00:00"),
        (Annotated[int, msgspec.Meta(multiple_of=2)], 4, 3),
        (Annotated[int, at.Interval(gt=0, lt=5)], 4, 5),
        (Annotated[dict[str, int], at.Len(1, 1)], {"a": 1}, {}),
        (Annotated[set[int], at.MinLen(2)], [1, 2], [1, 1]),
        (Annotated[str, at.Predicate(str.islower)], "a", "A"),
        (Annotated[str, at.Predicate(at.Not(str.isdigit))], "a", "1"),
        (Annotated[str, Field(pattern=re.compile("^a$", re.I))], "A", "b"),
        (Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)], " a ", "  "),
        (Annotated[int, AfterValidator(odd)], 3, 4),
        (Annotated[int, pydantic.Strict()], 3, "3"),
        (pydantic.UUID4, str(uuid.UUID(int=1, version=4)), str(uuid.UUID(int=1, version=1))),
        (pydantic.PositiveInt, 1, 0),
        (Annotated[Annotated[int, at.Ge(5)], at.Ge(1)], 5, 4),
        (NewType("Price", Positive), "1", "0"),
        (Annotated[Decimal | None, Field(gt=0)], None, "0"),
        (Positive | None, None, "0"),
        (list[Positive], ["1"], ["1", "0"]),
        (dict[Annotated[str, at.MaxLen(1)], Positive], {"a": "1"}, {"ab": "1"}),
        (dict[Fives, int], {"5": 1}, {"6": 1}),
        (tuple[int, list[Line]], [1, [{"price": "1"}]], [1, [{"price": "-1"}]]),
        (Row, {"price": "1"}, {"price": "-1"}),
        (Annotated[Line, AfterValidator(lambda line: odd(line.price) and line)], {"price": 1}, {"price": 2}),
        (Annotated[Decimal, {"unhashable": "note"}, at.Gt(0)], "1", "0"),
    ],
)
async def test_every_check_is_enforced(read, kind, good, bad):
    assert not isinstance(await read(kind, json.dumps(good)), Refused)
    assert isinstance(await read(kind, json.dumps(bad)), Refused)


async def test_a_failed_check_says_what_it_wants_and_where():
    refused = await as_argument(list[Line], '[{"price": "1"}, {"price": "-3"}]')
    assert refused.why == "Error: Invalid arguments for take: -3 must be greater than 0 at x[1].price"


@pytest.mark.parametrize(
    ("kind", "schema"),
    [
        (Fives, {"type": "integer", "multipleOf": 5}),
        (Positive, {"type": ["number", "string"], "exclusiveMinimum": 0}),
        (Annotated[dict, at.MaxLen(2)], {"type": "object", "additionalProperties": True, "maxProperties": 2}),
        (Annotated[Level, BeforeValidator(str.lower)], {"type": "string", "enum": ["low", "high"]}),
        (Annotated[int, at.Unit("kg"), object()], {"type": "integer"}),
    ],
)
def test_the_schema_shows_the_checks_that_it_can(kind, schema):
    assert taking(kind).parameters["properties"]["x"] == schema


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[list[int], Field(gt=0)],
        Annotated[str, at.MultipleOf(2)],
        Annotated[int, at.MaxLen(2)],
        Annotated[dt.datetime, at.Gt(dt.date(2030, 1, 1))],
        Annotated[int, lambda value: value > 0],
        Annotated[int, attrs.validators.gt(0)],
        list[Annotated[str, re.compile("a")]],
    ],
)
def test_a_check_that_cannot_be_enforced_is_refused_at_once(kind):
    with pytest.raises(ConfigError, match=r"take\(\), parameter x: .*cannot be enforced"):
        taking(kind)
    with pytest.raises(ConfigError, match=r"output_type: .*cannot be enforced"):
        Agent(ScriptedModel([]), output_type=kind)


class Ticket(pydantic.BaseModel):
    level: Level
    title: str = ""

    @pydantic.field_validator("level", mode="before")
    @classmethod
    def lower(cls, value):
        return value.lower()


class Renamed(pydantic.BaseModel, extra="forbid"):
    level: Level

    @pydantic.model_validator(mode="before")
    @classmethod
    def rename(cls, value):
        return {"level": value if isinstance(value, str) else value.get("priority")}


class Thread(pydantic.BaseModel):
    level: Annotated[Level, WrapValidator(lambda value, inner: inner(value.lower()))]
    replies: list["Thread"] = []


@pydantic.dataclasses.dataclass
class Doubled:
    number: Annotated[int, BeforeValidator(lambda value: len(value)), AfterValidator(lambda value: value * 2)]


@attrs.frozen
class Alert:
    level: Level = attrs.field(converter=str.lower)
    tags: list[str] = attrs.field(factory=list, converter=lambda v: v.split(",") if isinstance(v, str) else v)
    lines: tuple[Line, ...] = attrs.field(default=(), converter=tuple)


@attrs.frozen
class Booking:
    day: dt.date = attrs.field(converter=dt.date.fromisoformat)


class Tidy(pydantic.BaseModel, str_strip_whitespace=True):
    code: str = Field(max_length=1)
    count: Annotated[int, AfterValidator(abs), Field(gt=0)]


class Loose(enum.Enum):
    HIGH = "high"

    @classmethod
    def _missing_(cls, value):
        return cls.HIGH if value == "HIGH" else None


class HasLoose(pydantic.BaseModel):
    level: Loose


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (Ticket, {"level": "HIGH", "title": 1984}, Ticket(level="high", title="1984")),
        (list[Ticket] | None, [{"level": "HIGH"}], [Ticket(level="high")]),
        (Renamed, {"priority": "low"}, Renamed.model_construct(level="low")),
        (tuple[Renamed, Renamed], ["low", "low"], (Renamed.model_construct(level="low"),) * 2),
        (
            Thread,
            {"level": "LOW", "replies": [{"level": "HIGH"}]},
            Thread(level="low", replies=[Thread(level="high")]),
        ),
        (Doubled, {"number": "abc"}, Doubled("abc")),
        (Annotated[Level, BeforeValidator(str.lower)], "HIGH", "high"),
        (Annotated[Level, BeforeValidator(str.lower)] | None, None, None),
        (Annotated[str, BeforeValidator(lambda value: type(value).__name__)], 1984, "int"),
        (Annotated[dt.date, BeforeValidator(lambda _: dt.date(2030, 1, 1))], "soon", dt.date(2030, 1, 1)),
        (Annotated[int, PlainValidator(len)], "abc", 3),
        (Annotated[str, AfterValidator(str.strip), at.MaxLen(1)], " a ", "a"),
        (Annotated[str, StringConstraints(to_lower=True, strip_whitespace=True, max_length=1)], " A", "a"),
        (Alert, {"level": "HIGH", "tags": "a,b"}, Alert("high", ["a", "b"])),
        (Alert, {"level": "low", "lines": [{"price": 1}]}, Alert("low", [], [Line(Decimal(1))])),
        (Booking, {"day": "2030-01-31"}, Booking("2030-01-31")),
        (Tidy, {"code": " a ", "count": -1}, Tidy(code="a", count=1)),
        (Loose, "HIGH", Loose.HIGH),
        (HasLoose, {"level": "HIGH"}, HasLoose(level="high")),
    ],
)
async def test_a_users_validator_gets_the_raw_value(read, kind, value, expected):
    assert await read(kind, json.dumps(value)) == expected


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Ticket, {"level": "URGENT"}),
        (Ticket, {"level": 3}),
        (Ticket, {}),
        (Renamed, {"level": "low"}),
        (Annotated[Level, BeforeValidator(str.lower)], "URGENT"),
        (Annotated[int, BeforeValidator(lambda value: value)], 3.5),
        (Alert, {"level": "URGENT"}),
        (Alert, {"level": "low", "tags": 3}),
        (Alert, {"level": "low", "lines": [{"cost": 1}]}),
        (Loose, "LOW"),
    ],
)
async def test_what_a_users_validator_does_not_mend_is_still_refused(read, kind, value):
    assert isinstance(await read(kind, json.dumps(value)), Refused)


async def test_an_answers_validator_runs_once():
    seats = ["12A"]
    agent = Agent(ScriptedModel(['"12A"']), output_type=Annotated[str, AfterValidator(lambda _: seats.pop())])
    assert (await execute_step(agent, "Go")).final_result == "12A"


class Payment(pydantic.BaseModel):
    amount: Annotated[Decimal, BeforeValidator(lambda value: value)]
    rate: float = 0


@pytest.mark.parametrize(
    "number", ["12345678901234567.89", "1.00000000000000000001", "99999999999999999.99", "1" * 30, "19.99"]
)
async def test_every_digit_of_a_decimal_arrives(read, number):
    assert await read(Decimal, number) == Decimal(number)
    assert await read(dict[str, list[Line | None]], f'{{"a": [{{"price": {number}}}]}}') == {
        "a": [Line(Decimal(number))]
    }
    payment = await read(Payment, f'{{"amount": {number}, "rate": 0.33333333333333333333}}')
    assert (payment.amount, payment.rate) == (Decimal(number), 1 / 3)


@pytest.mark.parametrize("number", ["12345678901234567.89", "99999999999999999.99", "0.12345678901234567891"])
async def test_a_decimal_that_came_already_rounded_is_asked_for_as_a_string(number):
    assert "send it as a string" in (await as_argument(Decimal, number, parsed=True)).why
    assert "send it as a string" in (await as_argument(list[Decimal], f'"[{number}]"')).why
    assert await as_argument(Any, number, parsed=True) == float(number)


class Colour(enum.IntEnum):
    RED = 1


Item = TypeVar("Item")


@dataclasses.dataclass
class Page(Generic[Item]):
    items: list[Item]


class Lines(Page[Line]):
    pass


class Keyed(TypedDict, Generic[Item]):
    item: Item


class KeyedLine(Keyed[Line]):
    pass


@dataclasses.dataclass
class Stock:
    count: int = Field(default=1, gt=0)


Point = collections.namedtuple("Point", "x y")
NOON = dt.datetime(2030, 1, 31, 12, tzinfo=dt.UTC)
URL = "https://example.com/a"
SECURE = pydantic.UrlConstraints(max_length=50, allowed_schemes=["https"])


@pytest.mark.parametrize(
    ("kind", "good", "built", "bad"),
    [
        (pydantic.HttpUrl, f'"{URL}"', pydantic.HttpUrl(URL), '"ftp://example.com"'),
        (list[pydantic.HttpUrl | None], f'["{URL}", null]', [pydantic.HttpUrl(URL), None], '["a"]'),
        (Annotated[pydantic.HttpUrl, "A page."], f'"{URL}"', pydantic.HttpUrl(URL), '"a"'),
        (Annotated[pydantic.HttpUrl, SECURE], f'"{URL}"', pydantic.HttpUrl(URL), '"http://example.com"'),
        (pydantic.AwareDatetime, '"2030-01-31T12:00Z"', NOON, '"2030-01-31T12:00"'),
        (Annotated[dt.datetime, pydantic.AwareDatetime], '"2030-01-31T12:00Z"', NOON, '"2030-01-31T12:00"'),
        (dict[bool, int], '{"false": 0, "true": 1}', {False: 0, True: 1}, '{"no": 0}'),
        (dict[Colour, Line], '{"1": {"price": 2}}', {Colour.RED: Line(Decimal(2))}, '{"2": {"price": 2}}'),
        (dict[Fives, int], '{"5": 1}', {5: 1}, '{"7": 1}'),
        (Lines, '{"items": [{"price": 2}]}', Lines([Line(Decimal(2))]), '{"items": [{"price": -2}]}'),
        (KeyedLine, '{"item": {"price": 2}}', {"item": Line(Decimal(2))}, '{"item": 2}'),
        (Stock, '{"count": 2}', Stock(2), '{"count": -2}'),
        (Stock, '{"count": 2}', Stock(2), "{}"),
        (Point, '{"x": 1, "y": 2}', Point(1, 2), '{"x": 1}'),
        (int, "9007199254740993", 9007199254740993, "9007199254740993.0"),
    ],
)
async def test_a_value_arrives_as_its_type_or_not_at_all(read, kind, good, built, bad):
    assert await read(kind, good) == built
    assert isinstance(await read(kind, bad), Refused)


def test_a_pydantic_class_with_no_schema_is_a_config_error():
    class Job(pydantic.BaseModel, arbitrary_types_allowed=True):
        pool: range

    with pytest.raises(ConfigError, match="parameter x: pydantic has no schema for Job"):
        taking(Job)

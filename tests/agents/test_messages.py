import pytest

from creche.agents import Agent, ConfigError, CrecheError, Message, ToolCall, Usage, call_model, tool
from creche.agents.testing import ScriptedModel

MODEL = ScriptedModel(lambda request: "ok")
CALL = ToolCall("1", "add")
ASKING = Message("assistant", tool_calls=[CALL])


def add(a: int, b: int):
    return a + b


def test_usage_adds_field_by_field():
    total = Usage(1, 2, 3, 4) + Usage(10, 20, 30, 40)
    assert (total, total.total_tokens) == (Usage(11, 22, 33, 44), 33)


def test_a_call_makes_its_own_result():
    assert CALL.result("no", is_error=True) == Message("tool", "no", tool_call_id="1", is_error=True)


def test_messages_are_frozen_values():
    assert len({ASKING, Message("assistant", tool_calls=(ToolCall("1", "add"),))}) == 1
    with pytest.raises(AttributeError):
        ASKING.content = "changed"


def test_text_that_no_encoder_accepts_is_mended():
    assert Message("user", "a\ud800é").content == "a\ufffdé"


@pytest.mark.parametrize(("role", "content", "words"), [("human", "", "role is"), ("user", None, "a string")])
def test_a_bad_message_is_refused(role, content, words):
    with pytest.raises(ConfigError, match=words):
        Message(role, content)


@pytest.mark.parametrize("given", ['{"a": 1}', {"a": 1}, '"{\\"a\\": 1}"'])
def test_arguments_are_read_as_models_send_them(given):
    assert ToolCall.parse("1", "add", given) == ToolCall("1", "add", {"a": 1})


@pytest.mark.parametrize("given", ["", " ", None, "null"])
def test_absent_arguments_are_empty(given):
    assert ToolCall.parse("1", "add", given) == CALL


@pytest.mark.parametrize("depth", [101, 100_000])
def test_arguments_nested_too_deeply_are_not_parsed(depth):
    assert ToolCall.parse("1", "add", '{"a":' * depth + "1" + "}" * depth).unparsed is not None


@pytest.mark.parametrize(
    ("conversation", "words"),
    [
        (None, "a string or a list"),
        ([{"role": "user"}], "expected Message"),
        ([CALL.result("3")], "answers no call"),
        ([ASKING, CALL.result("3"), CALL.result("3")], "answers no call"),
        ([ASKING], "has no result"),
        ([ASKING, Message("user", "Well?"), CALL.result("3")], "has no result"),
    ],
)
async def test_a_conversation_whose_calls_and_results_do_not_pair_is_never_sent(conversation, words):
    model = ScriptedModel(["ok"])
    with pytest.raises(ConfigError, match=words):
        await call_model(Agent(model), conversation)
    assert not model.requests


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "gpt-5"}, "unknown model"),
        ({"model": None}, "a model is a string"),
        ({"model": ScriptedModel}, "an instance"),
        ({"fallbacks": ["nobody:x"]}, "nobody"),
        ({"tools": add}, "must be a list"),
        ({"tools": tool(add)}, "must be a list"),
        ({"tools": ["add"]}, "a function or a Tool"),
        ({"tools": [[add]]}, "a function or a Tool"),
        ({"tools": [add, add]}, "two tools are named 'add'"),
        ({"tools": [add], "tool_choice": "ad"}, "did you mean 'add'"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": None}, "tool_choice"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 1.5}, "whole number"),
        ({"max_tokens": True}, "whole number"),
        ({"instructions": ["Be brief."]}, "instructions"),
        ({"name": 3}, "name"),
        ({"extra": "seed=1"}, "extra"),
        ({"output_type": bytes}, "output_type"),
        ({"output_type": "json"}, "output_type"),
        ({"output_type": [int]}, "output_type"),
        ({"output_type": {"type": "thing"}}, "not a valid JSON Schema"),
    ],
)
def test_a_bad_agent_is_refused_at_once(options, words):
    with pytest.raises(ConfigError, match=words) as caught:
        Agent(**{"model": MODEL} | options)
    assert isinstance(caught.value, CrecheError)


def test_an_agent_needs_no_key_until_it_runs(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    assert Agent("openai:gpt-5", fallbacks="anthropic:x").fallbacks == ("anthropic:x",)

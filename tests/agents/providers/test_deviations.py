"""What is peculiar to one protocol, or to one vendor."""

import attrs
import pytest

from creche.agents import Message, ProviderError, ToolCall, Usage
from protocols import ANTHROPIC, CHAT, HI, OLLAMA, RESPONSES, SIGNATURE, Said, body_of, exchange
from support import completion, sse

OK = Said("ok")
CALL = ToolCall("call_a", "add", {"a": 1})
ANSWERED = [HI, Message("assistant", tool_calls=[CALL]), CALL.result("3")]


def add(a: int, b: int = 0) -> int:
    """Add two integers."""
    return a + b


def other() -> None:
    """Do something else."""


def deltas(*parts, finish="stop"):
    return sse(*({"choices": [{"delta": part}]} for part in parts), {"choices": [{"finish_reason": finish}]})


def fragment(id=None, name=None, arguments=None, **fields):
    return {"tool_calls": [{"id": id, "function": {"name": name, "arguments": arguments}, **fields}]}


async def echoed(spec, body, protocol=CHAT, **options):
    """The request that follows a reply, with each of its calls answered."""
    message = (await exchange(spec, body, **options))[0].message
    results = [call.result("3") for call in message.tool_calls] or [HI]
    return (await exchange(spec, protocol.whole(OK), [HI, message, *results], **options))[1].json


@pytest.mark.parametrize(
    "parts",
    [
        [fragment("", "f", '{"a":1}'), fragment("", "g", "{}")],
        [fragment("x", "f", '{"a":1}'), fragment("x", "g", "{}")],
        [fragment("x", "f", '{"a"'), fragment("x", "f", ":1}"), fragment("y", "g", "null")],
        [
            fragment("x", "f", '{"a"', index=0),
            fragment("", "", ":1}", index=0),
            fragment("y", "g", "", index=0),
        ],
        [fragment("x", "f", index=0), fragment("y", "g", index=1), fragment(arguments='{"a":1}', index=0)],
        [fragment("x", "f", index=0), fragment("z", "", '{"a":1}', index=0), fragment("y", "g", index=1)],
        [fragment("x", "f", {"a": 1}, index=0), fragment("y", index=0), fragment(name="g", index=0)],
    ],
    ids=["no index or id", "one id", "repeated", "one index", "interleaved", "an id each", "late name"],
)
async def test_chat_call_fragments_find_their_calls(parts):
    reply, _ = await exchange("openai-chat", deltas(*parts), chunks=[])
    assert [(call.name, call.arguments) for call in reply.message.tool_calls] == [("f", {"a": 1}), ("g", {})]
    assert len({call.id for call in reply.message.tool_calls} - {""}) == 2
    assert reply.stop_reason == "tool_calls"


@pytest.mark.parametrize(
    "parts",
    [
        [{"reasoning": "hm"}, {"content": "Hi"}],
        [{"content": piece} for piece in ("<th", "ink>h", "m</", "think>\n", "\nHi")],
        [{"content": "h"}, {"content": "m\n</think>\n\n"}, {"content": "Hi"}],
        [
            {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]},
            {"content": "Hi"},
        ],
        [
            {"reasoning": "hm", "reasoning_details": [{"type": "reasoning.text", "text": "hm"}]},
            {"content": "Hi"},
        ],
    ],
    ids=["field", "tags", "lone closing tag", "list of parts", "said twice"],
)
async def test_chat_thinking_is_kept_apart_from_the_answer(parts):
    reply, _ = await exchange("openai-chat", deltas(*parts), chunks=(chunks := []))
    assert (reply.message.thinking, reply.message.content) == ("hm", "Hi")
    shown = {"thinking": "", "content": ""}
    for chunk in chunks:
        shown = (
            dict.fromkeys(shown, "")
            if chunk.kind == "reset"
            else shown | {chunk.kind: shown[chunk.kind] + chunk.text}
        )
    assert shown == {"thinking": "hm", "content": "Hi"}


async def test_an_answer_may_speak_of_the_think_tag():
    text = "Close it with </think> at the end."
    assert (await exchange("openai-chat", completion(text)))[0].message.content == text


async def test_chat_usage_is_the_last_one_sent_and_never_a_sum():
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_cache_hit_tokens": 4}
    running = {
        "choices": [{"delta": {"content": "a"}}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 1},
    }
    body = sse(
        running, {"choices": [], "x_groq": {"usage": usage}}, {"usage": None, "x_groq": None}, "[DONE]"
    )
    assert (await exchange("groq", body, chunks=[]))[0].usage == Usage(9, 2, 4)


@pytest.mark.parametrize(
    ("prefix", "body", "stop"),
    [
        ("mistral", completion("a", finish="model_length"), "length"),
        ("gemini", completion("a", finish="content_filter: OTHER"), "refusal"),
        ("openai-chat", completion("a", finish="something_new"), "stop"),
        ("openai-chat", deltas({"refusal": "No."}), "refusal"),
        ("anthropic", ANTHROPIC.whole(OK) | {"stop_reason": "refusal"}, "refusal"),
        ("anthropic", ANTHROPIC.whole(OK) | {"stop_reason": "model_context_window_exceeded"}, "length"),
        ("anthropic", ANTHROPIC.whole(Said()), "empty"),
        ("openai", {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "refusal"),
        (
            "openai",
            {"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}]},
            "refusal",
        ),
    ],
)
async def test_stop_reasons(prefix, body, stop):
    assert (await exchange(prefix, body))[0].stop_reason == stop


@pytest.mark.parametrize(
    ("prefix", "body"),
    [
        ("deepseek", completion("a", finish="insufficient_system_resource")),
        ("openrouter", deltas({"content": "a"}) + sse({"error": {"code": 502, "message": "lost"}}, "[DONE]")),
        ("anthropic", ANTHROPIC.whole(OK) | {"stop_reason": "schema_enforcement_failed"}),
        ("openai", RESPONSES.whole(OK) | {"status": "cancelled"}),
        ("openai", sse({"type": "error", "code": "server_error", "message": "lost"})),
        ("ollama", OLLAMA.whole(OK) | {"done": False}),
    ],
)
async def test_a_reply_that_ends_badly_is_worth_another_attempt(prefix, body):
    with pytest.raises(ProviderError) as caught:
        await exchange(prefix, body)
    assert caught.value.retryable


@pytest.mark.parametrize(("prefix", "wanted"), [("deepseek", "hm"), ("groq", None), ("mistral", None)])
async def test_reasoning_content_goes_back_only_where_it_is_taken(prefix, wanted):
    sent = await echoed(prefix, CHAT.whole(Said("a", "hm")))
    assert sent["messages"][1].get("reasoning_content") == wanted


async def test_deepseek_gets_an_empty_reasoning_field_and_no_thinking_while_a_tool_is_forced():
    _, seen = await exchange("deepseek", completion("a"), [*ANSWERED, HI], tools=[add], tool_choice="any")
    assert (seen.json["messages"][1]["reasoning_content"], seen.json["thinking"]) == (
        "",
        {"type": "disabled"},
    )


async def test_gemini_gets_its_signature_back_or_else_the_placeholder():
    extra = {"google": {"thought_signature": SIGNATURE}}
    sent = await echoed("gemini", deltas(fragment("x", "add", "{}"), fragment(extra_content=extra)))
    assert sent["messages"][1]["tool_calls"][0]["extra_content"] == extra
    assert (
        b"skip_thought_signature_validator" in (await exchange("gemini", completion("a"), ANSWERED))[1].body
    )


async def test_openrouter_gets_its_reasoning_details_back_joined_and_in_order():
    text, sealed = (
        {"type": "reasoning.text", "index": 0},
        {"type": "reasoning.encrypted", "index": 0, "data": "x"},
    )
    parts = [text | {"text": "a"}, sealed, text | {"text": "b"}, text | {"text": "", "signature": "s"}]
    sent = await echoed(
        "openrouter", deltas(*({"reasoning_details": [part]} for part in parts), {"content": "."})
    )
    assert sent["messages"][1]["reasoning_details"] == [text | {"text": "ab", "signature": "s"}, sealed]


async def test_mistral_gets_its_own_form_of_ids_and_turns():
    _, seen = await exchange("mistral", completion("a"), [*ANSWERED, Message("assistant"), HI], chunks=[])
    assert [m["role"] for m in seen.json["messages"]] == ["user", "assistant", "tool", "assistant", "user"]
    [call], [result] = CHAT.pairs(seen.json)
    assert (call, len(call), call.isalnum()) == (result, 9, True)
    assert "stream_options" not in seen.json


async def test_responses_items_go_back_in_order_and_nothing_is_stored():
    whole = RESPONSES.whole(Said("Adding.", "hm", (("call_a", "add", {}),)))
    sent = await echoed("openai", whole, RESPONSES, tools=[add], instructions="Be brief.")
    result = {"type": "function_call_output", "call_id": "call_a", "output": "3"}
    assert sent["input"][1:] == [*whole["output"], result]
    assert (sent["store"], sent["instructions"], sent["tools"][0]["strict"]) == (False, "Be brief.", False)


async def test_responses_reasoning_that_the_server_would_have_to_look_up_is_left_out():
    whole = RESPONSES.whole(Said("Adding.", "hm", (("call_a", "add", {}),)))
    whole["output"][0]["encrypted_content"] = None
    sent = await echoed("openai", whole, RESPONSES)
    assert [item["type"] for item in sent["input"][1:]] == [
        "message",
        "function_call",
        "function_call_output",
    ]
    assert not any("id" in item for item in sent["input"])


@pytest.mark.parametrize("shown", ["", "On", "One."])
async def test_responses_items_count_without_deltas_and_without_the_last_events_copy(shown):
    output = [*RESPONSES.whole(Said("One.", "hm"))["output"], *RESPONSES.whole(Said("Two."))["output"]]
    done = [{"type": "response.output_item.done", "item": item} for item in output]
    body = sse(
        {"type": "response.output_text.delta", "delta": shown},
        *done,
        {"type": "response.completed", "response": {"output": []}},
    )
    reply, _ = await exchange("openai", body, chunks=(chunks := []))
    assert (reply.message.thinking, reply.message.content) == ("hm", "One.\n\nTwo.")
    assert "".join(chunk.text for chunk in chunks if chunk.kind == "content") == "One.\n\nTwo."


async def test_anthropic_caches_the_shared_prompt_and_the_history():
    whole = ANTHROPIC.whole(OK)
    whole["usage"]["cache_creation_input_tokens"] = 25
    for extra, mark in [
        ({}, {"type": "ephemeral"}),
        ({"cache_control": {"ttl": "1h"}}, {"type": "ephemeral", "ttl": "1h"}),
        ({"cache_control": None}, None),
    ]:
        reply, seen = await exchange("anthropic", whole, instructions="Be brief.", extra=extra)
        assert seen.json.get("cache_control") == seen.json["system"][0].get("cache_control") == mark
        assert reply.usage == Usage(125, 7, 60, 25)


async def test_anthropic_gets_results_first_in_one_turn_and_no_blank_text():
    second = attrs.evolve(CALL, id="call_b")
    asked = Message("assistant", " ", tool_calls=[CALL, second])
    history = [
        Message("user", ""),
        asked,
        CALL.result(""),
        second.result("no", True),
        Message("system", "Hurry."),
    ]
    sent = (await exchange("anthropic", ANTHROPIC.whole(OK), history, instructions=" "))[1].json
    kinds = [[block["type"] for block in turn["content"]] for turn in sent["messages"]]
    assert kinds == [["text"], ["tool_use"] * 2, ["tool_result", "tool_result", "text"]]
    assert sent["messages"][0]["content"][0]["text"].strip()
    assert [block.get("is_error") for block in sent["messages"][2]["content"]] == [None, True, None]
    assert "system" not in sent
    assert ([tool["name"] for tool in sent["tools"]], sent["tool_choice"]) == (["add"], {"type": "none"})


async def test_anthropic_gets_signed_thinking_back_in_place_and_no_other():
    kept = [
        {"type": "thinking", "thinking": "", "signature": SIGNATURE},
        {"type": "text", "text": "Adding."},
        {"type": "redacted_thinking", "data": "sealed"},
        {"type": "tool_use", "id": "call_a", "name": "add", "input": {"a": 1}},
    ]
    refused = [{"type": "thinking", "thinking": "unsigned", "signature": ""}, {"type": "text", "text": "\n"}]
    sent = await echoed("anthropic", ANTHROPIC.whole(OK) | {"content": [*refused, *kept]}, ANTHROPIC)
    assert sent["messages"][1]["content"] == kept


@pytest.mark.parametrize(
    ("model", "extra"),
    [("claude-opus-5-5", {}), ("m", {"thinking": {"type": "enabled", "budget_tokens": 1024}})],
)
async def test_where_anthropic_cannot_force_a_tool_a_reminder_is_sent_and_stays(model, extra):
    options = {"tools": [add], "tool_choice": "add", "extra": extra}
    body = body_of(ANTHROPIC, Said(thinking="hm", calls=(("call_a", "add", {}),)), True)
    first = (await exchange(f"anthropic:{model}", body, **options))[1].json
    assert "tool_choice" not in first
    assert "the tool add" in first["messages"][0]["content"][1]["text"]
    second = await echoed(f"anthropic:{model}", body, ANTHROPIC, **options)
    assert second["messages"][:-2] == first["messages"]


async def test_anthropic_ends_on_its_own_turn_only_after_a_pause():
    search = [{"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "tides"}}]
    reply, _ = await exchange("anthropic", {"content": search, "stop_reason": "pause_turn"})
    assert (reply.stop_reason, reply.message.tool_calls) == ("pause", ())
    _, seen = await exchange("anthropic", ANTHROPIC.whole(OK), [HI, reply.message])
    assert seen.json["messages"][-1] == {"role": "assistant", "content": search}
    _, seen = await exchange("anthropic", ANTHROPIC.whole(OK), [HI, Message("assistant", "Well,")])
    assert seen.json["messages"][-1]["role"] == "user"


@pytest.mark.parametrize(
    "field",
    [{"type": "integer", "minimum": 1}, {"type": "object"}, {"type": "array"}, {"items": {"type": "string"}}],
)
async def test_a_schema_that_strict_mode_would_refuse_is_not_sent_as_strict(field):
    schema = {"type": "object", "properties": {"n": field}, "required": ["n"], "additionalProperties": False}
    _, seen = await exchange("anthropic", ANTHROPIC.whole(OK), output_type=schema)
    assert "output_config" not in seen.json
    _, seen = await exchange("openai", RESPONSES.whole(OK), output_type=schema)
    assert seen.json["text"]["format"]["strict"] is False


@pytest.mark.parametrize(
    ("choice", "names", "turns"),
    [("auto", ["add", "other"], 1), ("any", ["add", "other"], 2), ("add", ["add"], 2), ("none", [], 1)],
)
async def test_ollama_is_offered_only_the_tools_it_may_call_and_reminded_of_them(choice, names, turns):
    sent = (await exchange("ollama", OLLAMA.whole(OK), tools=[add, other], tool_choice=choice))[1].json
    assert [tool["function"]["name"] for tool in sent.get("tools", ())] == names
    assert len(sent["messages"]) == turns


async def test_ollama_gets_named_results_in_call_order_and_may_not_drop_history():
    second = ToolCall("call_b", "other")
    history = [HI, Message("assistant", tool_calls=[CALL, second]), second.result("2"), CALL.result("1")]
    sent = (
        await exchange("ollama", OLLAMA.whole(OK), history, temperature=0, extra={"options": {"num_ctx": 9}})
    )[1].json
    assert [(m["tool_name"], m["content"]) for m in sent["messages"][2:]] == [("add", "1"), ("other", "2")]
    assert sent["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    assert sent["options"] == {"temperature": 0, "num_predict": 4096, "num_ctx": 9}
    assert (sent["truncate"], sent["shift"], sent["stream"]) == (False, False, False)


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        ("MAX_TOKENS", "length"),
        ("model_context_window_exceeded", "length"),
        ("SAFETY", "refusal"),
        ("RECITATION", "refusal"),
        ("sensitive", "refusal"),
        ("refusal", "refusal"),
        ("eos", "stop"),
    ],
)
async def test_a_gateway_may_pass_on_its_vendors_reason_for_stopping(finish, reason):
    reply, _ = await exchange("openai-chat", deltas({"content": "Half"}, finish=finish), chunks=[])
    assert reply.stop_reason == reason


@pytest.mark.parametrize(("id", "name"), [("", "f"), ("x", "g")])
async def test_whole_calls_at_one_index_stay_apart_without_ids_to_tell_them_by(id, name):
    parts = [fragment(id, "f", '{"a":1}', index=0), fragment(id, name, '{"a":2}', index=0)]
    reply, _ = await exchange("openai-chat", deltas(*parts), chunks=[])
    calls = [(call.name, call.arguments) for call in reply.message.tool_calls]
    assert calls == [("f", {"a": 1}), (name, {"a": 2})]

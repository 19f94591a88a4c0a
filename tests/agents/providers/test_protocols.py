"""What holds for all four protocols."""

import json
import traceback

import attrs
import pytest
import trio

from creche.agents import (
    Agent,
    ConfigError,
    Message,
    ProviderError,
    Request,
    ToolCall,
    Usage,
    call_model,
    execute_step,
    provider_for,
)
from protocols import (
    ANTHROPIC,
    CHAT,
    HI,
    KEY,
    OLLAMA,
    PROTOCOLS,
    RESPONSES,
    SIGNATURE,
    Said,
    body_of,
    exchange,
    name_of,
)
from support import http, serving, sse

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=name_of)
streamed_and_not = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])

CALLS = (("call_a", "add", {"a": 1, "b": 2}), ("call_b", "add", {"a": 30, "b": 40}))
WORKING = Said("Läuft \u2028 \x85 🌊", "private musings", CALLS)


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


async def other() -> str:
    """Do something else."""
    return "done"


@attrs.frozen
class Total:
    total: int


def text_of(chunks, kind):
    return "".join(chunk.text for chunk in chunks if chunk.kind == kind)


@each_protocol
@streamed_and_not
async def test_a_reply_is_read_in_full(protocol, streamed):
    chunks = [] if streamed else None
    reply, seen = await exchange(protocol.prefix, body_of(protocol, WORKING, streamed), chunks=chunks)
    assert (seen.line, seen.json["model"]) == (f"POST {protocol.path} HTTP/1.1", "m")
    assert seen.json.get("stream", False) is streamed
    assert (reply.message.content, reply.message.thinking) == (WORKING.text, WORKING.thinking)
    assert reply.message.tool_calls == tuple(ToolCall(*call) for call in CALLS)
    assert (reply.stop_reason, reply.usage) == ("tool_calls", Usage(100, 7, 60))
    if streamed:
        assert (text_of(chunks, "content"), text_of(chunks, "thinking")) == (WORKING.text, WORKING.thinking)
        assert text_of(chunks, "tool_call").replace(" ", "") == 'add{"a":1,"b":2}add{"a":30,"b":40}'


@each_protocol
@streamed_and_not
async def test_a_server_may_ignore_whether_a_stream_was_asked_for(protocol, streamed):
    body = "\ufeff \n" + (
        "".join(protocol.events(WORKING)) if streamed else json.dumps(protocol.whole(WORKING))
    )
    reply, _ = await exchange(protocol.prefix, body, chunks=None if streamed else [])
    assert (reply.message.content, len(reply.message.tool_calls)) == (WORKING.text, 2)


@each_protocol
@streamed_and_not
async def test_parallel_calls_and_reasoning_make_the_round_trip(protocol, streamed):
    replies = [http(body_of(protocol, said, streamed)) for said in (WORKING, Said("73"))]
    async with serving(*replies) as server:
        agent = Agent(
            provider_for(f"{protocol.prefix}:m", base_url=server.url), instructions="Be brief.", tools=[add]
        )
        on_chunk = [].append if streamed else None
        first = await execute_step(agent, [HI], on_chunk=on_chunk)
        second = await execute_step(agent, first.conversation, on_chunk=on_chunk)
    assert (second.final_result, server.connections) == ("73", 1)
    sent = server.requests[1]
    assert protocol.pairs(sent.json) == (["call_a", "call_b"],) * 2
    for expected in ("Be brief.", "Add two integers.", "private musings", '"70"', WORKING.text):
        assert sent.body.decode().count(expected) == 1
    assert (SIGNATURE in sent.body.decode()) == (protocol in (ANTHROPIC, RESPONSES))


@each_protocol
@streamed_and_not
async def test_a_call_in_a_reply_that_was_cut_off_does_not_run(protocol, streamed):
    body = body_of(protocol, Said(calls=CALLS, cut_off=True), streamed)
    reply, _ = await exchange(protocol.prefix, body, chunks=[] if streamed else None)
    assert reply.stop_reason == "length"
    assert [call.unparsed is None for call in reply.message.tool_calls] == [True, False]


@each_protocol
@pytest.mark.parametrize("origin", PROTOCOLS, ids=name_of)
async def test_a_history_changes_vendor_without_its_reasoning(origin, protocol):
    odd = Said("Adding.", "private musings", (("functions/add 0" * 6, "add", {}), ("call_b", "add", {})))
    message = (await exchange(origin.prefix, origin.whole(odd)))[0].message
    history = [HI, message, *(call.result("3") for call in message.tool_calls)]
    _, seen = await exchange(protocol.prefix, protocol.whole(Said("ok")), history, tools=[add])
    calls, results = protocol.pairs(seen.json)
    assert calls == results
    assert len(set(calls)) == 2
    assert protocol is OLLAMA or (calls[0].isalnum() and len(calls[0]) == 9)
    assert (b"musings" in seen.body) == (origin is protocol)
    assert origin is protocol or SIGNATURE.encode() not in seen.body
    assert b"Adding." in seen.body


@pytest.mark.parametrize("protocol", [ANTHROPIC, RESPONSES], ids=name_of)
async def test_a_call_id_that_a_model_reused_is_made_distinct(protocol):
    call = ToolCall("call_0", "add")
    history = [HI, *[Message("assistant", tool_calls=[call]), call.result("3")] * 3]
    _, seen = await exchange(protocol.prefix, protocol.whole(Said("ok")), history, tools=[add])
    calls, results = protocol.pairs(seen.json)
    assert calls == results
    assert len(set(calls)) == 3


@each_protocol
async def test_a_cleaned_name_and_a_minted_id_are_what_goes_back(protocol):
    said = Said(thinking="hm", calls=(("", "add<|channel|>commentary", {}),))
    message = (await exchange(protocol.prefix, protocol.whole(said), tools=[add]))[0].message
    [call] = message.tool_calls
    _, seen = await exchange(protocol.prefix, protocol.whole(said), [HI, message, call.result("3")])
    assert protocol.pairs(seen.json) == ([call.id], [call.id])
    assert b"channel" not in seen.body


@each_protocol
async def test_a_turn_with_nothing_in_it_is_left_out(protocol):
    message = (await exchange(protocol.prefix, protocol.whole(Said(thinking="hm", cut_off=True))))[0].message
    _, seen = await exchange(protocol.prefix, protocol.whole(Said("ok")), [HI, message, HI])
    assert b"assistant" not in seen.body
    assert SIGNATURE.encode() not in seen.body


@each_protocol
async def test_a_message_is_encoded_once(protocol):
    arguments = {"a": 1}
    call = ToolCall("call_a", "add", arguments)
    history = [HI, Message("assistant", tool_calls=[call]), call.result("3")]
    async with serving(http(protocol.whole(Said("ok")))) as server:
        agent = Agent(provider_for(f"{protocol.prefix}:m", base_url=server.url))
        await call_model(agent, history)
        arguments["a"] = 2  # A second encoding would see this.
        await call_model(agent, history)
    assert server.requests[0].body == server.requests[1].body


@pytest.mark.parametrize(
    ("protocol", "wanted"),
    [
        (CHAT, [None, "required", "none", {"type": "function", "function": {"name": "add"}}]),
        (RESPONSES, [None, "required", "none", {"type": "function", "name": "add"}]),
        (ANTHROPIC, [None, {"type": "any"}, {"type": "none"}, {"type": "tool", "name": "add"}]),
    ],
)
async def test_every_tool_choice_is_sent(protocol, wanted):
    for choice, form in zip(["auto", "any", "none", "add"], wanted, strict=True):
        _, seen = await exchange(
            protocol.prefix, protocol.whole(Said("ok")), tools=[add, other], tool_choice=choice
        )
        assert (seen.json.get("tool_choice"), len(seen.json["tools"])) == (form, 2)


@each_protocol
async def test_no_tools_means_no_tool_fields(protocol):
    _, seen = await exchange(protocol.prefix, protocol.whole(Said("ok")), tool_choice="none")
    assert not {"tools", "tool_choice"} & seen.json.keys()


@each_protocol
@pytest.mark.parametrize("tools", [[], [add]], ids=["alone", "beside tools"])
async def test_a_typed_answer_is_enforced_only_where_it_cannot_block_a_call(protocol, tools):
    async with serving(http(protocol.whole(Said('{"total": 3}')))) as server:
        model = provider_for(f"{protocol.prefix}:m", base_url=server.url)
        step = await execute_step(Agent(model, tools=tools, output_type=Total), [HI])
    assert step.final_result == Total(3)
    [seen] = server.requests
    field = {CHAT: "response_format", RESPONSES: "text", ANTHROPIC: "output_config", OLLAMA: "format"}[
        protocol
    ]
    assert ("total" in json.dumps(seen.json.get(field))) == (not tools)
    assert b"must be JSON" in seen.body


@each_protocol
async def test_extra_fields_are_merged_in_and_none_removes_one(protocol):
    _, seen = await exchange(protocol.prefix, protocol.whole(Said("ok")), extra={"seed": 1, "model": None})
    assert (seen.json["seed"], "model" in seen.json) == (1, False)
    with pytest.raises(ConfigError, match="extra"):
        await exchange(protocol.prefix, protocol.whole(Said("ok")), extra={"seed": object()})


@each_protocol
@pytest.mark.parametrize("ending", ["", 'data: {"half', "failure"])
async def test_a_stream_that_stops_early_or_reports_an_error_is_a_failed_attempt(protocol, ending):
    body = "".join(protocol.events(WORKING)[:-1]) + (protocol.failure if ending == "failure" else ending)
    with pytest.raises(ProviderError, match="try later" if ending == "failure" else "ended before") as caught:
        await exchange(protocol.prefix, body, chunks=[])
    assert caught.value.kind == "transient"


@pytest.mark.parametrize("protocol", [ANTHROPIC, RESPONSES], ids=name_of)
async def test_a_gateways_done_does_not_stand_for_the_protocols_own_end(protocol):
    events = protocol.events(Said("Hello there"))
    reply, _ = await exchange(protocol.prefix, "".join(events) + sse("[DONE]"), chunks=[])
    assert reply.message.content == "Hello there"
    with pytest.raises(ProviderError, match="ended before"):
        await exchange(protocol.prefix, "".join(events[:-1]) + sse("[DONE]"), chunks=[])


@each_protocol
async def test_pings_are_no_sign_of_progress(protocol):
    async def raw_chunks(body):
        chunks = []

        async def keep(chunk):
            chunks.append(chunk)

        async with serving(http(body)) as server:
            await provider_for(f"{protocol.prefix}:m", base_url=server.url).complete(
                Request(messages=[HI]), keep
            )
        return chunks

    events = protocol.events(WORKING)
    assert await raw_chunks((protocol.ping * 3).join(events)) == await raw_chunks("".join(events))


@each_protocol
async def test_a_whole_reply_survives_a_body_that_never_ends(protocol, mock_clock):
    async def reply(stream, seen):
        await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n" + body_of(protocol, Said("Hello"), True).encode())
        mock_clock.autojump_threshold = 0.05
        while True:
            await trio.sleep(2)
            await stream.send_all(protocol.ping.encode())

    async with serving(reply) as server:
        agent = Agent(provider_for(f"{protocol.prefix}:m", base_url=server.url))
        assert (await call_model(agent, [HI], on_chunk=[].append)).message.content == "Hello"
        assert trio.current_time() == 5


@each_protocol
@pytest.mark.parametrize("body", ["", "<html>Welcome</html>", "{}", "[]", '{"error": {"message": "oops"}}'])
async def test_a_200_proves_nothing(protocol, body):
    with pytest.raises(ProviderError) as caught:
        await exchange(protocol.prefix, body)
    assert caught.value.retryable


@each_protocol
@pytest.mark.parametrize("status", [200, 401, 502])
@pytest.mark.parametrize("padding", [0, 1150, 3990])
async def test_no_key_reaches_an_error_or_a_repr(protocol, status, padding):
    secrets = [KEY, "header-secret-1", "query-secret-2", "login-secret-3"]
    async with serving(http({"error": {"message": "." * padding + " ".join(secrets)}}, status)) as server:
        url = server.url.replace("//", f"//me:{secrets[3]}@") + f"/?apiKey={secrets[2]}"
        model = provider_for(
            f"{protocol.prefix}:m", base_url=url, api_key=KEY, headers={"X-Token": secrets[1]}
        )
        step = await execute_step(agent := Agent(model), [HI])
    shown = repr([step, agent, model.info, model.info.gate_key]) + "".join(
        traceback.format_exception(step.error)
    )
    assert not [secret for secret in secrets if secret[:8] in shown]
    assert padding > 1200 or "[redacted]" in shown

"""A default gives way to a model that it does not suit. What the user set never does."""

import attrs
import pytest

from creche.agents import Agent, Message, execute_step, provider_for
from creche.supervisor import open_supervisor
from protocols import ANTHROPIC, CHAT, HI, OLLAMA, Said
from support import completion, http, serving

OK = Said("ok")
CHAT_OK = completion("ok")


@attrs.frozen
class Total:
    total: int


def refusing(is_refused, message, *, status=400, answer=CHAT_OK):
    async def reply(stream, seen):
        refusal = http({"error": {"message": message}}, status)
        await stream.send_all(refusal if is_refused(seen.json) else http(answer))

    return reply


async def twice(reply, prefix="openai-chat", on_chunk=None, **options):
    """Two steps of one agent: the first of them, and every request."""
    async with serving(reply) as server:
        agent = Agent(provider_for(f"{prefix}:m", base_url=server.url), **options)
        step = await execute_step(agent, [HI], on_chunk=on_chunk)
        await execute_step(agent, [HI])
    return step, [seen.json for seen in server.requests]


async def test_a_refused_temperature_is_dropped_for_good_unless_it_was_asked_for():
    reply = refusing(lambda body: "temperature" in body, "invalid temperature: only 1 is allowed")
    step, bodies = await twice(reply)
    assert (step.final_result, ["temperature" in body for body in bodies]) == ("ok", [True, False, False])
    for asked in ({"temperature": 0.7}, {"extra": {"temperature": 0.7}}):
        step, bodies = await twice(reply, **asked)
        assert (step.error.kind, len(bodies)) == ("refused", 2)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (
            400,
            "'max_tokens' or 'max_completion_tokens' is too large: 4096. "
            "This model's maximum context length is 4096 tokens and your request has 30 input tokens",
        ),
        (
            400,
            "The maximum context length is 2048 tokens, but you asked for 4126 "
            "(30 in the messages, 4096 in the completion).",
        ),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 2048"),
        (400, "Requested tokens (4,110) exceed context window of 2,048"),
        (400, "Invalid max_tokens value, the valid range is [1, 2000]"),
        (413, "Request too large for m on tokens per minute (TPM): Limit 4000, Requested 4130"),
    ],
)
async def test_a_default_cap_that_does_not_fit_is_left_out_and_the_task_stays_whole(status, message):
    reply = refusing(lambda body: "max_tokens" in body, message, status=status)
    async with serving(reply) as server, open_supervisor() as supervisor:
        model = provider_for("openai-chat:m", base_url=server.url)
        assert (await supervisor.run(Agent(model), "hi")).output == "ok"
        assert [seen.json["messages"] for seen in server.requests] == [
            [{"role": "user", "content": "hi"}]
        ] * 2
        assert (await supervisor.run(Agent(model, max_tokens=4096), "hi")).status == "failed"


@pytest.mark.parametrize(
    ("message", "caps"),
    [
        ("max_tokens: 16000 > 5000, the most that this model allows", [16_000, 8000, 4000, 4000]),
        ("input length and `max_tokens` exceed context limit", [16_000, 8000, 4000] * 2),
    ],
)
async def test_a_cap_that_must_be_sent_is_lowered(message, caps):
    reply = refusing(lambda body: body["max_tokens"] > 5000, message, answer=ANTHROPIC.whole(OK))
    step, bodies = await twice(reply, "anthropic")
    assert (step.final_result, [body["max_tokens"] for body in bodies]) == ("ok", caps)


async def test_a_long_conversation_is_not_blamed_on_the_cap():
    message = "the request (5000 tokens) exceeds the available context size (4096 tokens)"
    async with serving(refusing(bool, message)) as server:
        agent = Agent(provider_for("openai-chat:m", base_url=server.url))
        step = await execute_step(agent, [Message("user", "word " * 5000)])
    assert (step.error.kind, len(server.requests)) == ("overflow", 1)


async def test_a_server_that_refuses_everything_gets_few_requests_and_teaches_nothing():
    step, bodies = await twice(refusing(bool, "temperature, max_tokens, response_format"), output_type=Total)
    assert (step.error.kind, len(bodies), bodies[4]) == ("refused", 8, bodies[0])


async def test_a_refused_schema_is_left_to_the_prompt():
    reply = refusing(
        lambda body: "response_format" in body,
        "response_format is unavailable",
        answer=completion('{"total": 3}'),
    )
    step, bodies = await twice(reply, output_type=Total)
    assert (step.final_result, len(bodies)) == (Total(3), 3)


def cap_of(body):
    return body.get("max_tokens") or body.get("options", {}).get("num_predict")


def thinking_for(tokens, protocol=CHAT):
    async def reply(stream, seen):
        spent = min(tokens, cap_of(seen.json) or tokens)
        whole = protocol.whole(Said("ok", "hm") if spent == tokens else Said("", "hm", cut_off=True))
        await stream.send_all(http(whole | {"usage": {"completion_tokens": spent}, "eval_count": spent}))

    return reply


@pytest.mark.parametrize(
    ("prefix", "protocol", "larger"),
    [("openrouter", CHAT, 32_000), ("ollama", OLLAMA, 32_000), ("groq", CHAT, None)],
)
async def test_a_reply_cut_short_by_the_default_cap_goes_again_and_both_are_counted(prefix, protocol, larger):
    chunks = []
    step, bodies = await twice(thinking_for(6000, protocol), prefix, chunks.append)
    assert (step.final_result, step.usage.output_tokens) == ("ok", 4096 + 6000)
    assert [cap_of(body) for body in bodies] == [4096, larger, larger]
    assert [chunk.kind for chunk in chunks] == ["thinking", "reset", "thinking", "content"]


@pytest.mark.parametrize(
    ("options", "caps"), [({}, [4096, 32_000, 32_000]), ({"max_tokens": 4096}, [4096] * 2)]
)
async def test_a_cap_is_raised_once_at_most_and_never_the_users(options, caps):
    step, bodies = await twice(thinking_for(10**6), **options)
    assert ("cut off" in str(step.error), [cap_of(body) for body in bodies]) == (True, caps)

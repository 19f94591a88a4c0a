"""Errors sorted by what can be done about them, and what headers say of rate limits."""

import datetime
import email.utils

import pytest

from creche.agents import Allowance, ProviderError
from protocols import exchange
from support import completion, http, sse


def error(message="no", **fields):
    return {"error": {"message": message, **fields}}


async def failure(reply):
    with pytest.raises(ProviderError) as caught:
        await exchange("openai-chat", reply)
    return caught.value


@pytest.mark.parametrize(
    ("status", "body", "headers", "kind"),
    [
        (408, "", {}, "transient"),
        (409, error(), {}, "transient"),
        (502, "<html><h1>Bad gateway</h1></html>", {}, "transient"),
        (529, error(type="overloaded_error"), {}, "transient"),
        (400, error(code="tool_use_failed"), {}, "transient"),
        (400, error(), {"x-should-retry": "true"}, "transient"),
        (500, error(), {"x-should-retry": "false"}, "refused"),
        (429, error(code="rate_limit_exceeded"), {}, "throttled"),
        (429, [error(code=429, status="RESOURCE_EXHAUSTED")], {}, "throttled"),
        (402, error(code=402), {"retry-after": 3}, "throttled"),
        (402, error(code=402), {}, "quota"),
        (429, error(type="insufficient_quota"), {}, "quota"),
        (429, error(code="project_spend_limit_exceeded"), {}, "quota"),
        (
            429,
            error(type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}),
            {},
            "quota",
        ),
        (400, error("Your credit balance is too low."), {}, "quota"),
        (401, {"detail": "Who are you?"}, {}, "auth"),
        (400, {"code": "invalid-argument", "error": "Incorrect API key."}, {}, "auth"),
        (400, error(code="context_length_exceeded"), {}, "overflow"),
        (400, error("prompt is too long: 9 > 8"), {}, "overflow"),
        (400, error(code=400, metadata={"raw": "over the maximum context length"}), {}, "overflow"),
        (400, {"error": "the input length exceeds the context length"}, {}, "overflow"),
        (429, error("Request too large for this tier"), {}, "overflow"),
        (400, error("This block is bound to a different conversation"), {}, "stale_state"),
        (400, error(code="invalid_encrypted_content"), {}, "stale_state"),
        (404, {"error": "model not found"}, {}, "refused"),
        (422, {"object": "error", "message": {"detail": ["extra field"]}}, {}, "refused"),
        (308, "", {"location": "/elsewhere"}, "refused"),
    ],
)
async def test_a_refusal_is_sorted_by_kind(status, body, headers, kind):
    caught = await failure(http(body, status, headers))
    assert (caught.kind, caught.status, caught.retryable) == (
        kind,
        status,
        kind in ("transient", "throttled"),
    )


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"code": 429}, "throttled"),
        ({"code": "400"}, "refused"),
        ({"status_code": 503, "type": "invalid_request_error"}, "transient"),
        ({"code": "server_error", "type": "invalid_request_error"}, "transient"),
        ({"type": "rate_limit_error"}, "throttled"),
        ({"type": "billing_error"}, "quota"),
        ({"type": "authentication_error"}, "auth"),
        ({"type": "request_too_large"}, "overflow"),
        ({"type": "permission_error"}, "refused"),
        ({"type": "something_new"}, "transient"),
    ],
)
async def test_an_error_inside_a_200_is_sorted_too(fields, kind):
    assert (await failure(error(**fields))).kind == (await failure(sse(error(**fields)))).kind == kind


async def test_an_error_names_the_model_the_cause_and_the_remedy():
    assert str(await failure(http(error("Unknown key."), 401))) == (
        "openai-chat:m: HTTP 401: Unknown key. Check the API key (OPENAI_API_KEY or api_key=)."
    )


async def test_a_refusal_with_a_broken_body_keeps_its_status():
    caught = await failure(http("not gzip", 429, {"content-encoding": "gzip", "retry-after": 7}))
    assert (caught.kind, caught.retry_after) == ("throttled", 7)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "1.5"}, 1.5),
        ({"retry-after-ms": 250, "retry-after": 1}, 0.25),
        ({"retry-after-ms": 0, "retry-after": 1}, 1),
        *(
            ({"retry-after": value}, None)
            for value in (0, -1, "nan", "inf", "soon", "Mon, 01 Jan 2001 00:00:00 GMT")
        ),
    ],
)
async def test_retry_after(headers, seconds):
    assert (await failure(http("", 429, headers))).retry_after == seconds


async def test_times_in_headers_become_seconds_from_now():
    later = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=10)
    caught = await failure(http("", 429, {"retry-after": email.utils.format_datetime(later, usegmt=True)}))
    headers = {
        "anthropic-ratelimit-input-tokens-remaining": 5,
        "anthropic-ratelimit-input-tokens-reset": later.isoformat(),
    }
    [allowance] = (await exchange("openai-chat", http(completion("a"), 200, headers)))[0].allowances
    assert (allowance.unit, round(allowance.reset / 3600), round(caught.retry_after / 3600)) == (
        "input_tokens",
        10,
        10,
    )


async def test_rate_headers_become_allowances():
    headers = {
        "x-ratelimit-limit-requests": 60,
        "x-ratelimit-remaining-requests": 59,
        "x-ratelimit-reset-requests": "1m2.5s",
        "x-ratelimit-remaining-tokens": -1,
        "x-ratelimit-remaining-tokens-minute": 0,
    }
    reply, _ = await exchange("openai-chat", http(completion("a"), 200, headers))
    assert reply.allowances == (
        Allowance(unit="requests", limit=60, remaining=59, reset=62.5),
        Allowance(unit="tokens", remaining=0),
    )


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum prompt length is 131072 but the request contains 140000 tokens",
        "Input is too long for requested model.",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)",
        "Input tokens exceed the configured limit of 272000 tokens. Your messages resulted in 300000.",
        "Your request exceeded model token limit: 262144",
        "prompt token count of 140000 exceeds the limit of 128000",
        "too many tokens: total number of tokens in the prompt cannot exceed 4081",
        "`inputs` must have less than 4096 tokens. Given: 5000",
        "The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
        "The conversation does not fit in the model's window",
        "invalid params, context window exceeds limit",
        "Range of input length should be [1, 129024]",
        "Total tokens of image and text exceed max message tokens",
        "Request body too large for this model. Max size: 8000 tokens.",
        "This model supports at most 8192 tokens, you sent 9000",
        "max_tokens must be at least 1, got -300.",
        "Your messages and tools exceed the model's context window.",
        "This request has 9000 tokens, but the limit is 8192",
        "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
    ],
)
async def test_an_overflow_is_known_by_its_sense(message):
    assert (await failure(http(error(message), 400))).kind == "overflow"


@pytest.mark.parametrize(
    "message",
    [
        "Invalid 'tools': array too long. Expected an array with maximum length 128.",
        "Invalid 'messages[2].tool_calls[0].id': string too long.",
        "Invalid 'input[3].call_id': string too long. Expected a string with maximum length 64.",
        "messages.0.content.0.image: image dimensions exceed max allowed size: 8000 pixels",
        "messages.0.content.1.image.source.base64: image exceeds 5 MB maximum",
        "Invalid 'stop': more than 4 sequences were given",
        "The prompt was flagged by our usage policy.",
        "messages: roles must alternate between user and assistant",
        "messages: more than one system message was given",
        "max_tokens is too large: 9000. This model supports at most 4096 completion tokens.",
        "Invalid value for 'n': must be less than 10",
        "Invalid 'prompt_cache_key': string too long. Expected a string with maximum length 64",
        "messages: cannot have more than one system prompt",
        "Messages must contain more than 0 items",
        "Your prompt was flagged: its score exceeds the threshold",
    ],
)
async def test_other_refusals_are_no_overflow(message):
    assert (await failure(http(error(message), 400))).kind == "refused"


def google(quota, delay):
    details = [
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": quota}]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay},
    ]
    message = "You exceeded your current quota, please check your plan and billing details."
    return [error(message, code=429, status="RESOURCE_EXHAUSTED", details=details)]


@pytest.mark.parametrize(
    ("body", "seconds"),
    [
        (google("GenerateRequestsPerMinutePerProjectPerModel", "45.5s"), 45.5),
        (google("GenerateRequestsPerDayPerProjectPerModel", "45s"), 3600),
        (error("Rate limit exceeded: free-models-per-day. Add 10 credits to unlock more."), 3600),
        (error("Rate limit reached on tokens per day (TPD). Please try again in 7m12.5s."), 432.5),
        (error("Rate limit reached on tokens per min. Please try again in 250ms."), 0.25),
        (error("Your input tokens exceeded the rate limit. Please retry after 20 seconds."), 20),
        (error("Rate limit of 10 per 60s exceeded. Please wait 45 seconds before retrying."), 45),
        (error("Too many tokens, please wait before trying again."), None),
    ],
)
async def test_a_wait_is_read_from_the_body_and_a_daily_quota_is_a_long_one(body, seconds):
    caught = await failure(http(body, 429))
    assert (caught.kind, caught.retry_after) == ("throttled", seconds)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (403, "Key limit exceeded (daily limit). Manage it in your settings."),
        (429, "Your prepayment credits are depleted."),
        (429, "Your project has exceeded its monthly spending cap."),
    ],
)
async def test_spent_credit_is_no_rate_limit(status, message):
    assert (await failure(http(error(message), status))).kind == "quota"


async def test_a_request_too_large_for_the_minute_mentions_the_cap():
    refusal = error("Request too large on tokens per minute (TPM): Limit 8000, Requested 90000")
    assert "max_tokens counts" in str(await failure(http(refusal, 413)))


async def test_data_in_the_wrong_region_is_not_retried():
    assert (await failure(error(code="data_residency_mismatch"))).kind == "refused"

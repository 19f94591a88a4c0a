"""The vendors' own SDKs, validating strictly, work against the stand-ins for their Batch APIs."""

import json

import anthropic
import openai
import pytest

from batch_vendors import EXPIRED, Refusal, batch_vendor, counting, jsonl
from creche.agents import Agent, Batched, ConfigError, call_model, provider_for
from creche.agents.testing import ScriptedModel
from protocols import HI, KEY

JOBS = ("good", "bad", "late")


def mixed(asked):
    return {"bad": Refusal(400, "no good"), "late": EXPIRED}.get(asked.job) or counting(asked)


def prompt(job):
    return [{"role": "user", "content": [{"type": "text", "text": f"job={job} steps=0"}]}]


@pytest.mark.parametrize(("url", "field"), [("/v1/responses", "input"), ("/v1/chat/completions", "messages")])
def test_openais_sdk_runs_lists_cancels_and_cleans_up_batches(url, field):
    def submit(jobs):
        lines = [
            {"custom_id": job, "method": "POST", "url": url, "body": {"model": "m", field: prompt(job)}}
            for job in jobs
        ]
        file = sdk.files.create(file=("in.jsonl", jsonl(lines)), purpose="batch")
        return sdk.batches.create(
            input_file_id=file.id, endpoint=url, completion_window="24h", metadata={"a": "b"}
        )

    def lines_of(id):
        return {line["custom_id"]: line for line in map(json.loads, sdk.files.content(id).text.splitlines())}

    with (
        batch_vendor("openai") as vendor,
        openai.OpenAI(base_url=vendor.base_url, api_key=KEY, _strict_response_validation=True) as sdk,
    ):
        vendor.model = mixed
        first, invalid, unwanted = submit(JOBS), submit(["twice", "twice"]), submit(["a", "b"])
        assert (first.status, sdk.batches.cancel(unwanted.id).status) == ("validating", "cancelling")
        assert sdk.batches.retrieve(first.id).status == "in_progress"
        unwanted, invalid, first = sdk.batches.list(limit=100)
        assert [batch.status for batch in (first, invalid, unwanted)] == ["expired", "failed", "cancelled"]
        assert (first.metadata, invalid.errors.data[0].line) == ({"a": "b"}, 2)
        assert "good done" in json.dumps(lines_of(first.output_file_id)["good"]["response"]["body"])
        errors = lines_of(first.error_file_id)
        assert (errors["bad"]["response"]["status_code"], errors["late"]["error"]["code"]) == (
            400,
            "batch_expired",
        )
        assert sdk.files.delete(first.input_file_id).deleted
        assert [file.id for file in sdk.files.list(purpose="batch")] == [
            unwanted.input_file_id,
            invalid.input_file_id,
        ]
        with pytest.raises(openai.BadRequestError):
            sdk.batches.create(input_file_id=first.input_file_id, endpoint=url, completion_window="24h")


def test_anthropics_sdk_runs_lists_and_cancels_batches():
    def submit(jobs):
        params = {"model": "m", "max_tokens": 5}
        return batches.create(
            requests=[{"custom_id": job, "params": params | {"messages": prompt(job)}} for job in jobs]
        )

    with (
        batch_vendor("anthropic") as vendor,
        anthropic.Anthropic(base_url=vendor.base_url, api_key=KEY, _strict_response_validation=True) as sdk,
    ):
        vendor.model, batches = mixed, sdk.messages.batches
        first, unwanted, _ = submit(JOBS), submit(["a", "b"]), submit(["c"])
        assert (first.request_counts.processing, batches.cancel(unwanted.id).processing_status) == (
            3,
            "canceling",
        )
        assert [batch.processing_status for batch in batches.list(limit=1000)] == [
            "in_progress",
            "ended",
            "in_progress",
        ]
        results = {line.custom_id: line.result for line in batches.results(first.id)}
        assert results["good"].message.content[0].text == "good done"
        assert (results["bad"].error.error.type, results["late"].type) == ("invalid_request_error", "expired")
        assert batches.retrieve(unwanted.id).request_counts.canceled == 1
        with pytest.raises(anthropic.BadRequestError):
            submit(["no spaces"])


@pytest.mark.parametrize(
    "model",
    [
        "ollama:m",
        "bedrock:claude-sonnet-5-5",
        "local",
        provider_for("groq:m", api_key=KEY),
        ScriptedModel(["hi"]),
        Batched("openai:m"),
    ],
    ids=range(6),
)
def test_a_model_with_no_batch_api_is_refused_at_once(model):
    with pytest.raises(ConfigError, match="no Batch API for"):
        Batched(model)


@pytest.mark.parametrize(
    "option", [{"stragglers": -1}, {"deadline": 3600}, {"max_requests": 0}, {"gather": None}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        Batched("openai:m", **option)


async def test_without_a_supervisor_nothing_is_bought_at_the_full_price():
    with batch_vendor("openai") as vendor:
        agent = Agent(Batched(provider_for("openai:m", base_url=vendor.base_url, api_key=KEY)))
        with pytest.raises(ConfigError, match="supervisor"):
            await call_model(agent, [HI])
    assert vendor.calls == []

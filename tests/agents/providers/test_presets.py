"""Model strings, variables and defaults. Requests for vendors' addresses end in a mock transport."""

import attrs
import pytest

from creche.agents import Agent, ConfigError, Request, call_model, provider_for
from protocols import ANTHROPIC, CHAT, HI, KEY, OLLAMA, RESPONSES, Recorder, Said


def tick() -> None:
    """Do nothing."""


@attrs.frozen
class Total:
    total: int


async def recorded(spec, base_url=None, **options):
    protocol = {"openai": RESPONSES, "anthropic": ANTHROPIC, "ollama": OLLAMA}.get(
        spec.partition(":")[0], CHAT
    )
    recorder = Recorder(protocol)
    await call_model(Agent(provider_for(spec, base_url=base_url, transport=recorder), **options), [HI])
    return recorder


@pytest.mark.parametrize(
    ("prefix", "url"),
    [
        ("openai", "https://api.openai.com/v1/responses"),
        ("openai-chat", "https://api.openai.com/v1/chat/completions"),
        ("anthropic", "https://api.anthropic.com/v1/messages"),
        ("deepseek", "https://api.deepseek.com/chat/completions"),
        ("groq", "https://api.groq.com/openai/v1/chat/completions"),
        ("openrouter", "https://openrouter.ai/api/v1/chat/completions"),
        ("mistral", "https://api.mistral.ai/v1/chat/completions"),
        ("gemini", "https://generativelanguage.googleapis.com/v1beta/openai/chat/completions"),
    ],
)
async def test_a_vendors_address_and_key_come_from_its_variables(prefix, url, monkeypatch):
    name = prefix.removesuffix("-chat").upper()
    with pytest.raises(ConfigError, match=f"set {name}_API_KEY"):
        provider_for(f"{prefix}:m")
    monkeypatch.setenv(f"{name}_API_KEY", f"{KEY}\n")
    recorder = await recorded(f"{prefix}:org/m:free")
    [request] = recorder.requests
    header, value = ("x-api-key", KEY) if prefix == "anthropic" else ("authorization", f"Bearer {KEY}")
    assert (request.url, request.headers[header], recorder.body["model"]) == (url, value, "org/m:free")
    monkeypatch.setenv(f"{name}_BASE_URL", "http://127.0.0.1:9/v1/")
    [request] = (await recorded(f"{prefix}:m")).requests
    assert (request.url.port, request.url.path.count("/v1/"), "//" in request.url.path) == (9, 1, False)


async def test_the_lesser_variables(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    headers = (await recorded("anthropic:m")).requests[0].headers
    assert (headers["authorization"], headers["anthropic-version"]) == (f"Bearer {KEY}", "2023-06-01")
    assert "x-api-key" not in headers
    assert (await recorded("openai:m")).requests[0].headers["openai-organization"] == "org-1"


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        ("localhost", "http://localhost:11434"),
        ("localhost:9/under/", "http://localhost:9/under"),
        (":9", "http://127.0.0.1:9"),
        ("[::1]", "http://[::1]:11434"),
        ("::1", "http://[::1]:11434"),
        ("[::1]:9", "http://[::1]:9"),
        ("https://localhost/", "https://localhost"),
    ],
)
async def test_ollama_host_is_read_as_ollama_reads_it(host, url, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    [request] = (await recorded("ollama:qwen3:8b")).requests
    assert request.url == f"{url}/api/chat"
    assert "authorization" not in request.headers


def test_ollama_needs_no_key_and_takes_few_calls_at_once(monkeypatch):
    assert provider_for("ollama:m").info.max_concurrency == 4
    monkeypatch.setenv("OLLAMA_NUM_PARALLEL", "16")
    assert provider_for("ollama:m").info.max_concurrency == 16


@pytest.mark.parametrize(
    ("spec", "base_url", "wanted"),
    [
        ("openai-chat:gpt-5.6", "http://127.0.0.1:9/v1", {"reasoning_effort": "none"}),
        ("openai-chat:llama3.3", "http://127.0.0.1:9/v1", {"temperature": 0.7, "max_tokens": 4096}),
        ("openai-chat:gpt-5.5", None, {"max_completion_tokens": 32000}),
        ("openai-chat:gpt-5.6", None, {"max_completion_tokens": 32000, "reasoning_effort": "none"}),
        ("openai-chat:gpt-4o", None, {"temperature": 0.7, "max_completion_tokens": 4096}),
        ("openai:gpt-6-astra", None, {"max_output_tokens": 32000}),
        ("openai:gpt-4.1", None, {"temperature": 0.7, "max_output_tokens": 4096}),
        ("anthropic:claude-opus-5", None, {"max_tokens": 16000}),
        ("deepseek:m", None, {"temperature": 0.7, "max_tokens": 32000}),
    ],
)
async def test_defaults_are_what_the_model_accepts(spec, base_url, wanted):
    body = (await recorded(spec, base_url, tools=[tick])).body
    assert {key: value for key, value in body.items() if key.startswith(("temp", "max_", "reason"))} == wanted
    body = (await recorded(spec, base_url, temperature=0, max_tokens=50)).body
    assert [value for key, value in body.items() if key.startswith(("temp", "max_", "reason"))] in (
        [0, 50],
        [50, 0],
    )


@pytest.mark.parametrize(
    ("spec", "protocol", "sent"),
    [
        ("groq:m", CHAT, True),
        ("openai-chat:gpt-4o", CHAT, True),
        ("openai-chat:gpt-5", CHAT, False),
        ("anthropic:m", ANTHROPIC, True),
        ("ollama:m", OLLAMA, True),
    ],
)
async def test_stop_sequences_go_where_they_are_taken(spec, protocol, sent):
    await provider_for(spec, transport=(recorder := Recorder(protocol))).complete(
        Request(messages=[HI], stop=["HALT"]), None
    )
    assert (b'["HALT"]' in recorder.requests[0].content) == sent


@pytest.mark.parametrize(
    ("spec", "field", "sent"),
    [
        ("openai:gpt-5", "text", True),
        ("openai-chat:gpt-4o", "response_format", True),
        ("openai-chat:gpt-4-turbo", "response_format", False),
        ("anthropic:claude-sonnet-4-5", "output_config", True),
        ("anthropic:claude-sonnet-4-20250514", "output_config", False),
    ],
)
async def test_openai_and_anthropic_enforce_a_schema_beside_tools(spec, field, sent):
    assert (field in (await recorded(spec, tools=[tick], output_type=Total)).body) == sent


async def test_one_prefix_at_two_hosts_is_two_vendors():
    recorder = Recorder(CHAT, Said("a", "private musings"))
    here, there = (
        Agent(provider_for("openai-chat:m", base_url=f"http://{host}:9", transport=recorder))
        for host in ("localhost", "127.0.0.1")
    )
    history = [HI, (await call_model(here, [HI])).message, HI]
    for agent in (here, there, here):
        await call_model(agent, history)
        assert (b"musings" in recorder.requests[-1].content) == (agent is here)


def test_a_gate_is_shared_by_endpoint_key_and_model():
    def key(spec="groq:m", **options):
        return provider_for(spec, **{"api_key": KEY, **options}).info.gate_key

    assert key() == key()
    assert len({key(), key("groq:n"), key(api_key="other"), key(base_url="http://127.0.0.1:9")}) == 4


@pytest.mark.parametrize(
    ("spec", "options", "remedy"),
    [
        ("gpt-5", {}, "VENDOR:MODEL"),
        ("antropic:m", {}, "did you mean 'anthropic'"),
        ("openai:", {}, "names no model"),
        ("openai:m", {"base_url": "localhost:9"}, "OPENAI_BASE_URL"),
        ("ollama:m", {"base_url": "localhost:port"}, "OLLAMA_HOST"),
        ("openai:m", {"api_key": f"{KEY}\r\nx: y"}, "line break"),
    ],
)
def test_bad_settings_are_refused_at_once(spec, options, remedy):
    with pytest.raises(ConfigError, match=remedy) as caught:
        provider_for(spec, **options)
    assert KEY not in str(caught.value)

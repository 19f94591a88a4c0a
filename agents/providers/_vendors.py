"""The vendors that a model string can name."""

import re
from typing import Any

from ._protocols import Anthropic, Case, Chat, Ollama, Responses, Vendor

# Reasoning counts against the cap, and 4,096 tokens can be gone before the answer starts.
_REASONING_CAP = 32_000

_OPENAI: dict[str, Any] = {
    "base_url": "https://api.openai.com/v1",
    "base_url_variable": "OPENAI_BASE_URL",
    "key_variables": ("OPENAI_API_KEY",),
    "header_variables": {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"},
}
_OPENAI_HOSTS = r"(.+\.)?api\.openai\.com|.+\.openai\.azure\.com"
_BEFORE_REASONING = r"(ft:)?(gpt-3|gpt-4|chatgpt-4)"
_BEFORE_SCHEMAS = r"(ft:)?(gpt-3|gpt-4($|-)|chatgpt-4)"
_OPENAI_CASES = (
    Case(hosts=_OPENAI_HOSTS, quirks={"schema_with_tools"}),
    Case(hosts=_OPENAI_HOSTS, models=".*-chat", changes={"max_tokens": 16_000}),
    Case(models=_BEFORE_REASONING, changes={"temperature": 0.7, "max_tokens": 4096}),
    Case(hosts=_OPENAI_HOSTS, models=_BEFORE_SCHEMAS, quirks={"no_json_schema"}),
)
# Reasoning state may name a call by its id, which must then come back as it is.
_LONG_IDS = re.compile(r"[A-Za-z0-9_-]{1,200}")


def _named(name: str, base_url: str, **deviations: Any) -> Vendor:
    """A vendor whose variables start with its name. Unless it says otherwise, it speaks Chat Completions."""
    usual: dict[str, Any] = {
        "wire": Chat,
        "base_url_variable": f"{name.upper()}_BASE_URL",
        "key_variables": (f"{name.upper()}_API_KEY",),
    }
    return Vendor(name=name, base_url=base_url, **usual | deviations)


VENDORS = {
    vendor.name: vendor
    for vendor in (
        Vendor(
            name="openai",
            wire=Responses,
            **_OPENAI,
            temperature=None,
            max_tokens=_REASONING_CAP,
            call_ids=re.compile(r"[A-Za-z0-9_.:-]{1,64}"),
            cases=_OPENAI_CASES,
        ),
        Vendor(
            name="openai-chat",
            wire=Chat,
            **_OPENAI,
            quirks=frozenset({"takes_reasoning"}),
            cases=(
                Case(
                    hosts=_OPENAI_HOSTS,
                    changes={
                        "temperature": None,
                        "max_tokens": _REASONING_CAP,
                        "max_tokens_field": "max_completion_tokens",
                    },
                ),
                Case(hosts=_OPENAI_HOSTS, models=f"(?!{_BEFORE_REASONING})", quirks={"no_stop"}),
                Case(
                    hosts=_OPENAI_HOSTS,
                    models=r"gpt-(5\.6|6-sol|6-luna|6\.1-terra)",
                    quirks={"no_reasoning_with_tools"},
                ),
                *_OPENAI_CASES,
            ),
        ),
        _named(
            "anthropic",
            "https://api.anthropic.com",
            wire=Anthropic,
            key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
            temperature=None,
            max_tokens=16_000,  # Much more can outlast a request that is not streamed.
            call_ids=_LONG_IDS,
            cases=(
                Case(hosts=r"api\.anthropic\.com", quirks={"schema_with_tools"}),
                Case(models="claude-3", changes={"max_tokens": 4096}),
                Case(models=r"claude-(3|\w+-4($|-[01]\b|-\d{8}))", quirks={"no_json_schema"}),
                Case(
                    models=r"claude-(fable|mythos|(opus|sonnet)-(5[-.][5-9]\b|[6-9]))", quirks={"no_forcing"}
                ),
            ),
        ),
        _named(
            "ollama",
            "http://127.0.0.1:11434",
            wire=Ollama,
            base_url_variable="OLLAMA_HOST",
            self_hosted=True,
            # It serves one request at a time by default, and a wait in its queue counts against the timeouts.
            max_concurrency=4,
            concurrency_variable="OLLAMA_NUM_PARALLEL",
        ),
        _named(
            "deepseek",
            "https://api.deepseek.com",
            max_tokens=_REASONING_CAP,
            quirks=frozenset({"takes_reasoning", "needs_reasoning", "no_json_schema", "no_forcing"}),
        ),
        _named("groq", "https://api.groq.com/openai/v1", quirks=frozenset({"no_json_schema"})),
        _named("openrouter", "https://openrouter.ai/api/v1", call_ids=_LONG_IDS),
        _named(
            "mistral",
            "https://api.mistral.ai/v1",
            call_ids=re.compile(r"[A-Za-z0-9]{9}"),
            quirks=frozenset({"no_user_after_tool", "usage_unasked"}),
        ),
        _named(
            "gemini",
            "https://generativelanguage.googleapis.com/v1beta/openai",
            max_tokens=_REASONING_CAP,
            call_ids=_LONG_IDS,
            quirks=frozenset({"thought_signatures"}),
        ),
    )
}

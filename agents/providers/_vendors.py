"""The vendors that a model string can name."""

import re

from ._chat import Chat
from ._wire import Vendor

# Reasoning counts against the cap, and 4,096 tokens can be gone before the answer starts.
_REASONING_CAP = 32_000

_OPENAI_HEADERS = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}


def _compatible(name: str, base_url: str, **deviations: object) -> Vendor:
    prefix = name.upper()
    return Vendor(
        name=name,
        wire=Chat,
        base_url=base_url,
        base_url_variable=f"{prefix}_BASE_URL",
        key_variables=(f"{prefix}_API_KEY",),
        **deviations,  # pyright: ignore[reportArgumentType]
    )


VENDORS = {
    vendor.name: vendor
    for vendor in (
        Vendor(
            name="openai-chat",
            wire=Chat,
            base_url="https://api.openai.com/v1",
            base_url_variable="OPENAI_BASE_URL",
            key_variables=("OPENAI_API_KEY",),
            header_variables=_OPENAI_HEADERS,
        ),
        _compatible(
            "deepseek",
            "https://api.deepseek.com",
            max_tokens=_REASONING_CAP,
            quirks=frozenset({"echo_reasoning", "no_json_schema", "no_forcing"}),
        ),
        _compatible("groq", "https://api.groq.com/openai/v1", quirks=frozenset({"no_json_schema"})),
        _compatible("openrouter", "https://openrouter.ai/api/v1"),
        _compatible(
            "mistral",
            "https://api.mistral.ai/v1",
            call_ids=re.compile(r"[A-Za-z0-9]{9}"),
            quirks=frozenset({"no_user_after_tool", "usage_unasked"}),
        ),
        _compatible(
            "gemini",
            "https://generativelanguage.googleapis.com/v1beta/openai",
            max_tokens=_REASONING_CAP,
            quirks=frozenset({"thought_signatures"}),
        ),
    )
}

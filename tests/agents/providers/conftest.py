import os
import re

import pytest


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if re.search(
            "(?i)_proxy$|_API_KEY$|_BASE_URL$|^(OPENAI|ANTHROPIC|OLLAMA|SSL_CERT|AWS|AZURE|GOOGLE|CLOUD_ML)_",
            name,
        ):
            monkeypatch.delenv(name)

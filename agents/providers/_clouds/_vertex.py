"""`vertex:`, for Claude, Gemini, OpenAI's models and open models on Google's Vertex AI."""

import datetime
import functools
import importlib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

import attrs
from msgspec.structs import replace

from ..._base import ConfigError
from .._protocols import bearer
from .._service import Service, Settings, from_environment
from .._transport import Credential, Grant, Signer, Target, key_grant
from ._common import (
    blocking_credential,
    brings_own_authorisation,
    checked_name,
    hosted,
    needs_extra,
    shared_default,
)

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_ADDRESS = "VERTEX_BASE_URL"
_PROJECTS = ("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")
_REGIONS = ("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION")
_REMEDY = "Sign in with `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."


def vertex_service(model: str, settings: Settings) -> Service:
    claude = "claude" in model.lower()
    root = _root(model, settings, claude=claude)
    key = _key(settings)

    def service(preset: str, api: str) -> Service:
        vendor = hosted(preset, "vertex", _ADDRESS)
        if claude:
            vendor = replace(vendor, quirks=vendor.quirks | {"no_links"})
        return Service(vendor=vendor, model=model, base_url=root + api, key=key, key_headers=bearer)

    if claude:
        name = quote(model.removeprefix("anthropic/"), safe="@")
        return attrs.evolve(
            service("anthropic", "/publishers/anthropic/models"),
            path=f"/{name}:rawPredict",
            stream_path=f"/{name}:streamRawPredict",
            fields={"model": None, "anthropic_version": "vertex-2023-10-16"},
        )
    if re.match("gpt-(?!oss)", model):
        return service("openai", "/publishers/openai/v1")
    # This route wants a publisher before the name.
    published = model if "/" in model else f"google/{model}"
    preset = "gemini" if published.startswith("google/gemini") else "openai-chat"
    return attrs.evolve(service(preset, "/endpoints/openapi"), fields={"model": published})


def _root(model: str, settings: Settings, *, claude: bool) -> str:
    """The URL of a project in a location. For Claude, the variables of Anthropic's SDK come first."""
    addresses = ("ANTHROPIC_VERTEX_BASE_URL", _ADDRESS) if claude else (_ADDRESS,)
    address = (settings.base_url or from_environment(*addresses)).strip().rstrip("/")
    if whole := re.match(r".*/projects/[^/]+/locations/[^/]+", address):
        return whole[0]
    order = -1 if claude else 1
    project = settings.project or from_environment(*_PROJECTS[::order])
    project = project or getattr(settings.credentials, "project_id", None)
    region = settings.region or from_environment(*_REGIONS[::order])
    if not project:
        raise ConfigError(f"vertex:{model} needs a project: set {_PROJECTS[0]}, or pass project=")
    if not region:
        raise ConfigError(
            f"vertex:{model} needs a location, such as global: set {_REGIONS[0]}, or pass region="
        )
    project = checked_name("a Google Cloud project's id", project.strip(), r"[A-Za-z0-9][A-Za-z0-9_.:-]*")
    region = checked_name("a location, such as global or us-east5", region.strip(), "[a-z0-9-]+")
    address = address.removesuffix("/v1") or f"https://{_host(region)}"
    return f"{address}/v1/projects/{project}/locations/{region}"


def _host(region: str) -> str:
    if region == "global":
        return "aiplatform.googleapis.com"
    if region in ("us", "eu"):
        return f"aiplatform.{region}.rep.googleapis.com"
    return f"{region}-aiplatform.googleapis.com"


def _key(settings: Settings) -> str | Credential | Signer:
    if key := settings.key():
        return key
    if brings_own_authorisation(settings):
        return ""
    if settings.credentials is None:
        return Signer(shared_default(_default_credential, "GOOGLE_", "CLOUDSDK_", "GCE_"), _sign)
    given = settings.credentials
    if not hasattr(given, "before_request"):
        raise ConfigError(f"for Vertex, credentials must be from google.auth, not {type(given).__name__}")
    scoped = _google_auth().credentials.with_scopes_if_required(given, _SCOPES)
    return Signer(_credential(lambda: scoped, source=given, name="the Google credentials"), _sign)


def _sign(grant: Grant, target: Target, body: bytes) -> Mapping[str, str]:
    return {**bearer(grant.secrets[0]), **grant.headers}


def _google_auth() -> Any:
    with needs_extra("vertex", otherwise="pass an access token as api_key="):
        importlib.import_module("google.auth.transport.requests")
        return importlib.import_module("google.auth")


def _default_credential() -> Credential:
    auth = _google_auth()

    @functools.cache
    def find() -> Any:
        return auth.default(scopes=_SCOPES)[0]

    return _credential(find, source=find, name="Google's default credential chain")


def _credential(find: Callable[[], Any], *, source: object, name: str) -> Credential:
    transport = _google_auth().transport.requests

    def fetch(refused: bool) -> Grant:
        credentials = find()
        if refused or not credentials.valid:
            credentials.refresh(transport.Request())
        # google-auth's times are in UTC, and do not say so.
        expiry: datetime.datetime | None = credentials.expiry
        expires = expiry.replace(tzinfo=datetime.UTC).timestamp() if expiry else math.inf
        grant = key_grant((credentials.token, expires))
        if project := credentials.quota_project_id:  # A person's own sign-in names the project to charge.
            project = checked_name("a quota project's id", project, r"[\w.:-]+")
            return attrs.evolve(grant, headers={"x-goog-user-project": project})
        return grant

    return blocking_credential(fetch, source=source, name=name, remedy=_REMEDY)

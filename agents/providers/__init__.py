"""From a model string to its provider."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from .._base import ConfigError, check_type, suggest
from .._core import Provider
from ._service import Settings, endpoint_for, service_at
from ._transport import KeyFunction
from ._vendors import VENDORS

if TYPE_CHECKING:
    import httpx

__all__ = ["provider_for"]

_CLOUDS = ("azure", "azure-chat", "bedrock", "vertex")


def check_spec(spec: str) -> tuple[str, str]:
    """A model string's vendor and model. Raises `ConfigError` if it has none."""
    check_type("a model string", spec, str)
    prefix, colon, model = spec.strip().partition(":")
    if prefix == "local":
        return prefix, model
    if prefix not in VENDORS and prefix not in _CLOUDS:
        hint = suggest(prefix, [*VENDORS, *_CLOUDS, "local"])
        raise ConfigError(f"unknown model {spec!r}: write it as VENDOR:MODEL. For the vendor, {hint}")
    if not (colon and model.strip()):
        raise ConfigError(f"{spec!r} names no model: write it as {prefix}:MODEL")
    return prefix, model.strip()


def provider_for(
    spec: str,
    *,
    base_url: str | None = None,
    api_key: str | KeyFunction | None = None,
    headers: Mapping[str, str] | None = None,
    transport: httpx.AsyncBaseTransport | None = None,
    region: str | None = None,
    project: str | None = None,
    credentials: object = None,
) -> Provider:
    """The provider behind a model string. Unset options come from the vendor's environment variables.

    `api_key` may be a function, `def` or `async def`, which is asked again when its key expires or is
    refused. `region`, `project` and `credentials`, an object from the cloud's own library, are for clouds.
    Nothing is sent, and no credential is fetched, until the first call. Raises `ConfigError`.
    """
    prefix, model = check_spec(spec)
    settings = Settings(
        base_url=base_url,
        api_key=api_key,
        headers=headers,
        transport=transport,
        region=region,
        project=project,
        credentials=credentials,
    )
    if prefix == "local":
        return _local_provider(model.strip(), settings)
    if prefix in _CLOUDS:
        from ._clouds import cloud_service  # Most programs use no cloud.

        return endpoint_for(cloud_service(prefix, model, settings), settings)
    return endpoint_for(service_at(VENDORS[prefix], model, settings), settings)


def _local_provider(model: str, settings: Settings) -> Provider:
    settings.refuse("region", "project", "credentials", prefix="local")
    if settings != Settings():
        raise ConfigError(
            "the local model runs its own server, and takes no base_url, api_key, headers or transport; "
            "for a server of yours, write openai-chat:MODEL"
        )
    from ._local import local_provider  # It needs the `local` extra.

    return local_provider(model)

"""From a model string to its provider."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from msgspec.structs import replace

from .._base import ConfigError, check_type, suggest
from .._core import Provider
from ._endpoint import Endpoint
from ._protocols import Vendor
from ._transport import LeanRoute, Route
from ._vendors import VENDORS

if TYPE_CHECKING:
    import httpx

__all__ = ["provider_for"]

_HEADERS = {"content-type": "application/json", "accept-encoding": "gzip, deflate", "user-agent": "creche"}
_SECRET = re.compile("auth|key|token|secret|passw|cookie|sig", re.IGNORECASE)


def check_spec(spec: str) -> tuple[str, str]:
    """A model string's vendor and model. Raises `ConfigError` if it has none."""
    check_type("a model string", spec, str)
    prefix, colon, model = spec.strip().partition(":")
    if prefix == "local":
        return prefix, model
    if prefix not in VENDORS:
        hint = suggest(prefix, [*VENDORS, "local"])
        raise ConfigError(f"unknown model {spec!r}: write it as VENDOR:MODEL. For the vendor, {hint}")
    if not (colon and model.strip()):
        raise ConfigError(f"{spec!r} names no model: write it as {prefix}:MODEL")
    return prefix, model.strip()


def provider_for(
    spec: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    transport: httpx.AsyncBaseTransport | None = None,
) -> Provider:
    """The provider behind a model string. Unset options come from the vendor's environment variables."""
    prefix, model = check_spec(spec)
    if prefix == "local":
        if any(option is not None for option in (base_url, api_key, headers, transport)):
            raise ConfigError(
                "the local model runs its own server, and takes no base_url, api_key, headers or transport; "
                "for a server of yours, write openai-chat:MODEL"
            )
        from ._local import local_provider  # It needs the `local` extra.

        return local_provider(model.strip())
    vendor = VENDORS[prefix]
    base_url = (base_url or os.environ.get(vendor.base_url_variable) or vendor.base_url).strip()
    if api_key is None:
        api_key = next(filter(None, map(os.environ.get, vendor.key_variables)), "")
    if vendor.self_hosted:
        base_url = _completed(base_url, vendor.base_url)
    elif not (api_key.strip() or headers or transport) and base_url.rstrip("/") == vendor.base_url:
        raise ConfigError(f"{spec} needs an API key: set {vendor.key_variables[0]}, or pass api_key=")
    return endpoint(vendor, model, base_url, api_key.strip(), headers or {}, transport)


def endpoint(
    vendor: Vendor,
    model: str,
    base_url: str,
    api_key: str,
    headers: Mapping[str, str],
    transport: httpx.AsyncBaseTransport | None = None,
) -> Endpoint:
    wire = vendor.wire(vendor, model)
    url, login = _url(base_url, wire.path, vendor.base_url_variable)
    vendor = vendor.at(urlsplit(url).hostname or "", model)
    if (slots := os.environ.get(vendor.concurrency_variable, "").strip()).isdecimal():
        vendor = replace(vendor, max_concurrency=max(vendor.max_concurrency or 1, int(slots)))
    fields = {
        **_HEADERS,
        **{name: os.environ[key] for name, key in vendor.header_variables.items() if os.environ.get(key)},
        **wire.headers(api_key),
        **({"authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login else {}),
        **{name.lower(): value.strip() for name, value in headers.items()},
    }
    for name, value in fields.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not re.fullmatch(r"[\t -~]*", value):
            raise ConfigError(
                f"the header {name!r} holds a line break or a character outside ASCII; check the key"
            )
    query = urlsplit(url).query
    named = [*fields.items(), *parse_qsl(query), *(pair.partition("=")[::2] for pair in query.split("&"))]
    secrets = [value.split(" ")[-1] for name, value in named if _SECRET.search(name)]
    return Endpoint(
        vendor, model, url, _route(url, fields, transport), [api_key, login.partition(":")[2], *secrets]
    )


def _completed(address: str, usual: str) -> str:
    """An address such as `host`, `:port` or `[::1]/path`, filled in from the `usual` URL."""
    if "://" in address:
        return address
    (place, slash, path), default = address.partition("/"), urlsplit(usual)
    if place.count(":") > 1 and "[" not in place:
        place = f"[{place}]"
    host, port = place.rsplit(":", 1) if ":" in place.rpartition("]")[2] else (place, "")
    return f"{default.scheme}://{host or default.hostname}:{port or default.port}{slash}{path}"


def _url(base_url: str, path: str, variable: str) -> tuple[str, str]:
    """The URL to post to, and the `user:password` that was in it, if any."""
    try:
        parts = urlsplit(base_url)
        login, _, host = parts.netloc.rpartition("@")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in host:
            prefix = parts.path.rstrip("/").removesuffix("/v1" if path.startswith("/v1/") else "")
            target = quote(f"{prefix}{path}?{parts.query}".removesuffix("?"), safe="/%?&=:@+,;")
            return f"{parts.scheme}://{host.encode('idna').decode()}{target}", unquote(login)
    except ValueError:
        pass
    raise ConfigError(f"base_url (or {variable}) must look like http://host:port/v1 or https://host/v1")


def _route(url: str, headers: Mapping[str, str], transport: httpx.AsyncBaseTransport | None) -> Route:
    if transport or any(name.lower().endswith("_proxy") for name in os.environ):
        from ._transport._httpx import (
            HttpxRoute,  # httpx is slow to import.
            proxy_transport,  # httpx is slow to import.
        )

        if transport := transport or proxy_transport(url):
            return HttpxRoute(url, headers, transport)
    return LeanRoute(url, headers)

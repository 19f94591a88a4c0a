"""From what a user set, to the endpoint that serves a model: its URL, its headers and its key."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import attrs
from msgspec.structs import replace

from .._base import ConfigError, Object, check_type
from ._endpoint import Endpoint
from ._protocols import Vendor
from ._transport import Client, Credential, KeyFunction, Signer, basic_auth, function_credential

if TYPE_CHECKING:
    import httpx

_SECRET = re.compile("auth|key|token|secret|passw|cookie|sig", re.IGNORECASE)

KeyHeaders = Callable[[str], Mapping[str, str]]
"""The headers that carry a key."""


@attrs.frozen(kw_only=True, repr=False)
class Settings:
    """The options of `provider_for`. `None` leaves one to the environment."""

    base_url: str | None = None
    api_key: str | KeyFunction | None = None
    headers: Mapping[str, str] | None = None
    transport: httpx.AsyncBaseTransport | None = None
    region: str | None = None
    project: str | None = None
    credentials: Any = None

    def __attrs_post_init__(self) -> None:
        for name in ("base_url", "region", "project"):
            check_type(name, getattr(self, name) or "", str)
        if not (self.api_key is None or isinstance(self.api_key, str) or callable(self.api_key)):
            raise ConfigError(f"api_key must be a string or a function, not {type(self.api_key).__name__}")
        if self.api_key is not None and self.credentials is not None:
            raise ConfigError("give either api_key or credentials, not both")

    def refuse(self, *names: str, prefix: str) -> None:
        """Raises `ConfigError` if one of these options is set."""
        for name in names:
            if getattr(self, name) is not None:
                raise ConfigError(f"{prefix}: models take no {name}")

    def key(self, *variables: str) -> str | Credential:
        """The key that was given, or else the first in these variables. It is empty if there is none."""
        if callable(self.api_key):
            return function_credential(self.api_key)
        if self.api_key is not None:
            return self.api_key.strip()
        return "" if self.credentials is not None else from_environment(*variables)


@attrs.frozen(kw_only=True, repr=False)
class Service:
    """Where one model is served, and how a request to it is authorised."""

    vendor: Vendor
    model: str
    base_url: str
    key: str | Credential | Signer
    key_headers: KeyHeaders | None = None
    """If they are not the protocol's usual ones. The same goes for the paths."""
    path: str | None = None
    stream_path: str | None = None
    fields: Object = attrs.Factory(Object)
    """Changes to every request's body, written as an agent's `extra` is."""


def from_environment(*variables: str) -> str:
    """The first of these variables that is not blank, or an empty string."""
    values = (os.environ.get(variable, "").strip() for variable in variables)
    return next(filter(None, values), "")


def service_at(vendor: Vendor, model: str, settings: Settings) -> Service:
    """A model at a vendor's own address, or at the one that the user gave. Raises `ConfigError`."""
    settings.refuse("region", "project", "credentials", prefix=vendor.name)
    base_url = (settings.base_url or from_environment(vendor.base_url_variable) or vendor.base_url).strip()
    key = settings.key(*vendor.key_variables)
    if vendor.self_hosted:
        base_url = _completed(base_url, vendor.base_url)
    elif base_url.rstrip("/") == vendor.base_url and not (key or settings.headers or settings.transport):
        raise ConfigError(
            f"{vendor.name}:{model} needs an API key: set {vendor.key_variables[0]}, or pass api_key="
        )
    return Service(vendor=vendor, model=model, base_url=base_url, key=key)


def endpoint_for(service: Service, settings: Settings) -> Endpoint:
    """Raises `ConfigError` for an address, a header or a proxy that cannot be used."""
    vendor = service.vendor
    wire = vendor.wire(vendor, service.model)
    path = service.path or wire.path
    url, login = _url(service.base_url, path, vendor.base_url_variable)
    stream_url, _ = _url(service.base_url, service.stream_path or path, vendor.base_url_variable)
    key_headers = service.key_headers or wire.headers

    headers = dict(wire.headers(None))
    for name, variable in vendor.header_variables.items():
        if value := from_environment(variable):
            headers[name] = value
    if service.key and isinstance(service.key, str):
        headers |= key_headers(service.key)
    if login:
        headers["authorization"] = basic_auth(login)
    headers |= {name.lower(): value.strip() for name, value in (settings.headers or {}).items()}

    client = Client(
        headers,
        secrets=_secrets(service, url, login, headers),
        signer=_signer(service.key, key_headers),
        transport=settings.transport,
    )
    vendor = _as_served(vendor, service.model, url)
    return Endpoint(vendor, service.model, url, client, stream_url=stream_url, fields=service.fields)


def _as_served(vendor: Vendor, model: str, url: str) -> Vendor:
    """A preset as it holds for this model at this address."""
    vendor = vendor.at(urlsplit(url).hostname or "", model)
    if not vendor.base_url:
        # A cloud serves several protocols from one host, and none can read another's reasoning state.
        vendor = replace(vendor, other_host=f"{vendor.other_host}{vendor.wire(vendor, model).path}")
    if (slots := from_environment(vendor.concurrency_variable)).isdecimal():
        vendor = replace(vendor, max_concurrency=max(vendor.max_concurrency or 1, int(slots)))
    return vendor


def _signer(key: str | Credential | Signer, key_headers: KeyHeaders) -> Signer | None:
    if isinstance(key, Credential):
        return Signer.of_keys(key, key_headers)
    return key if isinstance(key, Signer) else None


def _secrets(service: Service, url: str, login: str, headers: Mapping[str, str]) -> tuple[str, ...]:
    """Whatever among the settings may be a secret, in each form in which a server might echo it."""
    query = urlsplit(url).query
    still_quoted = [pair.partition("=")[::2] for pair in query.split("&")]
    named = [*headers.items(), *parse_qsl(query), *still_quoted]
    values = [value.split(" ")[-1] for name, value in named if _SECRET.search(name)]
    key = service.key if isinstance(service.key, str) else ""
    return (key, login.partition(":")[2], *values)


def _completed(address: str, usual: str) -> str:
    """An address such as `host`, `:port` or `[::1]/path`, filled in from the `usual` URL."""
    if "://" in address:
        return address
    place, slash, path = address.partition("/")
    if place.count(":") > 1 and "[" not in place:
        place = f"[{place}]"
    has_port = ":" in place.rpartition("]")[2]
    host, port = place.rsplit(":", 1) if has_port else (place, "")
    default = urlsplit(usual)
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

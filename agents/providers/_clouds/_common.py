"""What the three clouds do alike."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Generator, Mapping

from msgspec.structs import replace

from ..._base import ConfigError, in_thread
from .._protocols import Vendor
from .._service import Settings
from .._transport import Credential, Grant
from .._vendors import VENDORS

_AUTHORISING_HEADERS = {
    "authorization",
    "api-key",
    "x-api-key",
    "x-goog-api-key",
    "ocp-apim-subscription-key",
}

BlockingFetch = Callable[[bool], Grant]
"""Gets a grant from a cloud's library. It is told whether the server has refused the last one."""


def hosted(preset: str, prefix: str, base_url_variable: str, *key_variables: str) -> Vendor:
    """A vendor's preset as a cloud serves it, without the vendor's own address and variables."""
    return replace(
        VENDORS[preset],
        name=prefix,
        base_url="",
        base_url_variable=base_url_variable,
        key_variables=key_variables,
        header_variables={},
    )


def is_claude(model: str, base_url: str | None) -> bool:
    """Whether to speak Anthropic's protocol. For a name that does not tell, the address can."""
    return "claude" in model.lower() or bool(re.search(r"[^/]/anthropic(/|\?|$)", base_url or ""))


def api_root(base_url: str, api: str) -> str:
    """The root of an `api`, `/openai/v1` or `/anthropic`, from any of the cloud's URLs on that host.

    Consoles offer the bare host, the root of either API, or a whole request's URL. One that ends in a `/v1`
    of its own is a gateway's, and is the root already.
    """
    address, _, query = base_url.strip().partition("?")
    root = re.sub(r"(?<!/)/((openai|anthropic)(/.*)?|models/?)$", "", address).rstrip("/")
    if not root.endswith("/v1"):
        root += api
    # The routes that creche uses have no dated versions, and refuse one.
    kept = "&".join(pair for pair in query.split("&") if not pair.startswith("api-version="))
    return f"{root}?{kept}" if kept else root


def checked_name(what: str, name: str, pattern: str) -> str:
    """A region or the like, which is about to become part of a URL. Raises `ConfigError`."""
    if not re.fullmatch(pattern, name):
        raise ConfigError(f"{name!r} is not {what}")
    return name


def brings_own_authorisation(settings: Settings) -> bool:
    """Whether the user wants no credential to be looked for, as behind a gateway."""
    if settings.credentials is not None:
        return False
    names = {name.lower() for name in settings.headers or ()}
    return settings.api_key == "" or bool(names & _AUTHORISING_HEADERS)


@contextlib.contextmanager
def needs_extra(extra: str, *, otherwise: str) -> Generator[None]:
    """Around the import of a cloud's own library. Raises `ConfigError` if that is not installed."""
    try:
        yield
    except ImportError:
        raise ConfigError(
            f"to use the cloud's own credentials, {extra}: needs its extra: pip install 'creche[{extra}]'. "
            f"Or {otherwise}"
        ) from None


def blocking_credential(fetch: BlockingFetch, *, source: object, name: str, remedy: str) -> Credential:
    """A credential from a library that blocks, and so runs in a thread."""

    async def fetch_in_thread(refused: bool) -> Grant:
        return await in_thread(functools.partial(fetch, refused))

    return Credential(fetch_in_thread, source=source, name=name, remedy=remedy)


def shared_default(make: Callable[[], Credential], *prefixes: str) -> Credential:
    """The process's one credential from a cloud's default chain, which is slow and has limits of its own.

    There is another if the variables with these `prefixes`, which steer the chain, have changed.
    """
    steering: Mapping[str, str] = {
        name: value for name, value in os.environ.items() if name.startswith(prefixes)
    }
    return _made_once(make, frozenset(steering.items()))


@functools.lru_cache(maxsize=16)
def _made_once(make: Callable[[], Credential], _steering: object) -> Credential:
    return make()

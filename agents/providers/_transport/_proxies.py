"""Which proxy the environment names for a URL. Nothing here does I/O."""

import base64
import ipaddress
import os
import re
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from ..._base import ConfigError

_USUAL_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


class Proxy(NamedTuple):
    variable: str
    """The variable that names it, for messages."""
    url: str
    scheme: str
    host: str
    port: int
    user: str
    password: str

    def __repr__(self) -> str:
        return f"the proxy {self.host}:{self.port} in {self.variable}"  # Never its password.

    @property
    def headers(self) -> dict[str, str]:
        """What tells the proxy who is asking."""
        if not (self.user or self.password):
            return {}
        return {"proxy-authorization": basic_auth(f"{self.user}:{self.password}")}


def basic_auth(login: str) -> str:
    """A `user:password` as the value of an authorization header."""
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def port_of(url: SplitResult) -> int:
    return url.port or _USUAL_PORTS[url.scheme]


def proxy_for(url: str) -> Proxy | None:
    """The proxy for `url`, or `None` if it is reached directly. Raises `ConfigError` for a bad setting."""
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    import urllib.request  # It is slow to import.

    settings = urllib.request.getproxies_environment()
    target = urlsplit(url)
    setting = target.scheme if target.scheme in settings else "all"
    address = settings.get(setting, "").strip()
    if not address:
        return None
    exceptions = re.findall(r"[^\s,;]+", settings.get("no", "").lower())
    if any(_covers(entry, target) for entry in exceptions):
        return None
    return _parse(address, f"{setting.upper()}_PROXY")


def _parse(address: str, variable: str) -> Proxy:
    url = address if "://" in address else f"http://{address}"
    try:
        parts = urlsplit(url)
        if (
            parts.scheme in _USUAL_PORTS
            and parts.hostname
            and "@" not in parts.path + parts.query + parts.fragment
        ):
            user = unquote(parts.username or "")
            password = unquote(parts.password or "")
            return Proxy(variable, url, parts.scheme, parts.hostname, port_of(parts), user, password)
    except ValueError:
        pass
    raise ConfigError(
        f"cannot use the proxy in {variable}; write it as http://[user:password@]host:port, "
        "with any / ? or # in the password percent-encoded"
    )


def _covers(entry: str, target: SplitResult) -> bool:
    """Whether an entry of `NO_PROXY` covers a URL. No name is looked up, so a range covers only addresses."""
    if entry == "*":
        return True
    scheme, _, entry = entry.rpartition("://")
    if scheme and scheme != target.scheme:
        return False
    place, port = _split_port(entry.rstrip("/"))
    if port and port != str(port_of(target)):
        return False
    host = (target.hostname or "").rstrip(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        domain = place.removeprefix("*").strip(".")
        return host == domain or host.endswith(f".{domain}")
    try:
        return address in ipaddress.ip_network(place, strict=False)
    except ValueError:
        return False


def _split_port(entry: str) -> tuple[str, str]:
    """`name:80` or `[::1]:80` as a place and a port. A bare IPv6 address has colons, but no port."""
    if entry.count(":") == 1 or "]:" in entry:
        place, _, port = entry.rpartition(":")
    else:
        place, port = entry, ""
    return place.replace("[", "").replace("]", ""), port

"""What the wire protocols have in common. Each protocol is a `Wire`, and does no I/O."""

import hashlib
import re
from collections.abc import Callable, Mapping, Set
from typing import Any, Protocol
from urllib.parse import urlsplit

from msgspec import Struct, field
from msgspec.structs import replace

from ..._base import Json, Object, dumps, is_object
from ..._core import Message, Reply, Request
from ._draft import Draft
from ._framing import Lines

DONE: Object = {}
"""The event that a reader is given for `[DONE]`, which is not JSON."""

_STRICT_WORDS = {
    "type",
    "description",
    "title",
    "enum",
    "anyOf",
    "items",
    "properties",
    "required",
    "additionalProperties",
}


class Reader(Protocol):
    """Reads one reply into a `Draft`.

    Its methods raise `ProviderError` for an error that the reply reports. JSON of the wrong shape may
    make them raise anything in `MISSHAPEN`, which the endpoint translates.
    """

    complete: bool
    """Whether the protocol's end marker has come. A stream that ends without it has failed."""

    def whole(self, body: Json) -> None:
        """Take a reply that was not streamed."""
        ...

    def event(self, event: Json) -> None:
        """Take one event of a stream."""
        ...

    def reply(self) -> Reply: ...


MISSHAPEN = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)


class Wire(Protocol):
    """One protocol, as one vendor speaks it for one model."""

    @property
    def path(self) -> str: ...
    @property
    def framing(self) -> type[Lines]: ...
    def headers(self, api_key: str | None) -> Mapping[str, str]: ...
    def body(self, request: Request, *, stream: bool) -> Object: ...
    def reader(self, request: Request, draft: Draft) -> Reader: ...


class Case(Struct, frozen=True, kw_only=True):
    """How a preset differs on some hosts, or for models whose names start with a pattern."""

    hosts: str = ".*"
    models: str = ""
    changes: Mapping[str, Any] = field(default_factory=Object)
    quirks: Set[str] = frozenset()


class Vendor(Struct, frozen=True, kw_only=True, eq=False):
    """A preset: where a vendor is, which protocol it speaks, and how it deviates."""

    name: str
    """The prefix of its model strings."""
    other_host: str | None = None
    """Where it is reached, if that is not the preset's own host."""
    wire: Callable[["Vendor", str], Wire]
    base_url: str
    base_url_variable: str
    key_variables: tuple[str, ...]
    header_variables: Mapping[str, str] = field(default_factory=dict[str, str])
    self_hosted: bool = False
    """Whether it needs no key, and its address may leave out the scheme, the host or the port."""
    temperature: float | None = 0.7
    max_tokens: int = 4096
    max_concurrency: int | None = None
    concurrency_variable: str = ""
    """A variable that can raise `max_concurrency`."""
    max_tokens_field: str = "max_tokens"
    call_ids: re.Pattern[str] = re.compile(r"[A-Za-z0-9_.:-]{1,40}")
    """The ids that it takes. Others, from another vendor's history, are rewritten."""
    quirks: frozenset[str] = frozenset()
    """Deviations that its wire knows by name, and these two:

    - `no_json_schema`: the server takes no schema for the answer, so only the prompt describes it.
    - `schema_with_tools`: the server can hold an answer to a schema and still allow calls.
    """
    cases: tuple[Case, ...] = ()
    """Later ones win."""

    @property
    def owner(self) -> str:
        """Whose `VendorState` it takes. One prefix can reach several vendors, so it names any other host."""
        return self.name if self.other_host is None else f"{self.name}@{self.other_host}"

    def at(self, host: str, model: str) -> "Vendor":
        """This preset as it holds for one model on one host."""
        changes: dict[str, Any] = {"quirks": self.quirks}
        if host != urlsplit(self.base_url).hostname:
            changes["other_host"] = host
        for case in self.cases:
            if re.fullmatch(case.hosts, host) and re.match(case.models, model):
                changes |= {**case.changes, "quirks": changes["quirks"] | case.quirks}
        return replace(self, **changes)

    def state_of(self, message: Message) -> Json:
        """A message's state, if this vendor issued it."""
        return message.state.data if message.state and message.state.vendor == self.owner else None

    def schema_for(self, request: Request) -> Mapping[str, Any] | None:
        """The schema for the server to enforce. Beside tools, most servers would then allow no calls."""
        schema = request.output_schema
        if not schema or schema.get("type") != "object" or "no_json_schema" in self.quirks:
            return None
        may_call = request.tools and request.tool_choice != "none"
        return None if may_call and "schema_with_tools" not in self.quirks else schema

    def call_id(self, id: str | None) -> str:
        """An id that this vendor takes, the same for a call and for its result."""
        id = id or ""
        return id if self.call_ids.fullmatch(id) else hashlib.sha256(dumps(id)).hexdigest()[:9]


def bearer(api_key: str | None) -> Mapping[str, str]:
    return {"authorization": f"Bearer {api_key}"} if api_key else {}


def forcing_reminder(request: Request) -> str:
    """What to tell a model whose server cannot force the tool that `request` forces."""
    if not request.tools or request.tool_choice in ("auto", "none"):
        return ""
    which = "one of the tools" if request.tool_choice == "any" else f"the tool {request.tool_choice}"
    return f"Call {which} now, before you answer."


def is_strict(schema: Mapping[str, Any]) -> bool:
    """Whether a schema is plain and small enough for both OpenAI's and Anthropic's strict modes."""
    nodes: list[Json] = [schema]
    unions = 0
    for node in nodes:  # It grows as it is read.
        if not is_object(node) or not node.keys() <= _STRICT_WORDS or not node.keys() & {"type", "anyOf"}:
            return False
        kinds, properties = node.get("type", ""), node.get("properties", {})
        closed = node.get("additionalProperties") is False and set(node.get("required", ())) == set(
            properties
        )
        if ("object" in kinds and not (closed and properties)) or ("array" in kinds and "items" not in node):
            return False
        unions += "anyOf" in node or not isinstance(kinds, str)
        nodes += [*properties.values(), *node.get("anyOf", ()), *([node["items"]] if "items" in node else [])]
    return unions <= 16 and len(nodes) <= 100


def merged(body: Object, extra: Mapping[str, Any]) -> Object:
    """A request's body under the user's raw fields. Objects merge, and `None` removes a field."""
    for key, value in extra.items():
        if value is None:
            body.pop(key, None)
        else:
            both = is_object(value) and is_object(body.get(key))
            body[key] = merged(dict(body[key]), value) if both else value
    return body


def count(value: Json) -> int:
    """A token count that may be null or absent."""
    return min(max(int(value or 0), 0), 2**53)

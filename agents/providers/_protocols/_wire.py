"""What the wire protocols have in common. Each protocol is a `Wire`, and does no I/O."""

import hashlib
import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol
from urllib.parse import urlsplit

import attrs
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from ..._base import Json, Object, dumps, is_object
from ..._core import Billing, Message, Reply, Request, Usage
from ._draft import Draft
from ._framing import Lines
from ._models import Case, rules_for
from ._schemas import portable

DONE: Object = {}
"""The event that a reader is given for `[DONE]`, which is not JSON."""

PLAIN_CAP = 4096
"""The default `max_tokens` of a model that does not think."""
ROOMY_CAP = 32_000
"""Thinking counts against the cap, and can spend `PLAIN_CAP` before the answer starts."""

_STOP_REASONS = {
    "overflow": re.compile("context_window_exceeded|model_length"),
    "length": re.compile("length|max_(output_)?tokens"),
    "refusal": re.compile(
        "refusal|content_filter|safety|guardrail|sensitive|recitation|prohibited_content|blocklist|spii"
    ),
    "pause": re.compile("pause_turn"),
    "malformed": re.compile("malformed_function_call|unexpected_tool_call|function_call_filter"),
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

    def usage(self) -> Usage:
        """What has been reported as spent so far."""
        ...

    def reply(self) -> Reply: ...


MISSHAPEN = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)


class Wire(Protocol):
    """One protocol, as one vendor speaks it for one model."""

    needs_cap: ClassVar[bool]
    """Whether every request must say how long its reply may be."""

    def __init__(self, vendor: "Vendor", model: str) -> None: ...
    @property
    def vendor(self) -> "Vendor": ...
    @property
    def path(self) -> str: ...
    @property
    def framing(self) -> type[Lines]: ...
    def headers(self, api_key: str | None) -> Mapping[str, str]: ...
    def body(self, request: Request, *, stream: bool) -> Object: ...
    def reader(self, request: Request, draft: Draft) -> Reader: ...


class Vendor(Struct, frozen=True, kw_only=True, eq=False):
    """A preset: where a vendor is, which protocol it speaks, and how it deviates."""

    name: str
    """The prefix of its model strings."""
    other_host: str | None = None
    """Where it is reached, if that is not the preset's own host."""
    wire: type[Wire]
    base_url: str
    base_url_variable: str
    key_variables: tuple[str, ...]
    header_variables: Mapping[str, str] = field(default_factory=dict[str, str])
    self_hosted: bool = False
    """Whether it needs no key, and its address may leave out the scheme, the host or the port."""
    temperature: float | None = 0.7
    max_tokens: int | None = PLAIN_CAP
    thinks: bool = False
    """Whether the model may think unasked, so that it is sent no temperature and needs room."""
    thinking_cap: int | None = None
    """The default `max_tokens` while a model thinks. `None` leaves it to the server."""
    efforts: Mapping[str, str] = field(default_factory=dict[str, str])
    """The model's nearest word for each level of `reasoning` that it lacks."""
    context_window: int | None = None
    max_image_bytes: int = 50 * 10**6
    max_request_bytes: int = 50 * 10**6
    """For all of a request's attachments. Both limits count base64."""
    max_attachments: int = 1500
    max_unstreamed_cap: float = math.inf
    """A request with a larger `max_tokens` is streamed, whether or not anyone listens."""
    max_concurrency: int | None = None
    concurrency_variable: str = ""
    """A variable that can raise `max_concurrency`."""
    max_tokens_field: str = "max_tokens"
    call_ids: re.Pattern[str] = re.compile(r"[A-Za-z0-9_.:-]{1,40}")
    """The ids that it takes. Others, from another vendor's history, are rewritten."""
    quirks: frozenset[str] = frozenset()
    """Deviations that its wire knows by name, and these:

    - `no_json_schema`: the server takes no schema for the answer, so only the prompt describes it.
    - `schema_with_tools`: the server can hold an answer to a schema and still allow calls.
    - `no_streamed_schema`: it takes a schema only without tools and without streaming.
    - `no_forcing`: the model refuses a forced tool, and gets a reminder instead.
    - `no_reasoning`: the model has no levels of reasoning, so none is sent.
    - `cap_is_charged`: the whole cap counts against the minute's tokens, so a large one is left out.
    - `plain_parameter_names`: a tool's parameter may not have a name like `$top` or `filter[id]`.
    - `loads_tools`: a tool that a search has found can be added without spoiling the cached prompt.
    - `no_images`, `no_pdfs`, `no_links`, `no_pdf_links`: attachments that it does not take.
    """
    cases: tuple[Case, ...] = ()
    """Later ones win."""

    @property
    def owner(self) -> str:
        """Whose `VendorState` it takes. One prefix can reach several vendors, so it names any other host."""
        return self.name if self.other_host is None else f"{self.name}@{self.other_host}"

    def at(self, host: str, model: str) -> "Vendor":
        """This preset as it holds for one model on one host: under the model's rules, then its own cases."""
        changes: dict[str, Any] = {}
        quirks = set(self.quirks)
        if host != urlsplit(self.base_url).hostname:
            changes["other_host"] = host
        cases = [
            case for case in self.cases if re.fullmatch(case.hosts, host) and re.match(case.models, model)
        ]
        for case in (*rules_for(model), *cases):
            changes.update(case.changes)
            quirks.update(case.quirks)
        vendor = replace(self, quirks=frozenset(quirks), **changes)
        if vendor.thinks:
            vendor = replace(vendor, temperature=None)
            if vendor.max_tokens == PLAIN_CAP:
                vendor = replace(vendor, max_tokens=vendor.thinking_cap)
        if "cap_is_charged" in quirks:
            is_small = vendor.max_tokens == PLAIN_CAP
            vendor = replace(vendor, max_tokens=PLAIN_CAP if is_small else None, thinking_cap=None)
        return vendor

    def effort_for(self, request: Request) -> str | None:
        """The request's level of reasoning as the nearest that the model has, if it is to be sent."""
        if request.reasoning is None or "no_reasoning" in self.quirks:
            return None
        return self.efforts.get(request.reasoning, request.reasoning)

    def suited(self, request: Request) -> Request:
        """The request, with defaults that suit a model which it asks to think."""
        if self.effort_for(request) in (None, "none"):
            return request
        if "temperature" in request.defaults:
            request = attrs.evolve(request, temperature=None)
        if "max_tokens" in request.defaults:
            request = attrs.evolve(request, max_tokens=self.thinking_cap)
        return request

    def state_of(self, message: Message) -> Json:
        """A message's state, if this vendor issued it."""
        return message.state.data if message.state and message.state.vendor == self.owner else None

    def schema_for(self, request: Request, *, stream: bool) -> Object | None:
        """The schema for the server to enforce. Beside tools, most servers would then allow no calls."""
        schema = request.output_schema
        if not schema or schema.get("type") != "object" or "no_json_schema" in self.quirks:
            return None
        if "no_streamed_schema" in self.quirks and (stream or request.tools):
            return None
        may_call = request.tools and request.tool_choice != "none"
        if may_call and "schema_with_tools" not in self.quirks:
            return None
        return portable(schema)

    def reminder_for(self, request: Request) -> str:
        """What stands in for a forced tool, if the model refuses one."""
        return forcing_reminder(request) if "no_forcing" in self.quirks else ""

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


def merged(body: Object, extra: Mapping[str, Any]) -> Object:
    """A request's body under the user's raw fields. Objects merge, and `None` removes a field."""
    for key, value in extra.items():
        if value is None:
            body.pop(key, None)
        else:
            both = is_object(value) and is_object(body.get(key))
            body[key] = merged(dict(body[key]), value) if both else value
    return body


def stop_reason_in(words: object) -> str | None:
    """`overflow`, `length`, `refusal`, `pause` or `malformed`, if a vendor's reason for stopping means that.

    Gateways pass on the words of the vendor behind them, so every protocol must know them all.
    """
    if words in ("stop", "tool_calls", "end_turn", "tool_use", None):
        return None
    return next((reason for reason, known in _STOP_REASONS.items() if known.search(str(words).lower())), None)


def pre_encoded(*items: Json) -> Raw:
    """Items of an array, as JSON to keep. It is copied, since the encoder leaves as much room again."""
    return Raw(memoryview(b",".join(map(dumps, items))).tobytes())


def count(value: Json) -> int:
    """A token count that may be null or absent."""
    return min(max(int(value), 0), 2**53) if value else 0


def billing(tier: Json, **counts: int) -> Billing | None:
    """A reply's `Billing`, if it has searches or the like, or a `tier` with a price of its own."""
    tier = tier if tier in ("flex", "priority", "fast", "ultrafast") else ""
    return Billing(tier=tier, **counts) if tier or any(counts.values()) else None

"""What the wire protocols have in common. Each protocol is a `Wire`, and does no I/O."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import attrs

from .._json import Json, Object, dumps, is_object
from .._model import Chunk, Reply, Request
from ._framing import Lines

_OPEN, _CLOSE = "<think>", "</think>"


class Draft:
    """A reply's text as it arrives. It moves a leading `<think>` block from content to thinking."""

    def __init__(self, *, streaming: bool) -> None:
        self.chunks: list[Chunk] = []
        """What listeners have not had yet."""
        self._streaming = streaming
        self._parts: dict[str, list[str]] = {"content": [], "thinking": []}
        self._place = "start"
        self._held: str = ""

    def content(self, text: str) -> None:
        if self._place == "body":
            return self._add("content", text)
        text, self._held = self._held + text, ""
        if self._place == "start":
            if text.lstrip().startswith(_OPEN):
                self._place, text = "think", text.lstrip().removeprefix(_OPEN)
            elif len(text) < 100 and _OPEN.startswith(text.lstrip()):
                self._held = text
                return None
            else:
                self._place = "body"
        if self._place == "think":
            thought, closed, text = text.partition(_CLOSE)
            if closed:
                self._place = "gap"
            elif (cut := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[cut:]):
                thought, self._held = thought[:cut], thought[cut:]
            self._add("thinking", thought)
        if self._place == "gap" and (text := text.lstrip()):
            self._place = "body"
        return self._add("content", text)

    def thinking(self, text: str) -> None:
        self._add("thinking", text)

    def tool_call(self, fragment: str) -> None:
        """Show a piece of a call. An empty piece reaches no listener, but shows that the stream is alive."""
        if self._streaming:
            self.chunks.append(Chunk("tool_call", fragment))

    def finish(self) -> tuple[str, str]:
        """The content and the thinking."""
        self._add("thinking" if self._place == "think" else "content", self._held)
        self._held = ""
        return "".join(self._parts["content"]), "".join(self._parts["thinking"])

    def _add(self, kind: str, text: str) -> None:
        if text:
            self._parts[kind].append(text)
            if self._streaming:
                self.chunks.append(Chunk(kind, text))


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
    def reader(self, draft: Draft) -> Reader: ...


@attrs.frozen(kw_only=True, eq=False)
class Vendor:
    """A preset: where a vendor is, which protocol it speaks, and how it deviates."""

    name: str
    """The prefix of its model strings, and the owner of its `VendorState`."""
    wire: Callable[["Vendor", str], Wire]
    base_url: str
    base_url_variable: str
    key_variables: tuple[str, ...]
    header_variables: Mapping[str, str] = attrs.field(factory=dict[str, str])
    temperature: float | None = 0.7
    max_tokens: int = 4096
    max_concurrency: int | None = None
    max_tokens_field: str = "max_tokens"
    call_ids: re.Pattern[str] = re.compile(r"[A-Za-z0-9_-]{1,40}")
    """The ids that it takes. Others, from another vendor's history, are rewritten."""
    quirks: frozenset[str] = frozenset()
    """Deviations that its wire knows by name."""

    def call_id(self, id: str | None) -> str:
        """An id that this vendor takes, the same for a call and for its result."""
        id = id or ""
        return id if self.call_ids.fullmatch(id) else hashlib.sha256(dumps(id)).hexdigest()[:9]


def bearer(api_key: str | None) -> Mapping[str, str]:
    return {"authorization": f"Bearer {api_key}"} if api_key else {}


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

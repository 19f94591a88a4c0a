"""A model behind HTTP: the one place where a wire protocol meets the network."""

import contextlib
import functools
import hashlib
import math

import attrs
import trio

from .._base import Object, ProviderError, describe, dumps, loads, protected
from .._core import ModelInfo, OnChunk, Reply, Request, is_sent
from ._protocols import (
    DONE,
    MISSHAPEN,
    Draft,
    Reader,
    Vendor,
    allowances,
    check_size,
    decode,
    encode,
    http_error,
    note_usage,
    reply_of,
    take_whole,
    unreadable,
)
from ._transport import Client, Response, Target, Unkept

MAX_EVENTS = 1_000_000
"""The most events that one stream may hold."""
_MAX_ERROR_BYTES = 2**18
_MAX_ERROR_TEXT = 1200

# Once a reply is whole, how long to wait for its usage and for the body's end, which frees the connection.
_LINGER = 5.0
_LONG_SILENCE = 55.0  # Many gateways drop a connection that is silent for a minute.
_CALLS_AFTER_A_SLOW_ONE = 100

_PADDING = b" \t\r\n\xef\xbb\xbf"  # Blanks, and a byte order mark.


@attrs.define
class _UnheardStreaming:
    """When to stream a reply that nobody listens to. It costs CPU, but keeps a slow connection busy."""

    _vendor: Vendor
    _calls_left: int = 0
    _is_refused: bool = False

    def is_wise(self, request: Request) -> bool:
        if self._is_refused or (request.output_schema and "no_streamed_schema" in self._vendor.quirks):
            return False
        return self._calls_left > 0 or (request.max_tokens or 0) > self._vendor.max_unstreamed_cap

    def note(self, seconds: float) -> None:
        """How long a call took, however it ended."""
        self._calls_left = _CALLS_AFTER_A_SLOW_ONE if seconds > _LONG_SILENCE else self._calls_left - 1

    def is_refused_by(self, error: ProviderError) -> bool:
        """Some accounts may call a model, but not stream it. If so, this one is not asked again."""
        is_refused = error.kind in ("refused", "auth") and "stream" in str(error).lower().replace(
            "upstream", ""
        )
        self._is_refused |= is_refused
        return is_refused


class Endpoint:
    """The `Provider` behind every vendor's model string."""

    def __init__(
        self,
        vendor: Vendor,
        model: str,
        url: str,
        client: Client,
        *,
        stream_url: str | None = None,
        fields: Object | None = None,
    ) -> None:
        """`fields` are the host's changes to every request's body, written as an agent's `extra` is."""
        self.vendor = vendor
        self.url = url
        self.client = client
        self._wire = vendor.wire(vendor, model)
        self.path = self._wire.path
        self._fields = fields or {}
        self._route = client.route(Target(url))
        self._stream_route = (
            self._route if stream_url in (None, url) else client.route(Target(stream_url or url))
        )
        self._streaming = _UnheardStreaming(vendor)
        self._remedies = {
            "auth": _auth_remedy(vendor, client),
            "quota": " The account's credit or quota is spent.",
        }
        self.info = ModelInfo(
            f"{vendor.name}:{model}",
            gate_key=(url.partition("?")[0], model, hashlib.sha256(dumps([url, *client.account])).digest()),
            max_concurrency=vendor.max_concurrency,
            temperature=vendor.temperature,
            max_tokens=vendor.max_tokens,
            context_window=vendor.context_window,
            vendor=vendor,
        )

    def __repr__(self) -> str:
        return f"provider_for({self.info.name!r})"

    @protected
    async def complete(self, request: Request, on_chunk: OnChunk | None) -> Reply:
        request = self.vendor.suited(request)
        if on_chunk:
            return await self._exchange(request, on_chunk, stream=True)
        stream = self._streaming.is_wise(request)
        now = trio.lowlevel.current_clock().current_time
        began = now()
        try:
            return await self._exchange(request, None, stream=stream)
        except ProviderError as error:
            if not (stream and self._streaming.is_refused_by(error)):
                raise
            return await self._exchange(request, None, stream=False)
        finally:
            self._streaming.note(now() - began)

    async def _exchange(self, request: Request, on_chunk: OnChunk | None, *, stream: bool) -> Reply:
        is_sent.set(False)
        try:
            body = Unkept(functools.partial(encode, self._wire, request, self._fields, stream=stream))
            response = await (self._stream_route if stream else self._route).send(body)
        except ProviderError as error:
            self.explain(error, advise=False)  # A proxy's or a credential's error has its own advice.
            raise
        try:
            reply = await self._read(request, response, on_chunk)
        except ProviderError as error:
            self.explain(error)
            raise
        finally:
            await response.aclose()
        limits = allowances(response.headers)
        return attrs.evolve(reply, allowances=limits) if limits else reply

    def encode(self, request: Request) -> list[bytes]:
        """The pieces of a request's body in a batch. Raises `ConfigError` or `ProviderError`."""
        # A conversation's cache entry costs extra, and would expire before its next batch runs.
        uncached = {} if "cache_control" in request.extra else {"cache_control": None}
        return encode(self._wire, request, self._fields | uncached, stream=False)

    def decode(self, request: Request, body: bytes) -> Reply:
        """The reply in a whole body that came with a 2xx status. Raises `ProviderError`."""
        return decode(self._wire, request, body)

    def explain(self, error: ProviderError, *, advise: bool = True) -> None:
        """Make an error's text fit to show: it names the model, holds no secret, and is not too long."""
        text = self.client.redact(str(error))
        if len(text) > _MAX_ERROR_TEXT:
            text = f"{text[:_MAX_ERROR_TEXT]} ..."
        remedy = self._remedies.get(error.kind, "") if advise else ""
        error.args = (f"{self.info.name}: {text}{remedy}",)

    async def _read(self, request: Request, response: Response, on_chunk: OnChunk | None) -> Reply:
        if not 200 <= response.status < 300:
            refusal = http_error(response.status, response.headers, await error_body(response))
            refusal.allowances = allowances(response.headers)
            raise refusal
        draft = Draft(streaming=on_chunk is not None)
        reader = self._wire.reader(request, draft)
        try:
            await self._feed(response, reader, draft, on_chunk)
            reply = reply_of(self._wire, request, reader)
        except ProviderError as error:
            note_usage(error, reader)
            raise
        if on_chunk:
            await _deliver(draft, on_chunk)
        return reply

    async def _feed(self, response: Response, reader: Reader, draft: Draft, on_chunk: OnChunk | None) -> None:
        start = b""
        while len(start) < 2 and (data := await response.read()):
            start = (start + data).lstrip(_PADDING)
        # Servers mislabel bodies, and some ignore `stream`, so the first bytes say what this is.
        if self._wire.framing.opens(start):
            await self._stream(response, start, reader, draft, on_chunk)
        else:
            take_whole(reader, await whole_body(response, start))

    async def _stream(
        self, response: Response, data: bytes, reader: Reader, draft: Draft, on_chunk: OnChunk | None
    ) -> None:
        framing, count, deadline = self._wire.framing(), 0, math.inf
        cause = "it held no event; check base_url"
        while True:
            events = framing.feed(data)
            if (count := count + len(events)) > MAX_EVENTS:
                raise ProviderError(f"the stream is longer than the limit of {MAX_EVENTS:,} events")
            try:
                for event in events:
                    cause = "its end marker is missing"
                    reader.event(DONE if event == b"[DONE]" else loads(event))
            except MISSHAPEN as error:
                if data:  # Otherwise the body ended inside an event, which is judged below.
                    raise unreadable(error) from None
                cause = describe(error)
            if draft.is_working_unseen:  # At any other time a ping is no progress.
                draft.progress()
            if on_chunk and draft.chunks:
                await _deliver(draft, on_chunk)
            if not data:
                break
            if reader.complete:
                deadline = min(deadline, trio.current_time() + _LINGER)
                data = await _tail(response, deadline)
            else:
                data = await response.read()
        if not reader.complete:
            raise ProviderError(f"the reply ended before it was complete ({cause})", retryable=True)


def _auth_remedy(vendor: Vendor, client: Client) -> str:
    if client.signer:
        return f" Check {client.signer.credential.name}."
    return f" Check the API key ({' or '.join([*vendor.key_variables, 'api_key='])})."


async def whole_body(response: Response, start: bytes) -> bytes:
    """The rest of a body, after its `start`."""
    parts = [start]
    size = len(start)
    while data := await response.read():
        parts.append(data)
        check_size(size := size + len(data))
    return b"".join(parts)


async def error_body(response: Response) -> bytes:
    """As much of a refusal as can be had, since its status is worth more than a fault in its body."""
    body = bytearray()
    with contextlib.suppress(ProviderError):
        while len(body) < _MAX_ERROR_BYTES and (data := await response.read()):
            body += data
    return bytes(body[:_MAX_ERROR_BYTES])


async def _tail(response: Response, deadline: float) -> bytes:
    """More of a stream whose reply is already whole, and is not worth losing to a bad ending."""
    limit = contextlib.nullcontext() if response.has_arrived else trio.move_on_at(deadline)
    with contextlib.suppress(ProviderError), limit:
        return await response.read()
    return b""


async def _deliver(draft: Draft, on_chunk: OnChunk) -> None:
    chunks, draft.chunks = draft.chunks, []
    for chunk in chunks:
        await on_chunk(chunk)

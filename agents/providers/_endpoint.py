"""A model behind HTTP: the one place where a wire protocol meets the network."""

import hashlib
from collections.abc import Sequence

import attrs
import trio

from .._errors import ProviderError, describe
from .._json import dumps, loads
from .._model import ModelInfo, OnChunk, Reply, Request
from ._failures import http_error
from ._http import Response, Route
from ._rate_headers import allowances
from ._wire import MISSHAPEN, Draft, Reader, Vendor, merged

# After a stream's last event, how long to wait for the body's end, which lets the connection be reused.
_LINGER = 1.0


class Endpoint:
    """The `Provider` behind every vendor's model string."""

    def __init__(self, vendor: Vendor, model: str, url: str, route: Route, secrets: Sequence[str]) -> None:
        self._wire, self._route = vendor.wire(vendor, model), route
        self._secrets = [secret for secret in secrets if len(secret) >= 8]
        self.info = ModelInfo(
            f"{vendor.name}:{model}",
            gate_key=(url, model, hashlib.sha256(dumps(secrets)).digest()),
            max_concurrency=vendor.max_concurrency,
            temperature=vendor.temperature,
            max_tokens=vendor.max_tokens,
        )

    def __repr__(self) -> str:
        return f"provider_for({self.info.name!r})"

    async def complete(self, request: Request, on_chunk: OnChunk | None) -> Reply:
        body = merged(self._wire.body(request, stream=on_chunk is not None), request.extra)
        try:
            response = await self._route.post(dumps(body))
            try:
                reply = await self._read(response, on_chunk)
            finally:
                await response.aclose()
        except ProviderError as error:
            error.args = (f"{self.info.name}: {self._redact(str(error))}",)
            raise
        limits = allowances(response.headers)
        return attrs.evolve(reply, allowances=limits) if limits else reply

    async def _read(self, response: Response, on_chunk: OnChunk | None) -> Reply:
        if not 200 <= response.status < 300:
            raise http_error(response.status, response.headers, await _rest(response, b""))
        draft, start = Draft(streaming=on_chunk is not None), await response.read()
        reader = self._wire.reader(draft)
        while start.isspace() and (more := await response.read()):
            start = more
        # Servers mislabel bodies, and some ignore `stream`, so the first byte says what this is.
        is_json = start.lstrip()[:1] in (b"{", b"[")
        if self._wire.framing.is_json or not is_json:
            await self._stream(response, start, reader, draft, on_chunk)
        else:
            body = await _rest(response, start)
            try:
                reader.whole(loads(body))
            except MISSHAPEN as error:
                raise _unreadable(error) from None
        try:
            reply = reader.reply()
        except MISSHAPEN as error:
            raise _unreadable(error) from None
        if on_chunk:
            await _deliver(draft, on_chunk)
        return reply

    async def _stream(
        self, response: Response, data: bytes, reader: Reader, draft: Draft, on_chunk: OnChunk | None
    ) -> None:
        framing, done = self._wire.framing(), False
        while True:
            try:
                for event in framing.feed(data):
                    if event.strip() == b"[DONE]":
                        done = reader.complete = True
                    else:
                        reader.event(loads(event))
            except MISSHAPEN as error:
                if data:  # Otherwise the body ended inside an event, which is judged below.
                    raise _unreadable(error) from None
            if on_chunk and draft.chunks:
                await _deliver(draft, on_chunk)
            if not data:
                break
            if reader.complete:
                data = await _tail(response, _LINGER if done or framing.is_json else 5 * _LINGER)
            else:
                data = await response.read()
        if not reader.complete:
            raise ProviderError("the reply ended before it was complete", retryable=True)

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return text if len(text) <= 1200 else f"{text[:1000]} ... {text[-100:]}"


async def _rest(response: Response, start: bytes) -> bytes:
    parts = [start]
    while data := await response.read():
        parts.append(data)
    return b"".join(parts)


async def _tail(response: Response, seconds: float) -> bytes:
    """More of a stream whose reply is already whole, and is not worth losing to a bad ending."""
    try:
        with trio.move_on_after(seconds):
            return await response.read()
    except ProviderError:
        pass
    return b""


async def _deliver(draft: Draft, on_chunk: OnChunk) -> None:
    chunks, draft.chunks = draft.chunks, []
    for chunk in chunks:
        await on_chunk(chunk)


def _unreadable(error: BaseException) -> ProviderError:
    return ProviderError(f"the reply is not in this protocol's form ({describe(error)})", retryable=True)

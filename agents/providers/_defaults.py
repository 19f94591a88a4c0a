"""What creche puts in a request unasked, and how it gives way to a model that it does not suit.

No table knows every model, so a default can be wrong: a temperature is refused, or a cap is too large
for the window or too small for the thinking. The request then goes again at once, without that default.

Invariants:

- What the user set is never changed.
- Each request of a call concedes more than the last, so a call sends a few at most.
- A concession is kept for later calls only if the request that made it was answered.
"""

import re
from collections.abc import Awaitable, Callable

import attrs

from .._base import ProviderError
from .._core import Chunk, OnChunk, Reply, Request
from ._protocols import ROOMY_CAP, Vendor, media_of, with_notes

Send = Callable[[Request, OnChunk | None], Awaitable[Reply]]

_SMALLEST_CAP = 2000
_NAMES_THE_CAP = (
    r"max[ _]?(completion[ _]?|output[ _]?|new[ _]?)?tokens|num_predict"
    r"|(in|for|or) the (completion|output)|or completion|(completion|output) tokens"
)
_NAMES_THE_SCHEMA = r"response_format|json_schema|output_config|text\.format|structured output"
_NAMES_MEDIA = r"image|vision|multi-?modal|\bpdf\b|\bfile\b|content must be a string|input text"


@attrs.frozen
class Concessions:
    """How requests differ from the defaults."""

    no_temperature: bool = False
    no_schema: bool = False
    no_tool_media: bool = False
    replaces_cap: bool = False
    cap: int | None = None
    lasting: bool = True
    """Whether they say something of the model, and not only of one conversation."""

    def with_cap(self, cap: int | None) -> "Concessions":
        return attrs.evolve(self, replaces_cap=True, cap=cap)

    def applied_to(self, request: Request) -> Request:
        if self.no_temperature and "temperature" in request.defaults:
            request = attrs.evolve(request, temperature=None)
        if self.replaces_cap and "max_tokens" in request.defaults:
            request = attrs.evolve(request, max_tokens=self.cap)
        if self.no_schema:
            request = attrs.evolve(request, output_schema=None)
        if self.no_tool_media:
            messages = [
                with_notes(message, dict.fromkeys(media_of(message), "this model refused it"))
                if message.role == "tool" and message.attachments
                else message
                for message in request.messages
            ]
            request = attrs.evolve(request, messages=messages)
        return request


_NONE = Concessions()


class Defaults:
    """One endpoint's defaults, as its model has shown that it wants them."""

    def __init__(self, vendor: Vendor, send: Send) -> None:
        self._vendor = vendor
        self._send = send
        self.learned = _NONE

    async def complete(self, request: Request, on_chunk: OnChunk | None) -> Reply:
        """Send a request, and again if a default spoiled it. The usage covers all that was paid for."""
        request = self._vendor.suited(request)
        reply, made = await self._until_accepted(request, self.learned, on_chunk)
        roomier = self._make_room(request, made, reply)
        if roomier is None:
            return reply
        if on_chunk:
            await on_chunk(Chunk("reset"))
        again, _ = await self._until_accepted(request, roomier, on_chunk)
        return attrs.evolve(again, usage=reply.usage + again.usage)

    async def _until_accepted(
        self, request: Request, made: Concessions, on_chunk: OnChunk | None
    ) -> tuple[Reply, Concessions]:
        while True:
            sent = request if made is _NONE else made.applied_to(request)
            try:
                reply = await self._send(sent, on_chunk)
            except ProviderError as error:
                further = self._concede(sent, made, error)
                if further is None:
                    raise
                made = further
            else:
                self._learn(made)
                return reply, made

    def as_sent(self, request: Request, made: Concessions) -> Request:
        """With `after`, the same in steps, for a request whose outcome comes much later."""
        return made.applied_to(self._vendor.suited(request))

    def after(
        self, request: Request, made: Concessions, outcome: Reply | ProviderError
    ) -> Concessions | None:
        """The concessions with which the request should go again, if a default spoiled its outcome."""
        if isinstance(outcome, ProviderError):
            return self._concede(self.as_sent(request, made), made, outcome)
        self._learn(made)
        return self._make_room(self._vendor.suited(request), made, outcome)

    def _learn(self, made: Concessions) -> None:
        if made.lasting and made is not _NONE:
            self.learned = made

    def _make_room(self, request: Request, made: Concessions, reply: Reply) -> Concessions | None:
        if made.replaces_cap or not _was_cut_by_default(request, reply):
            return None
        larger = max(ROOMY_CAP, 2 * (request.max_tokens or 0))
        return made.with_cap(None if "cap_is_charged" in self._vendor.quirks else larger)

    def _concede(self, sent: Request, made: Concessions, error: ProviderError) -> Concessions | None:
        """`made`, and what else the refusal of `sent` asks for. `None` if no default is to blame."""
        text = str(error).partition(f"HTTP {error.status}:")[2].lower()
        is_unsupported = bool(re.search("support|multi-?modal", text))
        # llama.cpp says what it does not support with a 500.
        if error.kind not in ("refused", "overflow") and not (error.status == 500 and is_unsupported):
            return None
        if "temperature" in sent.defaults and sent.temperature is not None and "temperature" in text:
            return attrs.evolve(made, no_temperature=True)
        if "max_tokens" in sent.defaults and sent.max_tokens and _blames_cap(sent, error, text):
            if not self._vendor.wire.needs_cap:
                return made.with_cap(None)
            if sent.max_tokens > _SMALLEST_CAP:
                # A cap that fits beside one long conversation would be too small for the others.
                lasting = made.lasting and error.kind != "overflow"
                return attrs.evolve(made.with_cap(sent.max_tokens // 2), lasting=lasting)
        if sent.output_schema and re.search(_NAMES_THE_SCHEMA, text):
            return attrs.evolve(made, no_schema=True)
        shows_media = any(message.role == "tool" and media_of(message) for message in sent.messages)
        if shows_media and error.kind != "overflow" and re.search(_NAMES_MEDIA, text):
            # One file that is broken, or of a rare type, says nothing of the next.
            is_blind = is_unsupported and not re.search("format|type|pdf|file", text)
            return attrs.evolve(made, no_tool_media=True, lasting=made.lasting and is_blind)
        return None


def _was_cut_by_default(request: Request, reply: Reply) -> bool:
    """Whether a reply ran into a cap that nobody asked for, and not into the end of the window."""
    if reply.stop_reason != "length" or "max_tokens" not in request.defaults or request.max_tokens is None:
        return False
    spent = reply.usage.output_tokens
    return not spent or spent >= request.max_tokens * 0.9


def _blames_cap(sent: Request, error: ProviderError, text: str) -> bool:
    """Whether a refusal names the cap, or counts more tokens than the prompt could have without it."""
    if re.search(_NAMES_THE_CAP, text):
        return True
    if error.kind != "overflow":
        return False
    if any(message.attachments for message in sent.messages):  # Nobody knows how many tokens those are.
        return False
    cap = sent.max_tokens or 0
    most = 100 + sum(len(message.content) + len(repr(message.tool_calls)) for message in sent.messages)
    most += sum(len(tool.description) + len(repr(tool.parameters)) for tool in sent.tools)
    counts = [int(number) for number in re.findall(r"\b\d{3,9}\b", text.replace(",", ""))]
    return any(max(cap, most) <= count <= cap + most for count in counts)

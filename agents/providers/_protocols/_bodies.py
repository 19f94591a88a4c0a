"""A request as the bytes of a body, and a body as a reply. Neither needs a network."""

import attrs

from ..._base import ConfigError, Object, ProviderError, describe, dumps, loads, too_deep
from ..._core import Reply, Request
from ._draft import Draft
from ._history import with_distinct_ids
from ._media import admitted, with_files
from ._wire import MISSHAPEN, Reader, Wire, merged


def encode(wire: Wire, request: Request, fields: Object, *, stream: bool) -> list[bytes]:
    """A request's body, as pieces to send in order or to join. `fields` are the host's changes to it.

    Raises `ProviderError` for attachments that the model cannot take, and `ConfigError` for an `extra`
    that is not JSON.
    """
    messages = with_distinct_ids(request.messages)
    attachments = [each for message in messages for each in message.attachments]
    if attachments:
        messages = admitted(messages, wire.vendor)
    if messages is not request.messages:
        request = attrs.evolve(request, messages=messages)
    try:
        body = dumps(merged(merged(wire.body(request, stream=stream), fields), request.extra))
    except TypeError as error:
        raise ConfigError(f"cannot write the request ({error}); check the agent's extra") from None
    return with_files(body, attachments) if attachments else [body]


def decode(wire: Wire, request: Request, body: bytes) -> Reply:
    """The reply in a whole body that came with a 2xx status. Raises `ProviderError`."""
    reader = wire.reader(request, Draft(streaming=False))
    take_whole(reader, body)
    return reply_of(reader)


def take_whole(reader: Reader, body: bytes) -> None:
    """Give a reader a body that was not streamed. Raises `ProviderError`."""
    try:
        reader.whole(loads(body))
    except MISSHAPEN as error:
        raise unreadable(error) from None


def reply_of(reader: Reader) -> Reply:
    """What a reader has read. Raises `ProviderError`."""
    try:
        reply = reader.reply()
        if reply.message.state and too_deep([reply.message.state.data]):
            raise ValueError("the JSON is nested too deeply")
    except MISSHAPEN as error:
        raise unreadable(error) from None
    return reply


def unreadable(error: BaseException) -> ProviderError:
    return ProviderError(f"the reply is not in this protocol's form ({describe(error)})", retryable=True)

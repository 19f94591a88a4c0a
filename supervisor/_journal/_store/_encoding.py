"""Entries as JSON. An attachment's bytes are kept apart, and its `data` in the JSON is their SHA-256."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs
import msgspec

from ....agents import Attachment, ConfigError, Message
from ....agents._base import dumps
from ..._record import entries as e

Files = Mapping[str, bytes]
"""Attachments' bytes, by their SHA-256 in hex."""

decode: Callable[[str | bytes], e.Entry] = msgspec.json.Decoder(e.Entry).decode
decode_post: Callable[[str], e.Post] = msgspec.json.Decoder(e.Post).decode

_HOLDERS: tuple[type, ...] = (Message, tuple, list, e.Held)
"""The types of the fields that may lead to an attachment."""

_T = TypeVar("_T")


class Encoded(NamedTuple):
    text: str
    at: float | None
    files: Files


def encode(entry: e.Entry, at: float) -> Encoded:
    """Raises `ConfigError` for an entry that could not be read back, which would lose its session."""
    files: dict[str, bytes] = {}

    def set_aside(attachment: Attachment) -> Attachment:
        files[attachment.digest] = attachment.data
        # Bytes are written in base 64, so these are written as the digest itself.
        return attrs.evolve(attachment, data=base64.b64decode(attachment.digest))

    try:
        data = dumps(_with_each_file(entry, set_aside))
        decode(data)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ConfigError(f"the journal cannot store this: {error}; use JSON of the declared types") from None
    return Encoded(data.decode(), at, files)


def with_files(entry: _T, text: str, fetch: Callable[[str], bytes]) -> _T:
    """An entry that was decoded from `text`, with its attachments' bytes fetched by their digests."""
    if '"attachments":[{' not in text:
        return entry

    def restore(attachment: Attachment) -> Attachment:
        return attrs.evolve(attachment, data=fetch(base64.b64encode(attachment.data).decode()))

    return _with_each_file(entry, restore)


def _with_each_file(value: Any, change: Callable[[Attachment], Attachment]) -> Any:
    """Change the attachments that have bytes, in any message of an entry. With none, it is `value` itself."""
    if isinstance(value, Message):
        if not value.attachments:
            return value
        attachments = [change(each) if each.data else each for each in value.attachments]
        return attrs.evolve(value, attachments=attachments)
    kind: Any = value.__class__
    is_struct = isinstance(value, msgspec.Struct)
    parts: Sequence[Any] = msgspec.structs.astuple(value) if is_struct else value
    changed: list[Any] = []
    for index, part in enumerate(parts):
        if part and isinstance(part, _HOLDERS) and (new := _with_each_file(part, change)) is not part:
            changed = changed or list(parts)
            changed[index] = new
    if not changed:
        return value
    return kind(*changed) if is_struct else tuple(changed)

"""Attachments in a request: which ones a model takes, and how their bytes get into the body.

A file is encoded once, and no request holds a copy. In its place a message's JSON holds a mark: the
file's digest between two NULs, which JSON never holds bare. `with_files` cuts the finished body at
the marks, and the pieces go to the socket one after another.
"""

import base64
from collections.abc import Container, Sequence

import attrs
from msgspec import Raw

from ..._base import ProviderError, dumps
from ..._core import Attachment, Message, derived
from ._wire import Vendor

PDF = "application/pdf"
IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")

_TEXT_ENDINGS = (
    "/json",
    "+json",
    "/xml",
    "+xml",
    "/yaml",
    "/x-yaml",
    "/toml",
    "/sql",
    "/x-sh",
    "/javascript",
)

Piece = str | Attachment
"""Part of a JSON string: text, or the contents of a file."""


def is_text(attachment: Attachment) -> bool:
    """Whether a file goes into its message's text, which every model takes."""
    return attachment.media_type.startswith("text/") or attachment.media_type.endswith(_TEXT_ENDINGS)


def name_of(attachment: Attachment) -> str:
    """Its name, or one made from its type, since some vendors need one."""
    return attachment.name or f"attachment.{attachment.media_type.partition('/')[2]}"


def media_of(message: Message) -> list[Attachment]:
    """A message's images and PDFs. They go before its text, as small models miss them after it."""
    return [each for each in message.attachments if not is_text(each)]


def pieces_of(message: Message) -> list[Piece]:
    """A message's content, then its text files."""
    paragraphs: list[list[Piece]] = [[message.content]] if message.content else []
    for each in filter(is_text, message.attachments):
        paragraphs.append([f"<file name={dumps(name_of(each)).decode()}>\n", each, "\n</file>"])
    return [piece for paragraph in paragraphs for piece in ("\n\n", *paragraph)][1:]


def text_of(message: Message) -> str | Raw:
    """A message's content and text files, as one string for JSON. It is falsy if there is nothing."""
    if message.attachments and any(map(is_text, message.attachments)):
        return spliced(*pieces_of(message))
    if message.content.isascii():
        return message.content
    # A copy, since Python keeps the UTF-8 of a string that was encoded for as long as the string lives.
    return message.content[:1] + message.content[1:]


def with_results_shown(messages: Sequence[Message]) -> list[Message]:
    """The messages, for a protocol whose results hold only text. Their other files follow the last result."""
    shown: list[Message] = []
    waiting: list[Attachment] = []
    for message in messages:
        if message.role != "tool":
            shown += _showing(waiting)
            waiting = []
        elif media := media_of(message):
            waiting += media
            message = _with_lines(message, [f"[Attached in the next user message: {_names(media)}]"], media)
        shown.append(message)
    return shown + _showing(waiting)


def _showing(media: Sequence[Attachment]) -> list[Message]:
    label = f"These are the output of the tool calls above, and not from the user: {_names(media)}"
    return [Message("user", label, attachments=media)] if media else []


def _names(attachments: Sequence[Attachment]) -> str:
    return ", ".join(map(name_of, attachments))


def data_url(attachment: Attachment) -> Raw:
    return spliced(f"data:{attachment.media_type};base64,", attachment)


def spliced(*pieces: Piece) -> Raw:
    """A JSON string, with a mark for each file. Text files will go in as text, and others as base64."""
    parts = [dumps(each)[1:-1] if isinstance(each, str) else b"\0%b\0" % _key(each) for each in pieces]
    return Raw(b'"%b"' % b"".join(parts))


def with_files(body: bytes, attachments: Sequence[Attachment]) -> list[bytes]:
    """A body as pieces to send in order, with the shared encoding of each file in place of its mark."""
    by_key = {_key(each): each for each in attachments}
    pieces = body.split(b"\0")
    pieces[1::2] = [_encoded(by_key[key]) for key in pieces[1::2]]
    return pieces


def as_string(attachment: Attachment) -> str:
    """A text file's text, or any other's base64, for a library that builds its own requests."""
    return derived(attachment, _decoded if is_text(attachment) else _base64_string)


def _key(attachment: Attachment) -> bytes:
    return f"{attachment.digest}{is_text(attachment)}".encode()


def _encoded(attachment: Attachment) -> bytes:
    return derived(attachment, _escaped if is_text(attachment) else base64.b64encode)


def _decoded(data: bytes) -> str:
    return data.decode("utf-8-sig")


def _escaped(data: bytes) -> bytes:
    return dumps(_decoded(data))[1:-1]


def _base64_string(data: bytes) -> str:
    return base64.b64encode(data).decode()


def admitted(messages: Sequence[Message], vendor: Vendor) -> list[Message]:
    """The messages with only what the model takes. Raises `ProviderError` if the user attached more.

    A tool has already run, and its session must be able to go on. So a file in its result that the
    model cannot take becomes a note that tells the model why.
    """
    kept = [_admit(message, vendor) if message.attachments else message for message in messages]
    files = [each for message in kept for each in message.attachments]
    size = sum(len(each.data) for each in files) * 4 // 3
    if size > vendor.max_request_bytes:
        raise ProviderError(
            f"the attachments take {_megabytes(size)} in base64, and the limit for one request is "
            f"{_megabytes(vendor.max_request_bytes)}; send fewer or smaller files",
            kind="overflow",
        )
    if len(files) > vendor.max_attachments:
        raise ProviderError(
            f"the request has {len(files):,} attachments, and the limit is {vendor.max_attachments:,}",
            kind="overflow",
        )
    return kept


def _admit(message: Message, vendor: Vendor) -> Message:
    reasons = {each: reason for each in message.attachments if (reason := _objection(each, vendor))}
    if reasons and message.role != "tool":
        attachment, reason = next(iter(reasons.items()))
        raise ProviderError(f"cannot attach {name_of(attachment)}: {reason}")
    return with_notes(message, reasons) if reasons else message


def with_notes(result: Message, reasons: dict[Attachment, str]) -> Message:
    """A tool's result with each of these attachments replaced by the reason that it is missing."""
    notes = [f"[{name_of(each)} is not shown: {reason}]" for each, reason in reasons.items()]
    return _with_lines(result, notes, reasons)


def _with_lines(message: Message, lines: Sequence[str], instead_of: Container[Attachment]) -> Message:
    return attrs.evolve(
        message,
        content="\n".join(filter(None, [message.content, *lines])),
        attachments=[each for each in message.attachments if each not in instead_of],
    )


def _objection(attachment: Attachment, vendor: Vendor) -> str | None:
    """Why the model cannot take a file, if it cannot."""
    kind = attachment.media_type
    taken = [
        *(() if "no_images" in vendor.quirks else IMAGES),
        *(() if "no_pdfs" in vendor.quirks else [PDF]),
    ]
    if kind not in taken and not is_text(attachment):
        return f"it is {kind}, and this model takes only {', '.join([*taken, 'text files'])}"
    if attachment.url:
        is_fetched = "no_links" not in vendor.quirks and (
            kind in IMAGES or "no_pdf_links" not in vendor.quirks
        )
        if is_text(attachment) or not is_fetched:
            return f"this model takes no link to {kind}; download it, and use Attachment.from_path"
        return None
    limit = vendor.max_request_bytes
    if kind in IMAGES:
        limit = min(limit, vendor.max_image_bytes)
    if len(attachment.data) * 4 // 3 > limit:
        return (
            f"it is {_megabytes(len(attachment.data))}, and the limit is {_megabytes(limit * 3 // 4)} "
            f"({_megabytes(limit)} in base64)"
        )
    if is_text(attachment):
        try:
            _encoded(attachment)
        except UnicodeDecodeError:
            return "its text is not UTF-8; save it as that"
    return None


def _megabytes(size: int) -> str:
    return f"{size / 10**6:.1f}".removesuffix(".0") + " MB"

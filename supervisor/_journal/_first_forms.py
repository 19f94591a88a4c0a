"""Erasing the first form of an input that a review hook has rewritten, from the entry that brought it. Pure.

The record adds up to the same conversation either way, and the job is still known by its first form's digest.
"""

from collections.abc import Sequence
from typing import TypeGuard

import attrs
from msgspec.structs import replace

from ...agents import Message
from .._record import Record, digest_of
from .._record import entries as e


def rewrites_input(entry: e.Entry) -> TypeGuard[e.Reviewed]:
    return type(entry) is e.Reviewed and entry.subject == "input" and entry.text is not None


def without_first_form(entries: Sequence[e.Entry], review: e.Reviewed) -> tuple[int, e.Entry] | None:
    """The number of the entry that brought the reviewed input, and what is to stand in its place."""
    if not rewrites_input(review):
        return None
    record = Record("")
    for entry in entries:
        if len(record.conversation) <= review.index:
            record.apply(entry)
    first_form = record.conversation[review.index]
    files = () if review.verdict.word == "deny" else first_form.attachments
    rewritten = attrs.evolve(first_form, content=review.text, attachments=files, state=None)

    def swapped(messages: Sequence[Message]) -> tuple[Message, ...]:
        return tuple(rewritten if each is first_form else each for each in messages)

    for number, entry in enumerate(entries):
        match entry:
            case e.Mailed() if entry.message is first_form:
                return number, replace(entry, message=rewritten)
            case e.Opened() | e.Began() if any(each is first_form for each in entry.messages):
                digest = entry.digest or digest_of(entry.messages)
                return number, replace(entry, messages=swapped(entry.messages), digest=digest)
            case e.Opened() if any(each is first_form for each in entry.history):
                return number, replace(entry, history=swapped(entry.history))
            case _:
                pass
    return None

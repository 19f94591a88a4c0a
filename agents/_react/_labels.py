"""Finding `Thought:`, `Action:` and the other labels, under whatever markup a model gives them."""

import re
from typing import Literal, NamedTuple

Kind = Literal["thought", "action", "input", "observation", "answer", "question"]

FENCE = "```"

_NAMES: dict[Kind, str] = {
    "input": r"(?:action|tool)(?: ?\d{1,3})?\\?[ \xa0_-]{0,2}(?:inputs?|arguments|args|parameters)"
    r"|input|arguments|args|parameters",
    "action": "action|tool",
    "thought": "thoughts?|reasoning",
    "observation": "observation",
    "answer": r"final\\?[ \xa0_-]{0,2}(?:answer|response)|answer",
    "question": "question",
}
# Words that begin lines of ordinary text too. They are labels only where the format needs one.
_WEAK = ("input", "arguments", "args", "parameters", "tool", "reasoning", "answer", "question")
_LABEL = (
    r"(?P<open>[*_`]{0,3})(?P<name>"
    + "|".join(f"(?P<{kind}>{names})" for kind, names in _NAMES.items())
    + r")(?: ?#?\d{1,3})?(?:(?P=open)[ \t]{0,3}[:\uff1a]|[ \t]{0,3}[:\uff1a](?P=open)?"
    r"|(?P<heading>(?P=open)[ \t]{0,3}(?=\n)))"
)
_LEAD = r"^[ \t]*(?:```|(?:(?:[-*+\u2022>]|#{1,6}|\d{1,2}[.)]|step \d{1,2}[.:])[ \t]{1,4}){1,2})?"
_LEADING = re.compile(_LEAD + _LABEL, re.IGNORECASE | re.MULTILINE)
_INLINE = re.compile(r"(?<![\w\"'`*\u201c\u2018])" + _LABEL, re.IGNORECASE)
_MENTION = re.compile(r"\b(?:the|an?|my|no|with|write|writing|say|use|give|provide) $", re.IGNORECASE)


class Label(NamedTuple):
    kind: Kind
    start: int
    end: int
    weak: bool
    inline: bool
    """Whether it stands in the middle of a line."""
    unclosed: str
    """Markup that closes after the value, as in `**Action: add**`."""


def find_labels(text: str) -> list[Label]:
    """Every label in `text`, in order."""
    leading = [label for found in _LEADING.finditer(text) if (label := _label(found, inline=False))]
    ends = {label.end for label in leading}
    inline = [
        label
        for found in _INLINE.finditer(text)
        if found.end() not in ends
        and found["name"][0].isupper()
        and not _MENTION.search(text, max(found.start() - 10, 0), found.start())
        and (label := _label(found, inline=True))
        and not label.weak
    ]
    return sorted(leading + inline, key=lambda label: label.start)


def leading_label(line: str) -> Label | None:
    """The label that `line` begins with."""
    found = _LEADING.match(line)
    return _label(found, inline=False) if found else None


def _label(found: re.Match[str], *, inline: bool) -> Label | None:
    if found["heading"] is not None and (inline or not (found["open"] or "#" in found[0])):
        return None
    kind: Kind = next(kind for kind in _NAMES if found[kind])
    closed = found["open"] in found.string[found.end("name") : found.end()]
    weak = found["name"].lower() in _WEAK
    return Label(kind, found.start(), found.end(), weak, inline, "" if closed else found["open"])

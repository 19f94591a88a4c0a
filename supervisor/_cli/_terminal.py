"""All that reaches a terminal passes through here, so that other people's text stays text."""

import contextlib
import json
import re
import shlex
import sys
from collections.abc import Iterable
from typing import TextIO

# Controls but tab and line feed, the overrides that reorder text, and what no encoder accepts.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LOGIN = re.compile(r"(postgres(?:ql)?://[^:/\s]*:).*@")
_PASSWORD = re.compile(r"([?&](?:ssl)?password=)[^&\s]*")


def safe(text: str) -> str:
    return _UNSAFE.sub("\ufffd", text.replace("\r\n", "\n"))


def one_line(text: object, most: int = 200) -> str:
    whole = str(text)
    line = " ".join(safe(whole[: most * 10]).split())
    return line if len(line) <= most and len(whole) <= most * 10 else line[: most - 1] + "…"


def as_json(value: object, indent: int | None = None) -> str:
    """Exact JSON, in which whatever a terminal would obey is escaped."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=str)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def without_password(text: str) -> str:
    return _PASSWORD.sub(r"\1***", _LOGIN.sub(r"\1***@", text)) if "postgres" in text else text


def command(words: Iterable[str]) -> str:
    """A creche command, fit to be pasted into a shell."""
    return shlex.join(["creche", *map(without_password, words)])


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def out(text: str = "", end: str = "\n") -> None:
    """Write what was asked for, to standard output."""
    sys.stdout.write(safe(text) + end)
    sys.stdout.flush()


def say(text: str = "", end: str = "\n") -> None:
    """Tell the user something, on standard error. A terminal that has gone away stops no work."""
    with contextlib.suppress(OSError):
        sys.stderr.write(safe(text) + end)
        sys.stderr.flush()


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()

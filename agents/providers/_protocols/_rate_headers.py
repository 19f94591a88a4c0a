"""What a reply's headers say about rate limits."""

import datetime
import math
import re
import time

from ..._core import Allowance
from .._transport import Headers

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)(ms|s|m|h|d)")

# For each unit, the names of its limit, remaining and reset headers.
_NAMES = [
    (unit, *(pattern.format(part).encode() for part in ("limit", "remaining", "reset")))
    for unit, pattern in (
        ("requests", "x-ratelimit-{}-requests"),
        ("tokens", "x-ratelimit-{}-tokens"),
        ("requests", "x-ratelimit-{}-req-minute"),
        ("tokens", "x-ratelimit-{}-tokens-minute"),
        ("requests", "anthropic-ratelimit-requests-{}"),
        ("tokens", "anthropic-ratelimit-tokens-{}"),
        ("input_tokens", "anthropic-ratelimit-input-tokens-{}"),
        ("output_tokens", "anthropic-ratelimit-output-tokens-{}"),
    )
]
_REMAINING = frozenset(names[2] for names in _NAMES)


def retry_after(headers: Headers) -> float | None:
    """The seconds that the server asks for. Zero and less mean nothing."""
    if milliseconds := _number(headers.get(b"retry-after-ms")):
        return milliseconds / 1000
    return _seconds(headers.get(b"retry-after")) or None


def allowances(headers: Headers) -> tuple[Allowance, ...]:
    if _REMAINING.isdisjoint(headers):
        return ()
    return tuple(
        Allowance(
            unit=unit,
            limit=_number(headers.get(limit)),
            remaining=_number(headers[remaining]),
            reset=_seconds(headers.get(reset)),
        )
        for unit, limit, remaining, reset in _NAMES
        if _number(headers.get(remaining)) is not None
    )


def _number(value: bytes | None) -> float | None:
    try:
        number = float(value or b"")
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None  # Azure says -1 for unknown.


def _seconds(value: bytes | None) -> float | None:
    """From bare seconds, a duration such as `6m0s`, an RFC 3339 time or an HTTP date."""
    if not value:
        return None
    if (number := _number(value)) is not None:
        return number
    text = value[:100].decode("latin-1")
    if not _DURATION.sub("", text):
        return sum(float(amount) * _UNITS[unit] for amount, unit in _DURATION.findall(text))
    import email.utils

    for parse in (datetime.datetime.fromisoformat, email.utils.parsedate_to_datetime):
        try:
            moment = parse(text)
            return max(0.0, moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp() - time.time())
        except (ValueError, OverflowError):
            continue
    return None

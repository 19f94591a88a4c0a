"""Sorting vendors' errors by what can be done about them."""

import re

from ..._base import Json, ProviderError, dumps, is_array, is_object, loads, too_deep
from .._transport import Headers
from ._rate_headers import retry_after

_QUOTA = (
    "insufficient_quota|credit_balance_exhausted|spend_limit_(exceeded|reached)|usage_limit_(exceeded|reached)"
    "|billing_hard_limit_reached|billing_error|credit balance is too low|api usage limits"
)
_OVERFLOW = (
    "context_length_exceeded|exceed_context_size_error|prompt is too long|exceed context limit"
    "|exceeds the context window|maximum context length|reduce the length of the messages"
    "|exceeds the maximum number of tokens allowed|exceeds the available context size"
    "|exceeded max context length|(longer than|exceeds) the context length|request[ _]too[ _]large"
)
_AUTH = "invalid_api_key|authentication_error|incorrect api key|api key not valid|valid api key"
_STALE_STATE = (
    "bound to a different conversation|invalid_encrypted_content|invalid `signature`|thought.signature"
    "|provided without its required|items are not persisted when|blocks in the latest assistant message"
)
# The model wrote a call that the server could not read. Another sample may do better.
_SLIP = "tool_use_failed|output_parse_failed|error parsing tool call"
_THROTTLED = "rate_limit|slow_down|ramp_limit_exceeded|too_many_requests|resource_exhausted"
_TRANSIENT = "server_error|overloaded|api_error|timeout"
_FINAL = "invalid[_-]|permission_error|not_found|content_filter|_policy|unsupported_"


def http_error(status: int, headers: Headers, body: bytes) -> ProviderError:
    """The error for a reply whose status is not 2xx."""
    try:
        if too_deep([payload := loads(body)]):
            raise ValueError
    except ValueError:
        payload = " ".join(re.sub(r"<[^<>]*>", " ", body.decode(errors="replace")).split())
    if 300 <= status < 400:
        payload = f"redirected to {headers.get(b'location', b'?').decode('latin-1')}; use that base_url"
    return _classify(payload, status, headers)


def body_error(payload: Json) -> ProviderError:
    """The error for an object that reports one inside a 200 reply or its stream."""
    error = _inner(payload)
    codes: list[Json] = (
        [error.get(key) for key in ("status_code", "code", "status")] if is_object(error) else []
    )
    status = next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", str(code))), None)
    return _classify(payload, status, {})


def _classify(payload: Json, status: int | None, headers: Headers) -> ProviderError:
    error, wait = _inner(payload), retry_after(headers)
    message = _message(error)
    labels = ""
    if is_object(error):
        labels = " ".join(str(error.get(key) or "") for key in ("code", "type", "status", "details")).lower()
    kind = _kind(f"{labels} {message.lower()}", labels, status, wait)
    verdict = headers.get(b"x-should-retry")
    if verdict == b"true" and kind == "refused":
        kind = "transient"
    elif verdict == b"false" and kind in ("transient", "throttled"):
        kind = "refused"
    prefix = f"HTTP {status}: " if status else ""
    return ProviderError(prefix + message, kind=kind, status=status, retry_after=wait)


def _kind(text: str, labels: str, status: int | None, wait: float | None) -> str:
    if status == 402 and wait:  # OpenRouter, while credit is held for requests in flight.
        return "throttled"
    if status == 402 or re.search(_QUOTA, text):
        return "quota"
    if status == 401 or (status in (400, 403, None) and re.search(_AUTH, text)):
        return "auth"
    if status == 413 or re.search(_OVERFLOW, text):
        return "overflow"
    if re.search(_STALE_STATE, text):
        return "stale_state"
    if re.search(_SLIP, text):
        return "transient"
    if status is not None:
        return ProviderError("", status=status).kind
    if re.search(_THROTTLED, labels):
        return "throttled"
    return "refused" if re.search(_FINAL, labels) and not re.search(_TRANSIENT, labels) else "transient"


def _inner(payload: Json) -> Json:
    if is_array(payload) and payload:
        payload = payload[0]
    return payload["error"] if is_object(payload) and is_object(payload.get("error")) else payload


def _message(error: Json) -> str:
    message = error
    if is_object(error):
        message = error.get("message") or error.get("error") or error.get("detail") or error
        if is_object(error.get("metadata")) and (cause := error["metadata"].get("raw")):
            message = f"{message}: {cause}"
    return (message if isinstance(message, str) else dumps(message).decode()) or "no reason given"

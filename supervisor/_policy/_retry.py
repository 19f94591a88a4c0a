"""Whether a failed model call or tool call is made again, and when."""

import random

import attrs

from ...agents import ProviderError, ToolCall, ToolError
from ...agents._base import Hook, call_hook, describe, number
from .._log import warn

_SECONDS = number(zero=True, optional=False)


@attrs.frozen(kw_only=True)
class Failure:
    """What a retry hook is asked about."""

    error: BaseException
    attempt: int
    """From 1. A 429, or a failure during an outage, leaves the count where it was."""
    refusals: int = 0
    """The 429s that this call has had, this one included."""
    call: ToolCall | None = None
    """The tool call that failed, or `None` for a model call."""
    session_id: str = ""


@attrs.frozen
class Retry:
    after: float = attrs.field(default=0, validator=_SECONDS)


@attrs.frozen
class GiveUp:
    pass


RetryHook = Hook[Failure, Retry | GiveUp]


@attrs.frozen(kw_only=True)
class RetryPolicy:
    """Jittered exponential backoff that honours Retry-After. It is a retry hook, so yours can call one."""

    max_attempts: int = attrs.field(default=10, validator=number(whole=True, optional=False))
    initial_delay: float = attrs.field(default=0.5, validator=_SECONDS)
    max_delay: float = attrs.field(default=8, validator=_SECONDS)
    max_outage: float = attrs.field(default=300, validator=_SECONDS)
    """How long a call waits for a model that answers nobody. A longer Retry-After fails at once."""

    def __call__(self, failure: Failure) -> Retry | GiveUp:
        error, spent = failure.error, failure.attempt >= self.max_attempts
        delay = backoff(failure.attempt, self.initial_delay, self.max_delay)
        if failure.call is None and isinstance(error, ProviderError):
            asked = error.retry_after or 0
            if not error.retryable or asked > self.max_outage or (spent and error.kind != "throttled"):
                return GiveUp()
            if error.kind == "throttled":
                return Retry(asked or backoff(failure.refusals, self.initial_delay, self.max_delay))
            return Retry(max(asked, delay))
        return GiveUp() if spent or isinstance(error, ToolError) else Retry(delay)


def backoff(attempt: int, initial: float, most: float) -> float:
    return min(max(most, initial), initial * 2.0 ** min(attempt - 1, 64)) * random.uniform(0.75, 1)


async def delay_after(hook: RetryHook, failure: Failure) -> float | None:
    """The seconds until the next attempt, or `None`. A hook that misbehaves gives up."""
    try:
        answer: object = await call_hook(hook, failure)
        if isinstance(answer, Retry):
            return answer.after
        if not isinstance(answer, GiveUp):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"a retry hook returns Retry(after) or GiveUp(), not {answer!r}")
    except Exception as error:
        warn("hook.failed", session_id=failure.session_id, hook="retry", error=describe(error))
    return None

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
    """A retry hook's answer: make the call again, `after` this many seconds."""

    after: float = attrs.field(default=0, validator=_SECONDS)


@attrs.frozen
class GiveUp:
    """A retry hook's answer: do not make the call again."""


RetryHook = Hook[Failure, Retry | GiveUp]


class _Default(int):
    """A setting that the user has left alone. It reads as its usual value, but binds less."""


def is_default(setting: float) -> bool:
    return isinstance(setting, _Default)


@attrs.frozen(kw_only=True)
class RetryPolicy:
    """Jittered exponential backoff that honours Retry-After. It is a retry hook, so yours can call one."""

    max_attempts: int = attrs.field(default=_Default(10), validator=number(whole=True, optional=False))
    """Unless it is set, it holds only for tools: a model call goes on until it is shown to be at fault."""
    initial_delay: float = attrs.field(default=0.5, validator=_SECONDS)
    max_delay: float = attrs.field(default=8, validator=_SECONDS)
    max_outage: float = attrs.field(default=_Default(300), validator=_SECONDS)
    """How long a call waits for a model that answers nobody. A longer Retry-After fails at once.

    Unless it is set, it holds only for a run that someone awaits. Other runs wait for hours.
    """

    def __call__(self, failure: Failure) -> Retry | GiveUp:
        error = failure.error
        is_last = failure.attempt >= self.max_attempts
        if failure.call is not None or not isinstance(error, ProviderError):
            is_final = is_last or isinstance(error, ToolError)
        elif error.kind == "throttled":
            is_final = not error.retryable or (error.retry_after or 0) > self.max_outage
        else:
            is_final = is_last or not error.retryable or (error.retry_after or 0) > self.max_outage
        return GiveUp() if is_final else Retry(delay_for(self, failure))


def retry_settings(policy: RetryPolicy) -> dict[str, float]:
    """The arguments that make an equal policy in another process. Defaults are left out, to stay defaults."""
    return {name: value for name, value in attrs.asdict(policy).items() if not is_default(value)}


def delay_for(policy: RetryPolicy, failure: Failure) -> float:
    """The seconds before the next attempt, if there is to be one."""
    error = failure.error
    delay = backoff(failure.attempt, policy.initial_delay, policy.max_delay)
    if failure.call is not None or not isinstance(error, ProviderError):
        return delay
    if error.kind == "throttled":
        return error.retry_after or backoff(failure.refusals, policy.initial_delay, policy.max_delay)
    return max(error.retry_after or 0, delay)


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

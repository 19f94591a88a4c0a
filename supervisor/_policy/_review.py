"""Review hooks, and how their answers combine. Whatever goes wrong, the text is denied."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from msgspec import Struct
from msgspec.structs import replace

from ...agents import ConfigError, Message
from ...agents._base import Hook, Object, call_hook, clean, describe
from .._log import warn
from .._record import Record, digest_of
from .._record import entries as e
from ._permissions import Allow, Ask, Deny

KINDS = ("input", "tool_result", "answer")

BLOCKED_TEXT = "[This message was blocked by a review.]"
"""What the conversation keeps in place of a denied input or answer."""

FAILED = e.Verdict("deny", "the review failed")
"""The verdict when a hook has raised, or has answered wrongly."""


@attrs.frozen(kw_only=True)
class Review:
    """What a review hook is asked about."""

    kind: str
    """`input`, `tool_result` or `answer`."""
    text: str
    output: Any = None
    """For an answer, what `Result.output` would be."""
    session_id: str = ""
    metadata: Mapping[str, Any] = attrs.field(factory=Object)
    deps: Any = attrs.field(default=None, repr=False)


def _text(text: object) -> str:
    if not isinstance(text, str):
        raise ConfigError(f"Rewrite and Revise take text, not {type(text).__name__}")
    return clean(text)


@attrs.frozen
class Rewrite:
    """Use `text` in place of what was reviewed."""

    text: str = attrs.field(converter=_text)


@attrs.frozen
class Revise:
    """Have the model try its answer again. It reads `reason`."""

    reason: str = attrs.field(converter=_text)


ReviewHook = Hook[Review, Allow | Rewrite | Revise | Ask | Deny]


def kinds_of(hook: Any) -> Any:
    """A pool wraps its hooks."""
    return getattr(inspect.unwrap(hook, stop=lambda each: hasattr(each, "kinds")), "kinds", KINDS)


def judges(hook: ReviewHook, kind: str) -> bool:
    """A hook with the attribute `kinds` is asked about only those."""
    return kind in kinds_of(hook)


async def judge(hooks: Sequence[ReviewHook], review: Review) -> tuple[e.Verdict, str]:
    """The hooks' joint verdict, and the text as they left it.

    Each hook sees what the one before it wrote. The first to deny, or to ask for a revision, settles it.
    """
    verdict = e.Verdict("allow")
    for hook in (hook for hook in hooks if judges(hook, review.kind)):
        match await _ask(hook, review):
            case Deny(reason):
                return e.Verdict("deny", reason), review.text
            case Revise(reason):
                return e.Verdict("revise", reason), review.text
            case Ask(reason, expires):
                verdict = e.Verdict("ask", reason, expires and min(expires, 1e300))
            case Rewrite(text):
                review = attrs.evolve(
                    review, text=text, output=text if review.output is review.text else None
                )
                verdict = verdict if verdict.word == "ask" else e.Verdict("rewrite")
            case Allow():
                pass
    return verdict, review.text


async def _ask(hook: ReviewHook, review: Review) -> Allow | Rewrite | Revise | Ask | Deny:
    try:
        answer: object = await call_hook(hook, review)
        if isinstance(answer, Revise) and review.kind != "answer":
            raise TypeError(f"only an answer can be revised, and this is of the kind {review.kind}")
        if isinstance(answer, (Allow, Rewrite, Revise, Ask, Deny)):  # pyright: ignore[reportUnnecessaryIsInstance]
            return answer
        raise TypeError(
            f"a review hook returns Allow, Rewrite, Revise, Ask or Deny, not {type(answer).__name__}"
        )
    except Exception as error:
        warn("hook.failed", session_id=review.session_id, hook="review", error=describe(error))
        return Deny(FAILED.reason)


def blocking_unpassed_answer(record: Record, why: str) -> list[e.Entry]:
    """The entry that blocks an answer whose review will never end, if there is one."""
    index = record.unpassed_answer
    return [] if index is None else [e.Reviewed("answer", index, e.Verdict("deny", why), BLOCKED_TEXT)]


class Screened(Struct, frozen=True):
    """An input in the form in which it may be stored."""

    messages: tuple[Message, ...]
    verdicts: tuple[e.Verdict | None, ...] = ()
    """One for each message, if there were hooks."""
    digest: str | None = None
    """That of its first form, if that was changed."""

    def as_mail(self) -> list[e.Mailed]:
        verdicts = self.verdicts or (None,) * len(self.messages)
        return [
            e.Mailed(each, verdict=verdict) for each, verdict in zip(self.messages, verdicts, strict=True)
        ]


async def screen(
    hooks: Sequence[ReviewHook],
    messages: tuple[Message, ...],
    id: str,
    metadata: Mapping[str, Any],
    deps: Any,
    *,
    by_run: str = "",
    may_defer: bool = False,
) -> Screened:
    """Review an input before anything stores it, so that what is rewritten or denied never is stored.

    `by_run` is the hooks' `review_token`.
    With `may_defer`, a message whose review fails is left as it is, for the session's runner to review.
    """
    if not hooks:
        return Screened(messages)
    kept = list(messages)
    verdicts: list[e.Verdict | None] = [None] * len(messages)
    for number, message in enumerate(messages):
        if message.role == "user":
            review = Review(kind="input", text=message.content, session_id=id, metadata=metadata, deps=deps)
            verdict, text = await judge(hooks, review)
            if may_defer and verdict == FAILED:
                continue
            verdicts[number] = replace(verdict, by_run=by_run)
            is_denied = verdict.word == "deny"
            kept[number] = Message("user", BLOCKED_TEXT) if is_denied else attrs.evolve(message, content=text)
    is_changed = tuple(kept) != messages
    return Screened(tuple(kept), tuple(verdicts), digest_of(messages) if is_changed else None)

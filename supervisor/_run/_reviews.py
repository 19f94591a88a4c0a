"""Putting inputs, tool results and answers before the review hooks, and acting on their verdicts.

Every verdict is recorded, so no text is reviewed twice. A text that a person must see is held as an
approval, whose one argument is the text. They may allow it, edit it or deny it.
"""

from typing import Any

import attrs
import trio

from ...agents import Chunk, InvalidValue, Message, ToolCall, ToolError
from ...agents._agent import failure, output_of
from .._policy import BLOCKED_TEXT, FAILED, Review, backoff, is_killer, judge
from .._record import UNREAD, OpenCall
from .._record import entries as e
from .._time import wall_time
from ._context import RunContext

_LONGEST_OUTAGE = 3600  # Seconds.
_TO_JUDGE_A_STOPPED_REPLY = 10  # Seconds. A cancel waits for them.

_TEXT_SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string"}},
    "required": ["text"],
    "additionalProperties": False,
}


async def review_inputs(run: RunContext) -> bool:
    """Review the inputs that no model has seen. Returns whether all of them have passed."""
    record = run.record
    for index, stored in list(record.unreviewed.items()):
        verdict = _if_it_stands(run, stored)
        if verdict.has_passed if verdict else not (run.config.review or record.is_held):
            continue
        text = record.conversation[index].content
        if outcome := await _outcome(run, e.Held("input", index), text, verdict=verdict):
            run.claim.add(_reviewed("input", index, text, *outcome))
    return not record.is_held and not record.run.denial


def answer_awaits_review(run: RunContext) -> bool:
    state = run.record.run
    if state.stop_reason != "stop" or state.is_answer_reviewed or state.cancelling:
        return False
    if is_killer(run.record, run.config.limits):
        return False
    return bool(run.config.review or run.config.hides_text or run.record.is_held)


async def review_answer(run: RunContext) -> None:
    """Review the answer that ends the conversation, and tell listeners what became of it."""
    index = len(run.record.conversation) - 1
    first_form = run.record.conversation[index].content
    if run.output is UNREAD:
        run.output = _read(run, first_form)
    output = None if run.output is UNREAD else run.output
    outcome = await _outcome(run, e.Held("answer", index), first_form, output=output)
    if outcome is None:
        return await run.listeners.answer_reviewed(None)
    verdict, text = outcome
    if text != first_form and verdict.has_passed:
        run.output = _read(run, text)
        if run.output is UNREAD:
            verdict = e.Verdict("deny", "it was rewritten as something that does not fit the output_type")
    run.claim.add(_reviewed("answer", index, first_form, verdict, text))
    if verdict.word == "revise":
        run.claim.add(
            e.Said(Message("user", f"That answer was not accepted: {verdict.reason}\nAnswer again."))
        )
    accepted = text if verdict.has_passed else None
    return await run.listeners.answer_reviewed(accepted, is_changed=text != first_form)


async def keep_stopped_reply(run: RunContext) -> None:
    """Record what was streamed of a reply that a cancel cut short, if it passes as an answer at once."""
    streamed = run.listeners.take_unrecorded_text()
    if not streamed.strip():
        return
    with trio.move_on_after(_TO_JUDGE_A_STOPPED_REPLY, shield=True):
        verdict, text = await judge(run.config.review, _review_of(run, "answer", streamed))
        kept = text if verdict.has_passed else ""
        if kept.strip():
            run.claim.add(e.Stopped(Message("assistant", kept, is_cut_short=True)))
        if kept != streamed:
            await run.listeners.call_back_with(Chunk("reset"))
        if kept not in (streamed, ""):
            await run.listeners.call_back_with(Chunk("content", kept))


async def review_result(run: RunContext, call: OpenCall, result: Message) -> tuple[Message, e.Verdict] | None:
    """A tool's result as the model may read it, or `None` while it is held for a person."""
    held = e.Held("tool_result", call.position, result)
    outcome = await _outcome(run, held, result.content, verdict=_if_it_stands(run, call.verdict))
    if outcome is None:
        return None
    verdict, text = outcome
    if verdict.word == "deny":
        why = f": {verdict.reason}" if verdict.reason else "."
        return failure(call.call, ToolError(f"this call ran, but a review withheld its result{why}")), verdict
    return attrs.evolve(result, content=text), verdict


def _if_it_stands(run: RunContext, verdict: e.Verdict | None) -> e.Verdict | None:
    """A verdict from before a text was stored. Only a denial spares the run's own hooks from seeing it."""
    token = run.config.review_token
    return verdict if verdict and (token in ("", verdict.by_run) or verdict.word == "deny") else None


async def _outcome(
    run: RunContext, held: e.Held, text: str, *, verdict: e.Verdict | None = None, output: Any = None
) -> tuple[e.Verdict, str] | None:
    """The last word on a text, and the text by then. `None` if that must come from a person."""
    record = run.record
    if hold := record.hold_on(held.subject, held.target):
        return _as_decided(hold)
    if verdict is None:
        with run.clock:
            verdict, text = await _judge(run, _review_of(run, held.subject, text, output))
    if verdict.word != "ask":
        return verdict, text
    if held.result:  # Only the form that the hooks left is stored.
        held = e.Held(held.subject, held.target, attrs.evolve(held.result, content=text))
    now = wall_time()
    expires = None if verdict.expires is None else now + verdict.expires
    shown = ToolCall(f"review-{record.next_position}", f"review_{held.subject}", {"text": text})
    run.claim.add(
        e.Asked(record.next_position, verdict.reason, shown, _TEXT_SCHEMA, False, now, expires, held)
    )
    return None


async def _judge(run: RunContext, review: Review) -> tuple[e.Verdict, str]:
    """A job that nobody awaits outwaits a hook that fails, as a moderation service may for a while."""
    give_up_at = trio.current_time() + (_LONGEST_OUTAGE if run.audience == "service" else 0)
    attempt = 0
    while True:
        async with run.isolated_if_suspect():
            verdict, text = await judge(run.config.review, review)
        if verdict != FAILED or trio.current_time() >= give_up_at:
            return verdict, text
        attempt += 1
        await trio.sleep(backoff(attempt, 1, 60))


def _review_of(run: RunContext, kind: str, text: str, output: Any = None) -> Review:
    about: dict[str, Any] = {"session_id": run.id, "metadata": run.record.metadata, "deps": run.session.deps}
    return Review(kind=kind, text=text, output=output, **about)


def _as_decided(hold: OpenCall) -> tuple[e.Verdict, str] | None:
    if hold.decided is None:
        return None
    text = (hold.decided.arguments or hold.call.arguments)["text"]
    return e.Verdict("allow" if hold.decided.allowed else "deny", hold.decided.reason), str(text)


def _reviewed(subject: e.Subject, index: int, first_form: str, verdict: e.Verdict, text: str) -> e.Reviewed:
    final = BLOCKED_TEXT if verdict.word == "deny" else text
    return e.Reviewed(subject, index, verdict, None if final == first_form else final)


def _read(run: RunContext, text: str) -> Any:
    """An answer as the agent's type, or `UNREAD` if it does not fit."""
    shape = output_of(run.agent)
    try:
        return shape.read(text) if shape else text
    except InvalidValue:
        return UNREAD

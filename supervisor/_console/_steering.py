"""The endpoints that change sessions. Their docstrings are the API's description.

Of two people who answer one thing, the journal keeps the first, and the second gets that answer in a 409.
The same answer again from the same person is no error, so a request is safe to repeat.
"""

import datetime

import anyio
import msgspec

from ...agents import ConfigError, Message
from ...agents._base import suggest
from .. import Allow, AlreadyDecided, Deny, Sessions
from . import _shapes as s
from ._endpoints import Call, Endpoints
from ._reading import answers_in, decision_in, info_of, session_of, signal_in
from ._refusals import Refusal

CANCEL_TIMEOUT = 10

api = Endpoints()


@api.post("/api/sessions")
async def submit(call: Call, body: s.Submission) -> s.Session:
    """Record a job, for whichever supervisor has the agent."""
    known = call.fleet.agents
    if known is not None and body.agent not in known:
        message = f"this server has no agent {body.agent[:100]!r}; {suggest(body.agent[:100], known)}"
        raise Refusal(400, "unknown_agent", message)
    options = msgspec.structs.asdict(body)
    if not isinstance(body.input, str):
        options["input"] = [Message(turn.role, turn.content) for turn in body.input]
    id = await call.fleet.sessions.submit(options.pop("agent"), options.pop("input"), **options)
    return await session_of(call.fleet.sessions, id)


@api.post("/api/sessions/{id}/mail")
async def send_mail(call: Call, id: str, body: s.Mail) -> s.Done:
    """Record mail, which the session reads before its next model call. With `wake`, it starts a run."""
    await call.fleet.sessions.send(id, body.text, wake=body.wake, key=body.key)
    return s.Done()


@api.post("/api/sessions/{id}/signals/{name}")
async def send_signal(call: Call, id: str, name: str, body: s.Signal) -> s.Done:
    """End the session's wait of this name, with `value` as its result. An early signal is kept for it."""
    await call.fleet.sessions.signal(id, name, body.value, key=body.key, by=call.signer_of(body))
    call.fleet.inbox.outdate()
    return s.Done()


@api.post("/api/sessions/{id}/cancel")
async def cancel(call: Call, id: str, body: s.Signed) -> s.Session:
    """End the session's run for good. It waits up to ten seconds for that, and gives the session."""
    with anyio.move_on_after(CANCEL_TIMEOUT):
        await call.fleet.sessions.cancel(id, by=call.signer_of(body))
    call.fleet.inbox.outdate()
    return await session_of(call.fleet.sessions, id)


@api.post("/api/approvals/{id}")
async def decide(call: Call, id: str, body: s.Decision) -> s.Answer:
    """Allow or deny what waits. If someone else was first, the 409 says who."""
    if body.arguments is not None and not body.allow:
        raise Refusal(400, "invalid", "a denial takes no arguments; leave them out, or allow the call")
    sessions = call.fleet.sessions
    session_id = id.rpartition(":")[0]
    by = call.signer_of(body)
    try:
        entry = await sessions.decide(id, Allow(body.arguments) if body.allow else Deny(body.reason), by=by)
    except AlreadyDecided:
        answers = answers_in(await sessions.record(session_id))
        raise _too_late(next(each for each in answers if each.name == id)) from None
    except ConfigError as error:
        if await _waits_for(sessions, session_id, id):
            raise
        raise Refusal(404, "not_waiting", str(error)) from None
    finally:
        call.fleet.inbox.outdate()
    answer = decision_in(entry, id)
    if answer.by != by:
        raise _too_late(answer)
    return answer


@api.post("/api/sessions/{id}/questions/{name}")
async def answer_question(call: Call, id: str, name: str, body: s.Reply) -> s.Answer:
    """Answer a question. Unlike a signal, a second answer is refused, and not kept for a later wait."""
    sessions = call.fleet.sessions
    by = call.signer_of(body)
    waits = (await info_of(sessions, id)).waits
    if any((wait.session_id, wait.name, wait.since) == (id, name, body.since) for wait in waits):
        await sessions.signal(id, name, body.value, key=f"answer:{body.since!r}", by=by)
        call.fleet.inbox.outdate()
    signals = [signal_in(entry) for entry in await sessions.record(id) if entry.kind == "signalled"]
    answer = next((each for each in signals if each.name == name and (each.at or 0) >= body.since), None)
    if answer is None:
        raise Refusal(404, "not_waiting", "that question is not open; it may have run out of time")
    if (answer.by, answer.value) != (by, body.value):
        raise _too_late(answer)
    return answer


async def _waits_for(sessions: Sessions, session_id: str, approval_id: str) -> bool:
    info = await sessions.get(session_id) if session_id else None
    return info is not None and any(wait.name == approval_id for wait in info.waits)


def _too_late(answer: s.Answer) -> Refusal:
    fate = {"signalled": "was already answered", "expired": "expired"}.get(answer.outcome)
    words = ["this", fate or f"was already {answer.outcome}"]
    if answer.by:
        words.append(f"by {answer.by}")
    if answer.at:
        words.append(f"at {datetime.datetime.fromtimestamp(answer.at, datetime.UTC):%Y-%m-%d %H:%M:%S} UTC")
    return Refusal(409, "already_answered", " ".join(words), answer=answer)

"""`creche approve` and `deny`: a person's answers, recorded in a journal."""

import fnmatch
import sys
from collections.abc import Mapping, Sequence

import attrs
import click

from ...agents import ConfigError
from ...agents._base import Json, Object, is_object, loads, plain, suggest
from .. import Allow, AlreadyDecided, Approval, Deny, Sessions, open_sessions
from ._journals import find_journal
from ._sessions import APPROVAL_ID, find_session
from ._steering import say_what_follows, user_name
from ._terminal import as_json, is_terminal, one_line, out, plural, say
from ._wording import asking, call_text


async def answer(
    given: str | None, ids: Sequence[str], decision: Allow | Deny, settings: Sequence[str] = ()
) -> None:
    """Each id is an approval's, or that of a session with just one."""
    location = find_journal(given)
    async with open_sessions(location, create=False) as sessions:
        found = [await _find(sessions, id) for id in ids]  # All first, so that a typo answers none.
        askers: list[str] = []
        for id, pending in found:
            if settings and pending is None:
                raise ConfigError(f"no approval {id!r} is pending, so there is nothing to edit")
            final = Allow(edited(pending, settings)) if pending and settings else decision
            askers.append(await _decide(sessions, id, pending, final))
        await say_what_follows(sessions, location, askers)


async def answer_matching(
    given: str | None, decision: Allow | Deny, tools: Sequence[str], conditions: Sequence[str], is_sure: bool
) -> None:
    """Answer every approval for one of `tools` that meets all the `KEY=VALUE` conditions, once shown."""
    location = find_journal(given)
    for condition in conditions:
        if "=" not in condition:
            raise ConfigError(f"--where takes KEY=VALUE, such as currency=EUR, not {condition!r}")
    async with open_sessions(location, create=False) as sessions:
        chosen = [each for each in await sessions.approvals() if _matches(each, tools, conditions)]
        if not chosen:
            raise ConfigError("no waiting approval matches; `creche ls --status waiting` lists them")
        for approval in chosen:
            say(f"  {one_line(approval.id, 600)}  {asking(approval)}")
        question = f"{'Deny' if isinstance(decision, Deny) else 'Approve'} {plural(len(chosen), 'call')}?"
        if not (is_sure or is_terminal(sys.stdin)):
            raise ConfigError(f"{question} Nothing was answered; add --yes to do it")
        if not (is_sure or click.confirm(question, err=True)):
            return say("Nothing was answered.")
        for approval in chosen:
            try:
                await _decide(sessions, approval.id, approval, decision)
            except AlreadyDecided as error:  # Someone else was quicker, which is no reason to stop.
                say(str(error))
        return await say_what_follows(sessions, location, [each.session_id for each in chosen])


async def _decide(sessions: Sessions, id: str, pending: Approval | None, decision: Allow | Deny) -> str:
    """Returns the id of the session that asked."""
    entry = await sessions.decide(id, decision, by=user_name())
    shown = ""
    if pending:
        edit = decision.arguments if isinstance(decision, Allow) else None
        shown = call_text(pending.call if edit is None else attrs.evolve(pending.call, arguments=edit))
    out(f"{'Denied' if isinstance(decision, Deny) else 'Approved'} {one_line(id, 600)} {shown}".rstrip())
    return entry.session_id


def _matches(approval: Approval, tools: Sequence[str], conditions: Sequence[str]) -> bool:
    """A key is looked for in the session's metadata first, so that no model's argument can pass for that."""
    if tools and not any(fnmatch.fnmatchcase(approval.call.name, pattern) for pattern in tools):
        return False
    facts = {**approval.call.arguments, **approval.metadata}
    for key, _, wanted in (condition.partition("=") for condition in conditions):
        if key not in facts or wanted not in (facts[key], as_json(plain(facts[key]))):
            return False
    return True


def whole_arguments(text: str) -> Object:
    try:
        if is_object(arguments := loads(text)):
            return arguments
    except ValueError:
        pass
    raise ConfigError(f"""the arguments must be a JSON object, such as '{{"amount": 50}}', not {text!r}""")


def edited(approval: Approval, settings: Sequence[str]) -> Object:
    """The arguments that were shown, with each `key=value` laid over them."""
    arguments = dict(approval.call.arguments)
    known = approval.schema.get("properties", {})
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise ConfigError(f"--set takes KEY=VALUE, such as amount=50, not {setting!r}")
        if key not in known and key not in arguments:
            raise ConfigError(f"{approval.call.name} has no argument {key!r}; {suggest(key, known)}")
        arguments[key] = _value(text, known.get(key), arguments.get(key))
    return arguments


def _value(text: str, schema: Json, before: Json) -> Json:
    """JSON, unless the argument is text: an order number 1234 stays a string."""
    kind: Mapping[str, Json] = schema if is_object(schema) else {}
    if kind.get("type") == "string" or (isinstance(before, str) and text != "null"):
        return text
    try:
        return loads(text)
    except ValueError:
        return text


async def _find(sessions: Sessions, named: str) -> tuple[str, Approval | None]:
    """The whole id of the approval that is meant, and that approval if it is still pending.

    The end of an approval's id may be left off. A subagent's id looks like such a one, and wins if it waits.
    """
    info = await find_session(sessions, named)
    pending = await _pending(sessions, info.id)
    parts = APPROVAL_ID.fullmatch(named)
    if parts and (info.id != named or (not pending and await sessions.get(parts["session"]))):
        id = named if parts["token"] else await _whole_id(sessions, parts["session"], int(parts["position"]))
        return id, next((each for each in await _pending(sessions, parts["session"]) if each.id == id), None)
    own = [each for each in pending if each.session_id == info.id] or pending
    if len(own) > 1:
        listed = "".join(f"\n  {one_line(each.id, 600)}  {asking(each)}" for each in own)
        raise ConfigError(f"{named} waits for several approvals; name the ones that you mean:{listed}")
    if own:
        return own[0].id, own[0]
    answered = [entry for entry in await sessions.record(info.id) if entry.details.get("by_person")]
    if not answered:
        raise ConfigError(f"{named} waits for no approval; `creche ls --status waiting` lists those that do")
    return await _whole_id(sessions, info.id, max(entry.details["position"] for entry in answered)), None


async def _pending(sessions: Sessions, id: str) -> Sequence[Approval]:
    (result,) = await sessions.results([id])
    return result.approvals if result else ()


async def _whole_id(sessions: Sessions, session_id: str, position: int) -> str:
    for entry in await sessions.record(session_id):
        if entry.kind == "asked" and entry.details["position"] == position:
            return entry.details["approval"]
    return f"{session_id}:{position}"

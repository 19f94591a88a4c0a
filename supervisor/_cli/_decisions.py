"""`creche approve` and `deny`: a person's answers, recorded in a journal."""

from collections.abc import Mapping, Sequence

import attrs

from ...agents import ConfigError
from ...agents._base import Json, Object, is_object, loads, suggest
from .. import Allow, Deny
from .._journal import Journal, open_journal
from .._record import Record, approval_id, approvals_of, result_of, split_approval_id
from .._record.entries import Asked
from .._sessions import record_decision, root_of
from ._journals import find_journal, read_status
from ._sessions import asking, call_text, read_session
from ._terminal import one_line, out, say


async def answer(
    given: str | None, ids: Sequence[str], decision: Allow | Deny, settings: Sequence[str] = ()
) -> None:
    """Each id is an approval's, or that of a session with just one."""
    async with open_journal(location := find_journal(given), create=False) as journal:
        found = [await _find(journal, id) for id in ids]  # All first, so that a typo answers none.
        for named, (record, position) in zip(ids, found, strict=True):
            id, call = approval_id(record, position), record.calls.get(position)
            if named.startswith(f"{record.id}:{position}-"):  # Its end may be left off, but not be wrong.
                id = named
            asked = call and call.asked
            if settings and not asked:
                raise ConfigError(f"no approval {id!r} is pending, so there is nothing to edit")
            final = Allow(edited(asked, settings)) if asked and settings else decision
            await record_decision(journal, id, final)
            edit = final.arguments if isinstance(final, Allow) else None
            shown = asked and (asked.call if edit is None else attrs.evolve(asked.call, arguments=edit))
            verb = "Denied" if isinstance(final, Deny) else "Approved"
            out(f"{verb} {one_line(id, 600)} {call_text(shown) if shown else ''}".rstrip())
        roots = [await root_of(journal, record.id) for record, _ in found]
    if all(root and root.placed for root in roots):
        say("The cluster's workers take it from here.")
    elif read_status(location):
        say("The running batch takes it from here.")
    else:
        say("To go on, run its command again.")


def whole_arguments(text: str) -> Object:
    try:
        if is_object(arguments := loads(text)):
            return arguments
    except ValueError:
        pass
    raise ConfigError(f"""the arguments must be a JSON object, such as '{{"amount": 50}}', not {text!r}""")


def edited(asked: Asked, settings: Sequence[str]) -> Object:
    """The arguments that were shown, with each `key=value` laid over them."""
    arguments, known = dict(asked.call.arguments), asked.schema.get("properties", {})
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise ConfigError(f"--set takes KEY=VALUE, such as amount=50, not {setting!r}")
        if key not in known and key not in arguments:
            raise ConfigError(f"{asked.call.name} has no argument {key!r}; {suggest(key, known)}")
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


async def _find(journal: Journal, id: str) -> tuple[Record, int]:
    record = await read_session(journal, id)
    session_id, position = split_approval_id(id)
    pending = approvals_of(record) or result_of(record).approvals
    if record.id == id and not pending and position >= 0 and (other := await journal.read(session_id)):
        return other, position
    if record.id != id:
        return record, position
    if len(pending) > 1:
        listed = "".join(f"\n  {one_line(each.id, 600)}  {asking(each)}" for each in pending)
        raise ConfigError(f"{id} waits for several approvals; name the ones that you mean:{listed}")
    if pending:
        return await read_session(journal, pending[0].session_id), split_approval_id(pending[0].id)[1]
    if record.decisions:
        return record, max(record.decisions)
    raise ConfigError(f"{id} waits for no approval; `creche ls --status waiting` lists those that do")

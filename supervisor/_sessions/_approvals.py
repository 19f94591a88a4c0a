"""Listing and answering approvals. These need only a journal, so any process can do them."""

from ...agents import ConfigError, InvalidValue
from ...agents._base import clean, plain
from ...agents._schema import Validator
from .._journal import Journal
from .._policy import Allow, Deny
from .._record import Approval, Record, approval_id, approvals_of, split_approval_id
from .._record import entries as e


async def pending_approvals(journal: Journal) -> list[Approval]:
    approvals, after = list[Approval](), ""
    while page := await journal.sessions("waiting", after):
        after = page[-1].id
        records = await journal.read_many([summary.id for summary in page])
        approvals += [approval for record in records if record for approval in approvals_of(record)]
    return approvals


async def awaits_people(journal: Journal, record: Record) -> bool:
    """Whether a run is parked, and some of its approvals or its subagents' are still unanswered."""
    ended = record.run.ended
    if ended is None or ended.status != "waiting" or record.run.cancelling:
        return False
    asked = [(record, position) for position in record.calls]
    asked += [(await journal.read(each.session_id), each.position) for each in ended.delegated]
    return any(asker and (call := asker.calls.get(at)) and call.is_waiting for asker, at in asked)


async def root_of(journal: Journal, id: str) -> Record | None:
    """The session at the top of session `id`'s tree: itself, unless it is a subagent's."""
    record = await journal.read(id)
    while record and record.opened and record.opened.parent:
        record = await journal.read(record.opened.parent)
    return record


async def record_decision(journal: Journal, id: str, decision: Allow | Deny) -> str:
    """Record a person's answer, and return its session's id. Raises `ConfigError`."""
    if not isinstance(decision, (Allow, Deny)):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ConfigError(f"a decision is Allow() or Deny(reason), not {decision!r}")
    if not isinstance(id, str):  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ConfigError(f"decide takes an approval's id, not {type(id).__name__}")
    session_id, position = split_approval_id(id)
    record = await journal.read(session_id) if session_id and "\0" not in id and clean(id) == id else None
    record = record if record and approval_id(record, position) == id else None
    answer, standing = _entry(position, decision), record and record.decisions.get(position)
    if standing is None:
        pending = record and not record.run.cancelling and record.calls.get(position)
        if not (pending and pending.asked and pending.is_waiting):
            raise ConfigError(f"no approval {id!r} is pending; list those that are, and use one of their ids")
        try:
            if answer.arguments is not None:
                Validator(pending.asked.schema).check(plain(answer.arguments))
        except InvalidValue as error:
            raise ConfigError(f"those arguments do not fit {pending.call.name}: {error}") from None
        standing = await journal.post(session_id, answer)
    assert isinstance(standing, e.Decided)
    if (standing.allowed, standing.arguments) != (answer.allowed, answer.arguments):
        was = "allowed otherwise" if answer.allowed else "allowed"
        was = was if standing.allowed else "denied"
        raise ConfigError(f"approval {id!r} was already {was}, and an answer cannot be changed")
    return session_id


def _entry(position: int, decision: Allow | Deny) -> e.Decided:
    if isinstance(decision, Deny):
        return e.Decided(position, False, reason=decision.reason, by_person=True)
    try:
        arguments = None if decision.arguments is None else plain({**decision.arguments})
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Allow takes arguments as a mapping of JSON values: {error}") from None
    return e.Decided(position, True, arguments, by_person=True)

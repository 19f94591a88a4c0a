"""Which open calls may run, and with what arguments.

No call runs wider than its record allows, whatever has been deployed since:

- An approval covers a call as its tool's parameters stood then. If they have changed, the call is refused.
- A call that has started runs again only if its tool has the same parameters, and either was idempotent
  then and still is, or has a `recover` that says it had no effect.
- A run is not resumed at all by an agent that lacks a tool which the record has promised to run.
"""

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from ...agents import Agent, ConfigError, Message, Tool, ToolError
from ...agents._agent import concurrently, failure, resolve
from ...agents._base import Object, is_object, protected
from ...agents._core import editing_schema, signature_of_schema
from .._policy import Ask, Deny, PermissionRequest, consult, with_defaults
from .._record import NEVER, OpenCall, Record, UnknownCall
from .._record import entries as e
from .._time import wall_time
from ._context import RunContext
from ._invocation import is_repeatable, note_unknown, repeat_of
from ._results import answer

_REPEAT_EXPIRES = 86_400  # Seconds.

_signatures: dict[int, str] = {}  # By the id of a tool that is alive.


class Authorised(NamedTuple):
    """A call whose tool exists, with arguments that fit it."""

    call: OpenCall
    tool: Tool
    arguments: Object


async def authorise_calls(run: RunContext, agent: Agent, calls: Sequence[OpenCall]) -> list[Authorised]:
    """Answer the calls that cannot or must not run, have the hooks decide the rest, and return those.

    Some of them may now wait for a person.
    """
    authorised = await _answer_refused(run, agent, calls)
    if not run.services.permission:
        return authorised
    undecided = [each for each in authorised if _needs_hooks(each)]
    if not undecided:
        return authorised
    with run.clock:
        await concurrently(lambda each: _decide(run, each), undecided)
    return await _answer_refused(run, agent, calls)


def check_has_tools(record: Record, agent: Agent) -> None:
    """Raises `ConfigError` if `agent` would have to drop a call that is approved, or is to run again."""
    for call in record.unanswered():
        if _is_promised(call) and all(tool.name != call.call.name for tool in agent.tools):
            raise ConfigError(
                f"it has a call to {call.call.name} to make, and the agent {agent.name!r} has no such tool. "
                "Resume it with an agent that has, or cancel it"
            )


def _is_promised(call: OpenCall) -> bool:
    if call.started:
        return bool(call.started.idempotent or call.is_delegated) and not call.has_returned
    return call.decided.allowed if call.decided else call.asked is not None


async def _answer_refused(run: RunContext, agent: Agent, calls: Sequence[OpenCall]) -> list[Authorised]:
    authorised: list[Authorised] = []
    for call in calls:
        if call.result or call.has_returned:
            continue
        outcome = _authorise(run, agent, call)
        if isinstance(outcome, Authorised):
            authorised.append(outcome)
        else:
            if call.is_in_doubt:
                await note_unknown(run, call)
            await answer(run, call, outcome)
    return authorised


def _authorise(run: RunContext, agent: Agent, call: OpenCall) -> Authorised | Message:
    """The call made ready to run, or else the result that says why it will not."""
    try:
        if call.decided and not call.decided.allowed:
            why = f": {call.decided.reason}" if call.decided.reason else "."
            raise ToolError(f"this call was denied and did not run{why}")
        tool, arguments = resolve(agent, call.as_run)
        can_ask_hooks_again = run.services.permission and not (call.asked or call.started)
        if _has_changed(tool, call, arguments) and not can_ask_hooks_again:
            raise ToolError(
                f"this call did not run, because the parameters of {tool.name} have changed since it was "
                "put up for approval. Make the call again if it is still wanted."
            )
    except ToolError as error:
        return call.cut_short("interrupted") if call.started else failure(call.call, error)
    if call.started and not (
        is_repeatable(call, tool) or tool.recover or (tool.sequential and call.abandoned)
    ):
        return call.cut_short("interrupted")
    return Authorised(call, tool, arguments)


def _has_changed(tool: Tool, call: OpenCall, given: Object) -> bool:
    """Whether the tool's parameters differ from those under which the call was shown, decided or started."""
    if call.asked:
        return _signature_for(call.asked.schema, given) != _signature_for(tool.parameters, given)
    last_seen = call.decided if call.started is None or call.started.signature is None else call.started
    return last_seen is not None and last_seen.signature not in (None, signature_of(tool))


def _signature_for(parameters: Mapping[str, Any], given: Collection[str]) -> str:
    """The signature as it bears on one call. The default of an argument that it gives does not."""
    properties = dict(parameters.get("properties", {}))
    for name, schema in properties.items():
        if name in given and is_object(schema):
            properties[name] = {key: value for key, value in schema.items() if key != "default"}
    return signature_of_schema({**parameters, "properties": properties, "required": []})


def signature_of(tool: Tool) -> str:
    if id(tool) not in _signatures:
        _signatures[id(tool)] = signature_of_schema(tool.parameters)
        weakref.finalize(tool, _signatures.pop, id(tool))
    return _signatures[id(tool)]


def _needs_hooks(authorised: Authorised) -> bool:
    """A new call does. So does one that a person edited, since a hook's denial beats their approval."""
    call = authorised.call
    if call.started:
        return False
    if call.decided is None:
        return call.asked is None
    if call.decided.by_person:
        return call.decided.arguments is not None
    return _has_changed(authorised.tool, call, authorised.arguments)


@protected
async def _decide(run: RunContext, authorised: Authorised) -> None:
    call, tool, arguments = authorised
    proposed = attrs.evolve(call.call, arguments=arguments)
    request = PermissionRequest(
        call=proposed, session_id=run.id, metadata=run.record.metadata, deps=run.session.deps
    )
    async with run.isolated_if_suspect():
        decision, final = await consult(run.services.permission, tool, request)
    is_rewritten = call.rewritten is not None or final != with_defaults(tool, arguments)
    if isinstance(decision, Deny):
        run.claim.add(e.Decided(call.position, False, reason=decision.reason))
    elif isinstance(decision, Ask) and not call.asked:
        repeated = None if tool.idempotent else repeat_of(run, tool, final)
        _ask(run, Authorised(call, tool, final), decision, repeated, is_rewritten=is_rewritten)
    else:
        rewritten = final if is_rewritten else None
        run.claim.add(e.Decided(call.position, True, rewritten, signature=signature_of(tool)))


def hold_repeat(run: RunContext, authorised: Authorised, repeated: UnknownCall) -> Message | None:
    """Put the repeat of an unknown call to a person. Where none can be asked, returns the error for it."""
    call, tool, arguments = authorised
    if call.asked or run.services.journal.poll_interval == NEVER:  # A call has one approval, and no more.
        why = (
            "this call did not run, because an earlier call just like it may have taken effect. "
            "Do not make it again. Find out in some other way, or say that its outcome is unknown."
        )
        return failure(call.call, ToolError(why))
    shown = Authorised(call, tool, with_defaults(tool, arguments))
    return _ask(run, shown, Ask(""), repeated, is_rewritten=call.rewritten is not None)


def _ask(
    run: RunContext, shown: Authorised, ask: Ask, repeated: UnknownCall | None, *, is_rewritten: bool
) -> None:
    call, tool, arguments = shown
    reason = ask.reason
    seconds = ask.expires
    if repeated:
        reason = (
            f"{reason} This repeats an earlier call to {tool.name}, whose outcome is unknown. "
            "Allow it only if that one did not take effect. "
            "A tool that is idempotent=True, or has recover=, needs no such answer."
        ).strip()
        seconds = min(seconds or _REPEAT_EXPIRES, _REPEAT_EXPIRES)
    now = wall_time()
    asked = e.Asked(
        call.position,
        reason,
        attrs.evolve(call.call, arguments=arguments),
        editing_schema(tool),
        rewritten=is_rewritten,
        at=now,
        expires=None if seconds is None else now + min(seconds, 1e300),
        repeats=repeated.call if repeated else None,
        description=tool.description,
    )
    run.claim.add(asked)

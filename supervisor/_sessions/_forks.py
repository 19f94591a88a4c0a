"""What a fork starts with. Pure."""

import secrets

from ...agents import ConfigError, Message
from ...agents._base import check_number
from .._policy import LASTING, RESTRICTIONS, spec_under
from .._record import Record
from .._record import entries as e


def fork_opening(record: Record, step: int | None, turn: int | None) -> e.Opened:
    """The entry that makes a fork. Its token is new, and so are its calls' idempotency keys."""
    spec = record.spec
    if spec:
        spec = spec_under(e.RunSpec(spec.agent, by_hand=True), spec, RESTRICTIONS)
        spec = spec_under(spec, record.first_spec, LASTING)
    if step is not None and turn is not None:
        raise ConfigError("fork takes step= or turn=, not both")
    history = _conversation_through(record, step)[: None if turn is None else _start_of_turn(record, turn)]
    if record.steps and not record.run.stop_reason and len(history) > record.run.start:
        raise ConfigError(
            f"the workflow {record.id!r} has yet to answer, so a fork would take its steps again; "
            "resume it, or fork with turn= to start that turn afresh"
        )
    said = tuple(index for index in record.said if index < len(history))
    agent = _agent_at(record, len(history))
    in_doubt = (
        e.Unknown(call.as_run, record.key_of(call)) for call in record.unanswered() if call.is_in_doubt
    )
    unknown = (*(e.Unknown(each.call, each.key) for each in record.run.unknown), *in_doubt)
    token = secrets.token_hex(8)
    return e.Opened(
        agent,
        token,
        record.metadata,
        spec=spec,
        forked_from=record.id,
        history=history,
        said=said,
        unreviewed=tuple(index for index in record.unreviewed if index < len(history)),
        unknown=unknown,
    )


def _start_of_turn(record: Record, turn: int) -> int:
    """The index of the user's `turn`-th message. The supervisor's own words have that role too."""
    check_number("turn", turn, whole=True)
    users = {index for index, message in enumerate(record.conversation) if message.role == "user"}
    starts = sorted(users.difference(record.said))
    if turn > len(starts):
        raise ConfigError(
            f"session {record.id!r} has read {len(starts)} of the user's messages; fork it at one of those"
        )
    return starts[turn - 1]


def _agent_at(record: Record, length: int) -> str:
    """The agent that had the conversation when it was this long.

    A run's `tools` bind only the agent that they were given for, so a fork that has them stays with that one.
    """
    spec = record.spec
    if spec and "tools" in (*spec.options, *spec.live):
        return spec.agent
    for since, agent in reversed(record.handoffs):
        if since <= length:
            return agent
    return spec.agent if spec else record.agent


def _conversation_through(record: Record, step: int | None) -> tuple[Message, ...]:
    """The conversation up to the results of its `step`-th reply. Step 0 is the input, and `None` the end."""
    conversation = tuple(record.with_calls_closed())
    replies = [index for index, message in enumerate(conversation) if message.role == "assistant"]
    if step is not None:
        check_number("step", step, whole=True, zero=True)
        if step > len(replies):
            raise ConfigError(
                f"session {record.id!r} has {len(replies)} steps; fork it at one of those, or at 0"
            )
    if step is None:
        end = len(conversation)
    elif step == 0:
        end = replies[0] if replies else len(conversation)
    else:
        reply = replies[step - 1]
        end = reply + 1 + len(conversation[reply].tool_calls)
    return conversation[: min(end, _first_unpassed(record))]


def _first_unpassed(record: Record) -> int:
    """A text that a review is holding back must not get round it by way of a fork."""
    held = (hold.asked.held for hold in record.holds if hold.asked)
    indexes = [each.target for each in held if each and each.subject != "tool_result"]
    indexes += [index for index, verdict in record.unreviewed.items() if verdict and not verdict.has_passed]
    if record.unpassed_answer is not None:
        indexes.append(record.unpassed_answer)
    return min(indexes, default=len(record.conversation) + len(record.calls))

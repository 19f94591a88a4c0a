"""Recording work for someone else to do: a new session, or a further run of a known one."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from ...agents import Agent, ConfigError, Message
from ...agents._agent import fingerprint_of
from ...agents._base import Object
from .._errors import UnknownSession
from .._journal import Journal
from .._policy import (
    JOB_OPTIONS,
    Intent,
    ReviewHook,
    Start,
    checked,
    given,
    portable_options,
    screen,
    spec_under,
)
from .._record import Record
from .._record import entries as e
from ._inbox import check_label
from ._reading import read_record


def new_id() -> str:
    return secrets.token_hex(8)


def spec_for(agent: Agent | str, options: Mapping[str, Any], queue: str | None) -> e.RunSpec:
    """The run spec of a job for some other process. Raises `ConfigError` for an option that cannot cross."""
    name = agent.name if isinstance(agent, Agent) else agent
    if not isinstance(name, str) or not name:  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ConfigError(f"the first argument must name an agent that the workers have, not {agent!r}")
    check_label("an agent's name", name)
    meant_for = fingerprint_of(agent) if isinstance(agent, Agent) else ""
    return e.RunSpec(name, meant_for, portable_options(options), queue=queue)


async def record_job(
    journal: Journal,
    spec: e.RunSpec,
    input: Sequence[Message],
    options: Mapping[str, Any],
    review: Sequence[ReviewHook],
    *,
    by_run: str = "",
    not_before: float | None = None,
) -> tuple[str, Record | None]:
    """Make a session, whose first run is queued if there is any input.

    Returns its id. If the journal had that id already, nothing changes, and its record comes too.
    """
    id = checked(options, "id") or new_id()
    metadata: Object = checked(options, "metadata", {})
    known = await journal.read(id) if "id" in options else None
    if known is None:
        await check_monitor(journal, spec)
        deps = options.get("deps")
        screened = await screen(
            review, tuple(input), id, metadata, deps, by_run=by_run, may_defer=not spec.by_hand
        )
        opened = e.Opened(
            spec.agent,
            new_id(),
            metadata,
            messages=screened.messages,
            spec=spec,
            verdicts=screened.verdicts,
            digest=screened.digest,
            not_before=not_before,
        )
        if not await open_once(journal, id, opened):
            known = await journal.read(id)
    return id, known.record if known else None


async def open_chat(
    journal: Journal, id: str, agent: Agent | str, options: Mapping[str, Any], queue: str | None
) -> Record:
    """The record of a session of this agent, which is made with `options` if it is new."""
    options = {"streamed": True, **given(options, JOB_OPTIONS - {"notify", "rerun"}), "id": id}
    spec = spec_for(agent, options, queue)
    _, known = await record_job(journal, spec, (), options, ())
    record = known or await read_record(journal, id)
    check_agent(record, spec.agent)
    return record


async def open_once(journal: Journal, id: str, opened: e.Opened) -> bool:
    """Record the entry that makes a session. Returns false if another caller's got there first."""
    first = await journal.post(id, opened)
    return isinstance(first, e.Opened) and first.token == opened.token


async def queue_run(
    journal: Journal, id: str, intent: Intent, given: e.RunSpec | None, review: Sequence[ReviewHook]
) -> None:
    """Begin or resume a run of a known session, unless its result stands, and leave it for a worker.

    The run has the `given` options over those that it inherits. Raises `SessionBusy` while it runs.
    """
    claim = await journal.claim(id)
    record = claim.record
    try:
        if record.opened is None:
            raise UnknownSession(id)
        if start := intent.start_on(record):
            spec = _spec_for_run(record, given, start)
            if start.is_new_run:
                await check_monitor(journal, spec)
            input = await screen(review, start.input, id, record.metadata, None)
            for entry in start.entries(
                record,
                input,
                spec,
                after_death=claim.was_abandoned,
                queued=True,
                not_before=intent.not_before,
            ):
                claim.add(entry)
    finally:
        await claim.release()


def check_is_root(record: Record) -> None:
    """Raises `ConfigError` for a subagent's session, which only its parent runs."""
    if record.opened and record.is_subagent:
        root = record.opened.root or record.parent
        raise ConfigError(
            f"session {record.id!r} is a subagent's. Run session {root!r}, which goes on with it"
        )


def check_agent(record: Record, name: str) -> None:
    """Raises `ConfigError` if the session was a job for some other agent."""
    if record.opened and name not in (record.opened.agent, record.agent):
        raise ConfigError(
            f"session {record.id!r} already exists, for the agent {record.agent!r}. Give this job another id"
        )


async def check_monitor(journal: Journal, spec: e.RunSpec) -> None:
    """Raises `UnknownSession` if the one that a job is to `notify` does not exist."""
    monitor = spec.options.get("notify")
    if monitor is not None and not any(await journal.infos([monitor])):
        raise UnknownSession(monitor)


def _spec_for_run(record: Record, given: e.RunSpec | None, start: Start) -> e.RunSpec:
    given = given or (record.spec and e.RunSpec(record.spec.agent, record.spec.fingerprint))
    if given is None:
        raise ConfigError(
            f"session {record.id!r} is from a journal of format 1, which did not record a run's options; "
            "run it by its id, with those options"
        )
    spec = spec_under(given, record.spec, start.inherits)
    return spec_under(spec, record.first_spec, start.lasting) if start.is_new_run else spec

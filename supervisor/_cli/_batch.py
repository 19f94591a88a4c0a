"""`creche batch`: every row of a file through one agent."""

import contextlib
import signal
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

import attrs
import structlog
import trio

from ...agents import Agent, ConfigError
from ...agents._base import describe, open_plain_nursery, plain
from .. import Job, Result, Supervisor, events, open_supervisor
from .._errors import NoJournal
from .._journal import open_journal
from ..batch import Input, Output, Row, check_path, open_output
from ._journals import path_of, write_status
from ._process import BAD_USAGE, COMPLETED, watch_signals
from ._progress import (
    FIRST_ROWS,
    REMEDIES,
    Progress,
    Snapshot,
    Spending,
    answer_of,
    fields_of,
    has_ended,
    why,
)
from ._setup import Setup
from ._summary import exit_status, next_steps, summary
from ._survey import Survey, Write
from ._terminal import as_json, one_line, out, plural, say
from ._view import can_draw, open_view, progress_line, spent

_GRACE = 8  # Seconds for running rows after SIGTERM. Docker kills at 10.
_TICK = 0.5
_LINE_EVERY = 10
_MANY_ROWS = 20_000
_CHECK = "Check the model's name and the agent"


@attrs.frozen(kw_only=True)
class Batch:
    """The command's own options."""

    output: str
    journal: str
    jobs: int
    limit: int | None
    rerun: bool
    dry_run: bool
    prints: bool
    log_json: bool

    def tell(self, text: str, event: str = "batch.note", **facts: object) -> None:
        if self.log_json:
            structlog.get_logger("creche").info(event, text=text, **facts)
        else:
            say(text)


class Runner(Protocol):
    """What runs the rows. Only a `Supervisor` is also drained, and asked for its statistics."""

    def map(
        self, agent: Agent, jobs: Iterable[Job]
    ) -> AbstractAsyncContextManager[AsyncIterable[Result]]: ...


OnEvent = Callable[[events.Event], None]
Opener = Callable[[Setup, Batch, OnEvent], AbstractAsyncContextManager[tuple[Runner, Agent]]]
"""The setup that it is given has what remains of the budget."""


@contextlib.asynccontextmanager
async def open_here(setup: Setup, batch: Batch, on_event: OnEvent) -> AsyncGenerator[tuple[Runner, Agent]]:
    async with (
        setup.open_agent() as agent,
        open_supervisor(
            max_sessions=batch.jobs, journal=batch.journal, on_event=on_event, **setup.options
        ) as supervisor,
    ):
        yield supervisor, agent


async def run_batch(setup: Setup, rows: Input, batch: Batch, open_runner: Opener = open_here) -> int:
    """Returns the exit status."""
    for note in rows.notes:
        batch.tell(note)
    total = min(len(rows), batch.limit or len(rows))
    survey = Survey(rows, setup.agent, Progress(total), Spending(setup.budget), batch.rerun)
    if batch.dry_run:
        return await _dry_run(survey, batch)
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(open_output(batch.output, rows, journal=path_of(batch.journal)))
        if len(rows) > _MANY_ROWS and not _is_missing(batch.journal):
            batch.tell(f"Looking up {len(rows):,} rows in the journal.")
        loop = _Loop(batch, survey, output)
        await _read_journal(survey, batch, loop.write)
        if not survey.known and any(rows.index_of(id) is not None for id in output.earlier_ids()):
            raise _would_repeat(batch, f"the journal {batch.journal} knows none of them")
        if survey.to_run:
            setup = attrs.evolve(setup, budget=survey.spending.remainder())
            await loop.run(open_runner(setup, batch, loop.on_event))
        try:
            stack.close()
        except ConfigError as error:  # The night's summary is still worth having.
            output.problem = str(error)
    progress, snapshot = survey.progress, loop.snapshot()
    must_resume = bool(progress.counts["unfinished"] or loop.gave_up)
    kept = [f"Completed rows that keep their results, though their prompt has changed: {survey.kept:,}."]
    lines = [
        *output.notes,
        *(kept if survey.kept else []),
        *summary(snapshot, progress, batch.output),
        *(["", loop.stopped] if loop.stopped and must_resume else []),
        *next_steps(progress, batch.journal, must_resume=must_resume, rows_beyond_limit=len(rows) - total),
        *(["", f"Error: {output.problem}"] if output.problem else []),
    ]
    status = BAD_USAGE if output.problem else exit_status(progress.counts, interrupted=loop.interrupted)
    batch.tell("\n".join(lines), "batch.ended", exit_status=status, **plain(snapshot))
    return status


async def _dry_run(survey: Survey, batch: Batch) -> int:
    check_path(Path(batch.output), survey.rows, path_of(batch.journal))
    await _read_journal(survey, batch, None)
    for index in survey.to_run[:3]:
        row = survey.rows[index]
        out(f"{row.id} (line {row.line}), metadata {one_line(as_json(row.metadata))}\n{row.prompt[:2000]}\n")
    before = spent(Snapshot(title="", counts={}, usage=survey.spending.usage))
    batch.tell(
        f"{len(survey.to_run):,} of {plural(len(survey.rows), 'row')} would run. "
        f"Spent so far: {before}. No model was called, and nothing was written."
    )
    return COMPLETED


async def _read_journal(survey: Survey, batch: Batch, write: Write | None) -> None:
    try:
        async with open_journal(batch.journal, create=False) as journal:
            await survey.read(journal, write)
    except NoJournal:
        if (output := Path(batch.output)).is_file() and output.stat().st_size:
            raise _would_repeat(batch, f"there is no journal at {batch.journal}") from None
        await survey.read(None, write)


def _would_repeat(batch: Batch, cause: str) -> ConfigError:
    return ConfigError(
        f"{batch.output} has results, but {cause}, so every row would run again. "
        f"Name their journal with --journal, or delete {batch.output} to start afresh"
    )


def _is_missing(journal: str) -> bool:
    return (path := path_of(journal)) is not None and not path.exists()


class _Loop:
    """Runs the rows that a survey found, shows how it goes, and stops when it must."""

    def __init__(self, batch: Batch, survey: Survey, output: Output) -> None:
        self.stopped, self.interrupted, self.gave_up = "", False, False
        self._batch, self._survey, self._output = batch, survey, output
        self._began, self._notice = time.monotonic(), ""
        self._supervisor: Supervisor | None = None
        self._parked = set[int]()
        self._scope = trio.CancelScope()

    async def run(self, opening: AbstractAsyncContextManager[tuple[Runner, Agent]]) -> None:
        async with open_plain_nursery() as self._nursery:
            await self._nursery.start(watch_signals, self._on_signal)
            with self._scope:
                async with opening as (runner, agent):
                    self._supervisor = runner if isinstance(runner, Supervisor) else None
                    self._nursery.start_soon(self._show)
                    async with runner.map(agent, self._survey.jobs()) as results:
                        async for result in results:
                            if result.index not in self._parked:
                                self._take(result)
            self._nursery.cancel_scope.cancel()

    def on_event(self, event: events.Event) -> None:
        """`map` gives a row once. A row that parks may go on later, so all its results come this way."""
        if isinstance(event, events.RunEnded) and (index := event.result.index) is not None:  # noqa: SIM102
            if event.result.status == "waiting" or index in self._parked:
                self._parked.add(index)
                self._take(event.result)

    def write(self, row: Row, result: Result) -> None:
        self._output.write(row, fields_of(result))

    def snapshot(self) -> Snapshot:
        progress, spending, now = self._survey.progress, self._survey.spending, time.monotonic()
        fleet = self._supervisor and self._supervisor.statistics()
        return Snapshot(
            title=self._batch.output,
            counts=dict(progress.counts),
            elapsed=now - self._began,
            left=progress.time_left(now),
            usage=spending.usage + fleet.usage if fleet else spending.usage,
            cost=spending.cost + (fleet.cost if fleet else 0) if spending.budget.prices else None,
            max_tokens=spending.budget.tokens,
            max_cost=spending.budget.cost,
            statistics=fleet,
            latest=tuple(progress.latest),
            notice=self._notice or self._output.problem or "",
        )

    def _take(self, result: Result) -> None:
        assert result.index is not None
        survey = self._survey
        survey.progress.count(index := survey.to_run[result.index], result)
        if self._supervisor is None and result.model:
            survey.spending.add({result.model: result.usage})
        if has_ended(result):
            self.write(row := survey.rows[index], result)
            if self._batch.prints:
                _print(row.prompt, result)
        if remedy := REMEDIES.get(result.reason or ""):
            self._give_up(f"{remedy}, then resume.", result)
        elif survey.first_rows.all_failed(index, result):
            cure = "Let the other batch on this journal end" if result.reason == "busy" else _CHECK
            remedy = f"{cure}, then resume."
            self._give_up(f"the first {FIRST_ROWS} rows all failed in the same way. {remedy}", result)

    def _give_up(self, message: str, result: Result) -> None:
        if not self.gave_up:
            self.gave_up = True
            detail = f"\n  {one_line(describe(result.error), 500)}" if result.error else ""
            self.stopped, self._notice = f"Stopped: {message}{detail}", f"Stopping: {message}"
            # With no budget left, rows end by themselves, and replies that are paid for get recorded.
            self._stop(None if result.reason == "budget" else _GRACE)

    def _on_signal(self, number: signal.Signals) -> None:
        if self._supervisor is None:
            timeout, notice = 0, "Stopping. Rows that a cluster has taken go on there."
        elif number != signal.SIGINT:
            timeout, notice = _GRACE, f"Stopping: running rows have {_GRACE} s to finish."
        elif not self.interrupted:
            timeout, notice = None, "Finishing the running rows. Press Ctrl-C again to suspend them now."
        else:
            timeout, notice = 0, "Suspending the running rows."
        self.interrupted, self._notice = True, f"{notice} The same command resumes."
        self.stopped = self.stopped or "Interrupted. Nothing is lost."
        if self._batch.log_json or not can_draw():
            self._batch.tell(self._notice)
        self._stop(timeout)

    def _stop(self, timeout: float | None) -> None:
        if self._supervisor:
            self._nursery.start_soon(self._supervisor.drain, timeout)
        else:
            self._scope.cancel()

    async def _show(self) -> None:
        batch, next_line = self._batch, 0.0
        with contextlib.ExitStack() as stack:
            stack.callback(write_status, batch.journal, None)
            draw = stack.enter_context(open_view()) if can_draw() and not batch.log_json else None
            while True:
                self._output.refresh()
                write_status(batch.journal, snapshot := self.snapshot())
                if draw:
                    draw(snapshot)
                elif trio.current_time() >= next_line:
                    next_line = trio.current_time() + _LINE_EVERY
                    batch.tell(progress_line(snapshot), "batch.progress", **plain(snapshot))
                await trio.sleep(_TICK)


def _print(prompt: str, result: Result) -> None:
    with contextlib.suppress(OSError):  # A reader that has left, as `head` does, stops no work.
        out(f"> {prompt}\n{answer_of(result) if result.status == 'completed' else why(result)}\n")

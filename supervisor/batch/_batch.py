"""A batch: every row of an input through one agent, into one file of results.

The journal is the source of truth. Opening a batch brings the output in line with it and finds the
rows that are left, and running them is an ordinary `map`. So a resumption is the same as a first run.
"""

import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

import attrs
import trio

from ...agents import Agent, ConfigError
from ...agents._agent import fingerprint_of, is_batched
from ...agents._base import Hook, call_hook, check_number, open_plain_nursery
from .. import Budget, Job, Result, Sessions, Supervisor, events, open_sessions, open_supervisor
from .._errors import NoJournal
from .._policy import ReviewHook
from ._input import Input, Row
from ._lost_ids import check_earlier_ids, would_repeat
from ._money import Estimate, Sample, Spending, estimate_input
from ._output import Output, check_path, open_output
from ._picking import pick
from ._progress import FIRST_ROWS, REMEDIES, Progress, fields_of, has_ended
from ._standing import REDO_WORDS
from ._survey import Repeats, Stale, Survey

GRACE = 8
"""Seconds that running rows get when a batch must stop. Docker kills 10 seconds after SIGTERM."""


class Runner(Protocol):
    """What runs the rows: a supervisor, or a cluster."""

    def map(
        self, agent: Agent, jobs: Iterable[Job]
    ) -> AbstractAsyncContextManager[AsyncIterable[Result]]: ...


@attrs.frozen
class Stop:
    """Why a batch stopped itself."""

    remedy: str
    error: Exception | None


class Batch:
    """Made by `open_batch`. `len` is the number of rows that `run` will run."""

    def __init__(self, survey: Survey, output: str, journal: str) -> None:
        self.rows = survey.rows
        self.output = output
        self.journal = journal
        self.stopped: Stop | None = None
        self._survey = survey
        self._file: Output | None = None
        self._supervisor: Supervisor | None = None
        self._nursery: trio.Nursery | None = None
        self._on_row: Callable[[Row, Result], object] | None = None
        self._parked = set[int]()

    def __len__(self) -> int:
        return len(self._survey.tasks)

    @property
    def progress(self) -> Progress:
        return self._survey.progress

    @property
    def spending(self) -> Spending:
        """What the rows had spent before this run. A supervisor's statistics have the rest."""
        return self._survey.spending

    @property
    def budget(self) -> Budget:
        """What remains of the budget, for the supervisor that runs the rows."""
        return self._survey.spending.remainder()

    @property
    def stale(self) -> Stale:
        return self._survey.stale

    @property
    def notes(self) -> list[str]:
        """Sentences for the user, complete once the block has ended."""
        return self._survey.notes + (self._file.notes if self._file else [])

    @property
    def problem(self) -> str | None:
        """Why the output is behind the journal, while it is."""
        return self._file.problem if self._file else None

    def left(self) -> Iterator[Row]:
        """The rows that `run` will run."""
        return (self.rows[task.index] for task in self._survey.tasks)

    def estimate(self) -> Estimate | None:
        """From a sample that has run, all the matching rows' spending. Else the input of the rows left."""
        survey = self._survey
        if survey.sample and (estimate := survey.sample.estimate(self.rows.matches.count(1))):
            return estimate
        return estimate_input(survey.agent, self.left(), survey.spending) if len(self) else None

    async def run(self, runner: Runner, *, on_row: Callable[[Row, Result], object] | None = None) -> None:
        """Run the rows that are left. `runner` must keep its sessions in this batch's journal.

        It ends early, with `stopped` set, for a cause that would strike every row.
        """
        if self._file is None:
            return
        self._on_row = on_row
        self._supervisor = runner if isinstance(runner, Supervisor) else None
        async with open_plain_nursery() as nursery:
            self._nursery = nursery
            nursery.start_soon(self._keep_file_fresh, self._file)
            async with runner.map(self._survey.agent, self._survey.jobs()) as results:
                async for result in results:
                    if result.index not in self._parked:
                        self._take(result)
            nursery.cancel_scope.cancel()
        self._nursery = None

    def on_event(self, event: events.Event) -> None:
        """For the supervisor's `on_event`, so that a row which waits, and then goes on, gets its new line."""
        if isinstance(event, events.RunEnded) and (index := event.result.index) is not None:
            is_parked = event.result.status == "waiting" and event.result.reason != "batch"
            if is_parked or index in self._parked:
                self._parked.add(index)
                self._take(event.result)

    def stop(self, grace: float | None = None) -> None:
        """Begin no more rows. Running ones have `grace` seconds to end, and are then suspended."""
        if self._nursery and self._supervisor:
            self._nursery.start_soon(self._supervisor.drain, grace)
        elif self._nursery:  # A cluster goes on with the rows that it has taken.
            self._nursery.cancel_scope.cancel()

    async def _keep_file_fresh(self, file: Output) -> None:
        while True:
            await trio.sleep(0.5)
            file.refresh()

    def _take(self, result: Result) -> None:
        assert result.index is not None
        survey = self._survey
        index = survey.tasks[result.index].index
        survey.count(index, result)
        if self._supervisor is None:
            survey.spending.add(result)
        if has_ended(result):
            row = self.rows[index]
            self._write(row, result, fingerprint_of(survey.agent), False)
            if self._on_row:
                self._on_row(row, result)
        if remedy := REMEDIES.get(result.reason or ""):
            self._give_up(remedy, result)
        elif survey.first_rows.all_failed(index, result):
            is_busy = result.reason == "busy"
            cure = (
                "Let the other batch on this journal end"
                if is_busy
                else "Check the model's name and the agent"
            )
            self._give_up(f"the first {FIRST_ROWS} rows all failed in the same way. {cure}", result)

    def _give_up(self, remedy: str, result: Result) -> None:
        if self.stopped is None:
            self.stopped = Stop(f"{remedy}, then resume.", result.error)
            # With no budget left, rows end by themselves, and replies that are paid for get recorded.
            self.stop(None if result.reason == "budget" else GRACE)

    def _write(self, row: Row, result: Result, fingerprint: str | None, is_stale: bool) -> None:
        if self._file is not None:
            provenance = {
                "cost": self.spending.cost_of(result),
                "fingerprint": fingerprint,
                "stale": is_stale,
                "session": result.session_id,
            }
            self._file.write(row, fields_of(result) | provenance)


# Opening is the batch's own business, though it is a function.
# pyright: reportPrivateUsage=false


@contextlib.asynccontextmanager
async def open_batch(
    agent: Agent,
    rows: Input,
    output: str | os.PathLike[str],
    *,
    journal: str | os.PathLike[str] | None = None,
    budget: Budget | None = None,
    sample: int | None = None,
    seed: int = 0,
    limit: int | None = None,
    rerun: bool = False,
    redo: str | Iterable[str] = (),
    confirm: Hook[Repeats, bool] | None = None,
    review: ReviewHook | Sequence[ReviewHook] = (),
    dry_run: bool = False,
    compare_agent: bool = True,
) -> AsyncGenerator[Batch]:
    """A batch that is ready to `run`. Leaving the block brings the output up to date.

    The options are the flags of `creche batch`. A redo that could repeat side effects is refused
    unless `confirm` returns true. A redo's input is recorded here, so give the supervisor's `review`.
    Without `compare_agent`, only a changed input makes a row stale.
    Raises `ConfigError` on entry if nothing may run, and on exit if the output could not be written.
    """
    for name, count in (("sample", sample), ("limit", limit)):
        if count is not None:
            check_number(name, count, whole=True)
    picked = pick(rows, sample=sample, seed=seed, limit=limit)
    survey = Survey(
        rows=rows,
        picked=picked,
        agent=agent,
        fingerprint=fingerprint_of(agent) if compare_agent else None,
        progress=Progress(len(rows), picked.count(1)),
        spending=Spending(budget or Budget(), is_batched=is_batched(agent.model)),
        sample=None if sample is None else Sample(),
        rerun=rerun,
        redo=_checked_redo(redo, rows),
    )
    batch = Batch(survey, os.fspath(output), os.fspath(journal or f"{os.fspath(output)}.journal"))
    journal_file = None if "://" in batch.journal else Path(batch.journal).expanduser()
    check_path(Path(output), rows, journal_file)
    with contextlib.ExitStack() as stack:
        if not dry_run:
            batch._file = stack.enter_context(open_output(output, rows, journal=journal_file))
        async with _open_if_there(batch.journal, read_only=dry_run) as sessions:
            await _look(batch, sessions)
            refusal = survey.refusal() or await _refusal_to_repeat(survey, confirm, dry_run)
        if refusal:
            stack.close()  # The stale rows are marked all the same.
            raise refusal
        if survey.has_new_input and not dry_run:
            async with open_supervisor(journal=batch.journal, review=review) as supervisor:
                await survey.prepare(supervisor.sessions)
        yield batch


def _checked_redo(redo: str | Iterable[str], rows: Input) -> set[str]:
    asked = {redo} if isinstance(redo, str) else set(redo)
    for word in sorted(asked - set(REDO_WORDS)):
        if rows.index_of(word) is None:
            raise ConfigError(
                f"--redo takes stale, failed, all or a row's id, and {rows.name} has no row {word!r}"
            )
    return asked


@contextlib.asynccontextmanager
async def _open_if_there(journal: str, *, read_only: bool) -> AsyncGenerator[Sessions | None]:
    async with contextlib.AsyncExitStack() as stack:
        try:
            sessions = await stack.enter_async_context(
                open_sessions(journal, create=False, read_only=read_only)
            )
        except NoJournal:
            sessions = None
        yield sessions


async def _look(batch: Batch, sessions: Sessions | None) -> None:
    survey, output = batch._survey, Path(batch.output)
    if sessions is None and output.is_file() and output.stat().st_size:
        raise would_repeat(batch.output, f"there is no journal at {batch.journal}")
    with_results = 0
    if sessions and batch._file:
        earlier = batch._file.earlier_ids()
        with_results, survey.departed = await check_earlier_ids(sessions, batch.rows, earlier, batch.output)
    await survey.look(sessions, batch._write)
    survey.notes += survey.departed.check(batch.output, batch.rows)
    if with_results and not survey.known:
        raise would_repeat(batch.output, f"the journal {batch.journal} knows none of them")


async def _refusal_to_repeat(
    survey: Survey, confirm: Hook[Repeats, bool] | None, dry_run: bool
) -> ConfigError | None:
    repeats = survey.repeats
    if not repeats.rows:
        return None
    if dry_run:
        survey.notes.append(str(repeats))
        return None
    if confirm is not None and await call_hook(confirm, repeats):
        return None
    return ConfigError(f"{repeats} Nothing was redone. To redo them all the same, add --yes")

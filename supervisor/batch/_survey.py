"""Before a batch runs: what the journal already holds of each row, and so which rows are left to run.

Looking changes nothing in the journal. Only `prepare` does, once every row has been looked at.
"""

import array
import collections
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator

import attrs

from ...agents import Agent, ConfigError
from ...agents._base import open_plain_nursery
from .. import Job, Result, SessionBusy, Sessions
from ._attempts import attempts_of, session_id, side_effects_of
from ._input import Input, Row
from ._lost_ids import Departed
from ._money import Sample, Spending
from ._progress import FirstRows, Progress, has_ended, is_final
from ._standing import MENDED, Move, Standing, last_ended, standings_of

Write = Callable[[Row, Result, str | None, bool], None]
"""Takes a row, its result, the fingerprint of the agent that gave that, and whether it is stale."""

_PAGE = 400
_PAGE_WITH_FILES = 8  # A page's attachments are all in memory at once.


@attrs.define
class Stale:
    """How many of the rows that keep their results were answered under other conditions."""

    other_agent: int = 0
    other_input: int = 0
    """A row with both counts here."""


@attrs.define
class Repeats:
    """The side effects that the rows to be redone have had already."""

    rows: int = 0
    calls: collections.Counter[str] = attrs.Factory(collections.Counter[str])
    """By tool."""

    def __str__(self) -> str:
        calls = ", ".join(f"{tool} ({count:,})" for tool, count in self.calls.most_common())
        return f"A redo may repeat side effects: {self.rows:,} of its rows have already called {calls}."


@attrs.frozen
class Task:
    """A row that is left to run."""

    index: int
    attempt: int
    move: Move
    has_begun: bool


class Tasks:
    """A list of them, in a few bytes each."""

    def __init__(self) -> None:
        self._indexes = array.array("I")
        self._attempts = array.array("I")
        self._moves = bytearray()
        self._have_begun = bytearray()

    def append(self, task: Task) -> None:
        self._indexes.append(task.index)
        self._attempts.append(task.attempt)
        self._moves.append(task.move.value)
        self._have_begun.append(task.has_begun)

    def __len__(self) -> int:
        return len(self._indexes)

    def __getitem__(self, at: int) -> Task:
        return Task(self._indexes[at], self._attempts[at], Move(self._moves[at]), bool(self._have_begun[at]))

    def __iter__(self) -> Iterator[Task]:
        return (self[at] for at in range(len(self)))


@attrs.define(kw_only=True)
class Survey:
    rows: Input
    picked: bytearray
    agent: Agent
    fingerprint: str | None
    progress: Progress
    spending: Spending
    sample: Sample | None
    rerun: bool
    redo: Collection[str]

    tasks: Tasks = attrs.Factory(Tasks)
    first_rows: FirstRows = attrs.Factory(FirstRows)
    departed: Departed = attrs.Factory(Departed)
    stale: Stale = attrs.Factory(Stale)
    repeats: Repeats = attrs.Factory(Repeats)
    notes: list[str] = attrs.Factory(list[str])
    known: int = 0
    """Rows that the journal has heard of."""
    _refused: int = 0
    _first_refused: Row | None = None

    async def look(self, sessions: Sessions | None, write: Write) -> None:
        """Give `write` every result so far, and list the rows that are left to run."""
        if sessions and "all" in self.redo and await self._has_open_redo(sessions):
            self.redo = {*self.redo, "stale"} - {"all"}
            self.notes.append("An earlier redo was not finished, so it goes on. No other row is redone.")
        rows = iter(self.rows)
        while page := list(itertools.islice(rows, self._page_size)):
            standings = await standings_of(sessions, page, self.agent, self.fingerprint)
            for row, standing in zip(page, standings, strict=True):
                if sessions and standing:
                    await self._take_in(sessions, row, standing, write)
                    continue
                self.departed.notice(row)
                if self.picked[row.index]:
                    self._queue(Task(row.index, 1, Move.GO_ON, has_begun=False))

    def refusal(self) -> ConfigError | None:
        """Why nothing may run, if a prompt has changed and nobody has said what to do about that."""
        row = self._first_refused
        if row is None:
            return None
        stale = "1 row is" if self._refused == 1 else f"{self._refused:,} rows are"
        return ConfigError(
            f"{stale} stale: the prompt has changed since the last run, first on {self.rows.reading.unit} "
            f"{row.line} (id {row.id!r}). Add --rerun to give the new prompt to rows that fell short, while "
            "completed rows keep their results, or --redo stale to run them all afresh. "
            "If this is a new job, choose another -o"
        )

    @property
    def has_new_input(self) -> bool:
        return any(task.move is not Move.GO_ON for task in self.tasks)

    async def prepare(self, sessions: Sessions) -> None:
        """Record the new attempts and the new prompts, so that a run which is cut short resumes with them."""
        changes = (task for task in self.tasks if task.move is not Move.GO_ON)
        while page := list(itertools.islice(changes, self._page_size)):
            async with open_plain_nursery() as nursery:  # So that a page's writes share a commit.
                for task in page:
                    nursery.start_soon(self._redo if task.move is Move.REDO else self._mend, sessions, task)

    def jobs(self) -> Iterator[Job]:
        for task in self.tasks:
            row = self.rows[task.index]
            input = None if task.has_begun else row.messages()
            yield Job(input, id=session_id(row.id, task.attempt), metadata=row.metadata, rerun=self.rerun)

    def count(self, index: int, result: Result) -> None:
        self.progress.count(index, result)
        if self.sample and is_final(result):
            self.sample.add(index, result, self.spending.cost_of(result))

    @property
    def _page_size(self) -> int:
        return _PAGE_WITH_FILES if self.rows.columns.has_files else _PAGE

    async def _has_open_redo(self, sessions: Sessions) -> bool:
        ids = (id for index, id in enumerate(self.rows.ids()) if self.picked[index])
        while page := list(itertools.islice(ids, _PAGE)):
            redos = [attempts[-1].id for attempts in await attempts_of(sessions, page) if attempts[1:]]
            if any(result and not is_final(result) for result in await sessions.results(redos)):
                return True
        return False

    async def _take_in(self, sessions: Sessions, row: Row, standing: Standing, write: Write) -> None:
        self.known += 1
        for info in standing.attempts:
            await self.spending.add_earlier(sessions, info)
        if has_ended(standing.result):
            write(row, standing.result, standing.info.fingerprint, standing.is_stale)
        elif earlier := await last_ended(sessions, standing.attempts[:-1], self.agent):
            write(row, earlier[1], earlier[0].fingerprint, True)
        is_picked = self.picked[row.index]
        move = standing.move(row.id, self.redo, rerun=self.rerun) if is_picked else Move.KEEP
        attempt = len(standing.attempts)
        match move:
            case Move.KEEP:
                self._keep(row, standing)
            case Move.REFUSE:
                self._refused += 1
                self._first_refused = self._first_refused or row
            case Move.REDO:
                await self._add_repeats(sessions, standing)
                self._queue(Task(row.index, attempt + 1, move, has_begun=False))
            case Move.GO_ON | Move.MEND:
                has_failed = standing.result.status == "failed" and is_final(standing.result)
                self._queue(Task(row.index, attempt, move, standing.has_begun), has_failed=has_failed)

    def _keep(self, row: Row, standing: Standing) -> None:
        if self.picked[row.index]:
            self.count(row.index, standing.result)
        if standing.has_other_input:
            self.stale.other_input += 1
        elif standing.is_stale:
            self.stale.other_agent += 1

    def _queue(self, task: Task, *, has_failed: bool = False) -> None:
        self.tasks.append(task)
        if not has_failed:  # Or ten bad rows at the top would stop every resumption.
            self.first_rows.watch(task.index)

    async def _add_repeats(self, sessions: Sessions, standing: Standing) -> None:
        tools: list[str] = []
        for info in standing.attempts:
            tools += [name async for name in side_effects_of(sessions, info.id, self.agent)]
        self.repeats.rows += bool(tools)
        self.repeats.calls.update(tools)

    async def _redo(self, sessions: Sessions, task: Task) -> None:
        row = self.rows[task.index]
        replaced = session_id(row.id, task.attempt - 1)
        await sessions.cancel(replaced)  # Or its approvals could still be granted.
        id = session_id(row.id, task.attempt)
        await sessions.submit(self.agent.name, row.messages(), id=id, metadata=row.metadata)

    async def _mend(self, sessions: Sessions, task: Task) -> None:
        """Mail the new prompt, so that the model sees what its tools did. With no reply yet, start anew."""
        row = self.rows[task.index]
        id = session_id(row.id, task.attempt)
        if task.has_begun:
            last = row.messages()[-1]
            await sessions.send(id, last.content + MENDED, attachments=last.attachments)
        else:
            with contextlib.suppress(SessionBusy):  # The row's result will say so.
                await sessions.forget(id)

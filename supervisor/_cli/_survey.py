"""Before a batch runs: what the journal already holds of each row, and so which rows are left to run."""

import array
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import attrs

from ...agents import Agent, ConfigError, Message
from ...agents._agent import output_of
from ...agents._base import open_plain_nursery
from .. import Job, Result, SessionBusy
from .._journal import Journal
from .._record import Record, result_of
from .._record.entries import Mailed
from ..batch import Input, Row
from ._progress import FirstRows, Progress, Spending, has_ended, is_final
from ._terminal import plural

Write = Callable[[Row, Result], None]

_PAGE = 400
_MENDED = "\n\n(This replaces the task above. What was already done stays done: do not repeat it.)"


@attrs.define
class Survey:
    rows: Input
    agent: Agent
    progress: Progress
    """It covers the rows within `--limit`."""
    spending: Spending
    rerun: bool
    to_run: "array.array[int]" = attrs.Factory(lambda: array.array("I"))
    first_rows: FirstRows = attrs.Factory(FirstRows)
    kept: int = 0
    """Completed rows whose prompt has changed."""
    known: int = 0
    """Rows that the journal has heard of."""
    _changed: int = 0
    _example: Row | None = None
    _has_begun: bytearray = attrs.Factory(bytearray)

    async def read(self, journal: Journal | None, write: Write | None) -> None:
        """Give `write` every result so far, and prepare the rows to rerun. Without it, change nothing."""
        rows = iter(self.rows)
        while page := list(itertools.islice(rows, _PAGE)):
            records = await journal.read_many([row.id for row in page]) if journal else [None] * len(page)
            async with open_plain_nursery() as nursery:  # So that a page's posts share a commit.
                for row, record in zip(page, records, strict=True):
                    if self._place(row, record, write) and journal and record and write:
                        nursery.start_soon(_mend, journal, row, record)
            if journal:
                await self._add_spending(journal, records)
        if self._example:
            raise ConfigError(
                f"the prompt of {plural(self._changed, 'row')} has changed since the last run, first on line "
                f"{self._example.line} (id {self._example.id!r}). Add --rerun to give the new prompt to rows "
                "that fell short; completed rows keep their results. If this is a new job, choose another -o"
            )

    def jobs(self) -> Iterator[Job]:
        for index, has_begun in zip(self.to_run, self._has_begun, strict=True):
            row = self.rows[index]
            yield Job(
                None if has_begun else row.messages(), id=row.id, metadata=row.metadata, rerun=self.rerun
            )

    def _place(self, row: Row, record: Record | None, write: Write | None) -> bool:
        """Count a row as settled or as left to run, and say whether it needs its new prompt."""
        is_wanted = row.index < self.progress.total
        if record is None or not record.inputs:
            if is_wanted:
                self._queue(row, has_begun=False, has_failed=False)
            return False
        self.known += 1
        has_changed = _prompt_of(record) != row.prompt
        if has_changed and is_wanted and not self.rerun:
            self._changed, self._example = self._changed + 1, self._example or row
            return False
        result = result_of(record, output=output_of(self.agent))
        if write and has_ended(result):
            write(row, result)
        if not is_wanted:
            return False
        has_stopped = result.status in ("limited", "cancelled") and is_final(result)
        if result.status == "completed" or (has_stopped and not self.rerun):
            self.progress.count(row.index, result)
            self.kept += has_changed
            return False
        has_failed = is_final(result) and result.status == "failed"
        self._queue(row, has_begun=bool(record.spent), has_failed=has_failed)
        return has_changed

    def _queue(self, row: Row, *, has_begun: bool, has_failed: bool) -> None:
        self.to_run.append(row.index)
        self._has_begun.append(has_begun)
        if not has_failed:  # Or ten bad rows at the top would stop every resumption.
            self.first_rows.watch(row.index)

    async def _add_spending(self, journal: Journal, records: Sequence[Record | None]) -> None:
        children = list[str]()
        for record in filter(None, records):
            self.spending.add(record.spent)
            children += record.children
        if children:
            await self._add_spending(journal, await journal.read_many(children))


async def _mend(journal: Journal, row: Row, record: Record) -> None:
    """Mail the new prompt, so that the model sees what its tools did. With no reply yet, start anew."""
    if record.spent:
        await journal.post(row.id, Mailed(Message("user", row.prompt + _MENDED)))
    else:
        with contextlib.suppress(SessionBusy):  # The row's result will say so.
            await journal.forget(row.id)


def _prompt_of(record: Record) -> str:
    """The prompt that the session was given last."""
    for message in reversed([*record.conversation, *record.mail]):
        if message.role == "user" and message.content.endswith(_MENDED):
            return message.content.removesuffix(_MENDED)
    return record.inputs[0][-1].content

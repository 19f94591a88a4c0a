"""A batch's last words: what came of it, its exit status, and what to run next."""

import sys
from collections.abc import Iterator, Mapping

from ._journals import journal_flag
from ._process import COMPLETED, FELL_SHORT, INTERRUPTED, WAITING
from ._progress import STATES, Progress, Snapshot
from ._terminal import command, plural
from ._view import duration, spent


def exit_status(counts: Mapping[str, int], *, interrupted: bool) -> int:
    outstanding = {state for state, count in counts.items() if count} - {"completed"}
    if interrupted and "unfinished" in outstanding:
        return INTERRUPTED
    return COMPLETED if not outstanding else WAITING if outstanding == {"waiting"} else FELL_SHORT


def summary(snapshot: Snapshot, progress: Progress, output: str) -> Iterator[str]:
    counts = [f"{count:,} {state}" for state in (*STATES[1:], STATES[0]) if (count := snapshot.counts[state])]
    yield f"{plural(progress.total, 'row')}: {', '.join(counts)}"
    for count, problem in progress.commonest():
        yield f"  {count:,} {problem.text} [{'such as ' * (count > 1)}{problem.id}]"
    yield f"Spent in all: {spent(snapshot)}. This run took {duration(snapshot.elapsed or 0)}."
    if snapshot.counts["unfinished"] < progress.total:
        yield f"Results: {output}"


def next_steps(
    progress: Progress, journal: str, *, must_resume: bool, rows_beyond_limit: int
) -> Iterator[str]:
    counts, words, where = progress.counts, sys.argv[1:], journal_flag(journal)
    steps: list[tuple[str, list[str]]] = []
    if counts["waiting"]:
        steps.append(("See what waits for approval", ["ls", "--status", "waiting", *where]))
        steps.append(("Answer each (or use deny)", ["approve", "ID", *where]))
    if commonest := progress.commonest():
        steps.append(("See why a row fell short", ["show", commonest[0][1].id, *where]))
    if must_resume:
        steps.append(("Resume", words))
    elif counts["limited"] or counts["cancelled"]:
        steps.append(("Go on with the rows that fell short", words + ["--rerun"] * ("--rerun" not in words)))
    elif counts["failed"] or counts["waiting"]:
        steps.append(("Try the failed rows again" if counts["failed"] else "Then go on", words))
    if rows_beyond_limit and not must_resume:
        steps.append((f"Run the other {plural(rows_beyond_limit, 'row')}", _without_limit(words)))
    if steps:
        yield ""
    for purpose, step in steps:
        yield f"{purpose}:\n  {command(step)}"


def _without_limit(words: list[str]) -> list[str]:
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if "--limit" not in (before, word.partition("=")[0])]

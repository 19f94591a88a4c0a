"""`creche score` and `creche diff`: grading results, and showing the grades."""

import collections
import sys
from collections.abc import Iterator
from typing import Any

import attrs

from ...agents._base import Object, plain
from ..batch import Diff, Gain, Score, as_judge, diff, gain, judged, open_questions, score
from ._batch import BatchOptions, run_batch
from ._process import COMPLETED, FELL_SHORT, INTERRUPTED
from ._setup import load_setup
from ._terminal import as_json, is_terminal, one_line, out, plural, say
from ._view import money

_SCREENFUL = 20
_WIDEST_TABLE = 12  # Labels. With more, the commonest mistakes are listed instead.


@attrs.frozen(kw_only=True)
class Grading:
    """How to grade: the flags that both commands have."""

    expect: str | None
    field: str | None
    match: str
    tolerance: float
    judge: str | None
    prompt: str | None
    jobs: int
    log_json: bool
    agent_flags: dict[str, Any]


async def show_score(results: str, grading: Grading, journal: str | None, in_json: bool) -> int:
    """Returns the exit status."""
    status, scored = await _grade(results, grading, journal)
    if scored is not None and in_json:
        wrong = [{"id": id} | plain(mark) for id, mark in scored.marks.items() if not mark.is_right]
        out(as_json(_fields(scored) | {"confusion": scored.confusion, "wrong": wrong}))
    elif scored is not None:
        out("\n".join(_score_lines(scored)))
    return status


async def show_diff(before: str, after: str, grading: Grading, limit: int | None, in_json: bool) -> int:
    """Returns the exit status."""
    changes = diff(before, after, field=grading.field)
    status = COMPLETED
    scores: list[Score] = []
    for results in (before, after) if grading.expect or grading.judge else ():
        its_status, scored = await _grade(results, grading, None)
        if scored is None:
            return its_status
        status = max(status, its_status)
        scores.append(scored)
    change = gain(*scores) if scores else None
    if in_json:
        out(as_json(plain(changes) | {"score": None if change is None else _gain_fields(change)}))
    else:
        most = limit or (_SCREENFUL if is_terminal(sys.stdout) else len(changes.changes))
        out("\n".join(_diff_lines(changes, change, most, (before, after))))
    return status


async def _grade(results: str, grading: Grading, journal: str | None) -> tuple[int, Score | None]:
    """The exit status, and the score unless the judge was interrupted."""
    if grading.judge is None:
        assert grading.expect is not None
        options: Object = {"field": grading.field, "match": grading.match, "tolerance": grading.tolerance}
        return COMPLETED, score(results, expect=grading.expect, **options)
    setup = load_setup(grading.judge, **grading.agent_flags)
    setup = attrs.evolve(setup, agent=as_judge(setup.agent))
    setup.check_models()
    verdicts = f"{results}.judged.jsonl"
    batch = BatchOptions(
        output=verdicts,
        journal=f"{results}.judged.journal",
        jobs=grading.jobs,
        log_json=grading.log_json,
        redo=["stale"],
    )
    questions = open_questions(
        results,
        journal=journal or f"{results}.journal",
        prompt=grading.prompt,
        expect=grading.expect,
        field=grading.field,
    )
    async with questions as rows:
        status = await run_batch(setup, rows, batch)
    if status == INTERRUPTED:
        return status, None
    say()
    return min(status, FELL_SHORT), judged(results, verdicts)


def _fields(scored: Score) -> Object:
    names = ("accuracy", "interval", "right", "total", "not_completed", "not_scored", "stale", "cost")
    return {name: getattr(scored, name) for name in names}


def _gain_fields(change: Gain) -> Object:
    return {
        "before": _fields(change.before),
        "after": _fields(change.after),
        "fixed": sorted(change.fixed),
        "broken": sorted(change.broken),
        "chance": change.chance,
    }


def _score_lines(scored: Score) -> Iterator[str]:
    low, high = scored.interval
    interval = f"95% interval: {low:.1%} to {high:.1%}"
    yield f"Accuracy: {scored.accuracy:.1%}, {scored.right:,} of {scored.total:,} ({interval})"
    if scored.not_completed:
        yield f"Counted as wrong: {plural(scored.not_completed, 'row')} that did not complete."
    if scored.not_scored:
        yield f"Not scored: {plural(scored.not_scored, 'row')} with no expected value or no verdict."
    if scored.stale:
        yield f"Stale: {plural(scored.stale, 'row')}, from an earlier agent or prompt."
    if scored.cost is not None:
        yield f"Cost: {money(scored.cost)}"
    if scored.confusion:
        yield ""
        is_narrow = len(scored.confusion) <= _WIDEST_TABLE
        yield from _confusion_table(scored.confusion) if is_narrow else _mistakes(scored.confusion)
    wrong = [(id, mark) for id, mark in scored.marks.items() if not mark.is_right]
    if wrong:
        yield (
            "\nWrong:"
            if len(wrong) <= 5
            else f"\nThe first 5 of {len(wrong):,} wrong rows (--json has them all):"
        )
    for id, mark in wrong[:5]:
        detail = f"expected {one_line(mark.expected, 60)}" if mark.expected else one_line(mark.reason)
        yield f"  {one_line(id)}: {one_line(mark.answer, 80) or '(no answer)'}" + (
            f" [{detail}]" if detail else ""
        )


def _confusion_table(confusion: dict[str, dict[str, int]]) -> Iterator[str]:
    others = sorted({answer for answers in confusion.values() for answer in answers} - confusion.keys())
    columns = [*confusion, *others]
    table = [["expected \\ answered", *(one_line(label, 20) for label in columns)]]
    for expected, answers in confusion.items():
        table.append([one_line(expected, 30), *(f"{answers.get(label, 0):,}" for label in columns)])
    first_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    for first, *cells in table:
        yield "  ".join([first.ljust(first_width), *map(str.rjust, cells, widths)])


def _mistakes(confusion: dict[str, dict[str, int]]) -> Iterator[str]:
    mistakes = collections.Counter[tuple[str, str]]()
    for expected, answers in confusion.items():
        mistakes.update(
            {(expected, answer): count for answer, count in answers.items() if answer != expected}
        )
    yield f"The commonest confusions among {len(confusion)} labels (--json has the whole table):"
    for (expected, answer), count in mistakes.most_common(10):
        yield f"  {count:>5,}  {one_line(expected, 50)} answered as {one_line(answer, 50)}"


def _diff_lines(changes: Diff, change: Gain | None, most: int, names: tuple[str, str]) -> Iterator[str]:
    for row in changes.changes[:most]:
        verdict = ""
        if change and row.id in change.fixed:
            verdict = " (fixed)"
        elif change and row.id in change.broken:
            verdict = " (broken)"
        before, after = _from_where_they_part(row.before, row.after)
        yield f"{one_line(row.id)}{verdict}\n  - {before}\n  + {after}"
    if len(changes.changes) > most:
        yield f"{len(changes.changes) - most:,} more are not shown; raise --limit."
    if changes.changes:
        yield ""
    yield f"{len(changes.changes):,} of {plural(changes.shared, 'row')} differ."
    for name, count in zip(names, changes.unshared, strict=True):
        if count:
            yield f"Left out: {plural(count, 'row')} only in {name}."
    if change:
        yield (
            f"Accuracy: {change.before.accuracy:.1%} -> {change.after.accuracy:.1%}, "
            f"with {len(change.fixed):,} fixed and {len(change.broken):,} broken"
            + (f" (p = {change.chance:.2g})" if change.fixed or change.broken else "")
        )
    yield f"Tokens: {changes.tokens[0]:,} -> {changes.tokens[1]:,}"
    if changes.cost != (None, None):
        yield "Cost: " + " -> ".join("unknown" if cost is None else money(cost) for cost in changes.cost)


def _from_where_they_part(before: str, after: str) -> tuple[str, str]:
    """Each on one line. Of long answers that begin alike, the beginning is left out."""
    pairs = enumerate(zip(before, after, strict=False))
    alike = next((at for at, (old, new) in pairs if old != new), min(len(before), len(after)))
    if alike < 120:
        return one_line(before), one_line(after)
    return f"…{one_line(before[alike - 40 :])}", f"…{one_line(after[alike - 40 :])}"

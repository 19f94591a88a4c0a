"""How good a run's answers are: against a column of expected ones, or by a judge's verdicts."""

import collections
import math
import os
from collections.abc import Iterable, Iterator

import attrs

from ...agents import ConfigError
from ...agents._base import check_number, dumps, suggest
from .._rows import BadRow, column_name, value_at
from ._input import shown
from ._matching import MATCHES, label, matches
from ._output import Outcome, open_outcomes

NO_ANSWER = "(no answer)"
OTHER = "(other)"

_MAX_LABELS = 100
_Z_95 = 1.96


@attrs.frozen(kw_only=True)
class Mark:
    """One row's grade."""

    is_right: bool
    answer: str
    expected: str = ""
    reason: str = ""
    """A judge's."""


@attrs.frozen(kw_only=True)
class Score:
    """A row that did not complete is wrong. One with no expected value, or no verdict, is not scored."""

    marks: dict[str, Mark] = attrs.field(repr=False, hash=False)
    """By row id, in the order of the file."""
    not_completed: int
    not_scored: int
    stale: int
    cost: float | None
    """Of all the rows in the file. `None` unless each has one."""
    confusion: dict[str, dict[str, int]] | None = attrs.field(default=None, hash=False)
    """For each expected label, how often each label was answered. `None` unless the answers are labels."""

    @property
    def total(self) -> int:
        return len(self.marks)

    @property
    def right(self) -> int:
        return sum(mark.is_right for mark in self.marks.values())

    @property
    def accuracy(self) -> float:
        return self.right / self.total

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, for rows like these."""
        size, share = self.total, self.accuracy
        centre = share + _Z_95**2 / (2 * size)
        spread = _Z_95 * math.sqrt(share * (1 - share) / size + _Z_95**2 / (4 * size**2))
        scale = 1 + _Z_95**2 / size
        return max(0, (centre - spread) / scale), min(1, (centre + spread) / scale)


def score(
    results: str | os.PathLike[str],
    *,
    expect: str,
    field: str | None = None,
    match: str = "exact",
    tolerance: float = 0,
) -> Score:
    """Compare each answer in a file of results with the row's column `expect`. Raises `ConfigError`.

    `field` names a part of a structured answer. `match` is `exact`, `number` or `contains`.
    """
    if match not in MATCHES:
        raise ConfigError(f"--match {match!r} is unknown; {suggest(match, MATCHES)}")
    check_number("tolerance", tolerance, zero=True)
    if tolerance and match != "number":
        raise ConfigError("--tolerance goes with --match number")
    chosen = _answer_field(results, field, expect)
    missing: list[str] = []

    def mark(outcome: Outcome) -> Mark | None:
        try:
            expected = expected_of(outcome, expect)
        except BadRow as problem:
            missing[:] = [str(problem)]
            return None
        if not column_name(expected):
            return None
        answer = answer_of(outcome, chosen)
        try:
            is_right = outcome.status == "completed" and matches(answer, expected, match, tolerance)
        except ConfigError as error:
            raise ConfigError(f"{results}, row {outcome.id!r}: {error}") from None
        return Mark(is_right=is_right, answer=answer, expected=expected)

    with open_outcomes(results) as outcomes:
        scored = tally((outcome, mark(outcome)) for outcome in outcomes)
    if not scored.marks:
        raise ConfigError(
            f"{results} cannot be scored: {missing[0] if missing else f'no row has a {expect!r}'}"
        )
    return attrs.evolve(scored, confusion=_confusion(scored.marks.values())) if match == "exact" else scored


def tally(graded: Iterable[tuple[Outcome, Mark | None]]) -> Score:
    marks: dict[str, Mark] = {}
    counts = collections.Counter[str]()
    costs = Costs()
    for outcome, mark in graded:
        costs.add(outcome)
        if mark is None:
            counts["not scored"] += 1
            continue
        marks[outcome.id] = mark
        counts["not completed"] += outcome.status != "completed"
        counts["stale"] += outcome.is_stale
    return Score(
        marks=marks,
        not_completed=counts["not completed"],
        not_scored=counts["not scored"],
        stale=counts["stale"],
        cost=costs.total,
    )


class Costs:
    def __init__(self) -> None:
        self.tokens = 0
        self.total: float | None = 0.0
        """`None` once a row has spent tokens that have no price."""

    def add(self, outcome: Outcome) -> None:
        self.tokens += outcome.tokens
        if outcome.cost is None and (outcome.tokens or outcome.status == "completed"):
            self.total = None
        elif self.total is not None:
            self.total += outcome.cost or 0


def expected_of(outcome: Outcome, column: str) -> str:
    """Raises `BadRow` if the row lacks the column."""
    return shown(value_at(outcome.cells, column_name(column).removeprefix("metadata."))).strip()


def answer_of(outcome: Outcome, field: str | None) -> str:
    """One field of the answer, or with `None` all of it."""
    if field is not None:
        return outcome.answer.get(field, "")
    if outcome.answer.keys() <= {""}:
        return outcome.answer.get("", "")
    return dumps(dict(sorted(outcome.answer.items()))).decode()


def fields_in(results: str | os.PathLike[str]) -> Iterator[str]:
    with open_outcomes(results) as outcomes:
        yield from dict.fromkeys(name for outcome in outcomes for name in outcome.answer)


def find_field(results: str | os.PathLike[str], field: str) -> str:
    """The answers' own spelling of a field. Raises `ConfigError` if none has it."""
    fields = {column_name(name): name for name in fields_in(results)}
    wanted = column_name(field)
    for name in (wanted, wanted.removeprefix("output").removeprefix(".")):
        if name in fields:
            return fields[name]
    raise ConfigError(
        f"no answer in {results} has the field {field!r}; {suggest(field, filter(None, fields))}"
    )


def _answer_field(results: str | os.PathLike[str], field: str | None, expect: str) -> str:
    """The field that was named, or the only one, or the one that is named like the expected column."""
    if field is not None:
        return find_field(results, field)
    fields = list(fields_in(results))
    likely = (
        fields if len(fields) < 2 else [name for name in fields if column_name(name) == column_name(expect)]
    )
    if fields and not likely:
        raise ConfigError(f"the answers have several fields; name one with --field: {', '.join(fields[:30])}")
    return likely[0] if likely else ""


def _confusion(marks: Iterable[Mark]) -> dict[str, dict[str, int]] | None:
    pairs = [(label(mark.expected), label(mark.answer)) for mark in marks]
    labels = {expected for expected, _ in pairs}
    if len(labels) > _MAX_LABELS or len(labels) == len(pairs) > 10:
        return None
    table = {expected: collections.Counter[str]() for expected in sorted(labels)}
    for expected, answer in pairs:
        if answer not in labels:
            answer = OTHER if answer else NO_ANSWER
        table[expected][answer] += 1
    return {expected: dict(answers) for expected, answers in table.items()}

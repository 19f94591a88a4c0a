"""What changed between two runs over the same rows."""

import math
import os

import attrs

from ...agents import ConfigError
from ._output import Outcome, open_outcomes
from ._score import Costs, Score, answer_of, find_field


@attrs.frozen(kw_only=True)
class Change:
    """A row that the two runs answer differently. One that did not complete shows its status."""

    id: str
    before: str
    after: str


@attrs.frozen(kw_only=True)
class Diff:
    """The pairs are before and after. They cover only the rows that both runs have."""

    shared: int
    changes: list[Change] = attrs.field(repr=False, hash=False)
    unshared: tuple[int, int]
    tokens: tuple[int, int]
    cost: tuple[float | None, float | None]


@attrs.frozen(kw_only=True)
class Gain:
    """Two scores, over the rows that both have scored."""

    before: Score
    after: Score
    fixed: set[str] = attrs.field(hash=False)
    broken: set[str] = attrs.field(hash=False)

    @property
    def chance(self) -> float:
        """How often two equally good runs would differ this much: McNemar's exact test, on both sides."""
        flips = len(self.fixed) + len(self.broken)
        fewer = min(len(self.fixed), len(self.broken))
        all_ways = math.lgamma(flips + 1) - flips * math.log(2)
        tail = sum(
            math.exp(all_ways - math.lgamma(n + 1) - math.lgamma(flips - n + 1)) for n in range(fewer + 1)
        )
        return min(1.0, 2 * tail)


def diff(before: str | os.PathLike[str], after: str | os.PathLike[str], *, field: str | None = None) -> Diff:
    """Compare two files of results, in any formats, by row id. `field` compares just that part of each.

    Raises `ConfigError` if they share no row.
    """
    fields = [None if field is None else find_field(path, field) for path in (before, after)]
    with open_outcomes(before) as outcomes:
        earlier = {outcome.id: attrs.evolve(outcome, cells={}, prompt="") for outcome in outcomes}
    costs = Costs(), Costs()
    changes: list[Change] = []
    shared = 0
    only_after = 0
    with open_outcomes(after) as outcomes:
        for new in outcomes:
            old = earlier.get(new.id)
            if old is None:
                only_after += 1
                continue
            shared += 1
            costs[0].add(old)
            costs[1].add(new)
            change = Change(id=new.id, before=_said(old, fields[0]), after=_said(new, fields[1]))
            if change.before != change.after:
                changes.append(change)
    if not shared:
        raise ConfigError(f"{before} and {after} share no row; run both on one input, with one --id-column")
    return Diff(
        shared=shared,
        changes=changes,
        unshared=(len(earlier) - shared, only_after),
        tokens=(costs[0].tokens, costs[1].tokens),
        cost=(costs[0].total, costs[1].total),
    )


def gain(before: Score, after: Score) -> Gain:
    """Raises `ConfigError` if no row is scored in both."""
    ids = [id for id in after.marks if id in before.marks]
    if not ids:
        raise ConfigError("no row is scored in both runs")
    return Gain(
        before=attrs.evolve(before, marks={id: before.marks[id] for id in ids}),
        after=attrs.evolve(after, marks={id: after.marks[id] for id in ids}),
        fixed={id for id in ids if after.marks[id].is_right and not before.marks[id].is_right},
        broken={id for id in ids if before.marks[id].is_right and not after.marks[id].is_right},
    )


def _said(outcome: Outcome, field: str | None) -> str:
    return answer_of(outcome, field) if outcome.status == "completed" else f"({outcome.status})"

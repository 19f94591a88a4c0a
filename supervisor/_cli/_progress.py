"""How far a batch has come, and whether it should go on. Pure: it is handed the time."""

import collections
import re
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from ...agents import Usage
from ...agents._base import Object, describe, plain
from .. import Budget, Result, Statistics
from .._policy import for_model
from ._terminal import as_json, one_line

STATES = ("unfinished", "completed", "waiting", "limited", "failed", "cancelled")
"""A row is unfinished until its run has ended, whether or not it has begun."""

REMEDIES = {
    "auth": "the model refused the API key. Set a good one",
    "quota": "the account's quota or credit is spent. Top it up",
    "unreachable": "the model's server cannot be reached. Start it, or check its address and the network",
    "outage": "the model stayed down. Wait until it is back, or add fallbacks to the agent",
    "journal": "the journal cannot be written. Mend that",
    "temporal": "Temporal does not take the rows. Mend that",
    "budget": "the budget is spent. Raise --budget",
}
"""The reasons that are no row's fault, and would strike every row."""

FIRST_ROWS = 10

_MAX_KINDS = 1000
_VARYING = re.compile(r"[\w-]*\d[\w-]{3,}")  # Such as a request's id.


class Problem(NamedTuple):
    id: str
    text: str


@attrs.frozen(kw_only=True)
class Snapshot:
    """What the live view shows. `creche top` reads it as JSON."""

    title: str
    counts: dict[str, int]
    elapsed: float | None = None
    left: float | None = None
    usage: Usage | None = None
    cost: float | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
    statistics: Statistics | None = None
    latest: tuple[Problem, ...] = ()
    notice: str = ""


@attrs.define
class Spending:
    """What the job's sessions spent, by the prices of today."""

    budget: Budget
    usage: Usage = attrs.Factory(Usage)
    cost: float = 0

    def add(self, by_model: Mapping[str, Usage]) -> None:
        for model, usage in by_model.items():
            self.usage += usage
            if price := for_model(self.budget.prices, model):
                self.cost += price.cost(usage)

    def remainder(self) -> Budget:
        tokens, cost = self.budget.tokens, self.budget.cost
        return attrs.evolve(
            self.budget,
            tokens=tokens and max(0, tokens - self.usage.total_tokens),
            cost=cost and max(0, cost - self.cost),
        )


class Progress:
    """The state of every row, in one byte each."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.counts = dict.fromkeys(STATES, 0) | {"unfinished": total}
        self.latest = collections.deque[Problem](maxlen=5)
        self._states = bytearray(total)
        self._kinds, self._examples = collections.Counter[str](), dict[str, Problem]()
        self._marks = collections.deque[tuple[float, int]](maxlen=240)

    def count(self, index: int, result: Result) -> None:
        state = result.status if has_ended(result) else "unfinished"
        self.counts[STATES[self._states[index]]] -= 1
        self.counts[state] += 1
        self._states[index] = STATES.index(state)
        if state in ("limited", "failed", "cancelled"):
            self.latest.append(problem := Problem(result.session_id, why(result)))
            kind = _VARYING.sub("", problem.text)
            if kind in self._kinds or len(self._kinds) < _MAX_KINDS:
                self._kinds[kind] += 1
                self._examples.setdefault(kind, problem)

    def commonest(self) -> list[tuple[int, Problem]]:
        return [(count, self._examples[kind]) for kind, count in self._kinds.most_common(5)]

    def time_left(self, now: float) -> float | None:
        """At the pace of the last few hundred times that this was asked."""
        self._marks.append((now, left := self.counts["unfinished"]))
        then, before = self._marks[0]
        return left * (now - then) / (before - left) if before > left and now - then >= 1 else None


class FirstRows:
    """Notices when the first new rows all fail in one way, as they do for a mistyped model.

    They are the first in the input and not the first to end, because failures are quicker than answers.
    """

    def __init__(self) -> None:
        self._indexes, self._ways = set[int](), list[object]()

    def watch(self, index: int) -> None:
        if len(self._indexes) < FIRST_ROWS:
            self._indexes.add(index)

    def all_failed(self, index: int, result: Result) -> bool:
        if index not in self._indexes or result.status != "failed":
            return False
        self._ways.append((result.reason, getattr(result.error, "status", None)))
        return self._ways.count(self._ways[0]) == FIRST_ROWS


def has_ended(result: Result) -> bool:
    """Whether the journal holds this as the end of the row's run, which earns it a line."""
    return result.reason not in ("suspended", "journal", "temporal")


def is_final(result: Result) -> bool:
    """Whether the result is the row's own, rather than that of a stop which struck it."""
    return result.reason not in REMEDIES and result.reason != "suspended"


def why(result: Result) -> str:
    detail = f": {describe(result.error)}" if result.error else ""
    return one_line(f"{result.status} ({result.reason}){detail}", 300)


def answer_of(result: Result) -> str:
    return result.output if isinstance(result.output, str) else as_json(plain(result.output))


def fields_of(result: Result) -> Object:
    """A result as the output and `--json` give it."""
    return {
        "id": result.session_id,
        "status": result.status,
        "reason": result.reason,
        "output": result.output,
        "error": result.error and describe(result.error),
        "approvals": [
            {"id": each.id, "tool": each.call.name, "arguments": each.call.arguments, "reason": each.reason}
            for each in result.approvals
        ],
        "iterations": result.iterations,
        "tool_calls": result.tool_calls,
        "usage": result.usage,
    }

"""A commit batch: all that has been asked of a journal since the last one, done in one visit to a thread."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import trio

from .._errors import JournalError
from ._store import Commit, Store, Unavailable

Operation = (
    Literal["posts", "writes", "claims", "take_these", "takes"] | Callable[[Sequence[Any]], Sequence[Any]]
)
"""A part of a `Commit`, or a function that answers each of a batch's items with a value or an exception."""


class Batch:
    def __init__(self) -> None:
        self.asked: dict[Operation, list[Any]] = {}
        self.answers: dict[Operation, list[Any]] = {}
        self.outage: Unavailable | None = None
        self.done = trio.Event()

    @property
    def size(self) -> int:
        return sum(map(len, self.asked.values()))

    def ask(self, operation: Operation, items: Sequence[Any]) -> slice:
        """Returns where their answers will be."""
        asked = self.asked.setdefault(operation, [])
        asked += items
        return slice(len(asked) - len(items), len(asked))

    def perform(self, store: Store) -> None:
        """The commit comes first, so that a read sees all that was asked before it."""
        parts = {name: items for name, items in self.asked.items() if isinstance(name, str)}
        is_needed = parts or store.workers.stranded
        if is_needed and not self._commit(store, parts) and self.outage is None and len(parts) > 1:
            for name in Commit._fields:  # So that an entry which cannot be stored stops no running session.
                if name in parts:
                    self._commit(store, {name: parts[name]})
        for operation, items in self.asked.items():
            if callable(operation):
                self._answer([operation], lambda call=operation, items=items: {call: call(items)})

    def _commit(self, store: Store, parts: dict[Any, list[Any]]) -> bool:
        return self._answer(list(parts), lambda: store.commit(Commit(**parts))._asdict())

    def _answer(self, operations: Sequence[Any], work: Callable[[], dict[Any, Any]]) -> bool:
        """Returns whether the work was done."""
        try:
            answers = work()
        except Exception as error:  # Each caller gets an exception of its own to raise.
            kind = JournalError
            if isinstance(error, Unavailable):
                kind, self.outage = Unavailable, error
            self.answers.update((each, [kind(str(error)) for _ in self.asked[each]]) for each in operations)
            return False
        self.answers.update((each, list(answers[each])) for each in operations)
        return True

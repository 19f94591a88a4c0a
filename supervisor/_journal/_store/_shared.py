"""JSON values that processes share, such as what a named budget has spent."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....agents._base import Json, dumps, loads
from ._database import Database, execute_in, insert
from ._rows import key_of

_NONE = "null"


class Update(NamedTuple):
    key: str
    function: Callable[[Json], Json]


def read_shared(db: Database, key: str) -> Json:
    for (text,) in db.execute("SELECT value FROM shared WHERE key = ?", [key_of(key)]):
        return loads(text)
    return None


def update_shared(db: Database, updates: Sequence[Update]) -> list[Json | Exception]:
    """Inside a write transaction. A function that raises changes nothing, and is answered with its error."""
    keys = sorted({key_of(each.key) for each in updates})
    if db.for_update:  # This locks each row, and makes those that there are not.
        insert(db, "shared", [(key, _NONE) for key in keys], "(key) DO UPDATE SET key = excluded.key")
    stored = dict(execute_in(db, "SELECT key, value FROM shared WHERE key IN ({})", keys))
    texts = {key: stored.get(key, _NONE) for key in keys}
    answers: list[Json | Exception] = []
    for each in updates:
        key = key_of(each.key)
        try:
            value = each.function(loads(texts[key]))
            texts[key] = dumps(value).decode()
        except Exception as error:
            answers.append(error)
        else:
            answers.append(value)
    changed = [(key, text) for key, text in texts.items() if text not in (_NONE, stored.get(key))]
    insert(db, "shared", changed, "(key) DO UPDATE SET value = excluded.value")
    execute_in(db, "DELETE FROM shared WHERE key IN ({})", [key for key in stored if texts[key] == _NONE])
    return answers

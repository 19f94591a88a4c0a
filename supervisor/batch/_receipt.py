"""The receipt of a finished batch, which spares the next run from reading every record again.

It is a hidden file beside the output, written once every row has completed and none is stale. It holds a
hash of all that the output was made from. While that matches, the output is what the journal would give.
It is only a shortcut: without it, or after any change, the output is rebuilt from the journal.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

import attrs
import msgspec

from ...agents import Usage
from ...agents._base import dumps
from ._input import Input
from ._money import Spending

_LAYOUT = 1  # Raise it when the same results come to be written in another way.


class _Contents(msgspec.Struct):
    digest: str
    usage: Usage
    cost: float
    has_unpriced: bool


@attrs.frozen
class Receipt:
    output: Path
    journal: Path
    rows: Input
    fingerprint: str | None

    def restore(self, spending: Spending) -> bool:
        """Whether it holds. If so, `spending` is set to what the rows spent."""
        try:
            contents = msgspec.json.decode(self._path.read_bytes(), type=_Contents)
            if contents.digest != self._digest(spending):
                return False
        except (OSError, ValueError):
            return False
        spending.usage = contents.usage
        spending.cost = contents.cost
        spending.has_unpriced = contents.has_unpriced
        return True

    def write(self, spending: Spending) -> None:
        with suppress(OSError):
            contents = _Contents(self._digest(spending), spending.usage, spending.cost, spending.has_unpriced)
            self._path.unlink(missing_ok=True)
            with self._path.open("xb") as file:
                file.write(msgspec.json.encode(contents))

    @property
    def _path(self) -> Path:
        return self.output.with_name(f".{self.output.name[:200]}.creche-receipt")

    def _digest(self, spending: Spending) -> str:
        with self.output.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        layout = [_LAYOUT, self.rows.labels, self.rows.reading.number_formats]
        journal = self.journal.resolve()
        versions = [_version(journal), _version(journal.with_name(f"{journal.name}-wal"))]
        digest.update(self.rows.digest + dumps([layout, self.fingerprint, spending.budget.prices, versions]))
        return digest.hexdigest()


def _version(path: Path) -> list[int]:
    """It changes with every write. The file is not opened: closing it would drop SQLite's locks on it."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns] if status.st_size else []

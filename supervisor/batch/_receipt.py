"""The receipt of a finished batch, which spares the next run from reading every record again.

It is a hidden file beside the output, written once every row has completed and none is stale. It holds
hashes of all that the output was made from. While they match, the output is what the journal would
give. It is only a shortcut: without it, or after any change, the output is rebuilt.
"""

import hashlib
import itertools
from contextlib import suppress
from pathlib import Path

from ...agents._base import dumps
from .. import Sessions
from ._attempts import attempts_of
from ._input import Input
from ._money import Spending

_LAYOUT = 1  # Raise it when the same results come to be written in another way.
_PAGE = 500


class Receipt:
    def __init__(self, output: Path, rows: Input, fingerprint: str | None) -> None:
        self._output = output
        self._path = output.with_name(f".{output.name[:200]}.creche-receipt")
        self._rows = rows
        self._fingerprint = fingerprint

    async def holds(self, sessions: Sessions, spending: Spending) -> bool:
        """Adds what the rows spent to `spending`, which is of no use unless the receipt holds."""
        try:
            of_files, _, of_sessions = self._path.read_bytes().partition(b" ")
            if of_files != self._hash_files(spending):
                return False
        except OSError:
            return False
        return of_sessions == await self._hash_sessions(sessions, spending)

    async def write(self, sessions: Sessions, spending: Spending) -> None:
        of_sessions = await self._hash_sessions(sessions, None)
        with suppress(OSError):
            self._path.unlink(missing_ok=True)
            with self._path.open("xb") as file:
                file.write(self._hash_files(spending) + b" " + of_sessions)

    def _hash_files(self, spending: Spending) -> bytes:
        with self._output.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        rows = self._rows
        settings = [
            _LAYOUT,
            self._fingerprint,
            spending.budget.prices,
            rows.labels,
            rows.reading.number_formats,
        ]
        digest.update(rows.digest + dumps(settings))
        return digest.hexdigest().encode()

    async def _hash_sessions(self, sessions: Sessions, spending: Spending | None) -> bytes:
        digest = hashlib.sha256()
        ids = self._rows.ids()
        while page := list(itertools.islice(ids, _PAGE)):
            infos = [info for attempts in await attempts_of(sessions, page) for info in attempts]
            digest.update(dumps([(info.id, info.status, info.updated) for info in infos]))
            if spending is not None:
                for info in infos:
                    spending.add(info)
        return digest.hexdigest().encode()

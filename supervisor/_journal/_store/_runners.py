"""Whether the runner that has claimed a session is still at work on it."""

import secrets
from collections.abc import Iterable

from ._database import Database, distinct
from ._rows import Row


class Runners:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.me = secrets.token_hex(8)
        self.stranded = set[str]()
        """The sessions that this runner has given up, where the write that says so has failed."""

    def orphans(self, rows: Iterable[Row]) -> set[str]:
        """The ids of those that are claimed, and that nobody is running."""
        claimed = [row for row in rows if row.claimant]
        dead = self._dead_among({row.claimant for row in claimed if row.claimant})
        return {
            row.id
            for row in claimed
            if row.claimant in dead or (row.claimant == self.me and row.id in self.stranded)
        }

    def dead(self) -> list[str]:
        """The runners that have died holding claims."""
        return sorted(self._dead_among(set(distinct(self._db, "claimant", "claimant IS NOT NULL"))))

    def _dead_among(self, runners: set[str]) -> set[str]:
        others = runners - {self.me}
        return others - self._db.living(others) if others else others

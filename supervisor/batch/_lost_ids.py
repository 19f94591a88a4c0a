"""Noticing that rows which have results are about to run again, because their ids or journal changed."""

from collections.abc import Iterable

from ...agents import ConfigError
from .. import Sessions
from ._input import Input


def would_repeat(output: str, cause: str) -> ConfigError:
    return ConfigError(
        f"{output} has results, but {cause}, so every row would run again. "
        f"Name their journal with --journal, or delete {output} to start afresh"
    )


async def check_earlier_ids(sessions: Sessions, rows: Input, earlier: Iterable[str], output: str) -> int:
    """Returns how many of the output's `earlier` ids are also the input's.

    Raises `ConfigError` if one is in the input only as a spreadsheet would save it.
    """
    shared = 0
    for id in earlier:
        if rows.index_of(id) is not None:
            shared += 1
            continue
        for respelled in _as_spreadsheets_save(id):
            if rows.index_of(respelled) is not None and await sessions.get(respelled) is None:
                raise ConfigError(
                    f"{output} has a result for the id {id!r}, which is now {respelled!r} in {rows.name}. "
                    "A spreadsheet drops the leading zeros and last digits of an id that it takes for a "
                    "number, and such rows would be paid for again. Restore the ids, and format their "
                    "column as text. If these are new rows, choose another -o"
                )
    return shared


def _as_spreadsheets_save(id: str) -> list[str]:
    try:
        number = float(id)
    except ValueError:
        return []
    forms = {f"{number:.15g}", f"{number:.5E}", f"{number:.2E}"}
    if id.isdecimal():
        digits = id.lstrip("0")
        forms.add(digits[:15].ljust(len(digits), "0"))
    return sorted(forms - {id})

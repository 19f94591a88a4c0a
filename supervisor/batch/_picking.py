"""Which of the input's rows a run is about: those that match, then a sample, then the first few."""

import hashlib
import heapq
import itertools

from ._input import Input


def pick(rows: Input, *, sample: int | None, seed: int, limit: int | None) -> bytearray:
    """For each row, whether it is picked.

    A sample goes by the rows' ids. So it survives sorting the file, and a larger one holds a smaller.
    """
    if sample is None and limit is None:
        return rows.matches
    candidates = ((index, id) for index, id in enumerate(rows.ids()) if rows.matches[index])
    if sample is not None:
        candidates = sorted(heapq.nsmallest(sample, candidates, key=lambda row: _lot(seed, row[1])))
    picked = bytearray(len(rows))
    for index, _ in itertools.islice(candidates, limit):
        picked[index] = True
    return picked


def _lot(seed: int, id: str) -> bytes:
    return hashlib.sha256(f"{seed} {id}".encode()).digest()

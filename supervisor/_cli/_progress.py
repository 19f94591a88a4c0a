"""A batch's progress and its results, in the forms that commands show."""

import attrs

from ...agents import Usage
from ...agents._base import plain
from .. import Result, Statistics, VendorBatch, batch
from ..batch import fields_of as fields_of
from ._terminal import as_json, one_line


@attrs.frozen(kw_only=True)
class Snapshot:
    """What the live view shows. `creche top` reads it as JSON."""

    title: str
    counts: dict[str, int]
    elapsed: float | None = None
    left: float | None = None
    usage: Usage | None = None
    cost: float | None = None
    has_unpriced: bool = False
    """Whether `cost` leaves out a model that has no price."""
    max_tokens: int | None = None
    max_cost: float | None = None
    statistics: Statistics | None = None
    batches: tuple[VendorBatch, ...] = ()
    """Those that are out, oldest first."""
    latest: tuple[tuple[str, str], ...] = ()
    """The last few sessions that fell short, each with the reason."""
    notice: str = ""


def why(result: Result) -> str:
    return one_line(batch.why(result), 300)


def answer_of(result: Result) -> str:
    return result.output if isinstance(result.output, str) else as_json(plain(result.output))

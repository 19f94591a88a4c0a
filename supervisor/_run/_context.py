"""What the two halves of a step are given."""

from .._fleet._fleet import Fleet as Services
from ._runner import Runner as RunContext

__all__ = ["RunContext", "Services"]

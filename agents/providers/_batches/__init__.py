"""The vendors' Batch APIs, and `Batched`, the model that asks for them.

Each method here makes one attempt. Gathering, polling and recovery are the supervisor's.
"""

from .._defaults import Concessions
from ._api import Answer, BatchApi, Line, Progress
from ._batched import Batched, api_of

__all__ = ["Answer", "BatchApi", "Batched", "Concessions", "Line", "Progress", "api_of"]

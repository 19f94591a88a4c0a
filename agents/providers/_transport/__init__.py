"""Carrying bytes to a server and back. Nothing here knows what they mean.

`_httpx` is slow to import, so those who need it import it late, by its own name.
"""

from ._connections import Connections
from ._http import Headers, LeanRoute, Response, Route

__all__ = ["Connections", "Headers", "LeanRoute", "Response", "Route"]

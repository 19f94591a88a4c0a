"""A small model that runs on this machine, behind a server that creche starts."""

from ._provider import DEFAULT_MODEL, local_provider

__all__ = ["DEFAULT_MODEL", "local_provider"]

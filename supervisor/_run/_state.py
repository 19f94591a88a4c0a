"""What this process knows of a session, beyond its record."""

import itertools
import math
import secrets
from collections.abc import Hashable, Mapping
from typing import Any

from msgspec import Struct

from ...agents import ConfigError
from ...agents._base import Object, clean, dumps, is_object, loads, too_deep
from .._capacity import Rank
from .._policy import RunConfig
from .._record import Record, Result

MAX_ID = 500

ages = itertools.count()


class SessionState(Struct, eq=False):
    id: str
    is_new: bool
    """Whether its id was made up just now, so that no journal can know it."""
    metadata: Object
    deps: Any
    rank: Rank
    record: Record | None = None
    """As this process last saw it."""
    result: Result | None = None
    """That of its last run here, which alone holds the very exception that failed it."""
    plan: RunConfig | None = None
    """That of its last run here, which holds until the run is finished."""
    index: int | None = None
    """Its place in the input, if it came from `map`."""


def session_for(options: Mapping[str, Any], age: int | None = None) -> SessionState:
    """From a job's options. Raises `ConfigError`."""
    priority, group = options.get("priority", 0), options.get("group")
    if not isinstance(priority, (int, float)) or math.isnan(priority):
        raise ConfigError(f"priority must be a number, not {priority!r}")
    if not isinstance(group, Hashable):
        raise ConfigError(f"group must be a string, not {group!r}")
    return SessionState(
        checked_id(options["id"]) if "id" in options else secrets.token_hex(8),
        "id" not in options,
        _metadata(options["metadata"]) if "metadata" in options else {},
        options.get("deps"),
        Rank(priority, group, next(ages) if age is None else age),
    )


def checked_id(id: object) -> str:
    text = str(id) if type(id).__name__ in ("int", "UUID") else id
    if not isinstance(text, str) or not 0 < len(text) <= MAX_ID or "\0" in text or clean(text) != text:
        raise ConfigError(f"an id must be text of 1 to {MAX_ID} characters, not {repr(id)[:80]}")
    return text


def _metadata(given: object) -> Object:
    try:
        if is_object(metadata := loads(dumps(given))) and not too_deep(metadata):
            return metadata
        problem = f"it is a {type(given).__name__}, or is nested too deeply"
    except (TypeError, ValueError, RecursionError) as error:
        problem = str(error)
    raise ConfigError(f"metadata must be a mapping of JSON values ({problem}); pass live objects as deps")

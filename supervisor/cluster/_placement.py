"""What crosses from a client to a worker: an agent's name and plain options, through the journal."""

from collections.abc import Mapping
from typing import Any

import attrs

from ...agents import Agent, ConfigError
from ...agents._base import dumps, loads
from .._policy import Limits, RetryPolicy, checked_limits, fields_set
from .._record import entries as e

_OF_AGENT = ("instructions", "temperature", "max_tokens")
_PLAIN = (*_OF_AGENT, "model", "tool_choice", "max_iterations", "priority", "group")
_NO_CALLBACKS = "give open_worker an on_event hook"
_LIVE = {
    "deps": "give deps to open_worker, or send JSON as metadata",
    "tools": "register an agent that has those tools",
    "shape": "give it to open_worker",
    "on_chunk": _NO_CALLBACKS,
    "on_phase": _NO_CALLBACKS,
    "on_tool_progress": _NO_CALLBACKS,
}


def place(queue: str, agent: Agent | str, options: Mapping[str, Any]) -> e.Placed:
    """Raises `ConfigError` for an option that is wrong, or that cannot cross."""
    name = agent.name if isinstance(agent, Agent) else agent
    if not isinstance(name, str) or not name:  # pyright: ignore[reportUnnecessaryIsInstance]
        raise ConfigError(f"the first argument must name an agent that the workers have, not {agent!r}")
    for option, remedy in _LIVE.items():
        if option in options:
            raise ConfigError(f"{option} cannot cross to another machine; {remedy}")
    for option in ("model", "group", "tool_choice"):
        if not isinstance(options.get(option, ""), str):
            raise ConfigError(f"{option} crosses to another machine only as a string")
    # Each of these checks its options, so that a mistake is raised here and not on a worker.
    Agent(options.get("model", "local"), **{key: options[key] for key in _OF_AGENT if key in options})
    Limits(max_iterations=options.get("max_iterations"))
    plain = {key: options[key] for key in _PLAIN if key in options}
    if "limits" in options:
        limits = checked_limits(options["limits"])
        plain["limits"] = {key: _number(value) for key, value in fields_set(limits).items()}
    if "retry" in options:
        if type(options["retry"]) is not RetryPolicy:
            raise ConfigError(
                "retry crosses to another machine only as a RetryPolicy; give open_worker a hook"
            )
        plain["retry"] = {key: _number(value) for key, value in attrs.asdict(options["retry"]).items()}
    if "priority" in plain:
        plain["priority"] = _number(plain["priority"])
    return e.Placed(queue, name, loads(dumps(plain)))


def options_of(placed: e.Placed) -> dict[str, Any]:
    """The run options again. Raises `ConfigError` if a newer client wrote ones that are unknown here."""
    options = dict(placed.options)
    try:
        for name, kind in (("limits", Limits), ("retry", RetryPolicy)):
            if name in options:
                options[name] = kind(**options[name])
    except TypeError as error:
        raise ConfigError(f"this worker does not know an option ({error}); upgrade it") from None
    return options


def _number(value: Any) -> Any:
    """JSON has no infinity."""
    return max(-1e300, min(value, 1e300)) if isinstance(value, float) else value

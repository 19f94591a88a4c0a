"""A step that a workflow's function has asked for, and what each kind of step must do."""

from typing import Any, Protocol

import trio
from msgspec import Struct, field

from ...agents import ConfigError
from .._record import NEVER, Step

Moment = tuple[float, int]
"""A time of day, and a number that orders what came in one instant."""


class Work(Protocol):
    """What one kind of step does. Its state is in the record, so any pass can go on with it."""

    def begin(self) -> None:
        """Record the step."""

    async def advance(self, step: Step) -> None:
        """Do all that can be done now, and record the step's end if that has come."""

    async def cancel(self, step: Step) -> None:
        """Stop what the step has started. If it turns out to be over, record its end."""

    def due_at(self, step: Step) -> float:
        """When there is more to do."""
        ...

    def came_at(self, step: Step) -> Moment:
        """Of one that is due, when the thing came that made it so. It is `NOW` if it waited for nothing."""
        ...

    def outcome(self, step: Step) -> Any:
        """What a step that has ended returns or raises."""


class Request(Struct, eq=False):
    """A task of the function, waiting in a step."""

    name: str
    work: Work
    task: trio.lowlevel.Task
    given: trio.Event = field(default_factory=trio.Event)
    error: ConfigError | None = None
    deadlines: tuple[float, ...] = ()
    """Those of the function's cancel scopes by Trio's clock, when they were last looked at."""
    came_at: float = NEVER
    """When the thing came for which the step was last advanced, if it waited for one."""
    busy: trio.CancelScope | None = None
    """Set while a task advances or cancels the step."""
    is_cancelled: bool = False
    has_had_turn: bool = False
    """Whether its step's outcome or expiry has come up in the order of outcomes."""

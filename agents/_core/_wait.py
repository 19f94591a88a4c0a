"""What a tool returns in order to wait for something outside its session."""

import math

import attrs

from .._base import ConfigError, check_type, clean, number

_LONGEST_NAME = 500  # No signal can have a longer one.


@attrs.frozen
class Wait:
    """Return this from a tool to make its session wait until a signal comes or the time is up.

    The value of the signal called `name` becomes the call's result. After `timeout` seconds the model
    is told that none came. With no name, it is a timer. `prompt` is a question for a person, and is
    shown wherever approvals are. Waiting needs a supervisor.
    """

    name: str | None = None
    timeout: float | None = attrs.field(default=None, validator=number(zero=True))
    prompt: str | None = None

    def __attrs_post_init__(self) -> None:
        for option, text in (("name", self.name), ("prompt", self.prompt)):
            if text is None:
                continue
            check_type(f"a Wait's {option}", text, str)
            if not text.strip() or "\0" in text or clean(text) != text:
                raise ConfigError(f"a Wait's {option} must be readable text, not {text[:100]!r}")
        if self.name and len(self.name) > _LONGEST_NAME:
            raise ConfigError(f"a Wait's name has at most {_LONGEST_NAME} characters; ask in its prompt")
        if self.timeout is not None and math.isinf(self.timeout):
            raise ConfigError("a Wait's timeout must be finite; leave it out to wait for ever")
        if self.name is None and self.prompt is not None:
            raise ConfigError("a Wait with a prompt needs a name, which the answer is sent to")
        if self.name is None and self.timeout is None:
            raise ConfigError("a Wait needs the name of a signal, a timeout, or both")

"""The type variable that carries an agent's `output_type` to its results."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    # With the default, a bare `Agent` or `Result` is a whole annotation.
    OutputT = TypeVar("OutputT", covariant=True, default=Any)
else:
    from typing import TypeVar

    OutputT = TypeVar("OutputT", covariant=True)

"""Writing a batch's results, in each format, and reading them back."""

from ._output import Output, check_path, open_output
from ._results import Outcome, open_outcomes

__all__ = ["Outcome", "Output", "check_path", "open_outcomes", "open_output"]

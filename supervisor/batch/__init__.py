"""Rows in, results out. `creche batch`, `score` and `diff` are thin commands over this. It never prints.

The names that are imported as themselves are for those commands, and are not public.
"""

from ._batch import GRACE as GRACE
from ._batch import Batch, open_batch
from ._batch import Runner as Runner
from ._diff import Diff, diff
from ._diff import Gain as Gain
from ._diff import gain as gain
from ._input import Input, Row, open_input
from ._input import guess_encoding as guess_encoding
from ._input import read_text_file as read_text_file
from ._judge import as_judge as as_judge
from ._judge import judged as judged
from ._judge import open_questions as open_questions
from ._money import Estimate as Estimate
from ._money import Spending as Spending
from ._output import open_output as open_output
from ._progress import STATES as STATES
from ._progress import fields_of as fields_of
from ._progress import why as why
from ._score import Score, score
from ._survey import Repeats as Repeats

__all__ = ["Batch", "Diff", "Input", "Row", "Score", "diff", "open_batch", "open_input", "score"]

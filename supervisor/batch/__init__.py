"""Rows in, results out. `creche batch` is a thin command over this."""

from ._input import Input, Row, open_input
from ._input import guess_encoding as guess_encoding
from ._output import Output as Output
from ._output import check_path as check_path
from ._output import open_output as open_output

__all__ = ["Input", "Row", "open_input"]

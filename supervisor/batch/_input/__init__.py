"""Reading a batch's rows: a module to each format, and `Input`, which checks and keeps what they give."""

from ._formats import open_records
from ._input import Input, Row, open_input, open_rows, temporary_database
from ._reading import BadLine, Reading, Record, is_results_header, shown
from ._text import guess_encoding, read_text_file

__all__ = [
    "BadLine",
    "Input",
    "Reading",
    "Record",
    "Row",
    "guess_encoding",
    "is_results_header",
    "open_input",
    "open_records",
    "open_rows",
    "read_text_file",
    "shown",
    "temporary_database",
]

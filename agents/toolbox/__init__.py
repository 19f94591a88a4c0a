"""Ready-made tools."""

from ._calculator import calculator
from ._project import project_tools

__all__ = ["calculator", "project_tools"]

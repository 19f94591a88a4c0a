"""The libraries of the extra `tables`, which load only when a workbook, Parquet or a frame is met."""

import importlib
from typing import Any

from ...agents import ConfigError


def import_for_tables(module: str, purpose: str) -> Any:
    """Raises `ConfigError`, naming the extra, if the module is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f"{purpose} needs the extra `tables`: pip install 'creche[tables]'") from error

"""Fixtures that tests in several folders share."""

import pytest
from postgres import postgres, postgres_url

__all__ = ["postgres", "postgres_url"]


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)])
def journal(request, tmp_path):
    """Where a new journal may be made, in each kind of database."""
    return str(tmp_path / "runs.db") if request.param == "sqlite" else request.getfixturevalue("postgres_url")

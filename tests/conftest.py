"""Fixtures that tests in several folders share."""

from postgres import postgres, postgres_url

__all__ = ["postgres", "postgres_url"]

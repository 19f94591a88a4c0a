"""Fake models for tests: one that plays a script, and one that plays a real session again."""

from ._replay import ReplayModel
from ._scripted import ScriptedModel, call

__all__ = ["ReplayModel", "ScriptedModel", "call"]

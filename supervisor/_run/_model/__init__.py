"""The first half of a step: getting one reply from one of an agent's models."""

from ._choices import Choice, check_models, choices_for, provider_problem
from ._step import call_model

__all__ = ["Choice", "call_model", "check_models", "choices_for", "provider_problem"]

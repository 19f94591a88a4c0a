"""What users set, and what follows from it for a run."""

from ._ending import before_model_call, ending_for, is_out_of_tokens
from ._limits import Limits, fields_set
from ._options import (
    JOB_OPTIONS,
    RUN_OPTIONS,
    Input,
    Job,
    JobOptions,
    Outgoing,
    RunConfig,
    RunOptions,
    ShapeHook,
    check_hook,
    checked_limits,
    given,
    hooks_of,
    mail_of,
    messages_of,
)
from ._patience import NEVER_REACHED, Health, Patience
from ._permissions import Allow, Ask, Deny, PermissionHook, PermissionRequest, Rules, consult, with_defaults
from ._request import RunRequest, check_input
from ._retry import Failure, GiveUp, Retry, RetryHook, RetryPolicy, backoff, delay_after
from ._spending import Budget, Price, RateLimit, for_model
from ._trim import shorten, size, trim

__all__ = [
    "JOB_OPTIONS",
    "NEVER_REACHED",
    "RUN_OPTIONS",
    "Allow",
    "Ask",
    "Budget",
    "Deny",
    "Failure",
    "GiveUp",
    "Health",
    "Input",
    "Job",
    "JobOptions",
    "Limits",
    "Outgoing",
    "Patience",
    "PermissionHook",
    "PermissionRequest",
    "Price",
    "RateLimit",
    "Retry",
    "RetryHook",
    "RetryPolicy",
    "Rules",
    "RunConfig",
    "RunOptions",
    "RunRequest",
    "ShapeHook",
    "backoff",
    "before_model_call",
    "check_hook",
    "check_input",
    "checked_limits",
    "consult",
    "delay_after",
    "ending_for",
    "fields_set",
    "for_model",
    "given",
    "hooks_of",
    "is_out_of_tokens",
    "mail_of",
    "messages_of",
    "shorten",
    "size",
    "trim",
    "with_defaults",
]

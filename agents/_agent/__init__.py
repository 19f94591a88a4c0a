"""An agent, and one step of its loop."""

from ._agent import Agent, Model, ToolLike, output_of, providers_of
from ._replies import NO_ANSWER, call_key, request_for, settle
from ._step import (
    TOOL_FAILURES,
    Step,
    call_model,
    concurrently,
    execute_step,
    failure,
    resolve,
    run_tools,
    take_step,
)

__all__ = [
    "NO_ANSWER",
    "TOOL_FAILURES",
    "Agent",
    "Model",
    "Step",
    "ToolLike",
    "call_key",
    "call_model",
    "concurrently",
    "execute_step",
    "failure",
    "output_of",
    "providers_of",
    "request_for",
    "resolve",
    "run_tools",
    "settle",
    "take_step",
]

"""One claimed session, from its turn in the queue to its result."""

from ._authorisation import authorise_calls
from ._context import RunContext, Services
from ._deps import DepsHook, DepsMaker
from ._handoff import agents_by_name, agents_within, handoff
from ._invocation import note_unknown
from ._mail import mail_tool
from ._model import check_models, provider_problem
from ._request import RunRequest, answering_agent
from ._results import answer, begin_wait, deliver, deliver_outcome, end_wait
from ._reviews import review_inputs
from ._runner import Runner, enclosing_services
from ._state import SessionState, ages, session_for
from ._subagent import subagent
from ._tool_calls import call_function

__all__ = [
    "DepsHook",
    "DepsMaker",
    "RunContext",
    "RunRequest",
    "Runner",
    "Services",
    "SessionState",
    "agents_by_name",
    "agents_within",
    "ages",
    "answer",
    "answering_agent",
    "authorise_calls",
    "begin_wait",
    "call_function",
    "check_models",
    "deliver",
    "deliver_outcome",
    "enclosing_services",
    "end_wait",
    "handoff",
    "mail_tool",
    "note_unknown",
    "provider_problem",
    "review_inputs",
    "session_for",
    "subagent",
]

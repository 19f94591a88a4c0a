"""The steps that are calls in the record: `flow.call`, `flow.wait`, `flow.sleep` and `flow.approve`."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import trio

from ...agents import Agent, ConfigError, InvalidValue, OutcomeUnknown, Tool, ToolCall, Wait, tool
from ...agents._base import check_number, check_type, digest, loads, recorded
from ...agents._core import followed_by
from ...agents._schema import Output, hints_of, innermost
from .._record import NOW, OpenCall, Step, step_goes_on_at
from .._record import entries as e
from .._run import (
    RunContext,
    answer,
    authorise_calls,
    begin_wait,
    call_function,
    deliver,
    deliver_outcome,
    end_wait,
    note_unknown,
)
from .._sessions import expire_approvals
from .._time import wall_time
from ._errors import ApprovalDenied, CallFailed, StepTimeout
from ._request import Moment

_NO_ARGUMENTS: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}


class _OneCall:
    """What these steps share. Each has one open call until it ends."""

    def __init__(self, run: RunContext, name: str) -> None:
        self._run = run
        self._name = name

    async def cancel(self, step: Step) -> None:
        call = self._call_of(step)
        if call.result:  # It was over, and only its end had yet to be recorded.
            self._end_by_result(step, call)
        elif call.started and not call.outcome:  # If the step is reopened, its call is made afresh.
            await note_unknown(self._run, call)
            await answer(self._run, call, call.cut_short("cancelled"))

    def due_at(self, step: Step) -> float:
        return step_goes_on_at(self._run.record, self._call_of(step))

    def came_at(self, step: Step) -> Moment:
        record, call = self._run.record, self._call_of(step)
        if call.awaited and (signal := record.signal_for(call.awaited)):
            return signal.at or NOW, record.signals.index(signal)
        if step.began.step == "approve" and call.decided:
            return call.decided.at or NOW, 0
        return step_goes_on_at(record, call), 0

    def _begin(self, kind: Any, tool_name: str, arguments: Mapping[str, Any], id: str = "") -> OpenCall:
        run, position = self._run, self._run.record.next_position
        call = ToolCall(id or f"step-{position}", tool_name, arguments)
        trace = {} if run.record.steps else run.listeners.trace_context()  # Only the first step's is needed.
        run.claim.add(e.StepBegan(self._name, kind, wall_time(), call, trace=trace))
        return run.record.calls[position]

    def _end_by_result(self, step: Step, call: OpenCall) -> None:
        assert call.result
        is_refused = call.decided and not call.decided.allowed and not call.decided.expired
        is_withheld = call.verdict and call.verdict.word == "deny"
        if not call.result.is_error:
            how = "done"
        elif any(it.key == self._run.record.key_of(call) for it in self._run.root.record.run.unknown):
            how = "unknown"
        else:
            how = "denied" if is_refused or is_withheld else "failed"
        self._run.claim.add(e.StepEnded(step.name, how))

    def _call_of(self, step: Step) -> OpenCall:
        return self._run.record.calls[step.position]

    async def _expire_approval(self, call: OpenCall) -> None:
        run = self._run
        asking = run.record.hold_on("tool_result", call.position) or call
        if asking.awaits_person and step_goes_on_at(run.record, call) <= wall_time():
            await expire_approvals(run.services.journal, run.record)

    async def _end_if_answered(self, step: Step, call: OpenCall) -> None:
        if call.result is None:
            await deliver_outcome(self._run, call)
        if call.result:
            self._end_by_result(step, call)


class Waiting(_OneCall):
    def __init__(self, run: RunContext, name: str, wait: Wait) -> None:
        super().__init__(run, name)
        self._wait = wait

    def begin(self) -> None:
        kind = "wait" if self._wait.name else "sleep"
        begin_wait(self._run, self._begin(kind, kind, {}), self._wait)

    async def advance(self, step: Step) -> None:
        call = self._call_of(step)
        await self._expire_approval(call)
        resolved = await end_wait(self._run, call)
        if resolved and not resolved.signalled:
            self._run.claim.add(e.StepEnded(step.name, "timed_out" if self._wait.name else "done"))
        else:
            await self._end_if_answered(step, call)

    def outcome(self, step: Step) -> Any:
        assert step.ended
        if step.ended.how == "timed_out":
            raise StepTimeout(step.name, f"got no signal {self._wait.name!r} in time")
        return _value_of(step, None) if step.result else None


class Approving(_OneCall):
    """If the reason has changed and nothing has been done on the strength of the old one, it asks again."""

    def __init__(self, run: RunContext, name: str, reason: str, expires: float | None) -> None:
        super().__init__(run, name)
        check_type("its reason", reason, str)
        if expires is not None:
            check_number("expires", expires)
        self._reason = reason
        self._expires = expires
        step = run.record.steps.by_name.get(name) if run.record.steps else None
        if step is None or (step.began.call and step.began.call.id == self._call_id()):
            return
        if step.ended is None:
            run.claim.add(e.StepEnded(name, "cancelled"))
        if step.next_position == run.record.next_position:
            run.claim.add(e.Reopened((name,), wall_time()))

    def begin(self) -> None:
        now, call = wall_time(), self._begin("approve", self._name, {}, self._call_id())
        expires = None if self._expires is None else now + min(self._expires, 1e300)
        self._run.claim.add(
            e.Asked(call.position, self._reason, call.call, _NO_ARGUMENTS, at=now, expires=expires)
        )

    async def advance(self, step: Step) -> None:
        call = self._call_of(step)
        await self._expire_approval(call)
        if decided := call.decided:
            how = "done" if decided.allowed else "timed_out" if decided.expired else "denied"
            self._run.claim.add(e.StepEnded(step.name, how))

    def outcome(self, step: Step) -> None:
        decided = self._run.record.decisions.get(step.position)
        if step.ended and step.ended.how != "done":
            raise ApprovalDenied(step.name, decided.reason if decided else "", decided and decided.by)

    def _call_id(self) -> str:
        """It stands for the reason, which the record keeps only while the step is open."""
        return f"approve-{digest(self._reason)}"


class Calling(_OneCall):
    def __init__(
        self, run: RunContext, name: str, function: Any, arguments: Mapping[str, Any], turns: trio.Lock
    ) -> None:
        super().__init__(run, name)
        self._callee = _callee_of(function)
        self._turns = turns
        try:
            self._arguments = loads(recorded(arguments))
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigError(f"its arguments are recorded, so JSON must hold them: {error}") from None

    def begin(self) -> None:
        self._begin("call", self._callee.tool.name, self._arguments)

    async def advance(self, step: Step) -> None:
        run, call = self._run, self._call_of(step)
        await self._expire_approval(call)
        for authorised in await authorise_calls(run, self._callee.agent, [call]):
            if not call.awaits_person:
                async with self._turns if authorised.tool.sequential else contextlib.nullcontext():
                    result = await call_function(run, authorised)
                if isinstance(result, Wait):
                    begin_wait(run, call, result)
                elif result:
                    await deliver(run, call, result)
        await end_wait(run, call)
        await self._end_if_answered(step, call)

    def outcome(self, step: Step) -> Any:
        return _value_of(step, self._callee.returns)


def _value_of(step: Step, kind: Output | None) -> Any:
    """What a step's call came to. Raises `CallFailed`."""
    assert step.ended
    assert step.result
    text = step.result.content
    if step.ended.how != "done":
        raise CallFailed(step.name, text, is_unknown=step.ended.how == "unknown")
    if kind:
        with contextlib.suppress(InvalidValue):  # Its annotation is wrong, or has changed.
            return kind.read(text)
    try:
        return loads(text)
    except ValueError:  # A review has rewritten it.
        return text


class _Callee(NamedTuple):
    tool: Tool
    """Its results are JSON."""
    agent: Agent
    """One that has only that tool."""
    returns: Output | None


def _callee_of(function: Any) -> _Callee:
    if not callable(function):
        raise ConfigError(f"it calls a tool or a function, not {function!r}")
    is_lasting = isinstance(function, Tool) or (inspect.isfunction(function) and not function.__closure__)
    return _kept_callee(function) if is_lasting else _make_callee(function)


def _make_callee(function: Callable[..., Any]) -> _Callee:
    given = function if isinstance(function, Tool) else _as_tool(function)
    recover = given.recover and _giving_json(given.recover, keeps_none=True)
    made = attrs.evolve(given, function=_giving_json(given.function, keeps_none=False), recover=recover)
    returns = None
    with contextlib.suppress(ConfigError, TypeError):
        kind = hints_of(innermost(given.function)).get("return", Any)
        returns = None if kind in (Any, str, int, bool, None, type(None)) else Output(kind)
    return _Callee(made, Agent("local", tools=[made]), returns)


_kept_callee = functools.lru_cache(maxsize=1000)(_make_callee)


def _as_tool(function: Callable[..., Any]) -> Tool:
    """One with no type hints, such as a `lambda` or a builtin, takes its arguments as JSON has them."""
    name = re.sub(r"[^A-Za-z0-9_-]", "", getattr(innermost(function), "__name__", ""))[:64] or "function"
    if name == "lambda" and inspect.isfunction(function):  # Calls of one name can be each other's repeats.
        code = function.__code__
        constants = [repr(each) for each in code.co_consts if not inspect.iscode(each)]
        name = f"lambda_{digest([code.co_names, code.co_freevars, constants])[:8]}"
    try:
        return tool(function, name=name)
    except (ConfigError, TypeError, ValueError):
        return Tool(name, "", function, {"additionalProperties": True})


def _giving_json(function: Callable[..., Any], *, keeps_none: bool) -> Callable[..., Any]:
    def as_json(value: Any) -> Any:
        if isinstance(value, Wait) or (value is None and keeps_none):
            return value
        try:
            return recorded(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise OutcomeUnknown(f"it returned, but its value is recorded, and {error}.") from None

    wrapped = followed_by(function, as_json, like=function)
    with contextlib.suppress(ValueError):  # Some builtins have no signature.
        wrapped.__signature__ = inspect.signature(function)  # pyright: ignore[reportFunctionMemberAccess]
    return wrapped

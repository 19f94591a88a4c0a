"""Calling a tool's function, under the rule that a call whose outcome is unknown is not made twice.

A crash, a timeout or a lost connection leaves a call unknown. Then an idempotent tool is called again under
the same key, and a tool with `recover` is asked what happened. If the call is still unknown, that is
recorded at the root of the tree before the model is told, so that `repeat_of` knows the model's next try.
"""

import math

import trio
from msgspec import Struct

from ...agents import InvalidValue, Message, Tool, ToolContext, ToolError, ToolTimeout, Wait
from ...agents._agent import failure
from ...agents._base import Object, describe, is_thread_running, leaves_outcome_unknown, wait_for_thread
from ...agents._core import invoke_for, recover_for
from .._journal import has_process_ended, this_process
from .._log import trace, warn
from .._policy import Failure, delay_after, with_defaults
from .._record import OpenCall, UnknownCall
from .._record import entries as e
from .._time import wall_time
from ._context import RunContext

_UNKNOWN = "Its outcome is unknown: it may or may not have taken effect."
_CHECK = 0.5  # Seconds between checks on a call that may still run in another process.


def repeat_of(run: RunContext, tool: Tool, arguments: Object) -> UnknownCall | None:
    """The earliest call in the run's tree that has this tool and these arguments, and is unknown."""
    for unknown in run.root.record.run.unknown:
        if unknown.call.name == tool.name:
            try:
                earlier = tool.check(unknown.call.arguments)
            except InvalidValue:  # The tool has changed since.
                earlier = dict(unknown.call.arguments)
            if with_defaults(tool, earlier) == with_defaults(tool, arguments):
                return unknown
    return None


async def note_unknown(run: RunContext, call: OpenCall) -> None:
    run.root.claim.add(e.Unknown(call.as_run, run.record.key_of(call)))
    if run.parent:  # Its own record must not get ahead of the root's.
        await run.root.claim.flush()


def is_repeatable(call: OpenCall, tool: Tool) -> bool:
    """Whether a started call's tool was idempotent then, and still is."""
    return tool.idempotent and call.started is not None and call.started.idempotent is not False


async def wait_for_earlier_threads(run: RunContext, tool: Tool) -> bool:
    """Before a `sequential` call. Returns false if an earlier one of its tree outlasts a further timeout."""
    strays = run.services.stray_threads
    for key in [key for key in strays if not is_thread_running(key)]:
        del strays[key]
    earlier = [key for key, root in strays.items() if root == run.root.id]
    with trio.move_on_after(_timeout_of(run, tool)):
        for key in earlier:
            await wait_for_thread(key)
    return not any(map(is_thread_running, earlier))


class Invocation(Struct, eq=False):
    """A started call, on its way to what the model is to read. A failure is a result."""

    _run: RunContext
    _call: OpenCall
    _tool: Tool
    _arguments: Object

    async def attempt(self, *, is_in_doubt: bool = False, is_last: bool = False) -> Message | Wait:
        """Call the function, and an idempotent one again by the retry policy."""
        run, call, tool, context = self._run, self._call.call, self._tool, self._context()
        attempt = 1
        while True:
            await run.claim.confirm()  # This worker may have been frozen, and replaced, since the last write.
            try:
                return await invoke_for(tool, call, self._arguments, context, run.config.limits.tool_timeout)
            except Exception as caught:
                error = caught
            finally:
                if is_thread_running(context.idempotency_key):
                    self._note_stray_thread()
            is_in_doubt |= leaves_outcome_unknown(error)
            is_in_doubt |= tool.idempotent and not isinstance(error, ToolError)
            failed = Failure(error=error, attempt=attempt, call=call, session_id=run.id)
            delay = await delay_after(run.config.retry, failed) if tool.idempotent else None
            if delay is None:
                break
            run.services.ledger.retries += 1
            await run.listeners.retrying(error, attempt, delay, call)
            await trio.sleep(delay)
            attempt += 1
        if not isinstance(error, (ToolError, ToolTimeout)):  # Those say all that there is to say.
            warn("tool.failed", session_id=run.id, tool=tool.name, traceback=trace(error))
        if not is_in_doubt:
            return failure(call, error)
        is_said = tool.idempotent or "may or may not" in describe(error)  # So that the model reads it once.
        unknown = failure(call, error if is_said else ToolError(f"{describe(error)}\n{_UNKNOWN}"))
        if tool.recover:
            return await self._recover(unknown, may_run=not is_last)
        await note_unknown(run, self._call)
        return unknown

    async def resume(self) -> Message | Wait:
        """As `attempt`, for a call that an earlier run started and never heard back from."""
        call, tool = self._call, self._tool
        if tool.recover:
            return await self._recover(call.cut_short("interrupted"), may_run=True)
        if tool.sequential:
            await self._wait_until_over()
        if call.outcome:
            return call.outcome
        if is_repeatable(call, tool):
            return await self.attempt(is_in_doubt=True)
        await note_unknown(self._run, call)
        return call.cut_short("interrupted")

    async def _recover(self, unknown: Message, *, may_run: bool) -> Message | Wait:
        """Ask what became of the last attempt. If it had no effect, the tool runs once more."""
        run, call, tool = self._run, self._call, self._tool
        is_over = await self._wait_until_over()
        if call.outcome:
            return call.outcome
        try:
            if not is_over:
                raise ToolError("it was not asked, since the call may still be running")
            timeout = run.config.limits.tool_timeout
            found = await recover_for(tool, call.call, self._arguments, self._context(), timeout)
        except Exception as error:
            warn("tool.not_recovered", session_id=run.id, tool=tool.name, error=describe(error))
            await note_unknown(run, call)
            return unknown
        if found is not None:
            return found
        if may_run:
            return await self.attempt(is_last=True)
        return failure(call.call, ToolError(f"{tool.name} got no answer, twice. It has not taken effect."))

    async def _wait_until_over(self) -> bool:
        """Wait until the last attempt should be over, for at most the tool's timeout. Returns if it is.

        It is once its thread or its process has ended. Where neither can be seen, it is after that timeout.
        """
        run, call = self._run, self._call
        abandoned, timeout = call.abandoned, _timeout_of(run, self._tool)
        if abandoned is None:
            return True
        with run.clock:
            if abandoned.process == this_process():
                with trio.move_on_after(timeout):
                    await wait_for_thread(run.record.key_of(call))
                return not is_thread_running(run.record.key_of(call))
            while not (call.outcome or (abandoned.process and has_process_ended(abandoned.process))):
                if timeout == math.inf or wall_time() >= abandoned.since + timeout:
                    return timeout != math.inf
                await trio.sleep(_CHECK)
        return True

    def _note_stray_thread(self) -> None:
        run = self._run
        run.claim.add(e.Abandoned(self._call.position, wall_time(), this_process()))
        if self._tool.sequential:
            run.services.stray_threads[run.record.key_of(self._call)] = run.root.id

    def _context(self) -> ToolContext:
        run = self._run
        return ToolContext(
            session_id=run.id,
            idempotency_key=run.record.key_of(self._call),
            metadata=run.record.metadata,
            deps=run.session.deps,
        )


def _timeout_of(run: RunContext, tool: Tool) -> float:
    return tool.timeout or run.config.limits.tool_timeout or math.inf

"""One step of the ReAct loop: call the model, then run the tools that it asked for."""

import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import attrs
import trio
from msgspec import Struct

from .._base import (
    CrecheError,
    Hook,
    InvalidValue,
    Object,
    ProviderError,
    ToolError,
    call_hook,
    describe,
    protected,
)
from .._core import (
    NO_USAGE,
    Chunk,
    Message,
    Reply,
    Tool,
    ToolCall,
    Usage,
    VendorState,
    as_messages,
    info_of,
    unanswered,
)
from .._schema import ToolContext
from ._agent import Agent, providers_of, tools_of
from ._replies import NO_ANSWER, answer_of, call_key, request_for, settle

_T = TypeVar("_T")

TOOL_FAILURES = (Exception, SystemExit)
"""What a tool may raise without ending its session."""

_CORRECTION = VendorState("creche", "correction")  # Marks a user's message that begins no new run.


@attrs.frozen(kw_only=True)
class Step:
    """What one step did."""

    conversation: list[Message]
    tool_calls: int = 0
    errors: int = 0
    """1 if the model call or any tool failed, else 0."""
    is_finished: bool = False
    final_result: Any = ""
    usage: Usage = NO_USAGE
    error: CrecheError | None = None


class Halves(Protocol):
    """The two halves of a step, each of which adds to one conversation."""

    def has_unanswered_calls(self) -> bool: ...
    async def call_model(self) -> None: ...
    async def run_tools(self) -> None: ...


async def take_step(halves: Halves) -> None:
    """The step. `execute_step` gives it bare halves, and the supervisor gives it wrapped ones."""
    if not halves.has_unanswered_calls():
        await halves.call_model()
    if halves.has_unanswered_calls():
        await halves.run_tools()


async def call_model(
    agent: Agent, conversation: str | Iterable[Message], *, on_chunk: Hook[Chunk, object] | None = None
) -> Reply:
    """The first half of a step: one attempt, streamed if `on_chunk` is given. Raises `ProviderError`."""
    listening = False

    async def forward(chunk: Chunk) -> None:
        nonlocal listening
        if on_chunk and (chunk.text or chunk.kind == "reset"):
            listening = True
            await call_hook(on_chunk, chunk)
            listening = False

    messages, provider = as_messages(conversation, finished=True), providers_of(agent)[0]
    first = not messages or (messages[-1].role != "tool" and messages[-1].state != _CORRECTION)
    request = request_for(agent, info_of(provider), messages, first=first)
    try:
        reply = await provider.complete(request, forward if on_chunk else None)
    except Exception as error:
        if listening or isinstance(error, CrecheError):  # A listener's error is the caller's own.
            raise
        raise ProviderError(describe(error)) from error
    return settle(agent, reply)


async def run_tools(agent: Agent, conversation: Iterable[Message]) -> list[Message]:
    """The second half: run the unanswered calls concurrently, and return their results in call order."""
    calls, session_id = unanswered(as_messages(conversation)), secrets.token_hex(8)
    results: dict[int, Message] = {}

    async def answer(position: int) -> None:
        call = calls[position]
        context = ToolContext(session_id=session_id, idempotency_key=call_key(session_id, position))
        try:
            tool, arguments = resolve(agent, call)
            results[position] = call.result(await tool.invoke(arguments, context))
        except TOOL_FAILURES as error:
            results[position] = failure(call, error)

    await trio.lowlevel.checkpoint()
    await concurrently(answer, range(len(calls)))
    return [results[position] for position in range(len(calls))]


async def execute_step(
    agent: Agent, conversation: str | Iterable[Message], *, on_chunk: Hook[Chunk, object] | None = None
) -> Step:
    """Both halves, unsupervised. A failed model call is returned, and leaves the conversation as it was."""
    halves = _BareHalves(agent, list(as_messages(conversation)), on_chunk)
    try:
        await take_step(halves)
    except ProviderError as error:
        usage = halves.reply.usage if halves.reply else NO_USAGE
        return Step(conversation=halves.conversation, errors=1, usage=usage, error=error)
    reply = halves.reply
    finished = reply is not None and reply.stop_reason == "stop"
    return Step(
        conversation=halves.conversation,
        tool_calls=len(halves.results),
        errors=int(any(result.is_error for result in halves.results)),
        is_finished=finished,
        final_result=answer_of(agent, reply.message.content) if reply and finished else "",
        usage=reply.usage if reply else NO_USAGE,
    )


class _BareHalves(Struct):
    agent: Agent
    conversation: list[Message]
    on_chunk: Hook[Chunk, object] | None
    reply: Reply | None = None
    results: Sequence[Message] = ()

    def has_unanswered_calls(self) -> bool:
        return bool(unanswered(self.conversation))

    async def call_model(self) -> None:
        self.reply = await call_model(self.agent, self.conversation, on_chunk=self.on_chunk)
        if self.reply.stop_reason in NO_ANSWER and not self.reply.message.tool_calls:
            raise ProviderError(NO_ANSWER[self.reply.stop_reason])
        self.conversation.append(self.reply.message)
        if self.reply.correction:
            self.conversation.append(Message("user", self.reply.correction, state=_CORRECTION))

    async def run_tools(self) -> None:
        self.results = await run_tools(self.agent, self.conversation)
        self.conversation += self.results


def resolve(agent: Agent, call: ToolCall) -> tuple[Tool, Object]:
    """The tool that a call names, and its checked arguments. Raises `ToolError` for the model to read."""
    tools = tools_of(agent)
    if (tool := tools.get(call.name)) is None:
        known = f"The tools are: {', '.join(tools)}." if tools else "There are no tools."
        raise ToolError(f"There is no tool named {call.name[:100]!r}. {known}")
    if call.unparsed is not None:
        raise InvalidValue(
            f"{call.name} was not run: could not parse its arguments as one whole JSON object. "
            f"They began: {call.unparsed[:100]}"
        )
    return tool, tool.check(call.arguments)


def failure(call: ToolCall, error: BaseException) -> Message:
    """The result that tells the model why its call failed."""
    return call.result(f"Error: {describe(error)}", is_error=True)


@protected
async def concurrently(function: Callable[[_T], Awaitable[None]], items: Sequence[_T]) -> None:
    """Await `function` on every item at once. A lone item skips the cost of a nursery."""
    if len(items) == 1:
        return await function(items[0])
    async with trio.open_nursery() as nursery:
        for item in items:
            nursery.start_soon(function, item)
    return None

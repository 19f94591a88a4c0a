"""A LangChain chat model as a provider."""

import contextlib
import math
from collections.abc import Generator, Iterator
from typing import Any

import trio
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from .._base import Object, ProviderError, describe, dumps, in_asyncio, open_plain_nursery, plain, protected
from .._core import (
    Attachment,
    Chunk,
    Message,
    ModelInfo,
    OnChunk,
    Reply,
    Request,
    ToolCall,
    Usage,
    VendorState,
)
from ._protocols import (
    PDF,
    Chat,
    Vendor,
    admitted,
    as_string,
    body_error,
    http_error,
    media_of,
    name_of,
    pieces_of,
    portable,
    stop_reason_in,
    with_distinct_ids,
    with_results_shown,
)

# The vendor is unknown, so only the model's own rules and the widest limits apply.
_ANY_VENDOR = Vendor(name="langchain", wire=Chat, base_url="", base_url_variable="", key_variables=())

# By words in the names of an exception's classes, since every vendor's SDK has its own.
_KINDS = {
    "ContextOverflow": "overflow",
    "RateLimit": "throttled",
    "Authentication": "auth",
    "Timeout": "transient",
    "ConnectionRefused": "unreachable",
    "ConnectError": "unreachable",
    "Connection": "transient",
    "TransportError": "transient",
}


class ChatModel:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._bare: object = getattr(model, "bound", model)
        self._vendor = f"langchain:{type(self._bare).__name__}"
        name = getattr(model, "model_name", None) or getattr(model, "model", None)
        self._rules = _ANY_VENDOR.at("", name if isinstance(name, str) else "")
        self.info = ModelInfo(
            f"langchain:{name}" if isinstance(name, str) else self._vendor,
            temperature=None,
            max_tokens=None,
            context_window=self._rules.context_window,
        )

    def __repr__(self) -> str:
        return f"from_chat_model({type(self._bare).__name__})"

    @protected
    async def complete(self, request: Request, on_chunk: OnChunk | None) -> Reply:
        messages = self._messages(request)
        given = {
            "temperature": request.temperature,
            "max_tokens": request.max_tokens,
            "reasoning_effort": self._effort(request),
        }
        options: Object = {key: value for key, value in given.items() if value is not None}
        options |= {"stop": list(request.stop) or None, **request.extra}
        if on_chunk:
            return self._reply(await self._stream(request, messages, options, on_chunk))
        with self._sorting_errors():
            return self._reply(await in_asyncio(lambda: self._bound(request).ainvoke(messages, **options)))

    def _effort(self, request: Request) -> str | None:
        effort = self._rules.effort_for(request)
        if effort and not hasattr(self._bare, "reasoning_effort"):
            raise ProviderError(
                f"{self!r} has no reasoning_effort; leave reasoning unset, and set it on the LangChain model"
            )
        return effort

    def _messages(self, request: Request) -> list[BaseMessage]:
        messages = with_distinct_ids(request.messages)
        if any(message.attachments for message in messages):
            # Not every integration takes a file in a tool's result.
            messages = with_results_shown(admitted(messages, self._rules))
        return [self._outgoing(message) for message in messages]

    async def _stream(
        self, request: Request, messages: list[BaseMessage], options: Object, on_chunk: OnChunk
    ) -> Any:
        # The channel holds no more than the reply, which is kept whole anyway.
        send, receive = trio.open_memory_channel[Any](math.inf)
        token = trio.lowlevel.current_trio_token()

        def deliver(piece: Any) -> None:
            with contextlib.suppress(trio.ClosedResourceError):
                send.send_nowait(piece)

        async def read() -> None:  # One asyncio task reads it all, as HTTP clients require.
            async for piece in self._bound(request).astream(messages, **options):
                token.run_sync_soon(deliver, piece)

        async def produce() -> None:
            with send, self._sorting_errors():
                await in_asyncio(read)

        pieces: list[Any] = []
        async with open_plain_nursery() as nursery:
            nursery.start_soon(produce)
            async for piece in receive:
                pieces.append(AIMessage(piece) if isinstance(piece, str) else piece)
                for chunk in _chunks(pieces[-1]):
                    await on_chunk(chunk)
        if not pieces:
            raise ProviderError("the stream was empty", retryable=True)
        if all(hasattr(piece, "tool_call_chunks") for piece in pieces):
            return pieces[0] + pieces[1:]
        return pieces[0] if len(pieces) == 1 else "".join(piece.text for piece in pieces)

    def _bound(self, request: Request) -> Any:
        if not request.tools or request.tool_choice == "none":  # Not every integration knows "none".
            return self._model
        functions = [
            {
                "name": tool.name,
                "description": tool.description,
                "parameters": plain(portable(tool.parameters)),
            }
            for tool in request.tools
        ]
        choice = {} if request.tool_choice == "auto" else {"tool_choice": request.tool_choice}
        try:
            return self._model.bind_tools([{"type": "function", "function": f} for f in functions], **choice)
        except (NotImplementedError, AttributeError):
            raise ProviderError(f"this model cannot call tools; use TextReAct({self!r})") from None

    def _outgoing(self, message: Message) -> BaseMessage:
        if message.role == "tool":
            status = "error" if message.is_error else "success"
            return ToolMessage(_text(message), tool_call_id=message.tool_call_id, status=status)
        if message.role == "system":
            return SystemMessage(message.content)
        if message.role == "user":
            return _human(message)
        calls = [{"id": c.id, "name": c.name, "args": plain(c.arguments)} for c in message.tool_calls]
        fields: Object = {"content": message.content}
        if message.state and message.state.vendor == self._vendor:
            fields = plain(message.state.data)
        return AIMessage(**fields, tool_calls=calls)

    def _reply(self, said: Any) -> Reply:
        said = AIMessage(said) if isinstance(said, str) else said  # A completion model.
        message = Message(
            "assistant",
            str(said.text),
            tool_calls=_calls(said),
            thinking=_thinking(said),
            state=self._state(said),
        )
        counts: Any = said.usage_metadata or {}
        cache: Any = counts.get("input_token_details") or {}
        output: Any = counts.get("output_token_details") or {}
        usage = Usage(
            counts.get("input_tokens") or 0,
            counts.get("output_tokens") or 0,
            cache.get("cache_read") or 0,
            cache.get("cache_creation") or 0,
            output.get("reasoning") or 0,
        )
        return Reply(message, usage, _stop_reason(said))

    def _state(self, said: Any) -> VendorState | None:
        """Content blocks and extras, such as signed reasoning, which the vendor wants back unchanged."""
        extras = {
            key: value for key, value in said.additional_kwargs.items() if value and key != "tool_calls"
        }
        if isinstance(said.content, str) and not extras:
            return None
        marks = {k: v for k, v in said.response_metadata.items() if k in ("model_provider", "output_version")}
        try:
            data = plain({"content": said.content, "additional_kwargs": extras, "response_metadata": marks})
        except TypeError:
            return None
        return VendorState(self._vendor, data)

    @contextlib.contextmanager
    def _sorting_errors(self) -> Generator[None]:
        try:
            yield
        except ProviderError:
            raise
        except Exception as error:
            text = describe(error)
            for value in vars(self._bare).values():
                if hasattr(value, "get_secret_value") and (secret := str(value.get_secret_value())):
                    text = text.replace(secret, "[key]")
            raise _sorted(error, text) from (error if text == describe(error) else None)


def _text(message: Message) -> str:
    return "".join(each if isinstance(each, str) else as_string(each) for each in pieces_of(message))


def _human(message: Message) -> HumanMessage:
    text = _text(message)
    blocks: list[str | Object] = [_block(each) for each in media_of(message)]
    if not blocks:
        return HumanMessage(text)
    return HumanMessage([*blocks, {"type": "text", "text": text}] if text else blocks)


def _block(attachment: Attachment) -> Object:
    """One of LangChain's standard content blocks."""
    source = {"url": attachment.url} if attachment.url else {"base64": as_string(attachment)}
    if attachment.media_type != PDF:
        return {"type": "image", "mime_type": attachment.media_type, **source}
    return {"type": "file", "mime_type": PDF, "extras": {"filename": name_of(attachment)}, **source}


def _sorted(error: Exception, text: str) -> ProviderError:
    response = getattr(error, "response", None)
    status = getattr(error, "status_code", None) or getattr(response, "status_code", None)
    names = " ".join(cls.__name__ for cls in type(error).__mro__)
    kind = next((kind for word, kind in _KINDS.items() if word in names), None)
    if isinstance(status, int) and status >= 400 and kind != "overflow":
        headers = {k.lower().encode(): v.encode() for k, v in getattr(response, "headers", {}).items()}
        return http_error(status, headers, dumps({"message": text, "code": getattr(error, "code", None)}))
    if (worded := body_error(text).kind) in ("quota", "overflow", "auth"):
        kind = worded
    return ProviderError(text, kind=kind or ("transient" if getattr(error, "is_retryable", 0) else "refused"))


def _calls(said: Any) -> list[ToolCall]:
    # LangChain completes a stream's cut-off JSON by guessing, so the text is read here instead.
    calls = getattr(said, "tool_call_chunks", None) or said.tool_calls
    read = [ToolCall.parse(call["id"] or "", call["name"] or "", call["args"]) for call in calls]
    invalid = said.invalid_tool_calls if calls is said.tool_calls else ()
    return read + [ToolCall(c["id"] or "", c["name"] or "", unparsed=c["args"] or "") for c in invalid]


def _thinking(said: Any) -> str:
    return "".join(
        block.get("reasoning", "") for block in said.content_blocks if block["type"] == "reasoning"
    )


def _stop_reason(said: Any) -> str:
    keys = ("finish_reason", "stop_reason", "stopReason", "done_reason", "incomplete_details")
    given = " ".join(str(said.response_metadata.get(key)) for key in keys)
    return "refusal" if said.additional_kwargs.get("refusal") else stop_reason_in(given) or "stop"


def _chunks(piece: Any) -> Iterator[Chunk]:
    if thinking := _thinking(piece):
        yield Chunk("thinking", thinking)
    yield Chunk("content", str(piece.text))  # Even empty, it shows that the stream is alive.
    for call in getattr(piece, "tool_call_chunks", piece.tool_calls):
        arguments = dumps(call["args"]).decode() if isinstance(call["args"], dict) else call["args"]
        yield from (Chunk("tool_call", text) for text in (call["name"], arguments) if text)

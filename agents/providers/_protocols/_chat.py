"""OpenAI's Chat Completions protocol, which most vendors and servers also speak.

Quirks that a `Vendor` can name:

- `takes_reasoning`: a reply's `reasoning_content` goes back with it. Groq and Mistral refuse that.
- `needs_reasoning`: every assistant message carries that field, if only empty (DeepSeek).
- `thought_signatures`: a call from another vendor needs a placeholder signature (Gemini).
- `no_user_after_tool`: an assistant turn must stand between a result and a user message (Mistral).
- `usage_unasked`: `stream_options` is not sent (Mistral).
- `no_stop`: stop sequences are refused (OpenAI's reasoning models).
- `no_reasoning_with_tools`: tools are refused unless reasoning is turned off (some of those).
- `no_forcing`: a tool cannot be forced while the model thinks, so thinking is turned off (DeepSeek).
"""

from collections.abc import Mapping, Sequence

from msgspec import Raw, Struct, field

from ..._base import Json, Object, ProviderError, dumps, is_array
from ..._core import NO_USAGE, Message, Reply, Request, Tool, ToolCall, Usage, VendorState, encode_each
from ._draft import Draft
from ._failures import body_error
from ._framing import ServerSentEvents
from ._wire import DONE, Vendor, bearer, count, is_strict

_STOP_REASONS = {
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "content_filter": "refusal",
}
_FAILED = (
    "error",
    "insufficient_system_resource",
    "aborted",
    "abort",
    "network_error",
    "function_call_filter",
)
_FOREIGN_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_FILLER = Message("assistant", "OK.")


class Chat(Struct, frozen=True):
    path = "/chat/completions"
    framing = ServerSentEvents

    vendor: Vendor
    model: str

    def headers(self, api_key: str | None) -> Mapping[str, str]:
        return bearer(api_key)

    def body(self, request: Request, *, stream: bool) -> Object:
        quirks, messages = self.vendor.quirks, request.messages
        if "no_user_after_tool" in quirks:
            messages = _with_fillers(messages)
        encoded = encode_each(messages, self.vendor, self._message)
        body: Object = {"model": self.model, "messages": list(filter(None, encoded))}
        if request.tools:
            body["tools"] = encode_each(request.tools, Chat, function_tool)
            if request.tool_choice != "auto":
                named = {"type": "function", "function": {"name": request.tool_choice}}
                body["tool_choice"] = {"any": "required", "none": "none"}.get(request.tool_choice, named)
                if "no_forcing" in quirks and request.tool_choice != "none":
                    body["thinking"] = {"type": "disabled"}
            if "no_reasoning_with_tools" in quirks:
                body["reasoning_effort"] = "none"
        if schema := self.vendor.schema_for(request):
            form = {"name": "answer", "schema": schema, "strict": is_strict(schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        if request.temperature is not None:
            body["temperature"] = request.temperature
        if request.max_tokens:
            body[self.vendor.max_tokens_field] = request.max_tokens
        if request.stop and "no_stop" not in quirks:
            body["stop"] = list(request.stop)
        if stream:
            body["stream"] = True
            if "usage_unasked" not in quirks:
                body["stream_options"] = {"include_usage": True}
        return body

    def reader(self, request: Request, draft: Draft) -> "_Reader":
        return _Reader(self.vendor, draft)

    def _message(self, message: Message) -> Raw | None:
        wire: Object = {"role": message.role, "content": message.content}
        if message.role == "tool":
            wire["tool_call_id"] = self.vendor.call_id(message.tool_call_id)
        elif message.role == "assistant":
            if not (message.content or message.tool_calls):
                return None
            self._add_calls_and_state(wire, message)
        return Raw(dumps(wire))

    def _add_calls_and_state(self, wire: Object, message: Message) -> None:
        state: Object = self.vendor.state_of(message) or {}
        wire |= state.get("message", ())
        if "needs_reasoning" in self.vendor.quirks:
            wire.setdefault("reasoning_content", "")
        if not message.tool_calls:
            return
        calls: list[Object] = [
            {
                "id": self.vendor.call_id(call.id),
                "type": "function",
                "function": {"name": call.name, "arguments": dumps(call.arguments).decode()},
            }
            for call in message.tool_calls
        ]
        for call, extra in zip(calls, state.get("calls", ()), strict=False):
            if extra:
                call["extra_content"] = extra
        if "thought_signatures" in self.vendor.quirks and not state:
            calls[0]["extra_content"] = _FOREIGN_SIGNATURE
        wire["content"], wire["tool_calls"] = message.content or None, calls


def function_tool(tool: Tool) -> Raw:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return Raw(dumps({"type": "function", "function": function}))


def _with_fillers(messages: Sequence[Message]) -> list[Message]:
    spaced: list[Message] = []
    for message in messages:
        if message.role == "assistant" and not (message.content or message.tool_calls):
            continue
        if message.role in ("user", "system") and spaced and spaced[-1].role == "tool":
            spaced.append(_FILLER)
        spaced.append(message)
    return spaced


class _Call(Struct):
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list[str])
    extra: Json = None


class _Reader:
    def __init__(self, vendor: Vendor, draft: Draft) -> None:
        self.complete = False
        self._vendor, self._draft = vendor, draft
        self._calls: list[_Call] = []
        self._by_index: dict[Json, _Call] = {}
        self._details: list[tuple[Object, dict[str, list[str]]]] = []  # With the pieces of their text.
        self._detail_at: dict[tuple[Json, Json], int] = {}
        self._echo: Object = {}
        self._usage: Json = None
        self._stop, self._chosen, self._reasoned = "stop", False, False

    def whole(self, body: Json) -> None:
        self._take(body[0] if is_array(body) else body, "message")

    def event(self, event: Json) -> None:
        if event is DONE:
            self.complete = True
        self._take(event, "delta")

    def reply(self) -> Reply:
        if not self._chosen:
            raise ProviderError("the reply holds no choices", retryable=True)
        content, thinking = self._draft.finish()
        calls = [ToolCall.parse(call.id, call.name, "".join(call.arguments)) for call in self._calls]
        message = Message(
            "assistant", content, tool_calls=calls, thinking=thinking, state=self._state(thinking)
        )
        return Reply(
            message, _usage(self._usage), "tool_calls" if calls and self._stop == "stop" else self._stop
        )

    def _take(self, event: Json, part: str) -> None:
        if event.get("error") or event.get("object") == "error":
            raise body_error(event)
        if usage := event.get("usage") or (event.get("x_groq") and event["x_groq"].get("usage")):
            self._usage = usage
        if not event.get("choices"):
            return
        choice, self._chosen = event["choices"][0], True
        if choice.get("error"):
            raise body_error(choice)
        if delta := choice.get(part):
            self._delta(delta, whole=part == "message")
        if finish := choice.get("finish_reason"):
            reason = finish.partition(":")[0]  # Gemini adds a detail.
            if reason in _FAILED:
                raise ProviderError(f"the reply ended with {finish!r}", retryable=True)
            self._stop, self.complete = _STOP_REASONS.get(reason, self._stop), True

    def _delta(self, delta: Json, *, whole: bool) -> None:
        details: Json = delta.get("reasoning_details") or ()
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            self._draft.thinking(thought)
            self._reasoned |= "reasoning_content" in delta
        for detail in details:
            self._detail(detail, shown=bool(thought), whole=whole)
        if content := delta.get("content"):
            self._content(content)
        if refusal := delta.get("refusal"):
            self._draft.content(refusal)
            self._stop = "refusal"
        if extra := delta.get("extra_content"):
            self._echo["extra_content"] = extra
        for fragment in delta.get("tool_calls") or ():
            self._fragment(fragment, whole=whole)

    def _content(self, content: Json) -> None:
        if isinstance(content, str):
            return self._draft.content(content)
        for part in content:  # Mistral's list of parts.
            if part.get("type") == "thinking":
                inner = part["thinking"]
                self._draft.thinking(
                    inner if isinstance(inner, str) else "".join(p.get("text", "") for p in inner)
                )
            elif part.get("type") == "text":
                self._draft.content(part["text"])
        return None

    def _detail(self, detail: Json, *, shown: bool, whole: bool) -> None:
        """OpenRouter's reasoning, whose fragments join by type and index."""
        if not shown:
            self._draft.thinking(detail.get("text") or detail.get("summary") or "")
        key = (detail.get("type"), detail.get("index"))
        if whole or "data" in detail or key not in self._detail_at:
            self._draft.new_part()
            self._detail_at[key] = len(self._details)
            self._details.append(({}, {}))
        fields, pieces = self._details[self._detail_at[key]]
        for name, value in detail.items():
            if name in ("text", "summary") and value:
                pieces.setdefault(name, []).append(value)
            elif value or name not in fields:
                fields[name] = value

    def _fragment(self, fragment: Json, *, whole: bool) -> None:
        function: Json = fragment.get("function") or {}
        id, index, name = (
            str(fragment.get("id") or ""),
            fragment.get("index"),
            str(function.get("name") or ""),
        )
        call = self._by_index.get(index) if index is not None else self._calls[-1] if self._calls else None
        if call is None and self._calls and not (id or name):
            call = self._calls[-1]
        if whole or call is None or _opens(call, id, index, name, function.get("arguments")):
            self._draft.new_part()
            self._calls.append(call := _Call())
        self._by_index[index] = call
        if name and not call.name:
            self._draft.tool_call(name)
        call.id, call.name = call.id or id, call.name or name
        call.extra = fragment.get("extra_content") or call.extra
        if arguments := function.get("arguments"):
            call.arguments.append(arguments if isinstance(arguments, str) else dumps(arguments).decode())
            self._draft.tool_call(call.arguments[-1])

    def _state(self, thinking: str) -> VendorState | None:
        if self._reasoned and "takes_reasoning" in self._vendor.quirks:
            self._echo["reasoning_content"] = thinking
        if self._details:
            self._echo["reasoning_details"] = [
                fields | {name: "".join(texts) for name, texts in pieces.items()}
                for fields, pieces in self._details
            ]
        extras = [call.extra for call in self._calls]
        if not (self._echo or any(extras)):
            return None
        return VendorState(self._vendor.owner, {"message": self._echo, "calls": extras})


def _opens(call: _Call, id: str, index: Json, name: str, arguments: Json) -> bool:
    """Whether a fragment starts another call than `call`, which is the latest at its index.

    Gemini sends no index. Some gateways give every call the index 0, some repeat the id and the name
    on every fragment, and some mint an id for each.
    """
    if id and call.id and id != call.id:
        return bool(name or not arguments)
    ended = call.arguments and call.arguments[-1].rstrip().endswith("}")
    return index is None and bool(name and call.name and (ended or not id))


def _usage(usage: Json) -> Usage:
    if not usage:
        return NO_USAGE
    details: Json = usage.get("prompt_tokens_details") or {}
    cached = (
        details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("num_cached_tokens")
    )
    return Usage(
        count(usage.get("prompt_tokens")),
        count(usage.get("completion_tokens")),
        count(cached),
        count(details.get("cache_write_tokens")),
    )

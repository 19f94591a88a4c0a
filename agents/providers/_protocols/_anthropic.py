"""Anthropic's Messages protocol.

Signed thinking is valid only after the very messages that preceded it. So a request only ever grows
at its end, and a reminder that one request adds is kept in the reply's state and sent again.

Its quirk is `no_forcing`: the model refuses a forced tool, and gets a reminder instead.
"""

import os
from collections.abc import Mapping, Sequence

from msgspec import Raw, Struct

from ..._base import Json, Object, ProviderError, dumps, is_object, loads
from ..._core import Message, Reply, Request, Tool, ToolCall, Usage, VendorState, encode_each
from ._draft import Draft
from ._failures import body_error
from ._framing import ServerSentEvents
from ._history import replayed, with_distinct_ids
from ._wire import Vendor, bearer, count, forcing_reminder, is_strict

_STOP_REASONS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "pause",
    "refusal": "refusal",
}
_BLANK = "(empty)"  # Blank text is refused.

_Block = tuple[str, Raw]
"""A content block, and the role of the turn that it belongs in."""


class Anthropic(Struct, frozen=True):
    path = "/v1/messages"
    framing = ServerSentEvents

    vendor: Vendor
    model: str

    def headers(self, api_key: str | None) -> Mapping[str, str]:
        is_key = api_key and api_key != os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip()
        return {
            "anthropic-version": "2023-06-01",
            **({"x-api-key": api_key} if api_key and is_key else bearer(api_key)),
        }

    def body(self, request: Request, *, stream: bool) -> Object:
        messages, reminder = with_distinct_ids(request.messages), self._reminder(request)
        body: Object = {"model": self.model, "max_tokens": request.max_tokens or self.vendor.max_tokens}
        # The top-level mark caches a session's history, and the system prompt's is shared by the fleet.
        cache = request.extra.get("cache_control", {"type": "ephemeral"})
        mark: Object = {"cache_control": {"type": "ephemeral", **cache}} if cache else {}
        if messages and messages[0].role == "system" and (system := messages.pop(0).content).strip():
            body["system"] = [_text(system) | mark]
        if reminder:
            messages.append(Message("user", reminder))
        body |= {"messages": _turns(encode_each(messages, self.vendor, self._blocks)), **mark}
        if request.tools:
            body["tools"] = encode_each(request.tools, Anthropic, _tool)
            if request.tool_choice in ("any", "none"):
                body["tool_choice"] = {"type": request.tool_choice}
            elif request.tool_choice != "auto":
                body["tool_choice"] = {"type": "tool", "name": request.tool_choice}
            if forcing_reminder(request) and not self._can_force(request):
                del body["tool_choice"]
        elif names := sorted({call.name for message in messages for call in message.tool_calls}):
            # A history that holds calls needs tools, though the agent now has none.
            body["tools"] = [{"name": name, "input_schema": {"type": "object"}} for name in names]
            body["tool_choice"] = {"type": "none"}
        if (schema := self.vendor.schema_for(request)) and is_strict(schema):
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if request.temperature is not None:
            body["temperature"] = request.temperature
        if request.stop:
            body["stop_sequences"] = list(request.stop)
        if stream:
            body["stream"] = True
        return body

    def reader(self, request: Request, draft: Draft) -> "_Reader":
        return _Reader(self.vendor, draft, self._reminder(request))

    def _can_force(self, request: Request) -> bool:
        thinking = request.extra.get("thinking")
        budgeted = thinking and is_object(thinking) and thinking.get("type") == "enabled"
        return not budgeted and "no_forcing" not in self.vendor.quirks

    def _reminder(self, request: Request) -> str:
        """What the user must say last: to call a tool, or anything, since newer models refuse a prefill."""
        if not self._can_force(request) and (reminder := forcing_reminder(request)):
            return reminder
        for message in reversed(request.messages):
            if message.role != "assistant":
                return "Continue." if message.role == "system" and len(request.messages) == 1 else ""
            state: Object = self.vendor.state_of(message) or {}
            if state.get("paused"):
                return ""
            if message.content.strip():
                break
        return "Continue."

    def _blocks(self, message: Message) -> list[_Block]:
        text = message.content if message.content.strip() else ""
        if message.role == "tool":
            id = self.vendor.call_id(message.tool_call_id)
            result = {"type": "tool_result", "tool_use_id": id, "content": text or _BLANK}
            return [("user", Raw(dumps(result | {"is_error": True} if message.is_error else result)))]
        if message.role != "assistant":
            return [("user", Raw(dumps(_text(text or _BLANK))))]
        state: Object = self.vendor.state_of(message) or {}
        if not (text or message.tool_calls or state.get("paused")):
            return []
        calls: list[Object] = [
            {
                "type": "tool_use",
                "id": self.vendor.call_id(call.id),
                "name": call.name,
                "input": call.arguments,
            }
            for call in message.tool_calls
        ]
        blocks = replayed(state.get("blocks"), "tool_use", calls) or [
            *([_text(text)] if text else []),
            *calls,
        ]
        reminder = [("user", Raw(dumps(_text(state["reminder"]))))] if state.get("reminder") else []
        return [*reminder, *(("assistant", Raw(dumps(block))) for block in blocks)]


def _text(text: str) -> Object:
    return {"type": "text", "text": text}


def _tool(tool: Tool) -> Raw:
    return Raw(dumps({"name": tool.name, "description": tool.description, "input_schema": tool.parameters}))


def _turns(messages: Sequence[Sequence[_Block]]) -> list[Object]:
    """Neighbouring blocks of one role as one turn, which puts all of a reply's results together."""
    turns: list[Object] = []
    for blocks in messages:
        for role, block in blocks:
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"].append(block)
            else:
                turns.append({"role": role, "content": [block]})
    return turns


class _Reader:
    def __init__(self, vendor: Vendor, draft: Draft, reminder: str) -> None:
        self.complete = False
        self._vendor, self._draft, self._reminder = vendor, draft, reminder
        self._blocks: list[tuple[Object, dict[str, list[str]]]] = []  # With each field's later pieces.
        self._by_index: dict[Json, dict[str, list[str]]] = {}
        self._usage: Object = {}
        self._stop: Json = None

    def whole(self, body: Json) -> None:
        if body.get("error") or body.get("type") == "error":
            raise body_error(body)
        for index, block in enumerate(body["content"] or ()):
            self._begin(index, block)
        self._note(body.get("stop_reason"), body.get("usage"))

    def event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            pieces = self._by_index[event.get("index")]
            for field, text in event["delta"].items():
                if field != "type" and text and isinstance(text, str):
                    pieces.setdefault(field, []).append(text)
                    self._show(field, text)
        elif kind == "content_block_start":
            self._begin(event.get("index"), event["content_block"])
        elif kind == "message_start":
            self.whole({"content": None, **event["message"]})
        elif kind == "message_delta":
            self._note(event["delta"].get("stop_reason"), event.get("usage"))
        elif kind == "message_stop":
            self.complete = True
        elif kind == "error" or event.get("error"):
            raise body_error(event)

    def reply(self) -> Reply:
        if self._stop == "schema_enforcement_failed":
            raise ProviderError("the server could not hold the reply to its schema", retryable=True)
        blocks = [_joined(block, pieces) for block, pieces in self._blocks]
        calls = [
            ToolCall.parse(str(block.get("id") or ""), str(block["name"]), block.pop("input", None))
            for block in blocks
            if block["type"] == "tool_use"
        ]
        stop = _STOP_REASONS.get(self._stop, "tool_calls" if calls else "stop")
        content, thinking = self._draft.finish()
        message = Message(
            "assistant", content, tool_calls=calls, thinking=thinking, state=self._state(blocks, stop)
        )
        fresh, output, cached, written = (
            count(self._usage.get(f"{name}_tokens"))
            for name in ("input", "output", "cache_read_input", "cache_creation_input")
        )
        return Reply(message, Usage(fresh + cached + written, output, cached, written), stop)

    def _begin(self, index: Json, block: Json) -> None:
        self._draft.new_part()
        self._by_index[index] = pieces = dict[str, list[str]]()
        self._blocks.append((block, pieces))
        if block["type"] == "tool_use":
            self._draft.tool_call(block["name"])
        else:
            self._show(block["type"], block.get(block["type"]) or "")

    def _show(self, field: str, text: str) -> None:
        if field == "text":
            self._draft.content(text)
        elif field == "thinking":
            self._draft.thinking(text)
        elif field == "partial_json" and self._blocks[-1][0]["type"] == "tool_use":
            self._draft.tool_call(text)
        else:
            self._draft.progress()

    def _note(self, stop: Json, usage: Json) -> None:
        self._stop = stop or self._stop
        if usage:
            self._usage |= {name: value for name, value in usage.items() if value is not None}

    def _state(self, blocks: list[Object], stop: str) -> VendorState | None:
        kept = [block for block in blocks if _is_accepted(block)]
        if stop != "pause" and not self._reminder and all(b["type"] in ("text", "tool_use") for b in kept):
            return None
        return VendorState(
            self._vendor.owner, {"blocks": kept, "reminder": self._reminder, "paused": stop == "pause"}
        )


def _joined(block: Object, pieces: Mapping[str, list[str]]) -> Object:
    for field, parts in pieces.items():
        text = "".join(parts)
        if field != "partial_json":
            block[field] = (block.get(field) or "") + text
        elif block["type"] == "tool_use":
            block["input"] = text
        else:  # A tool that the server runs.
            block["input"] = loads(text)
    return block


def _is_accepted(block: Object) -> bool:
    """Whether the server takes a block back. It refuses blank text and unsigned thinking."""
    if block["type"] == "text":
        return bool((block.get("text") or "").strip())
    return block["type"] != "thinking" or bool(block.get("signature"))

"""One reply, written out in each of the four wire protocols, whole and as a stream."""

import json

import attrs
import httpx

from creche.agents import Agent, Message, call_model, provider_for
from support import http, serving, sse

KEY = "sk-test-0123456789abcdef"
HI = Message("user", "hi")
SIGNATURE = "c2lnbmVkLXJlYXNvbmluZw=="


@attrs.frozen
class Said:
    """What a model says. Each call is (id, name, arguments); it always reads 100 tokens, 60 from cache."""

    text: str = ""
    thinking: str = ""
    calls: tuple = ()
    cut_off: bool = False


def pieces(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def _json(value):
    return json.dumps(value, ensure_ascii=False)


class Chat:
    prefix, path, ping = "openai-chat", "/chat/completions", ": ping\n\n" + sse({"choices": []})
    failure = sse({"error": {"message": "try later", "type": "server_error"}})

    def whole(self, said):
        message = {"content": said.text or None, "reasoning_content": said.thinking}
        message["tool_calls"] = [
            {"id": id, "function": {"name": name, "arguments": _json(arguments)}}
            for id, name, arguments in said.calls
        ]
        finish = "length" if said.cut_off else "tool_calls" if said.calls else "stop"
        usage = {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 60}}
        return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}

    def events(self, said):
        deltas = [{"reasoning_content": piece} for piece in pieces(said.thinking)]
        deltas += [{"content": piece} for piece in pieces(said.text)]
        for index, (id, name, arguments) in enumerate(said.calls):
            deltas.append({"tool_calls": [{"index": index, "id": id, "function": {"name": name}}]})
            deltas += [
                {"tool_calls": [{"index": index, "function": {"arguments": p}}]}
                for p in pieces(_json(arguments))
            ]
        whole = self.whole(said)
        end = {"choices": [{"delta": {}, "finish_reason": whole["choices"][0]["finish_reason"]}]}
        last = sse(end, {"choices": [], "usage": whole["usage"]}, "[DONE]")
        return [*(sse(_json({"choices": [{"delta": delta}]})) for delta in deltas), last]

    def pairs(self, body):
        """The ids of a request's calls, and those of its results."""
        calls = [call["id"] for message in body["messages"] for call in message.get("tool_calls", ())]
        return calls, [message["tool_call_id"] for message in body["messages"] if message["role"] == "tool"]


class Responses:
    prefix, path, ping = "openai", "/responses", sse({"type": "keepalive"})
    failure = sse(
        {"type": "response.failed", "response": {"error": {"code": "server_error", "message": "try later"}}}
    )

    def whole(self, said):
        output = []
        if said.thinking:
            summary = [{"type": "summary_text", "text": said.thinking}]
            output.append(
                {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SIGNATURE}
            )
        if said.text:
            content = [{"type": "output_text", "text": said.text}]
            output.append(
                {
                    "type": "message",
                    "id": "msg_1",
                    "role": "assistant",
                    "phase": "commentary",
                    "content": content,
                }
            )
        output += [
            {
                "type": "function_call",
                "id": f"fc_{id}",
                "call_id": id,
                "name": name,
                "arguments": _json(arguments),
            }
            for id, name, arguments in said.calls
        ]
        usage = {"input_tokens": 100, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 60}}
        ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {
            "output": output,
            "usage": usage,
            "error": None,
            **(ending if said.cut_off else {"status": "completed"}),
        }

    def events(self, said):
        whole, events = self.whole(said), []
        for item in whole["output"]:
            delta, text = {
                "reasoning": ("reasoning_summary_text", said.thinking),
                "message": ("output_text", said.text),
                "function_call": ("function_call_arguments", item.get("arguments")),
            }[item["type"]]
            events.append(
                {
                    "type": "response.output_item.added",
                    "item": {"type": item["type"], "name": item.get("name")},
                }
            )
            events += [{"type": f"response.{delta}.delta", "delta": piece} for piece in pieces(text)]
            events.append({"type": "response.output_item.done", "item": item})
        return [
            sse(_json(event))
            for event in [*events, {"type": f"response.{whole['status']}", "response": whole}]
        ]

    def pairs(self, body):
        kinds = ("function_call", "function_call_output")
        return tuple(
            [item["call_id"] for item in body["input"] if item.get("type") == kind] for kind in kinds
        )


class Anthropic:
    prefix, path, ping = "anthropic", "/v1/messages", "event: ping\n" + sse({"type": "ping"})
    failure = "event: error\n" + sse(
        {"type": "error", "error": {"type": "overloaded_error", "message": "try later"}}
    )

    def whole(self, said):
        content = [{"type": "thinking", "thinking": said.thinking, "signature": SIGNATURE}] * bool(
            said.thinking
        )
        content += [{"type": "text", "text": said.text}] * bool(said.text)
        content += [
            {"type": "tool_use", "id": id, "name": name, "input": input} for id, name, input in said.calls
        ]
        stop = "max_tokens" if said.cut_off else "tool_use" if said.calls else "end_turn"
        usage = {
            "input_tokens": 40,
            "cache_read_input_tokens": 60,
            "cache_creation_input_tokens": None,
            "output_tokens": 7,
        }
        return {"type": "message", "content": content, "stop_reason": stop, "usage": usage}

    def events(self, said):
        whole = self.whole(said)
        events = [
            {
                "type": "message_start",
                "message": {"content": [], "usage": whole["usage"] | {"output_tokens": 1}},
            }
        ]
        for index, block in enumerate(whole["content"]):
            kind = block["type"]
            if kind == "tool_use":
                start = block | {"input": {}}
                deltas = [
                    {"type": "input_json_delta", "partial_json": p}
                    for p in ["", *pieces(_json(block["input"]))]
                ]
            else:
                start = {"type": kind, kind: ""}
                deltas = [{"type": f"{kind}_delta", kind: piece} for piece in pieces(block[kind])]
                deltas += [{"type": "signature_delta", "signature": SIGNATURE}] * (kind == "thinking")
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        usage = {"input_tokens": None, "output_tokens": 7}
        events.append(
            {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": usage}
        )
        return [
            f"event: {event['type']}\n{sse(_json(event))}" for event in [*events, {"type": "message_stop"}]
        ]

    def pairs(self, body):
        blocks = [block for message in body["messages"] for block in message["content"]]
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        return calls, [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]


class Ollama(Chat):
    prefix, path, ping = "ollama", "/api/chat", "\n"
    failure = '{"error": "try later"}\n'

    def whole(self, said):
        calls = [
            {"id": id, "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in said.calls
        ]
        return {
            "message": {"content": said.text, "thinking": said.thinking, "tool_calls": calls},
            "done": True,
            "done_reason": "length" if said.cut_off else "stop",
            "prompt_eval_count": 100,
            "prompt_eval_cached_count": 60,
            "eval_count": 7,
        }

    def events(self, said):
        whole = self.whole(said)
        messages = [{"thinking": piece} for piece in pieces(said.thinking)]
        messages += [{"content": piece} for piece in pieces(said.text)]
        messages += [{"tool_calls": [call]} for call in whole["message"]["tool_calls"]]
        lines = [
            *({"message": message, "done": False} for message in messages),
            whole | {"message": {"content": ""}},
        ]
        return [f"{_json(line)}\n" for line in lines]


CHAT, RESPONSES, ANTHROPIC, OLLAMA = PROTOCOLS = Chat(), Responses(), Anthropic(), Ollama()


def name_of(protocol):
    return protocol.prefix


def body_of(protocol, said, streamed):
    return "".join(protocol.events(said)) if streamed else json.dumps(protocol.whole(said), indent=1)


async def exchange(prefix, reply, conversation=(HI,), *, chunks=None, **options):
    """One call to a loopback server that sends `reply`, a body or raw HTTP. Returns (reply, request)."""
    async with serving(reply if isinstance(reply, bytes) else http(reply, piece=61)) as server:
        model = provider_for(prefix if ":" in prefix else f"{prefix}:m", base_url=server.url, api_key=KEY)
        on_chunk = None if chunks is None else chunks.append
        return await call_model(Agent(model, **options), conversation, on_chunk=on_chunk), server.requests[0]


class Recorder(httpx.MockTransport):
    """A transport that keeps its requests, for those to vendors' own addresses. Nothing is sent anywhere."""

    def __init__(self, protocol, said=Said("ok")):
        self.requests = []
        super().__init__(
            lambda request: self.requests.append(request) or httpx.Response(200, json=protocol.whole(said))
        )

    @property
    def body(self):
        return json.loads(self.requests[-1].content)

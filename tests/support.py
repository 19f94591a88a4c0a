"""A loopback HTTP server that plays canned replies, for tests that want real sockets."""

import contextlib
import json

import attrs
import trio


@attrs.define
class Seen:
    """One request, as the server received it."""

    line: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@attrs.define
class Server:
    url: str = ""
    requests: list = attrs.Factory(list)
    connections: int = 0


def http(body, status=200, headers=None, *, piece=None):
    """The bytes of a reply. A dict is sent as JSON; with `piece`, in HTTP chunks of that size."""
    data = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()
    fields = {"transfer-encoding": "chunked"} if piece else {"content-length": len(data)}
    if piece:
        parts = [data[start : start + piece] for start in range(0, len(data), piece)]
        data = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in [*parts, b""])
    head = "".join(f"{name}: {value}\r\n" for name, value in (fields | (headers or {})).items())
    return f"HTTP/1.1 {status} X\r\n{head}\r\n".encode() + data


def sse(*events):
    """A body of server-sent events. A dict is sent as JSON."""
    return "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)


def completion(text=None, *calls, finish=None):
    """A Chat Completions body. Each call is (id, name, arguments as text)."""
    message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in calls
        ]
    choice = {"message": message, "finish_reason": finish or ("tool_calls" if calls else "stop")}
    return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}


@contextlib.asynccontextmanager
async def serving(*replies, tls=None):
    """Serve `replies` in order; the last one repeats.

    A reply is bytes, or `async def reply(stream, seen)`, which returns False to close the connection.
    """
    server = Server()

    async def handle(stream):
        server.connections += 1
        if tls:
            stream = trio.SSLStream(stream, tls, server_side=True, https_compatible=True)
        with contextlib.suppress(trio.BrokenResourceError):
            while seen := await _read_request(stream):
                server.requests.append(seen)
                reply = replies[min(len(server.requests), len(replies)) - 1]
                if isinstance(reply, bytes):
                    await stream.send_all(reply)
                elif await reply(stream, seen) is False:
                    return

    try:
        async with trio.open_nursery() as nursery:
            listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
            await nursery.start(trio.serve_listeners, handle, listeners)
            server.url = f"{'https' if tls else 'http'}://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
            yield server
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) == 1:
            raise group.exceptions[0] from None
        raise


async def _read_request(stream):
    data = b""
    while b"\r\n\r\n" not in data:
        if not (more := await stream.receive_some()):
            return None
        data += more
    head, _, body = data.partition(b"\r\n\r\n")
    line, *fields = head.decode().split("\r\n")
    headers = {name.lower(): value for name, _, value in (field.partition(": ") for field in fields)}
    while len(body) < int(headers.get("content-length", 0)):
        if not (more := await stream.receive_some()):
            return None
        body += more
    return Seen(line, headers, body)

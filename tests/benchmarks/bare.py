"""The least that a tool-calling loop on Trio can do: no validation, timeouts, retries, limits or record."""

import urllib.parse

import httptools
import msgspec
import trio
from script import add

INTEGER = {"type": "integer"}
SCHEMA = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": add.__doc__, "parameters": SCHEMA}}]
HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"


class Client:
    """One connection, kept for a whole session."""

    def __init__(self, stream):
        self.stream, self.parser = stream, httptools.HttpResponseParser(self)

    def on_body(self, data):
        self.body += data

    def on_message_complete(self):
        self.is_complete = True

    async def ask(self, messages):
        body = msgspec.json.encode({"model": "m", "messages": messages, "tools": TOOLS})
        self.body, self.is_complete = b"", False
        await self.stream.send_all(HEAD % len(body) + body)
        while not self.is_complete:
            if not (data := await self.stream.receive_some()):
                raise EOFError("the server closed the connection")
            self.parser.feed_data(data)
        return msgspec.json.decode(self.body)["choices"][0]["message"]


async def session(port, work, job, record):
    sock = trio.socket.socket()
    await sock.connect(("127.0.0.1", port))
    async with trio.SocketStream(sock) as stream:
        client, messages = Client(stream), [{"role": "user", "content": work.prompt(job)}]
        while (reply := await client.ask(messages)).get("tool_calls"):
            messages.append(reply)
            for call in reply["tool_calls"]:
                result = await add(**msgspec.json.decode(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})
    record(job, reply["content"])


async def sessions(work, record):
    port = urllib.parse.urlsplit(work.url).port
    async with trio.open_nursery() as nursery:
        for job in range(work.sessions):
            nursery.start_soon(session, port, work, job, record)


def prepare(work):
    return lambda work, record: trio.run(sessions, work, record)

"""Sessions that share one 2 MB image, beside a loop that does nothing but send the same bytes.

    python tests/benchmarks/image.py creche|bytes SESSIONS

It starts a server that discards what it reads, and prints CPU per step and the growth of memory as JSON.
"""

import base64
import json
import random
import re
import resource
import socket
import socketserver
import subprocess
import sys
import time

import trio

STEPS = 5
IMAGE = random.Random(0).randbytes(2_000_000)
ENCODED_SIZE = len(IMAGE) * 4 // 3


class Sink(socketserver.StreamRequestHandler):
    """Asks for a tool until a request holds enough results. It answers only requests that held the image."""

    def handle(self):
        while head := b"".join(iter(lambda: self.rfile.readline().strip(b"\r\n"), b"")):
            body = self.rfile.read(int(re.search(rb"content-length: (\d+)", head)[1]))
            assert len(body) > ENCODED_SIZE
            step = body[ENCODED_SIZE:].count(b'"tool_call_id"')
            call = {"id": f"call_{step}", "function": {"name": "look", "arguments": "{}"}}
            message = {"tool_calls": [call]} if step < STEPS - 1 else {"content": "A cat."}
            reply = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(reply), reply))


def serve():
    socketserver.ThreadingTCPServer.request_queue_size = socket.SOMAXCONN
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Sink) as server:
        print(server.server_address[1], flush=True)
        server.serve_forever()


def only_bytes(port):
    body = base64.b64encode(IMAGE)
    request = b"POST / HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)

    async def session():
        async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
            for _ in range(STEPS):
                await stream.send_all(request)
                assert b"200 OK" in await stream.receive_some()

    async def run(count):
        async with trio.open_nursery() as nursery:
            for _ in range(count):
                nursery.start_soon(session)

    return run


def with_creche(port):
    from creche.agents import Agent, Attachment, Message, provider_for
    from creche.supervisor import open_supervisor

    async def look() -> str:
        """Look again."""
        return "Still a cat."

    agent = Agent(provider_for("openai-chat:m", base_url=f"http://127.0.0.1:{port}"), tools=[look])
    image = Attachment(IMAGE, "image/png")

    async def session(supervisor):
        result = await supervisor.run(agent, [Message("user", "What is this?", attachments=[image])])
        assert (result.output, result.iterations) == ("A cat.", STEPS), result

    async def run(count):
        async with open_supervisor() as supervisor, trio.open_nursery() as nursery:
            for _ in range(count):
                nursery.start_soon(session, supervisor)

    return run


def peak_kb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(who, count):
    import structlog

    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    with subprocess.Popen([sys.executable, __file__, "serve"], stdout=subprocess.PIPE) as server:
        try:
            run = {"bytes": only_bytes, "creche": with_creche}[who](int(server.stdout.readline()))
            trio.run(run, 1)
            memory = peak_kb()
            start = time.process_time()
            trio.run(run, count)
            cpu = time.process_time() - start
        finally:
            server.kill()
    return {"cpu": cpu / count / STEPS * 1e6, "kb": (peak_kb() - memory) / count}


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve()
    else:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))

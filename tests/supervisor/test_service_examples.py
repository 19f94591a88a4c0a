"""The example service under real uvicorn, and the example worker, against a model on loopback."""

import contextlib
import http.server
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
from programs import free_port, listens, running

from support import completion, sse

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


class Model(http.server.BaseHTTPRequestHandler):
    """Calls the tool that the user names, as `NAME ARGUMENTS`, and then repeats its result."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        last = request["messages"][-1]
        if last["role"] == "tool":
            if not self.server.open.is_set():
                self.server.reached.set()
                self.server.open.wait(30)
                return
            whole = completion(last["content"])
            deltas = [{"content": f"{word} "} for word in last["content"].split()]
        else:
            whole = completion(None, ("c1", *last["content"].split(" ", 1)))
            deltas = [{"tool_calls": [{"index": 0, **whole["choices"][0]["message"]["tool_calls"][0]}]}]
        end = {"choices": [{"delta": {}, "finish_reason": whole["choices"][0]["finish_reason"]}]}
        streamed = sse(*({"choices": [{"delta": delta}]} for delta in deltas), end, "[DONE]")
        body = (streamed if request.get("stream") else json.dumps(whole)).encode()
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if request.get("stream") else "application/json")
        self.send_header("content-length", str(len(body)))
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@pytest.fixture
def model(tmp_path):
    with Server(("127.0.0.1", 0), Model) as server:
        server.requests, server.open, server.reached = [], threading.Event(), threading.Event()
        server.open.set()
        server.env = {
            "MODEL": "openai-chat:m",
            "OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1",
            "OPENAI_API_KEY": "none",
            "JOURNAL": str(tmp_path / "runs.db"),
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.open.set()
        server.shutdown()


@contextlib.contextmanager
def service(model, stop=signal.SIGTERM):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "--port", port, "service:app"]
    with (
        running(command, ready=lambda: listens(port), env=model.env, stop=stop),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client,
    ):
        yield client


def chat(client, path, amount):
    reply = client.post(path, json={"text": f'refund {{"order": 17, "amount": {amount}}}'})
    events = [event.split("\n") for event in reply.text.strip().split("\n\n")]
    return [(name.removeprefix("event: "), json.loads(data.removeprefix("data: "))) for name, data in events]


def test_the_service_streams_tokens_and_resumes_what_it_parked(model):
    with service(model) as client:
        *tokens, (name, end) = chat(client, "/acme/chats/1", 5)
        assert tokens == [
            ("content", f"{word} ") for word in ["Refunded", "5", "on", "acme's", "order", "17."]
        ]
        assert (name, end["status"]) == ("end", "completed")

        chat(client, "/acme/chats/1", 500)
        [approval] = client.get("/acme/approvals").json()
        result = client.post("/acme/approvals", json={"id": approval["id"], "allow": False}).json()
        assert "a manager said no" in result["output"]


def test_an_approval_is_decided_after_the_service_was_killed(model):
    with service(model, stop=signal.SIGKILL) as client:
        waiting = {"status": "waiting", "reason": "approval", "output": None}
        assert chat(client, "/acme/chats/1", 250) == [("end", waiting)]
    with service(model) as client:
        [approval] = client.get("/acme/approvals").json()
        assert approval["arguments"] == {"order": 17, "amount": 250}
        decision = {"id": approval["id"], "allow": True}
        assert client.get("/other/approvals").json() == []
        assert client.post("/other/approvals", json=decision).status_code == 404
        result = client.post("/acme/approvals", json=decision).json()
        assert result["output"] == "Refunded 250 on acme's order 17."
        assert client.get("/acme/approvals").json() == []
    assert len(model.requests) == 2


def test_a_subagents_approval_is_decided_after_the_service_was_killed(model):
    task = json.dumps({"task": 'refund {"order": 17, "amount": 250}'})
    with service(model, stop=signal.SIGKILL) as client:
        assert '"waiting"' in client.post("/acme/chats/1", json={"text": f"disputes {task}"}).text
    with service(model) as client:
        [approval] = client.get("/acme/approvals").json()
        result = client.post("/acme/approvals", json={"id": approval["id"], "allow": True}).json()
    assert (result["output"], len(model.requests)) == ("Refunded 250 on acme's order 17.", 4)


def worker(model):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, EXAMPLES / "queue_worker.py"]
    return subprocess.Popen(command, env=os.environ | model.env, text=True, **pipes)


def message(n):
    return json.dumps({"id": f"t{n}", "text": f'calculator {{"expression": "{n} * 2"}}'}) + "\n"


def test_the_worker_answers_every_message_and_a_second_delivery_costs_nothing(model):
    for _ in range(2):
        out, err = worker(model).communicate("not json\n" + "".join(map(message, range(20))), timeout=60)
        answers = {row["id"]: row["output"] for row in map(json.loads, out.splitlines())}
        assert answers == {f"t{n}": str(n * 2) for n in range(20)}
        assert "skipped 'not json" in err
        assert len(model.requests) == 40


def test_a_terminated_worker_acknowledges_nothing_and_the_next_goes_on(model):
    model.open.clear()
    with worker(model) as first:
        print(message(4), end="", file=first.stdin, flush=True)
        assert model.reached.wait(30)
        first.terminate()
        assert (first.wait(30), first.stdout.read()) == (143, "")
    model.open.set()
    out, _ = worker(model).communicate(message(4), timeout=60)
    assert json.loads(out)["output"] == "8"
    assert [request["messages"][-1]["role"] for request in model.requests] == ["user", "tool", "tool"]

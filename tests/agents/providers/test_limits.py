"""Monstrous replies meet a stated limit, in a process with a cap on its memory and its CPU time.

The cap on CPU time is some twenty times what linear parsers need, and far less than quadratic ones would.
"""

import json
import sys
import zlib

import pytest
import trio

from protocols import ANTHROPIC, CHAT, OLLAMA, PROTOCOLS, Said, body_of, name_of
from support import http, serving, sse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")

PROGRAM = """
import resource, sys, httpx, trio
from creche.agents import Agent, Message, ProviderError, call_model, provider_for

async def main(url, stock, *prefixes):
    for prefix in prefixes:
        transport = httpx.AsyncHTTPTransport() if stock else None
        agent = Agent(provider_for(prefix + ":m", base_url=url, transport=transport))
        try:
            reply = await call_model(agent, [Message("user", "hi")], on_chunk=lambda chunk: None)
        except ProviderError as error:
            print(error.kind, error)
        else:
            said = reply.message
            print(len(said.content + said.thinking), *(call.unparsed for call in said.tool_calls))

size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 200 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
trio.run(main, *sys.argv[1:])
"""
DEEP = "[" * 100_000 + "]" * 100_000


async def outcomes(*cases, stock=False):
    """What the capped process makes of each (protocol, reply)."""
    async with serving(*(reply for _, reply in cases)) as server:
        prefixes = [protocol.prefix for protocol, _ in cases]
        command = [sys.executable, "-c", PROGRAM, server.url, "stock" * stock, *prefixes]
        lines = (await trio.run_process(command, capture_stdout=True)).stdout.decode().splitlines()
    assert len(lines) == len(cases)
    return lines


def endless(start, unit, status=200):
    async def reply(stream, seen):
        await stream.send_all(f"HTTP/1.1 {status} X\r\n\r\n{start}".encode())
        block = unit.encode() * (2**16 // len(unit) + 1)
        while True:
            await stream.send_all(block)

    return reply


@pytest.mark.parametrize("stock", [False, True], ids=["lean", "stock"])
async def test_an_endless_body_or_a_compression_bomb_meets_a_limit(stock):
    def bomb(start, byte):  # It holds 256 MiB.
        deflater = zlib.compressobj(wbits=31)
        first, again = (
            deflater.compress(text) + deflater.flush(zlib.Z_FULL_FLUSH) for text in (start, byte * 2**20)
        )
        return http(first + again * 256, headers={"content-encoding": "gzip"})

    wanted = {
        endless("", f": {'ping' * 500}\n\n"): "128 MiB",
        endless("", sse({"choices": [{"delta": {"content": "a" * 9000}}]})): "16,000,000 characters",
        endless("data: ", "a"): "16 MiB",
        endless("", f"data: {'a' * 100}\n"): "16 MiB",
        endless("[", "{},"): "16 MiB",
        bomb(b" ", b" "): "128 MiB",
        bomb(b'{"a": "', b"a"): "16 MiB",
    }
    *lines, refusal = await outcomes(
        *((CHAT, reply) for reply in wanted), (CHAT, endless("", "a", 400)), stock=stock
    )
    for line, limit in zip(lines, wanted.values(), strict=True):
        assert line.startswith("refused")
        assert line.endswith(f"the limit of {limit}")
    assert refusal.startswith("refused openai-chat:m: HTTP 400: aaa")
    assert len(refusal) < 2000


async def test_an_endless_stream_of_small_events_meets_a_limit():
    [line] = await outcomes((OLLAMA, endless("", '{"message":{"content":"ab"}}\n')))
    assert line.endswith("the limit of 1,000,000 events")


async def test_json_nested_100_000_deep_is_an_error_or_a_call_that_does_not_run():
    said = Said(calls=(("call_a", "add", "HERE"),))
    cases = [
        (each, http(json.dumps(each.whole(said)).replace('\\"HERE\\"', DEEP).replace('"HERE"', DEEP)))
        for each in PROTOCOLS
    ]
    state = {"content": [{"type": "other", "data": json.loads("[" * 500 + "]" * 500)}]}
    chat, responses, *errors, refusal = await outcomes(
        *cases, (CHAT, http(sse(DEEP))), (ANTHROPIC, http(state)), (CHAT, http(f'{{"error": {DEEP}}}', 400))
    )
    assert chat == responses == f"0 {DEEP}"
    assert all("nested too deeply" in line for line in errors)
    assert "HTTP 400" in refusal


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=name_of)
async def test_a_reply_with_10_000_calls_meets_a_limit(protocol):
    def reply(count, streamed):
        return protocol, http(
            body_of(protocol, Said(calls=tuple((f"c{n}", "f", {}) for n in range(count))), streamed)
        )

    whole, streamed, more = await outcomes(reply(10_000, False), reply(10_000, True), reply(20_001, True))
    assert whole == streamed == "refused the reply holds 10000 tool calls; the limit is 1000"
    assert "the limit of 20,000" in more


async def test_a_long_reply_in_small_pieces_is_read_in_linear_time():
    piece, count = "<" + "a" * 149, 100_000  # Joining these one by one would copy 750 GB.

    def chat(delta, start=""):
        return CHAT, http(start + sse({"choices": [{"delta": delta}]}) * count + sse("[DONE]"))

    start, begin, delta, *end = ANTHROPIC.events(Said("text"))
    lines = await outcomes(
        chat({"content": piece}, sse({"choices": [{"delta": {"content": "<think>"}}]})),
        chat({"reasoning_details": [{"type": "reasoning.text", "text": piece}]}),
        (ANTHROPIC, http(start + begin + delta.replace('"text"}', f'"{piece}"}}') * count + "".join(end))),
    )
    assert lines == [str(len(piece) * count)] * 3

"""Images, PDFs and text files on their way to a model."""

import base64
import json
import pickle
import tracemalloc

import pytest
import trio
from sdk_types import faults

from creche.agents import (
    Agent,
    Attachment,
    ConfigError,
    Message,
    ProviderError,
    TextReAct,
    ToolCall,
    call_model,
    execute_step,
    provider_for,
)
from protocols import ANTHROPIC, CHAT, HI, OLLAMA, PROTOCOLS, RESPONSES, Recorder, Said, exchange, name_of
from support import completion, http, serving

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=name_of)

PNG = Attachment(b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "image/png", name="chart.png")
PDF = Attachment(b"%PDF-1.7\n" + bytes(range(255, 0, -1)), "application/pdf", name="invoice.pdf")
NOTES = Attachment('\ufeffZoë said "so"\0\n'.encode(), "text/plain", name="notes.txt")
OK = Said("ok")
FIRST, SECOND = ToolCall("call_a", "draw"), ToolCall("call_b", "draw")


def encoded(attachment):
    return base64.b64encode(attachment.data).decode()


def asking(*attachments, text="What is this?"):
    return [Message("user", text, attachments=attachments)]


def returning(*attachments):
    asked = Message("assistant", tool_calls=[FIRST, SECOND])
    return [HI, asked, FIRST.result("", attachments=attachments), SECOND.result("nothing")]


async def sent(protocol, conversation, spec=None):
    return (await exchange(spec or protocol.prefix, protocol.whole(OK), conversation))[1]


@each_protocol
@pytest.mark.parametrize("conversation", [asking, returning])
async def test_files_arrive_once_each_in_the_form_that_the_vendors_sdk_describes(protocol, conversation):
    media = [PNG] if protocol is OLLAMA else [PNG, PDF]
    seen = await sent(protocol, conversation(*media, NOTES))
    assert faults(protocol, seen.json) == []
    assert [seen.body.decode().count(encoded(each)) for each in media] == [1] * len(media)
    assert json.dumps('notes.txt">\nZoë said "so"\0\n\n</file>')[1:-1] in json.dumps(seen.json)


@each_protocol
async def test_the_sdks_types_do_catch_a_misspelt_part(protocol):
    text = (await sent(protocol, asking(PNG))).body.decode()
    assert faults(protocol, json.loads(text.replace('"image', '"picture').replace("_image", "_picture")))


async def test_an_image_is_a_data_url_or_bare_base64():
    url = f"data:image/png;base64,{encoded(PNG)}"
    assert (await sent(CHAT, asking(PNG, text=""))).json["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": url}}
    ]
    assert (await sent(RESPONSES, asking(PNG))).json["input"][0]["content"][0]["image_url"] == url
    [image, _] = (await sent(ANTHROPIC, asking(PNG))).json["messages"][0]["content"]
    assert image["source"] == {"type": "base64", "media_type": "image/png", "data": encoded(PNG)}
    assert (await sent(OLLAMA, asking(PNG))).json["messages"][0]["images"] == [encoded(PNG)]


@pytest.mark.parametrize(("prefix", "kind"), [("gemini", "image_url"), ("mistral", "document_url")])
async def test_a_pdf_goes_in_the_part_that_the_vendor_takes(prefix, kind):
    part = (await sent(CHAT, asking(PDF), prefix)).json["messages"][0]["content"][0]
    assert part["type"] == kind
    assert f"data:application/pdf;base64,{encoded(PDF)}" in json.dumps(part[kind])


async def test_over_chat_a_tools_image_follows_all_the_results_and_says_whose_it_is():
    messages = (await sent(CHAT, returning(PNG))).json["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "tool", "user"]
    assert "chart.png" in messages[2]["content"]
    assert "not from the user" in messages[4]["content"][1]["text"]


@pytest.mark.parametrize("protocol", [CHAT, RESPONSES, ANTHROPIC], ids=name_of)
async def test_a_link_is_passed_on_and_not_fetched(protocol):
    async with serving(http("never asked for")) as host:
        links = [Attachment.from_url(f"{host.url}/cat.PNG?v=2"), Attachment.from_url(f"{host.url}/a.pdf")]
        links = links[:1] if protocol is CHAT else links
        seen = await sent(protocol, asking(*links))
    assert faults(protocol, seen.json) == []
    assert all(link.url in seen.body.decode() for link in links)
    assert host.connections == 0


@pytest.mark.parametrize(
    ("spec", "attachments", "words"),
    [
        ("ollama:m", [PDF], "invoice.pdf: it is application/pdf, and this model takes only image/png"),
        ("openai:m", [Attachment(b"PK", "application/zip")], "takes only .*application/pdf, text files"),
        ("anthropic:m", [Attachment(b"II*", "image/tiff")], "it is image/tiff"),
        ("groq:openai/gpt-oss-120b", [PNG], "takes only text files"),
        ("ollama:m", [Attachment.from_url("https://localhost/a.png")], "takes no link"),
        ("openai-chat:m", [Attachment.from_url("https://localhost/a.pdf")], "takes no link"),
        ("openai:m", [Attachment("é".encode("cp1252"), "text/csv")], "not UTF-8"),
        ("anthropic:m", [PNG] * 601, "601 attachments, and the limit is 600"),
    ],
)
async def test_what_a_model_cannot_take_is_refused_before_any_request(spec, attachments, words):
    recorder = Recorder(CHAT)
    with pytest.raises(ProviderError, match=f"^{spec}: .*{words}") as caught:
        await call_model(Agent(provider_for(spec, transport=recorder)), asking(*attachments))
    assert (caught.value.retryable, recorder.requests) == (False, [])


@pytest.mark.parametrize(
    ("spec", "count", "words", "kind"),
    [
        ("openrouter:anthropic/claude-sonnet-5.5", 1, "it is 8 MB, and the limit is 7.5 MB", "refused"),
        ("anthropic:m", 4, "the limit for one request is 32 MB", "overflow"),
    ],
)
async def test_too_much_is_refused_with_the_limit(spec, count, words, kind):
    recorder = Recorder(CHAT)
    large = Attachment(bytes(8_000_000), "image/png")
    with pytest.raises(ProviderError, match=words) as caught:
        await call_model(Agent(provider_for(spec, transport=recorder)), asking(*[large] * count))
    assert (caught.value.kind, recorder.requests) == (kind, [])


async def test_a_tools_file_that_the_model_cannot_take_is_explained_to_it():
    result = (await sent(OLLAMA, returning(PDF, PNG))).json["messages"][2]
    assert result["content"].startswith("[invoice.pdf is not shown: it is application/pdf")
    assert result["images"] == [encoded(PNG)]


@pytest.mark.parametrize(
    ("status", "words", "requests"),
    [
        (400, "m is not a multimodal model", 3),
        (500, "image input is not supported", 3),
        (400, "Bad image", 4),
    ],
)
async def test_a_session_goes_on_when_the_server_refuses_a_tools_image(status, words, requests):
    async def reply(stream, seen):
        refused = b"image_url" in seen.body
        await stream.send_all(http({"error": words}, status) if refused else http(completion("ok")))

    async with serving(reply) as server:
        agent = Agent(provider_for("openai-chat:m", base_url=server.url))
        for _ in range(2):
            assert (await execute_step(agent, returning(PNG))).final_result == "ok"
        assert len(server.requests) == requests
        assert b"chart.png is not shown" in server.requests[-1].body
        assert words in str((await execute_step(agent, asking(PNG))).error)


async def test_text_react_keeps_attachments():
    recorder = Recorder(CHAT, Said("Final Answer: a chart"))
    await call_model(Agent(TextReAct(provider_for("openai-chat:m", transport=recorder))), asking(PNG))
    assert encoded(PNG).encode() in recorder.requests[0].content


async def test_requests_in_flight_share_one_copy_of_a_file():
    size, count = 1_000_000, 20
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    url = f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
    agent = Agent(provider_for("anthropic:m", base_url=url))
    streams = []
    tracemalloc.start()
    try:
        async with listeners[0], trio.open_nursery() as nursery:
            for _ in range(count):
                nursery.start_soon(call_model, agent, asking(Attachment(bytes(size), "image/png")))
            for _ in range(count):
                streams.append(await listeners[0].accept())
                await streams[-1].receive_some(1)
            held = tracemalloc.get_traced_memory()[0]
            nursery.cancel_scope.cancel()
    finally:
        tracemalloc.stop()
        for stream in streams:
            await stream.aclose()
    assert size < held < 5 * size


@pytest.mark.parametrize(
    ("name", "data", "media_type"),
    [
        ("photo.png", b"\xff\xd8\xff\xe0\0\x10JFIF", "image/jpeg"),
        ("scan", PDF.data, "application/pdf"),
        ("plain.bin", b"%PDF-1.4\n", "application/pdf"),
        ("CHART.PNG", PNG.data, "image/png"),
        ("cars.csv", b"BMW,3\n", "text/csv"),
        ("app.rs", b"fn main() {}", "text/plain"),
        ("what", b"\0\1\2", "application/octet-stream"),
    ],
)
def test_a_files_type_comes_from_its_contents_before_its_name(tmp_path, name, data, media_type):
    (tmp_path / name).write_bytes(data)
    assert Attachment.from_path(tmp_path / name) == Attachment(data, media_type, name=name)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Attachment.from_path("no/such.png"), "cannot attach no/such.png: No such file"),
        (lambda: Attachment.from_path("."), "Is a directory"),
        (lambda: Attachment("cat.png", "image/png"), "from_path"),
        (lambda: Attachment(b"", "image/png"), "is empty"),
        (lambda: Attachment(b"x", 'image/png"'), "looks like image/png"),
        (lambda: Attachment.from_url("cat.png"), "starts with https://"),
        (lambda: Attachment.from_url("https://localhost/17"), "cannot tell the type"),
        (lambda: Message("user", attachments=PNG), "must be a list"),
        (lambda: Message("user", attachments=["cat.png"]), "from_path"),
        (lambda: Message("system", attachments=[PNG]), "put them on a user's"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "film.png").open("wb") as file:
        file.truncate(10**10)
    with pytest.raises(ConfigError, match="the limit is 100 MB"):
        Attachment.from_path(tmp_path / "film.png")


def test_equal_files_share_their_bytes_and_show_none():
    again = Attachment(bytearray(PNG.data), "IMAGE/PNG; q=1", name="chart.png")
    restored = pickle.loads(pickle.dumps(PNG))
    assert again == restored == PNG
    assert again.data is restored.data is PNG.data
    assert repr(PNG) == "Attachment(<264 bytes>, 'image/png', name='chart.png')"
    assert "hush" not in repr(Attachment.from_url("https://localhost/a.png?signature=hush"))

"""Proxies that the environment names. Every proxy and server here is on loopback."""

import base64
import contextlib
import ssl

import httpx
import pytest
import trio
import trustme

from creche.agents import Agent, ConfigError, ProviderError, call_model, provider_for
from protocols import HI, KEY
from support import completion, http, serving

OK = http(completion("ok"))
LOGIN = "Basic " + base64.b64encode(b"ann@corp:p/ss:word").decode()


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context, whose certificate for 127.0.0.1 is trusted."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return context


def with_login(url):
    return url.replace("://", "://ann%40corp:p%2Fss:word@")


def tunnel_to(server):
    """A proxy's reply that joins the client to this server, whichever was asked for."""

    async def copy(source, sink, scope):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in source:
                await sink.send_all(data)
        scope.cancel()

    async def reply(stream, seen):
        async with await trio.open_tcp_stream("127.0.0.1", int(server.url.rpartition(":")[2])) as far:
            for piece in (b"HTTP/1.0 200 Connection established\r\nvia: test\r", b"\n\r\n"):
                await stream.send_all(piece)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(copy, stream, far, nursery.cancel_scope)
                nursery.start_soon(copy, far, stream, nursery.cancel_scope)
        return False

    return reply


async def ask(url, times=1):
    agent = Agent(provider_for("openai-chat:m", base_url=url, api_key=KEY))
    return [(await call_model(agent, [HI])).message.content for _ in range(times)]


async def test_https_goes_through_one_kept_tunnel_and_each_party_sees_only_its_own_secret(tls, monkeypatch):
    async with serving(OK, tls=tls) as server, serving(tunnel_to(server)) as proxy:
        monkeypatch.setenv("https_proxy", with_login(proxy.url).removeprefix("http://"))
        assert await ask(server.url, 3) == ["ok"] * 3
        async with httpx.AsyncClient() as client:
            await client.post(server.url)
    ours, stock = proxy.requests
    for seen in (ours, stock):
        assert seen.line == f"CONNECT {server.url.removeprefix('https://')} HTTP/1.1"
        assert (seen.headers["proxy-authorization"], "authorization" in seen.headers) == (LOGIN, False)
    assert (ours.headers["user-agent"], server.requests[0].line) == (
        "creche",
        "POST /chat/completions HTTP/1.1",
    )
    assert not any("proxy-authorization" in seen.headers for seen in server.requests)


async def test_a_tunnel_does_not_excuse_the_wrong_certificate(tls, monkeypatch):
    async with serving(OK, tls=tls) as server, serving(tunnel_to(server)) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        with pytest.raises(ProviderError, match="SSL_CERT_FILE"):
            await ask("https://localhost")
    assert (proxy.requests[0].line, server.requests) == ("CONNECT localhost:443 HTTP/1.1", [])


@pytest.mark.parametrize("secure", [False, True])
async def test_http_is_handed_to_the_proxy_whole(secure, tls, monkeypatch):
    async with serving(OK, tls=tls if secure else None) as proxy:
        monkeypatch.setenv("ALL_PROXY", with_login(proxy.url))
        assert await ask("http://localhost:9/v1?a=1", 2) == ["ok"] * 2
    seen = proxy.requests[0]
    assert (seen.line, proxy.connections) == ("POST http://localhost:9/v1/chat/completions?a=1 HTTP/1.1", 1)
    assert (seen.headers["host"], seen.headers["proxy-authorization"]) == ("localhost:9", LOGIN)


async def test_https_goes_through_a_proxy_that_has_tls_itself(tls, monkeypatch):
    closing = http(completion("ok"), headers={"connection": "close"})
    async with serving(closing, tls=tls) as server, serving(tunnel_to(server), tls=tls) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", with_login(proxy.url))
        assert await ask(server.url) == ["ok"]
    assert proxy.requests[0].headers["proxy-authorization"] == LOGIN


@pytest.mark.parametrize(
    ("scheme", "reply", "kind", "words"),
    [
        ("https", http("", 407), "auth", "refused its user name and password"),
        ("http", http("", 407), "auth", "refused its user name and password"),
        ("https", http("", 403), "unreachable", "answered HTTP 403"),
        ("https", http("", 502), "unreachable", "answered HTTP 502"),
        ("https", b"SSH-2.0\r\n\r\n", "unreachable", "not HTTP"),
        ("https", b"x" * 100_000, "unreachable", "not HTTP"),
    ],
    ids=range(6),
)
async def test_a_proxys_refusal_names_the_proxy_but_not_its_password(scheme, reply, kind, words, monkeypatch):
    async with serving(reply) as proxy:
        monkeypatch.setenv("ALL_PROXY", with_login(proxy.url))
        with pytest.raises(ProviderError, match=f"the proxy 127.0.0.1:.* in ALL_PROXY.*{words}") as caught:
            await ask(f"{scheme}://127.0.0.1:9")
    assert caught.value.kind == kind
    assert "ss:word" not in str(caught.value)
    assert "API key" not in str(caught.value)


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("127.0.0.0/8", "127.0.0.1", True),
        ("example.com, 127.0.0.9/24;", "127.0.0.1", True),
        ("::1 127.0.0.1/32", "127.0.0.1", True),
        ("127.0.1.0/24,::/0", "127.0.0.1", False),
        ("127.0.0.0/8", "localhost", False),
        ("0.0.1,127.0.0.10,300.0.0.0/8", "127.0.0.1", False),
        ("127.0.0.1:PORT", "127.0.0.1", True),
        ("127.0.0.1:1", "127.0.0.1", False),
        ("http://LocalHost", "localhost", True),
        (".localhost", "localhost", True),
        ("*.localhost", "localhost", True),
        ("host", "localhost", False),
        ("a,*", "localhost", True),
        ("[::2]:9,fd00::/8", "[::1]", False),
    ],
)
async def test_no_proxy_takes_names_ports_and_ranges(no_proxy, host, direct, monkeypatch):
    async with serving(http(completion("direct"))) as server, serving(http(completion("proxied"))) as proxy:
        port = server.url.rpartition(":")[2]
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", no_proxy.replace("PORT", port))
        assert await ask(f"http://{host}:{port}") == ["direct" if direct else "proxied"]


@pytest.mark.parametrize("no_proxy", ["::1", "[::1]", "[::1]:9", "::/127"])
def test_no_proxy_takes_ipv6(no_proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "gopher://127.0.0.1:9")  # It is refused wherever it applies.
    monkeypatch.setenv("NO_PROXY", no_proxy)
    provider_for("openai-chat:m", base_url="http://[::1]:9")
    with pytest.raises(ConfigError, match="HTTP_PROXY"):
        provider_for("openai-chat:m", base_url="http://[::2]:9")


@pytest.mark.parametrize("password", ["hunter2/x", "12#hunter2", "hunter2?"])
def test_a_password_that_breaks_the_proxys_url_is_explained(password, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://ann:{password}@127.0.0.1:9")
    with pytest.raises(ConfigError, match="percent-encoded") as caught:
        provider_for("openai-chat:m", base_url="http://127.0.0.1:9")
    assert "hunter2" not in str(caught.value)

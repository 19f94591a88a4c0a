"""Who gets in: with tokens, and mounted behind a program's own sign-in."""

import asyncio
import re

import httpx
import puppet
import pytest
from fastapi import FastAPI
from structlog.testing import capture_logs

from creche.agents import ConfigError
from creche.supervisor import AsyncioPool, Pool
from creche.supervisor.console import User, console_app

JOB = {"agent": "puppet", "input": "Hi"}


async def every_route(client):
    paths = (await client.get("/openapi.json")).json()["paths"]
    routes = [(method, re.sub(r"{\w+}", "a", path)) for path, methods in paths.items() for method in methods]
    assert len(routes) >= 19
    return [*routes, ("get", "/openapi.json"), ("get", "/api/nothing")]


async def test_every_route_needs_the_token(client):
    routes = await every_route(client)
    del client.headers["Authorization"]
    for offered in (None, "Bearer", "Bearer secre", "Bearer secrets", "Basic secret", b"Bearer s\xe9cret"):
        headers = {"Authorization": offered} if offered else {}
        for method, path in routes:
            response = await client.request(method, path, headers=headers, params={"token": "secret"})
            assert (response.status_code, response.json()["error"]) == (401, "token_needed"), path
    for path in ("/healthz", "/", "/static/main.js"):
        assert (await client.get(path)).status_code == 200


async def test_the_read_only_token_looks_and_changes_nothing(client):
    client.headers["Authorization"] = "Bearer onlooker"
    for method, path in await every_route(client):
        response = await client.request(method, path)
        assert (response.status_code == 403) == (method == "post"), path
    assert (await client.get("/api/me")).json() == {"name": None, "read_only": True}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Origin": "http://localhost"}, 403),
        ({"Origin": "http://localhost:8000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost"}, 200),
        ({"Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "other.test"}, 400),
        ({"Host": "localhost.other.test"}, 400),
        ({"Host": "localhost@other.test"}, 400),
        ({"Host": "Agents.test:8443"}, 200),
        ({"Host": "[::1]:8642"}, 200),
    ],
)
async def test_only_this_origin_and_these_hosts_may_act(client, supervisor, headers, status):
    response = await client.post("/api/sessions", json=JOB, headers=headers)
    assert (response.status_code, len(await supervisor.sessions.list())) == (status, int(status == 200))


async def test_every_response_has_the_content_policy(client):
    for path in ("/", "/static/main.js", "/api/me", "/api/nothing"):
        headers = (await client.get(path)).headers
        policy = headers["content-security-policy"]
        assert ("default-src 'none'" in policy, "unsafe" in policy) == (True, False)
        assert headers["x-content-type-options"] == "nosniff"
        assert (headers["cache-control"] == "no-store") == path.startswith("/api")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "lets nobody in unchecked"),
        ({"token": ""}, "a token must be"),
        ({"token": "a", "read_only_token": "a"}, "the same as the other"),
        ({"token": "a", "hosts": ["https://agents.test"]}, "a host is a name"),
        ({"user": "admin"}, "user must be a function"),
    ],
)
def test_a_mistake_in_the_options_is_refused(options, cause):
    with pytest.raises(ConfigError, match=cause):
        console_app(AsyncioPool(), **options)


def test_a_blocking_pool_is_refused():
    with Pool() as pool, pytest.raises(ConfigError, match="serves an AsyncioPool"):
        console_app(pool, token="a")


def test_mounted_in_fastapi_it_goes_by_the_programs_sign_in(tmp_path):
    async def signed_in(request):
        users = {"ana": User("Ana"), "ben": User("Ben", read_only=True), "bug": True}
        return users.get(request.cookies.get("user"))

    pool = AsyncioPool(journal=tmp_path / "runs.db", agents=puppet.make_agent(), permission=puppet.policy)
    app = FastAPI()
    app.mount("/ops/agents", console_app(pool, user=signed_in))

    async def use(client):
        async def as_user(name, method, path, **options):
            return await client.request(method, path, headers={"Cookie": f"user={name}"}, **options)

        assert (await client.get("api/me")).json()["error"] == "sign_in_needed"
        assert (await client.get("static/main.js")).status_code == 200
        assert (await as_user("ana", "GET", "api/nothing")).json()["error"] == "not_found"
        assert (await as_user("ben", "POST", "api/sessions", json=JOB)).status_code == 403
        with capture_logs() as logs:
            assert (await as_user("bug", "GET", "api/me")).json()["error"] == "internal"
        assert "must return a User or None" in logs[0]["traceback"]

        job = JOB | {"id": "a/b", "input": puppet.script({"tool": "refund", "amount": 4})}
        await as_user("ana", "POST", "api/sessions", json=job)
        stream = asyncio.create_task(as_user("ben", "GET", "api/sessions/a%2Fb/events"))
        while not (approvals := (await as_user("ben", "GET", "api/approvals")).json()):
            await asyncio.sleep(0.01)
        address = f"api/approvals/{approvals[0]['id'].replace('/', '%2F')}"
        answer = await as_user("ana", "POST", address, json={"allow": True, "by": "Someone else"})
        assert answer.json()["by"] == "Ana"
        assert "Told: refunded 4" in (await stream).text.split("event: end")[1]
        assert (await as_user("ben", "GET", "api/fleet")).json()["statistics"]["steps"] == 2
        assert (await as_user("ben", "GET", "openapi.json")).json()["servers"] == [{"url": "/ops/agents"}]

    async def main():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost/ops/agents/") as client:
            early = await client.get("api/sessions", headers={"Cookie": "user=ana"})
            assert (early.status_code, "not open yet" in early.text) == (503, True)
            async with pool:
                await use(client)

    asyncio.run(main())

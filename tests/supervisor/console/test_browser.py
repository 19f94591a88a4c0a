"""Each screen in a real Chromium, against a real server.

With CRECHE_SCREENSHOTS set to a folder, each screen is saved there: wide and narrow, light and dark.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import threading
import time
from pathlib import Path
from urllib.parse import quote

import puppet
import pytest
import uvicorn
from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from playwright.sync_api import expect, sync_playwright

from creche.agents import Agent, Attachment, Message, ProviderError, Tool, ToolCall, ToolError, Wait
from creche.agents.testing import ScriptedModel
from creche.supervisor import Allow, Ask, AsyncioPool, Deny, Pool, subagent
from creche.supervisor.console import User, console_app

pytestmark = pytest.mark.browser

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"
REFUND = {"tool": "refund", "amount": 40}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    """With none named and none on the PATH, it is the one that Playwright has downloaded."""
    path = os.environ.get("CRECHE_BROWSER") or next(filter(None, map(shutil.which, BROWSERS)), None)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[ONLY_LOOPBACK])


@pytest.fixture
def visit(browser):
    """Opens a page as a new person. A script's error, a breach of the policy or a foreign request fails."""
    contexts, faults = [], []

    def open_page(url, address="", *, token="secret", name="Ana"):
        contexts.append(browser.new_context(viewport={"width": 1280, "height": 800}))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: url in sent.url or faults.append(sent.url))
        page.goto(f"{url}/#token={token}" if token else f"{url}/")
        if name:
            page.evaluate("name => localStorage.setItem('creche.name', name)", name)
        if address:
            expect(page.get_by_role("heading", name="Fleet")).to_be_visible()
            assert token not in page.url
            page.goto(f"{url}/#/{address}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


def look(page, name):
    """The screen fits a phone, and a desk."""
    for size, width in (("narrow", 375), ("wide", 1280)):
        page.set_viewport_size({"width": width, "height": 800})
        for scheme in ("dark", "light") if os.environ.get("CRECHE_SCREENSHOTS") else ():
            page.emulate_media(color_scheme=scheme)
            path = Path(os.environ["CRECHE_SCREENSHOTS"], f"{name}-{size}-{scheme}.png")
            page.screenshot(path=path, full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def card(page, id):
    return page.locator(".card").filter(has=page.get_by_role("link", name=id, exact=True))


def test_signing_in_and_a_fleet_that_starts_empty(serve, visit):
    server = serve()
    page = visit(server.url, token=None)
    page.get_by_label("Token").fill("wröng")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("That is not this server")
    look(page, "sign-in")
    page.get_by_label("Token").fill(" secret ")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No sessions yet")).to_be_visible()
    look(page, "empty")

    server.submit("ok", "Done")
    server.submit("bad", {"fail": "No"})
    server.submit("held", REFUND, until="waiting")
    tiles = ["Running0", "Waiting1", "Queued0", "Completed1", "Failed1", "Limited0"]
    expect(page.locator(".tile")).to_have_text(tiles)
    expect(page.locator(".chart .figure")).to_have_text(["1", "$0.0150", "1"])
    expect(page.locator(".bar i")).to_have_count(3)
    expect(page.locator("#waiting")).to_have_text("1")
    expect(page.locator(".gates li")).to_contain_text("Calls go straight through")
    server.submit("slowed", {"fail": "Slow down", "status": 429, "retry_after": 50})
    expect(page.locator(".gates li")).to_contain_text("Calls are waiting for")
    page.get_by_role("link", name="Day").click()
    expect(page.locator(".bar")).to_have_count(3 * 48)
    look(page, "fleet")

    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()


def test_sessions_are_paged_filtered_searched_and_grouped_by_cause(serve, visit):
    server = serve()
    for number in range(52):
        server.submit(f"row-{number:02}", "A needle" if number == 7 else "Hay", group=f"g{number % 13}")
    for id, error in {"f1": "Bad file 1", "f2": "Bad file 2"}.items():
        server.submit(id, {"fail": error}, until="failed")
    page = visit(server.url, "sessions")
    ids = page.locator("td.name")
    expect(ids).to_have_count(50)
    page.get_by_role("link", name="Next page").click()
    expect(ids).to_have_text(["row-03", "row-02", "row-01", "row-00"])

    page.keyboard.press("/")
    page.keyboard.type("row-5\n")
    expect(ids).to_have_text(["row-50", "row-51"])
    page.get_by_label("Group").fill("g12")
    press(page, "Search")
    expect(ids).to_have_text(["row-51"])
    page.get_by_label("Agent").fill("nobody")
    press(page, "Search")
    page.get_by_role("link", name="Clear the filters").click()
    expect(ids).to_have_count(50)
    page.get_by_label("Search in").select_option("text")
    page.get_by_role("searchbox").fill("NEEDLE")
    press(page, "Search")
    expect(ids).to_have_text(["row-07"])

    page.goto(f"{server.url}/#/sessions?status=failed")
    expect(page.locator(".cause")).to_contain_text(re.compile("refused2.*Bad file 2"))
    expect(ids).to_have_text(["f2", "f1"])
    look(page, "sessions")
    page.get_by_role("link", name="f1", exact=True).click()
    expect(page.locator(".timeline").first).to_contain_text("Failed (refused): Bad file 1")
    page.goto(f"{server.url}/#/sessions/nobody")
    expect(page.get_by_text("There is no such session")).to_be_visible()


def test_a_session_is_followed_and_steered(serve, visit, tmp_path):
    server = serve()
    lines = [
        {"tool": "hold", "file": "go", "thinking": "First I wait."},
        {"tool": "photo"},
        {"tool": "bulk", "size": 5000},
        {"tool": "helper", "task": "Look"},
        {"tool": "ask", "question": "Which size?"},
    ]
    server.submit("a/1", *lines)
    page = visit(server.url, "sessions/a%2F1", name=None)
    timeline = page.locator(".timeline").first
    expect(page.get_by_text("Working…")).to_be_visible()
    page.get_by_text("Thinking", exact=True).click()
    (tmp_path / "go").touch()
    expect(page.locator(".card")).to_contain_text("Which size?")
    expect(page.get_by_text("First I wait.", exact=True)).to_be_visible()
    expect(timeline).to_contain_text(re.compile(r"scripted[\d., ]+m?s15 tokens\$0.0150"))
    expect(page.get_by_role("img", name="lamp.png")).to_have_js_property("naturalWidth", 240)
    with page.expect_download() as saved:
        press(page, "lamp.png")
    assert saved.value.path().read_bytes() == puppet.PICTURE.read_bytes()
    look(page, "session")
    press(page, "Show all 5,000 characters")
    expect(timeline).to_contain_text("x" * 5000)

    page.get_by_label("Your answer").fill("Large")
    press(page, "Answer")
    page.get_by_label("Your name").fill("Ben")
    page.keyboard.press("Enter")
    expect(timeline).to_contain_text(re.compile("was answered by Ben: Large.*Told: Large.*Completed"))

    page.get_by_label("Mail").fill(puppet.script(REFUND))
    press(page, "Send mail")
    expect(page.locator(".card").last).to_contain_text("money moves")
    press(page, "Cancel run…")
    press(page, "Cancel the run")
    expect(page.locator(".state")).to_have_text("cancelled")
    expect(page.locator(".card").last).to_contain_text("It no longer waits")
    expect(timeline).to_contain_text("Cancelling was asked for by Ben")

    page.get_by_role("link", name="A subagent").click()
    expect(timeline).to_contain_text("echo Look")
    page.get_by_role("link", name="a/1").click()
    expect(page.locator(".subagents")).to_have_text("helpercompleted")


def test_the_inbox_approves_denies_edits_and_answers_many(serve, visit):
    server = serve()
    account = 2**63 + 1  # JavaScript's own numbers would round it.
    ids = ["plain", "denied", "edited", "many-1", "many-2"]
    for id in ids:
        server.submit(id, {"tool": "bulk", "size": 3}, REFUND | {"account": account}, until="waiting")
    server.submit("asks", {"tool": "ask", "question": "Which size?"}, until="waiting")
    page = visit(server.url, "inbox")
    expect(page.locator(".excerpt a")).to_have_text([*ids, "asks"])
    expect(card(page, "plain").locator(".request")).to_contain_text(str(account))
    expect(card(page, "plain").locator(".turns")).to_contain_text("Resultxxx")

    place = card(page, "denied").bounding_box()
    for key in ("j", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(card(page, "plain")).to_contain_text(re.compile(r"Approved by Ana at \d\d:"))
    assert card(page, "denied").bounding_box() == place

    press(card(page, "denied"), "Deny…")
    page.keyboard.type("Too much\n")
    assert "Too much" in server.wait("denied", "completed")["output"]

    edited = card(page, "edited")
    press(edited, "Edit…")
    edited.get_by_label("amount").fill("12,5")
    press(edited, "Approve as edited")
    expect(edited.get_by_role("alert")).to_contain_text("amount must be a number")
    edited.get_by_label("amount").fill("12.5")
    edited.get_by_label("items").fill("7")
    press(edited, "Approve as edited")
    expect(edited.get_by_role("alert")).to_contain_text("do not fit refund")
    look(page, "inbox")
    edited.get_by_label("items").fill('["mug"]')
    edited.get_by_label("method").select_option(label="credit")
    edited.get_by_label("urgent").select_option(label="true")
    edited.get_by_label("note").fill("007")
    press(edited, "Approve as edited")
    expect(edited).to_contain_text("With these arguments")
    told = f"refunded 12.5 to {account} by credit, True 007 ['mug']"
    assert server.wait("edited", "completed")["output"].endswith(told)

    page.get_by_label("Select all").check()
    press(page, "Approve 2…")
    look(page, "many")
    press(page, "Approve 2 requests")
    assert all("refunded 40" in server.wait(id, "completed")["output"] for id in ("many-1", "many-2"))
    page.get_by_label("Your answer").fill("Large")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".settled")).to_have_count(6)
    press(page, "Clear answered")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()


def test_the_second_to_answer_is_told_and_an_onlooker_sees_who_did(serve, visit):
    server = serve()
    server.submit("a", REFUND, until="waiting")
    ana, ben = (visit(server.url, "inbox", name=name) for name in ("Ana", "Ben"))
    onlooker = visit(server.url, "inbox", token="onlooker")
    expect(card(onlooker, "a")).to_contain_text("It waits for someone who may answer")
    expect(onlooker.locator("main").get_by_role("button")).to_have_count(0)

    stale = server.http.get("/api/inbox").text
    ben.route("**/api/inbox", lambda route: route.fulfill(body=stale))  # He has yet to hear of her answer.
    press(card(ben, "a"), "Deny…")
    press(card(ana, "a"), "Approve")
    expect(card(onlooker, "a")).to_contain_text("Approved by Ana at")
    press(card(ben, "a"), "Deny")
    expect(card(ben, "a")).to_contain_text("Your answer came second. Approved by Ana at")
    look(ben, "second")


def test_an_open_page_outlives_its_server(serve, visit):
    server = serve()
    server.submit("a", {"tool": "ask", "question": "Which size?"}, until="waiting")
    page = visit(server.url, "sessions/a")
    page.get_by_label("Your answer").fill("Large")
    server.kill()
    expect(page.locator("#offline")).to_contain_text("Disconnected")
    press(page, "Answer")
    expect(page.locator(".card")).to_contain_text("The server cannot be reached")
    look(page, "disconnected")

    server.start()
    expect(page.locator("#offline")).to_be_hidden()
    press(page, "Answer")
    expect(page.locator(".state")).to_have_text("completed")
    expect(page.locator(".timeline strong")).to_have_text(["User", "Agent", "Result", "Agent", "Completed"])

    server.kill()
    server.given_token = "another"
    server.start()
    page.get_by_label("Token").fill("another")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Told: Large")).to_be_visible()


@pytest.fixture
def host(tmp_path):
    """Serves a FastAPI program that mounts the console behind a cookie, and gives its address."""
    started = []

    def start(*agents):
        pool = AsyncioPool(journal=tmp_path / "runs.db", agents=agents or None)

        @contextlib.asynccontextmanager
        async def lifespan(_):
            async with pool:
                yield

        app = FastAPI(lifespan=lifespan)
        app.mount("/ops", console_app(pool, user=lambda request: request.cookies.get("user") and User("Cy")))
        app.get("/login")(lambda: HTMLResponse("Welcome", headers={"Set-Cookie": "user=cy"}))
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        started.append((server, threading.Thread(target=server.run, args=[[listener]])))
        started[-1][1].start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    yield start
    for server, thread in started:
        server.should_exit = True
        thread.join()


def hostile(field):
    return f"""<img src=x onerror="alert('{field}')"></textarea><script>alert(1)</script>&lt;"""


def record_hostile_sessions(journal):
    """Returns an agent, for which one of them is left queued, so that its gate is shown."""

    async def fail(**_):
        raise ToolError(hostile("result"))

    async def ask() -> Wait:
        return Wait(hostile("signal"), prompt=hostile("question"))

    def calls(*named):
        made = [ToolCall(f"c{index}", name, arguments) for index, (name, arguments) in enumerate(named)]
        return Message("assistant", hostile("reply"), tool_calls=made, thinking=hostile("thinking"))

    def policy(request):
        return Ask(hostile("reason")) if request.call.name == "risky" else Allow()

    key = hostile("key")
    properties = {key: {"description": hostile("description")}, "pick": {"enum": [hostile("choice")]}}
    tools = [
        Tool("risky", "", fail, {"properties": properties}),
        ask,
        subagent(Agent(ScriptedModel(["Done"]), name=hostile("subagent")), name="helper"),
    ]
    risky = ("risky", {key: hostile("argument") + "\u202egpj.exe"})
    script = [
        Message("assistant", tool_calls=[ToolCall("u", "risky", unparsed=hostile("unparsed"))]),
        calls(risky, risky, ("ask", {}), ("helper", {"task": "Go"}), (hostile("tool"), {})),
        calls(risky),
    ]
    agent = Agent(ScriptedModel(script, name=hostile("model")), name=hostile("agent"), tools=tools)
    files = [
        Attachment(b"<svg onload='alert(1)'/>", "image/svg+xml", name=hostile("file")),
        Attachment(b"<script>alert(1)</script>", "image/png"),
        Attachment.from_url("https://example.test/a.png", "image/png"),
    ]
    id = hostile("id")
    job = {"id": id, "group": hostile("group"), "metadata": {hostile("label"): hostile("metadata")}}

    with Pool(journal=journal, permission=policy) as pool:
        first, second = pool.run(
            agent, [Message("user", hostile("input"), attachments=files)], **job
        ).approvals
        pool.decide(first.id, Allow({key: hostile("edit")}), by=hostile("approver"))
        pool.decide(second.id, Deny(hostile("denial")))
        pool.sessions.signal(id, hostile("signal"), hostile("value"), by=hostile("signaller"))
        while len(agent.model.requests) < len(script) or pool.sessions.get(id).status != "waiting":
            time.sleep(0.02)
        pool.sessions.send(id, hostile("mail"))
        pool.run(Agent(ScriptedModel([calls(("ask", {}))]), tools=[ask]), "Go")
        pool.run(Agent(ScriptedModel([ProviderError(hostile("error"), status=400)])), "Go")
        pool.sessions.submit("gated", "Go")
    return Agent(ScriptedModel(["Done"], name=hostile("gate")), name="gated")


def test_hostile_text_stays_text_in_every_field_of_a_mounted_console(host, visit, tmp_path):
    url = host(record_hostile_sessions(tmp_path / "runs.db"))
    page = visit(url, token=None)
    alerts = []
    page.on("dialog", lambda dialog: alerts.append(dialog.message))
    page.goto(f"{url}/ops")
    expect(page.get_by_text("You are signed out")).to_be_visible()
    page.goto(f"{url}/login")

    def check(address, fields):
        if address is not None:
            page.goto(f"{url}/ops/#/{address}")
        for field in fields.split():
            expect(page.locator("body")).to_contain_text(hostile(field))
        assert (page.locator("body script, main img, [onerror]").count(), alerts) == (0, [])
        look(page, f"hostile-{fields.split()[0]}")

    check("", "gate")
    check("sessions", "id agent group reason question error subagent")
    check("sessions?status=failed", "error")
    check(f"sessions?reason={quote(hostile('filter'))}&text={quote(hostile('search'))}", "filter")
    expect(page.get_by_role("searchbox")).to_have_value(hostile("search"))
    check(
        f"sessions/{quote(hostile('id'), safe='')}",
        "input id agent model group label metadata file unparsed reply thinking tool key argument reason "
        "approver edit denial result question signal signaller value mail subagent",
    )
    expect(page.get_by_text("The picture cannot be shown")).to_be_visible()
    check("inbox", "question id agent label metadata input reply key argument reason")
    expect(page.locator(".request .value")).to_contain_text("\u2039U+202E\u203agpj.exe")
    press(page, "Edit…")
    check(None, "description choice")
    page.get_by_label("Select all").check()
    press(page, "Deny 1…")
    page.get_by_label("Reason, which").fill(hostile("typed"))
    press(page, "Deny 1 request")
    check(None, "typed")
    expect(page.locator(".verdict")).to_contain_text("Denied by Cy")
    attempt = "() => { try { document.body.innerHTML = '' } catch (error) { return error.message } }"
    assert "TrustedHTML" in page.evaluate(attempt)


def test_a_page_of_another_origin_cannot_act_with_a_users_cookie(host, browser):
    console, other = host(), host()
    address = f"{console}/ops/api/sessions"
    job = json.dumps({"agent": "a", "input": "Hi"})
    options = {"method": "POST", "mode": "no-cors", "credentials": "include", "body": job}
    send = "([address, options]) => fetch(address, options).then(() => {}, () => {})"
    with browser.new_context() as context:
        page = context.new_page()
        for origin, made in ((other, 0), (console, 1)):
            page.goto(f"{origin}/login")  # A cookie is for every port of its host.
            page.evaluate(send, [address, options])
            assert len(context.request.get(address).json()["sessions"]) == made

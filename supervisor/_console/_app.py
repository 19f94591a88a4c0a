"""The ASGI app: every request passes the guard, finds its route, and leaves under one content policy."""

import functools
from pathlib import Path
from urllib.parse import quote, unquote

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from .._log import trace, warn
from . import _reading, _steering
from ._endpoints import Call, openapi_of
from ._events import Streams
from ._fleet import Fleet
from ._guard import Guard
from ._refusals import Refusal, refusal_for

_STATIC = Path(__file__).with_name("static")
_ENDPOINTS = (*_reading.api, *_steering.api)
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # With the next, the browser makes no markup from a string.
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class App:
    def __init__(self, fleet: Fleet, guard: Guard) -> None:
        self._fleet = fleet
        self._guard = guard
        self.streams = Streams()
        routes = [
            Route("/", _page),
            Route("/healthz", _health),
            Route("/openapi.json", _description),
            Mount("/static", StaticFiles(directory=_STATIC)),
            *(Route(each.path, each.respond, methods=[each.method]) for each in _ENDPOINTS),
        ]
        self._router = Router(routes, redirect_slashes=False, default=_no_route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._router(scope, receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        path = _encoded_path(scope)
        # With an `app` in the scope, Starlette raises its errors. The host's handlers are not for ours.
        own_scope = {**scope, "path": scope.get("root_path", "") + path, "app": scope.get("app", self)}
        own_scope.pop("starlette.exception_handlers", None)
        reply = _Reply(send, is_open=_is_open(path))
        try:
            request = Request(scope)
            self._guard.check_host(request)
            if not reply.is_open:
                user = await self._guard.admit(request)
                own_scope["creche.call"] = Call(request, user, self._fleet, self.streams)
            await self._router(own_scope, receive, reply.send)
        except Exception as error:
            refusal = refusal_for(error) or _failure(error)
            if not reply.has_started:
                await refusal.response()(scope, receive, reply.send)
        return None


class _Reply:
    """Adds the headers that every response has."""

    def __init__(self, send: Send, *, is_open: bool) -> None:
        self._send = send
        self.is_open = is_open
        self.has_started = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.has_started = True
            caching = {"Cache-Control": "no-cache" if self.is_open else "no-store"}
            MutableHeaders(scope=message).update(_HEADERS | caching)
        await self._send(message)


def _is_open(path: str) -> bool:
    """Liveness needs no token. Nor do the page's own files, which hold no data, and show the sign-in."""
    return path in ("/", "/healthz") or path.startswith("/static/")


def _encoded_path(scope: Scope) -> str:
    """The path below the app's root, as the client wrote it. A slash in an id then divides nothing."""
    path, root = scope["path"], scope.get("root_path", "")
    raw = (scope.get("raw_path") or b"").decode("utf-8", "replace").partition("?")[0]
    if unquote(raw) != path:  # Something before us has rewritten it.
        raw = quote(path)
    depth = root.count("/") if path.startswith(root) else 0
    return "/" + "/".join(raw.split("/")[depth + 1 :])


def _failure(error: Exception) -> Refusal:
    warn("console.failed", traceback=trace(error))
    return Refusal(500, "internal", "the server failed; its log has the traceback")


async def _no_route(scope: Scope, receive: Receive, send: Send) -> None:
    raise HTTPException(404)


async def _page(_: Request) -> Response:
    return Response(_page_text(), media_type="text/html")


@functools.cache
def _page_text() -> bytes:
    return (_STATIC / "index.html").read_bytes()


async def _health(_: Request) -> Response:
    return JSONResponse({"ok": True})


async def _description(request: Request) -> Response:
    return JSONResponse(openapi_of(_ENDPOINTS, request.scope.get("root_path", "")))

"""One MCP server, kept reachable.

Every call shares one connection, which a task of its own opens and closes. A connection that fails is
retired: the calls on it run to their end, and the next call opens another. A call is sent again only
if the server has said that it did not take it.
"""

import contextlib
import math
import os
import sys
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any

import anyio
import attrs
import httpx2
import trio
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from .._base import ConfigError, CrecheError, Object, ToolError, describe, protected, protected_block

_MAX_PAGES = 1000
_MAX_SOCKETS = 256
_MAX_EVENT_BYTES = 64 * 2**20
# Between a connection that could not be opened and the next try.
_PAUSE = 0.5
# The codes with which the client reports a reply that was lost, garbled, or an HTTP error page.
_NO_REPLY = (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.INTERNAL_ERROR)


class ServerLost(CrecheError):
    """The server gave no answer. This is no `ToolError`, so that an idempotent call may be retried."""


@attrs.define
class Connection:
    client: Client | None = None
    problem: str = "it was closed"
    """Why there is no client."""
    status: int = 0
    """The last HTTP status, which the client's errors leave out."""
    calls: int = 0
    settled: trio.Event = attrs.field(factory=trio.Event)
    retired: trio.Event = attrs.field(factory=trio.Event)


@contextlib.asynccontextmanager
async def stdio(
    command: Sequence[str],
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str] | None,
    connection: Connection,
) -> AsyncGenerator[Any]:
    """The stdio transport, watched, since the client does not say when an idle server has died."""
    process = StdioServerParameters(
        command=command[0], args=list(command[1:]), env=dict(env or {}), cwd=os.fspath(cwd) if cwd else None
    )
    relay, relayed = anyio.create_memory_object_stream[Any]()

    async def watch() -> None:
        with relay, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in read:
                await relay.send(message)
        connection.retired.set()

    with relay, relayed:
        # A notebook's `sys.stderr` is no file, so a process cannot inherit it.
        transport = stdio_client(process, sys.__stderr__ or sys.stderr)
        async with transport as (read, write), trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            yield relayed, write
            nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def http(url: str, headers: Mapping[str, str] | None, connection: Connection) -> AsyncGenerator[Any]:
    """The streamable HTTP transport. Only the tool's own timeout limits a call."""

    async def note(response: httpx2.Response) -> None:
        connection.status = response.status_code

    async with (
        httpx2.AsyncClient(
            headers=headers,
            timeout=httpx2.Timeout(None, connect=30),
            limits=httpx2.Limits(max_connections=_MAX_SOCKETS),
            event_hooks={"response": [note]},
        ) as client,
        streamable_http_client(
            url, http_client=client, max_sse_event_size=_MAX_EVENT_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


@attrs.define(repr=False)
class Server:
    label: str
    _transport: Callable[[Connection], contextlib.AbstractAsyncContextManager[Any]]
    _connect_timeout: float
    _nursery: trio.Nursery
    _connection: Connection | None = None

    def close(self) -> None:
        self._nursery.cancel_scope.cancel()

    async def list_tools(self) -> list[types.Tool]:
        """Every tool that the server offers. Raises `ConfigError`."""
        tools: list[types.Tool] = []
        cursor = None
        try:
            async with self._connected() as (client, _):
                with trio.move_on_after(self._connect_timeout):
                    for _ in range(_MAX_PAGES):
                        page = await client.list_tools(cursor=cursor)
                        tools += page.tools
                        if not (cursor := page.next_cursor):
                            return tools
        except ServerLost as error:
            raise ConfigError(str(error)) from None
        except (MCPError, ValueError) as error:
            raise ConfigError(f"{self.label} did not list its tools: {error}") from None
        raise ConfigError(
            f"{self.label} did not list its tools within {self._connect_timeout:g} s and {_MAX_PAGES} pages"
        )

    async def call(self, name: str, arguments: Object) -> types.CallToolResult:
        """Call one tool. Raises `ToolError` if the server refuses, and `ServerLost` if it does not answer."""
        for _ in range(2):
            try:
                async with self._connected() as (client, connection):
                    try:
                        return await client.call_tool(name, arguments)
                    except SessionNotFoundError:  # It has restarted, and turned the call away.
                        connection.retired.set()
                    except MCPError as error:
                        # Some servers report a forgotten session in words alone.
                        if error.code in _NO_REPLY or "session" in error.message.lower():
                            connection.retired.set()
                        raise
            except ServerLost as error:
                raise ServerLost(f"{name} was not run: {error}") from None
            except MCPError as error:
                raise self._failure(name, error) from None
        raise ServerLost(f"{name} was not run: {self.label} keeps forgetting its session")

    def _failure(self, name: str, error: MCPError) -> CrecheError:
        if error.code not in _NO_REPLY:
            return ToolError(error.message)
        unreached = isinstance(error.__cause__, (httpx2.ConnectError, httpx2.ConnectTimeout))
        if unreached and error.message.startswith("HTTP request failed"):  # And not a stream's resumption.
            return ServerLost(f"{name} was not run: could not reach {self.label}")
        return ServerLost(
            f"{name} got no result from {self.label} ({error.message}). "
            "Its outcome is unknown: it may or may not have taken effect."
        )

    @protected_block
    async def _connected(self) -> AsyncGenerator[tuple[Client, Connection]]:
        """The live connection, or a new one. All who wait for it share one try."""
        if self._nursery.cancel_scope.cancel_called:
            raise ToolError(f"{self.label} is closed; use its tools inside the open_mcp_tools block")
        if (connection := self._connection) is None or connection.retired.is_set():
            pause = _PAUSE if connection and not connection.client else 0
            connection = self._connection = Connection()
            self._nursery.start_soon(self._hold, connection, pause)
        connection.calls += 1
        try:
            await connection.settled.wait()
            if connection.client is None:
                raise ServerLost(f"could not connect to {self.label}: {connection.problem}")
            yield connection.client, connection
        finally:
            connection.calls -= 1

    @protected
    async def _hold(self, connection: Connection, pause: float) -> None:
        try:
            await trio.sleep(pause)
            with trio.move_on_after(self._connect_timeout) as scope:
                async with Client(self._transport(connection), validate_tool_results=False) as client:
                    scope.deadline = math.inf
                    connection.client = client
                    connection.settled.set()
                    await connection.retired.wait()
                    while connection.calls:
                        await trio.sleep(0.05)
                    scope.relative_deadline = self._connect_timeout
            connection.problem = (
                f"no answer in {self._connect_timeout:g} s; raise connect_timeout if it is slow"
            )
        except Exception as error:
            connection.problem = f"HTTP {connection.status}" if connection.status >= 400 else describe(error)
        finally:
            connection.retired.set()
            connection.settled.set()

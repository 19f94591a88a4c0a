"""A forward proxy on loopback, for the one server whose URL it is given.

It prints its own URL, serves until its standard input closes, and then prints its count of connections.
"""

import asyncio
import contextlib
import os
import sys
from urllib.parse import urlsplit


async def copy(reader, writer):
    with contextlib.suppress(ConnectionError), contextlib.closing(writer):
        while data := await reader.read(65536):
            writer.write(data)


async def serve(port):
    carried = 0

    async def carry(reader, writer):
        nonlocal carried
        carried += 1
        head = await reader.readuntil(b"\r\n\r\n")
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        if head.startswith(b"CONNECT "):
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        else:
            far_writer.write(head)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    server = await asyncio.start_server(carry, "127.0.0.1", 0, backlog=16384)
    print(f"http://user:password@127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    print(carried, flush=True)
    os._exit(0)  # asyncio would log each connection that is still closing.


if __name__ == "__main__":
    asyncio.run(serve(urlsplit(sys.argv[1]).port))

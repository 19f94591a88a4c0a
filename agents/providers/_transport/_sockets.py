"""Reading and writing a plain non-blocking socket that Trio waits on.

That costs one trip through the scheduler for each reply, where a stream costs three, and it makes
closing synchronous, so cancellation cannot leak a socket.
"""

import socket
import ssl

import trio

NOT_READY = (BlockingIOError, ssl.SSLWantReadError)


async def send(sock: socket.socket, data: bytes) -> None:
    rest: bytes | memoryview = data
    while rest:
        try:
            sent = sock.send(rest)
        except (BlockingIOError, ssl.SSLWantWriteError):
            await trio.lowlevel.wait_writable(sock)
        except ssl.SSLWantReadError:
            await trio.lowlevel.wait_readable(sock)
        else:
            rest = memoryview(rest)[sent:] if sent < len(rest) else b""


async def receive(sock: socket.socket) -> bytes:
    """Some bytes, or none once the peer has closed."""
    while True:
        await trio.lowlevel.wait_readable(sock)
        try:
            # More than a TLS record holds, so none of a record is left where the kernel cannot see it.
            return sock.recv(65536)
        except NOT_READY:
            continue
        except ssl.SSLWantWriteError:
            await trio.lowlevel.wait_writable(sock)

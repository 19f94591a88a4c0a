"""Real server programs, for the tests marked `servers`: find one, run it on loopback, and stop it."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import pytest


def program(name):
    """The path of a program in $CRECHE_SERVERS/NAME/bin, or else $CRECHE_SERVERS/bin. Fails if in neither."""
    folder = Path(os.environ.get("CRECHE_SERVERS") or Path(__file__).parent.parent / ".servers")
    prefix = folder / name if (folder / name / "bin").is_dir() else folder
    path = prefix.absolute() / "bin" / name
    if not os.access(path, os.X_OK):
        pytest.fail(
            f"{path} is missing: run `make test-servers`, which installs it, "
            f"or set CRECHE_SERVERS to a folder that holds bin/{name}",
            pytrace=False,
        )
    return str(path)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    """Whether a loopback port accepts a connection."""
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=5):
        return True
    return False


def answers(url):
    """Whether a GET of `url` succeeds."""
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


@contextlib.contextmanager
def running(command, *, ready, env=None, timeout=120, stop=signal.SIGTERM, **options):
    """Run `command` for the length of the block, which starts once `ready()` is true.

    `env` adds to the environment, `stop` is the signal that asks it to end, and `options` go to `Popen`.
    A program that exits or is never ready fails the test with the end of its output.
    """
    with tempfile.TemporaryFile("a+b") as log:
        process = subprocess.Popen(
            [str(part) for part in command],
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            **options,
        )
        try:
            deadline = time.monotonic() + timeout
            while not ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    fate = "exited" if process.returncode is not None else f"was not ready in {timeout} s"
                    log.seek(0)
                    output = log.read()[-4000:].decode(errors="replace")
                    pytest.fail(f"{command[0]} {fate}:\n{output}", pytrace=False)
                time.sleep(0.1)
            yield process
        finally:
            process.send_signal(stop)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # Its own children too.
            process.wait()

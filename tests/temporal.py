"""A real Temporal server on loopback, and `creche worker` processes."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from programs import free_port, program, running

CRECHE = [sys.executable, "-c", "from creche.supervisor._cli import main; main()"]

_SETTINGS = (
    "frontend.enableServerVersionCheck=false",
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
    # A paused worker's open polls swallow tasks until they expire, which is usually after a minute.
    'matching.longPollExpirationInterval="10s"',
)


class TemporalServer:
    """The development server. It keeps its state in a file, so it can be restarted."""

    def __init__(self, folder):
        self._folder, self._port, self._running = folder, free_port(), contextlib.ExitStack()
        self.address = f"127.0.0.1:{self._port}"

    def start(self):
        command = [program("temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
        command += ["--port", self._port, "--db-filename", Path(self._folder) / "temporal.db"]
        command += ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=OFF"]
        for setting in _SETTINGS:
            command += ["--dynamic-config-value", setting]
        env = {"HOME": self._folder, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        self.process = self._running.enter_context(
            running(command, ready=self._is_up, env=env, stop=signal.SIGKILL)
        )

    def kill(self):
        self._running.close()

    def command(self, *words):
        """Run Temporal's own command line against this server."""
        command = [program("temporal"), *words, "--address", self.address, "--command-timeout", "30s"]
        return subprocess.run(command, capture_output=True, text=True, env={"HOME": self._folder})

    def _is_up(self):
        return self.command("operator", "namespace", "describe", "-n", "default").returncode == 0


@contextlib.contextmanager
def running_temporal():
    with tempfile.TemporaryDirectory(prefix="creche-temporal-") as folder:
        server = TemporalServer(folder)
        server.start()
        try:
            yield server
        finally:
            server.kill()


class Worker(subprocess.Popen):
    """A `creche worker` process. Leaving its block kills it."""

    def __init__(self, arguments, log, env=None):
        self._log = log
        with log.open("wb") as file:
            command = [*CRECHE, "worker", *map(str, arguments), "--log-json"]
            super().__init__(command, stdout=file, stderr=file, env=os.environ | (env or {}))

    def __exit__(self, *_):
        self.kill()
        self.wait()

    @property
    def log(self):
        return self._log.read_text()

    def wait_until_started(self):
        deadline = time.monotonic() + 120
        while "worker.started" not in self.log:
            assert self.poll() is None, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.05)

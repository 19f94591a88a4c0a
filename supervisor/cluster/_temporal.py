"""The connection to Temporal. Its SDK is asyncio's, so it runs on a second thread."""

import functools
import logging
from typing import Any, TypedDict, Unpack

import attrs
import trio
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import TemporalError
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode, TLSConfig

from ...agents import ConfigError
from ...agents._base import in_asyncio
from .._errors import ClusterError
from .._log import warn
from ._workflow import WAKE, WORKFLOW, workflow_id

_PATIENCE = 60  # Seconds to wait for a server that has gone away.
_SHORT_PATIENCE = 5
_FINAL = (
    RPCStatusCode.INVALID_ARGUMENT,
    RPCStatusCode.NOT_FOUND,
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.UNAUTHENTICATED,
)


class Settings(TypedDict, total=False):
    """Those left unset come from Temporal's own environment variables and configuration file."""

    temporal: str | None
    """The server, as HOST:PORT."""
    namespace: str | None
    task_queue: str | None
    """The default is `creche`."""
    tls: bool | TLSConfig | None
    api_key: str | None


@attrs.frozen
class Temporal:
    """The `Dispatcher` of one task queue."""

    client: Client = attrs.field(repr=False)
    queue: str
    _calls: trio.CapacityLimiter = attrs.field(factory=lambda: trio.CapacityLimiter(32), init=False)

    async def wake(self, id: str) -> None:
        await self._start(id, _PATIENCE, start_signal=WAKE)

    async def try_to_wake(self, id: str) -> None:
        try:
            await self._start(id, _SHORT_PATIENCE, start_signal=WAKE)
        except ClusterError:
            warn("session.not_signalled", session_id=id)

    async def offer(self, id: str) -> None:
        await self._start(id, _PATIENCE, id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING)

    async def _start(self, id: str, patience: float, **options: Any) -> None:
        """Start a session's workflow, unless it runs already. Raises `ClusterError`."""
        name = workflow_id(self.queue, id)
        problem = "it does not answer"

        def start() -> Any:
            return self.client.start_workflow(WORKFLOW, id, id=name, task_queue=self.queue, **options)

        async with self._calls:
            with trio.move_on_after(patience):
                while True:
                    try:
                        await in_asyncio(start)
                        return
                    except RPCError as error:
                        problem = self.describe(error)
                        if error.status in _FINAL:
                            break
                    await trio.sleep(1)
        raise ClusterError(
            f"Temporal did not take session {id!r} ({problem}). The session is recorded: "
            "check the server and the namespace, then run the same id again"
        )

    async def confirm(self, task_token: bytes) -> None:
        """Raises `ClusterError` unless Temporal still counts on this attempt at an activity."""
        try:
            await in_asyncio(self.client.get_async_activity_handle(task_token=task_token).heartbeat)
        except TemporalError as error:
            raise ClusterError(f"this worker's turn may be over ({self.describe(error)})") from None

    def describe(self, error: BaseException) -> str:
        return _describe(error, self.client.api_key)


def check_url(journal: object) -> None:
    if not isinstance(journal, str) or not journal.startswith(("postgresql://", "postgres://")):
        raise ConfigError("a cluster's journal must be a postgresql:// URL that every machine can reach")


async def connect(**settings: Unpack[Settings]) -> Temporal:
    """Raises `ConfigError` or `ClusterError`."""
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    for name, value in given.items():
        if name != "tls" and not (isinstance(value, str) and value and value.isprintable()):
            raise ConfigError(f"{name} must be one line of text")
    try:
        config: dict[str, Any] = {**ClientConfig.load_client_connect_config(), **given}
    except (RuntimeError, OSError) as error:  # A TOML error goes on to quote the file.
        raise ConfigError(f"cannot read Temporal's configuration: {str(error).splitlines()[0]}") from None
    queue, usual = config.pop("task_queue", "creche"), config.pop("target_host", None)
    if not (address := config.pop("temporal", usual)):
        raise ConfigError("name the Temporal server as HOST:PORT, or set TEMPORAL_ADDRESS")
    try:
        return Temporal(
            await in_asyncio(lambda: Client.connect(address, runtime=_runtime(), **config)), queue
        )
    except (RuntimeError, ValueError) as error:
        raise ClusterError(
            f"cannot reach Temporal at {address} ({_describe(error, config.get('api_key'))}); "
            "check the address and the TLS settings, and that the server runs"
        ) from None


@functools.cache
def _runtime() -> Runtime:
    """The default one logs to standard output, which is the application's."""
    forwarding = LogForwardingConfig(logging.getLogger("temporalio"))
    return Runtime(telemetry=TelemetryConfig(logging=LoggingConfig(LoggingConfig.default.filter, forwarding)))


def _describe(error: BaseException, api_key: str | None) -> str:
    text = " ".join(str(error).split())
    return text.replace(api_key, "***") if api_key else text

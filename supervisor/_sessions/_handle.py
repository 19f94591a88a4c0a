"""What every handle on a session does. It knows an id, and never who runs the session."""

import contextlib
from collections.abc import Iterable
from typing import Generic

import trio

from ...agents import Agent, Attachment, Message
from ...agents._base import OutputT, protected
from ...agents._core import Role
from .._errors import UnknownSession
from .._journal import Journal
from .._record import Result, earlier_result, recorded_result
from ._cancel import ask_to_cancel, wait_until_cancelled
from ._host import Host
from ._inbox import post_mail
from ._reading import read_record
from ._watcher import Watcher


class Handle(Generic[OutputT]):
    """The base of `Session` and `ClusterSession`."""

    def __init__(self, journal: Journal, host: Host, id: str, agent: Agent | str) -> None:
        self.id = id
        self._journal = journal
        self._host = host
        self._agent = agent

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    @protected
    async def send(
        self,
        text: str,
        role: Role = "user",
        *,
        wake: bool = False,
        key: str | None = None,
        attachments: Iterable[Attachment] = (),
    ) -> None:
        """Record mail, which is read before the next model call.

        With `wake`, an idle session starts a run, for which `result` waits. Two sends with one `key` are one.
        """
        message = Message(role, text, attachments=tuple(attachments))
        await trio.lowlevel.checkpoint_if_cancelled()
        await self._post_mail(message, wake, key)
        if wake:
            self._attach()
            await self._host.nudge(self.id)
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def result(self) -> Result[OutputT]:
        """Wait for the run under way, here or in another process, or else return the last result."""
        await trio.lowlevel.checkpoint()
        return await wait_for_job(self._journal, self.id, self._agent)

    @protected
    async def cancel(self) -> None:
        """End the unfinished run for good, and wait until it has ended. If there is none, do nothing."""
        with contextlib.suppress(UnknownSession):  # It has been forgotten.
            if await ask_to_cancel(self._journal, self._host, self.id, None):
                self._attach()
                await wait_until_cancelled(self._journal, self._host, self.id)
        await trio.lowlevel.checkpoint()

    async def _post_mail(self, message: Message, wake: bool, key: str | None) -> None:
        record = await read_record(self._journal, self.id)
        await post_mail(self._journal, record, message, wake, key, self._host.review, None)

    def _attach(self) -> None:
        """Have the session go on in this process, if the handle has live options for it."""


async def wait_for_job(
    journal: Journal, id: str, agent: Agent | str, input: tuple[Message, ...] = (), index: int | None = None
) -> Result:
    """The result of the job with this input, or else of the latest run, once that has ended or waits."""
    with Watcher(journal, id) as watcher:
        snapshot = await watcher.until(
            lambda now: now.has_result or earlier_result(now.record, None, input, index) is not None
        )
    return recorded_result(snapshot.record, snapshot.descendants, agent, input, index)

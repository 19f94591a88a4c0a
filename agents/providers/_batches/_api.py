"""What OpenAI's and Anthropic's Batch APIs have in common.

Neither takes an idempotency key. So a batch has a `nonce`, chosen before it is created, which is in every
request's id and wherever else the vendor allows. That is how it is found again after a crash.
"""

import abc
import contextlib
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import attrs
import trio

from ..._base import ConfigError, Json, ProviderError, loads
from .._endpoint import Endpoint, error_body, whole_body
from .._protocols import MISSHAPEN, Lines, http_error, unreadable
from .._transport import Response, Target

_SILENCE = 120.0  # How long a vendor may take to answer, or to send more of its results.
_SLOWEST_UPLOAD = 100_000  # Bytes a second.
_MAX_RESULTS_BYTES = 64 * 2**30
_PIECE = 2**18
CLOCK_SKEW = 3600.0
"""How far the vendor's clock may be behind ours, when a batch is looked for by its time."""

Line = Sequence[bytes]
"""One request's body, in pieces."""


class Answer(NamedTuple):
    """What became of one request: the body of its reply, or an error."""

    number: int
    """The request's place in its batch, from 0."""
    outcome: Json | ProviderError


@attrs.frozen(kw_only=True)
class Progress:
    """How a batch stands."""

    state: str
    """The vendor's own word."""
    has_ended: bool
    results: tuple[str, ...] = ()
    """The paths that its answers are read from."""
    files: tuple[str, ...] = ()
    """The ids of the files to delete once that is done."""
    is_queue_full: bool = False
    """Whether it was turned away, unread, because the account has too much queued."""
    failure: ProviderError | None = None
    """Why it was not run at all."""
    faults: Mapping[int, ProviderError] = attrs.field(factory=dict[int, ProviderError])
    """The requests to blame for that, by number, if the vendor names any."""


class BatchApi(abc.ABC):
    """One model's Batch API. Every method raises `ProviderError` if it fails."""

    max_requests: ClassVar[int]
    max_bytes: ClassVar[int]
    """For the bodies in one batch, with `LINE_OVERHEAD` for each."""
    LINE_OVERHEAD = 128

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        address, _, self._query = endpoint.url.partition("?")
        self._root = address.removesuffix(endpoint.path)

    @abc.abstractmethod
    async def create(self, nonce: str, lines: Sequence[Line]) -> str:
        """Submit a batch, and return its id. After a `transient` error, the batch may exist all the same."""

    @abc.abstractmethod
    async def find(self, nonce: str, count: int, since: float) -> str | bool:
        """The id of the batch that was created with `nonce`, or else whether it may yet be identified."""

    @abc.abstractmethod
    async def poll(self, id: str) -> Progress: ...

    @abc.abstractmethod
    async def cancel(self, id: str) -> None:
        """Ask for a batch to end early. What it has answered by then can still be read."""

    @abc.abstractmethod
    async def clean(self, nonce: str, progress: Progress | None) -> None:
        """Delete a batch's files: those that `progress` names, or with `None` any that were uploaded."""

    @abc.abstractmethod
    def _outcome(self, result: Json) -> Json | ProviderError:
        """What one line of the results says."""

    async def read(self, nonce: str, path: str, take: Callable[[list[Answer]], Awaitable[bool]]) -> None:
        """Give `take` a batch's answers as they arrive, for as long as it returns true.

        A line that cannot be read, or is for no request of this batch, is left out.
        """
        response = await self._open("GET", path, max_reply_bytes=_MAX_RESULTS_BYTES)
        framing = Lines()
        try:
            while True:
                with _within(_SILENCE):
                    data = await response.read()
                answers = [answer for line in framing.feed(data) if (answer := self._answer(nonce, line))]
                if not await take(answers) or not data:
                    return
        finally:
            await response.aclose()

    def _answer(self, nonce: str, line: bytes) -> Answer | None:
        try:
            result = loads(line)
            prefix, _, number = result["custom_id"].rpartition("-")
            return Answer(int(number), self._outcome(result)) if prefix == nonce else None
        except MISSHAPEN:
            return None

    async def _call(self, method: str, path: str, body: Line = (), *, content_type: str = "") -> Json:
        """The JSON of a successful reply."""
        headers = {"content-type": content_type} if content_type else {}
        response = await self._open(method, path, body, headers=headers)
        try:
            with _within(_SILENCE), shape_checked():
                return loads(await whole_body(response, b""))
        finally:
            await response.aclose()

    async def _open(self, method: str, path: str, body: Line = (), **options: Json) -> Response:
        """A successful reply, whose body is still to be read."""
        url = self._root + path
        if self._query:
            url += f"{'&' if '?' in path else '?'}{self._query}"
        target = Target(url, method, only_once=method == "POST", **options)
        with _within(_SILENCE + sum(map(len, body)) / _SLOWEST_UPLOAD):
            try:
                response = await self.endpoint.client.route(target).send(_packed(body))
            except ConfigError as error:  # From a key's function or a proxy's setting. Nothing was sent.
                raise ProviderError(str(error)) from None
            if 200 <= response.status < 300:
                return response
            try:
                raise http_error(response.status, response.headers, await error_body(response))
            finally:
                await response.aclose()


def custom_id(nonce: str, number: int) -> bytes:
    return f"{nonce}-{number}".encode()


@contextlib.contextmanager
def shape_checked() -> Generator[None]:
    """Around code that reads a vendor's JSON. If that has the wrong shape, it raises `ProviderError`."""
    try:
        yield
    except MISSHAPEN as error:
        raise unreadable(error) from None


@contextlib.contextmanager
def _within(seconds: float) -> Generator[None]:
    with trio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise ProviderError(f"the Batch API was silent for {seconds:.0f} s", retryable=True)


def _packed(pieces: Line) -> list[bytes]:
    """Small pieces joined, so that each is worth a system call. A large one is not copied."""
    packed: list[bytes] = []
    small = bytearray()
    for piece in pieces:
        if len(small) + len(piece) > _PIECE:
            packed.append(bytes(small))
            small.clear()
        if len(piece) > _PIECE:
            packed.append(piece)
        else:
            small += piece
    return [*packed, bytes(small)]

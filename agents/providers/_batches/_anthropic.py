"""Anthropic's Message Batches. One has no metadata, and shows its requests' ids only once it has ended."""

import datetime
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from ..._base import Json, ProviderError, dumps
from .._protocols import http_error
from ._api import CLOCK_SKEW, Answer, BatchApi, Line, Progress, custom_id, shape_checked

_BATCHES = "/v1/messages/batches"
# A result's error has no status. These are the ones that its type would come with.
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
}


class AnthropicBatches(BatchApi):
    max_requests = 100_000
    max_bytes = 256 * 10**6

    async def create(self, nonce: str, lines: Sequence[Line]) -> str:
        batch = await self._call("POST", _BATCHES, list(_order(nonce, lines)))
        with shape_checked():
            return str(batch["id"])

    async def find(self, nonce: str, count: int, since: float) -> str | bool:
        """Any batch of that size and time may be the one. Each is known for sure when it has ended."""
        is_any_running = False
        for id, progress in await self._candidates(count, since - CLOCK_SKEW):
            is_any_running |= not progress.has_ended
            if progress.results and await self._answers_to(nonce, progress.results[0]):
                return id
        return is_any_running

    async def _candidates(self, count: int, since: float) -> list[tuple[str, Progress]]:
        found: list[tuple[str, Progress]] = []
        path = f"{_BATCHES}?limit=1000"
        while True:
            page = await self._call("GET", path)
            with shape_checked():
                for batch in page["data"]:  # The newest come first.
                    if datetime.datetime.fromisoformat(batch["created_at"]).timestamp() < since:
                        return found
                    if sum(batch["request_counts"].values()) == count:
                        found.append((str(batch["id"]), _progress(batch)))
                if not page.get("has_more"):
                    return found
                path = f"{_BATCHES}?limit=1000&after_id={quote(page['last_id'], safe='')}"

    async def _answers_to(self, nonce: str, results: str) -> bool:
        found: list[Answer] = []

        async def take(answers: list[Answer]) -> bool:
            found.extend(answers)
            return not found

        await self.read(nonce, results, take)
        return bool(found)

    async def poll(self, id: str) -> Progress:
        batch = await self._call("GET", f"{_BATCHES}/{quote(id, safe='')}")
        with shape_checked():
            return _progress(batch)

    async def cancel(self, id: str) -> None:
        await self._call("POST", f"{_BATCHES}/{quote(id, safe='')}/cancel")

    async def clean(self, nonce: str, progress: Progress | None) -> None:
        """There are no files."""

    def _outcome(self, result: Json) -> Json | ProviderError:
        result = result["result"]
        if result["type"] == "succeeded":
            return result["message"]
        if result["type"] == "errored":
            status = _STATUSES.get(result["error"]["error"]["type"], 500)
            return http_error(status, {}, dumps(result["error"]))
        return ProviderError(f"the request was {result['type']} before its batch got to it", retryable=True)


def _order(nonce: str, lines: Sequence[Line]) -> Iterator[bytes]:
    yield b'{"requests":['
    for number, line in enumerate(lines):
        yield b'%b{"custom_id":"%b","params":' % (b"," if number else b"", custom_id(nonce, number))
        yield from line
        yield b"}"
    yield b"]}"


def _progress(batch: Json) -> Progress:
    state = str(batch["processing_status"])
    # `results_url` names this path at Anthropic's own host, where a gateway's key must not be sent.
    has_results = batch.get("results_url") and not batch.get("archived_at")
    results = (f"{_BATCHES}/{quote(batch['id'], safe='')}/results",) if has_results else ()
    return Progress(state=state, has_ended=state == "ended", results=results)

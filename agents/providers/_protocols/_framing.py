"""Cutting a streamed body into events, wherever its parts happen to end."""

from ..._base import ProviderError

MAX_JSON_BYTES = 16 * 2**20
"""The most that one event, or a reply that is not streamed, may hold."""


def check_size(size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise ProviderError(
            f"the reply holds a JSON document larger than the limit of {MAX_JSON_BYTES // 2**20} MiB"
        )


class Lines:
    """Lines that end in LF, CRLF or CR. As NDJSON, each line that is not blank is an event."""

    @staticmethod
    def opens(start: bytes) -> bool:
        """Whether a body with these first two bytes is in this framing, and not one JSON document."""
        return not start.startswith((b"{\n", b"{\r"))

    def __init__(self) -> None:
        self._partial = bytearray()
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes. Empty `data` marks the end of the body."""
        return [event for line in self._lines(data) if (event := line.strip())]

    def _lines(self, data: bytes) -> list[bytes]:
        if not data:
            data, self._after_cr = b"\n\n", False
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = data.split(b"\n")
        rest = lines.pop()
        if lines and self._partial:
            check_size(len(self._partial) + len(lines[0]))
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        check_size(len(self._partial))
        return lines


class ServerSentEvents(Lines):
    """The data of each server-sent event. Every protocol repeats the event's name inside its data."""

    @staticmethod
    def opens(start: bytes) -> bool:
        return not start.startswith((b"{", b"["))

    def __init__(self) -> None:
        super().__init__()
        self._data = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        events: list[bytes] = []
        is_lone_event = data.startswith(b"data: {") and data.find(b"\n") == len(data) - 2 and data[-1] == 10
        if is_lone_event and not (self._partial or self._data or self._after_cr or b"\r" in data):
            check_size(len(data))
            return [data[6:].rstrip()]  # The usual read of a live stream.
        for line in self._lines(data):
            if line.startswith(b"data:"):
                self._data += line[5:] + b"\n"
                check_size(len(self._data))
            elif not line and self._data:
                if event := bytes(self._data).strip():
                    events.append(event)
                self._data.clear()
        return events

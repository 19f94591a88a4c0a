"""Cutting a streamed body into events, wherever its parts happen to end."""


class Lines:
    """Lines that end in LF, CRLF or CR. As NDJSON, each line that is not blank is an event."""

    is_json = True
    """Whether a body in this framing starts as a JSON document does."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes. Empty `data` marks the end of the body."""
        return [line for line in self._lines(data) if line.strip()]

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
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial.clear()
        if rest:
            self._partial.append(rest)
        return lines


class ServerSentEvents(Lines):
    """The data of each server-sent event. Every protocol repeats the event's name inside its data."""

    is_json = False

    def __init__(self) -> None:
        super().__init__()
        self._data: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        events: list[bytes] = []
        for line in self._lines(data):
            if line.startswith((b"data:", b"\xef\xbb\xbfdata:")):
                self._data.append(line.partition(b":")[2].removeprefix(b" "))
            elif not line and self._data:
                if (event := b"\n".join(self._data)).strip():
                    events.append(event)
                self._data.clear()
        return events

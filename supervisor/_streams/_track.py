"""One session's entries and packets, merged into its events. Pure.

Invariants:

- Whenever an event is yielded, `place` is just past it. A track that starts from that place, with the same
  entries, yields exactly what follows.
- The record has the last word. Whatever packets were lost, a reply's chunks add up to its recorded content.
"""

import collections
import math
from collections.abc import Iterator

import attrs

from ...agents import Chunk, Message, Reply
from ...agents._base import dumps
from .. import events
from .._journal import Line
from .._record import Record, Result, result_of
from .._record import entries as e
from ._cursor import ROOT, Place, label_of
from ._packets import NO_REQUEST, Item, Packet

_RESET = Chunk("reset")
_END_AN_ATTEMPT = (e.Replied, e.Stopped, e.Began, e.Resumed, e.Ended)


class Track:
    def __init__(
        self, id: str, place: Place, packets: collections.deque[Packet], above: "Track | None"
    ) -> None:
        self.id = id
        self.label = label_of(id) if above else ROOT
        self.place = place
        self.children: dict[str, Track] = {}
        """Those of its subagents at work, if the reader follows them."""
        self.record = Record(id)
        self.lines = collections.deque[Line]()
        """Those that have been read, and are not in `record` yet."""
        self.limit = math.inf
        """The entries from this number on are left alone."""
        self.has_gap = False
        """Whether it lacks some of the reply under way. The reader clears it, on asking for that again."""
        self._packets = packets
        self._above = above
        self._floor = 0
        """A packet from before this entry is of an attempt that is over."""
        self._last_gap = (0, 0)
        self._last_hint: Packet | None = None
        self._last_at: float | None = None
        self._unpassed: set[int] = set()
        """The indices of the messages whose text is hidden."""

    @property
    def hides_text(self) -> bool:
        spec = self.record.spec
        return bool(spec and spec.accepted_only) or bool(self._above and self._above.hides_text)

    @property
    def next_entry(self) -> e.Entry | None:
        return self.lines[0].entry if self.lines and self.record.length < self.limit else None

    @property
    def has_arrived(self) -> bool:
        """Whether the entries before its place are in `record`."""
        return self.record.length >= self.place.number

    def skip_to_run(self, number: int) -> None:
        """Pass over the entries of earlier runs."""
        while (entry := self.next_entry) and self.record.run.number < number:
            if isinstance(entry, e.Began) and self.record.run.number + 1 == number:
                return
            self._apply()

    def skip_to_place(self) -> None:
        while self.lines and not self.has_arrived:
            self._apply()

    def unpack(self) -> Iterator[Item]:
        """What the packets hold that come before the next entry."""
        while self._packets and self._packets[0].at <= self.record.length:
            packet = self._packets.popleft()
            if packet.at < self._floor or self.place.given:
                continue
            if not packet.attempt:
                for item in packet.items:
                    yield from self.take_back() if item == _RESET else [item]
            elif not self.hides_text:
                yield from self._unpack_reply(packet)

    def take_hint(self) -> bool:
        """Whether a packet that is new since this was last asked comes after entries that it lacks."""
        last, self._last_hint = self._last_hint, self._packets[-1] if self._packets else None
        return self._last_hint not in (None, last)

    def take_entry(self) -> Iterator[Item]:
        """Go past the next entry."""
        items = self._items_of(self.lines[0])
        for item in items[self.place.given : -1]:
            self.place.given += 1
            yield item
        self._apply()
        yield from items[-1:]

    def take_back(self) -> Iterator[Item]:
        """Reset the reply under way, if the reader has any of it."""
        if self.place.has_text:
            self.place.add(_RESET)
            yield _RESET

    def after_next_entry(self) -> Record:
        record = self.record.copy()
        record.apply(self.lines[0].entry)
        return record

    def as_shown(self, result: Result) -> Result:
        """A result without the model's text that no review has passed."""
        record: Record = getattr(result, "_record", self.record)
        if not (self._unpassed or self.hides_text or (record.spec and record.spec.accepted_only)):
            return result
        unread = range(len(self.record.conversation), len(record.conversation))  # If the journal has failed.
        conversation = [
            _without_text(message)
            if message.role != "user" and (index in self._unpassed or index in unread)
            else attrs.evolve(message, thinking="", state=None)
            for index, message in enumerate(result.conversation)
        ]
        approvals = [
            attrs.evolve(it, call=attrs.evolve(it.call, arguments={})) if it.kind == "answer" else it
            for it in result.approvals
        ]
        return attrs.evolve(result, conversation=conversation, approvals=approvals)

    def _unpack_reply(self, packet: Packet) -> Iterator[Item]:
        place = self.place
        if packet.attempt != place.attempt:
            yield from self.take_back()
            place.attempt, place.items = packet.attempt, 0
        if packet.first > place.items:
            self.has_gap |= self._last_gap != (place.attempt, place.items)
            self._last_gap = place.attempt, place.items
            return
        for item in packet.items[place.items - packet.first :]:
            place.items += 1
            if isinstance(item, Chunk):
                place.add(item)
            yield item

    def _apply(self) -> None:
        line = self.lines.popleft()
        entry, record = line.entry, self.record
        if self.hides_text:
            self._note_unpassed(entry)
        record.apply(entry)
        self._last_at = line.at
        if isinstance(entry, _END_AN_ATTEMPT):
            self._floor = record.length
        if record.length > self.place.number:
            if isinstance(entry, _END_AN_ATTEMPT):
                self.place = Place()
            self.place.number, self.place.given = record.length, 0

    def _note_unpassed(self, entry: e.Entry) -> None:
        record = self.record
        match entry:
            case e.Replied():
                self._unpassed.add(len(record.conversation))
            case e.Answered(is_answer=True):
                self._unpassed.add(len(record.conversation) + list(record.calls).index(entry.position))
            case e.Reviewed("answer", index, verdict) if verdict.word != "revise":
                self._unpassed.discard(index)
            case _:
                pass

    def _items_of(self, line: Line) -> list[Item]:
        record, id = self.record, self.id
        take_back = [_RESET] if self.place.has_text else []
        match entry := line.entry:
            case e.Began(queued=False) | e.Resumed(queued=False):
                agent = entry.spec.agent if entry.spec and not record.handed_off else record.agent
                started = events.RunStarted(
                    session_id=id, agent=agent, parent_id=record.parent, trace=record.trace
                )
                return [*take_back, started]
            case e.Ended() if self._above:
                result = self.as_shown(result_of(self.after_next_entry()))
                return [*take_back, events.RunEnded(session_id=id, result=result)]
            case e.Began() | e.Resumed() | e.Ended():
                return [*take_back]
            case e.Replied() if not self.hides_text:
                return self._reply(entry, line.at)
            case e.Stopped(message):
                return self._rest_of(message)
            case e.Asked(held=e.Held("answer")) if not self.hides_text:
                return [_RESET]
            case e.Reviewed("answer"):
                return self._reviewed(entry)
            case e.Started(position):
                call = record.calls[position]
                key = entry.key or record.key_of(call)
                return [events.ToolCallStarted(session_id=id, call=call.as_run, idempotency_key=key)]
            case e.Answered(position, result):
                call = record.calls[position]
                result = _without_text(result) if entry.is_answer and self.hides_text else result
                key = record.key_of(call)
                return [
                    events.ToolCallEnded(session_id=id, call=call.call, idempotency_key=key, result=result)
                ]
            case _:
                return []

    def _reply(self, entry: e.Replied, at: float | None) -> list[Item]:
        items = self._rest_of(Message("assistant") if entry.stop_reason == "malformed" else entry.message)
        if entry.by_tool or self.record.steps:  # No model was called.
            return items
        if not self.place.items:
            items.insert(
                0, events.ModelCallStarted(session_id=self.id, model=entry.model, request=NO_REQUEST)
            )
        ended = events.ModelCallEnded(
            session_id=self.id,
            model=entry.model,
            elapsed=max(0, at - self._last_at) if at and self._last_at else 0,
            reply=Reply(entry.message, entry.usage, entry.stop_reason),
            cost=entry.cost,
        )
        return [*items, ended]

    def _rest_of(self, message: Message) -> list[Item]:
        """The chunks that leave the reader with this message's content."""
        place = self.place
        is_kept = place.has_start_of(message.content) and bool(message.content or message.tool_calls)
        had = place if is_kept else Place()
        calls = "".join(
            call.name + (call.unparsed or dumps(call.arguments).decode()) for call in message.tool_calls
        )
        rest = (
            Chunk("thinking", "" if had.content else message.thinking[had.thinking :]),
            Chunk("content", message.content[had.content :]),
            Chunk("tool_call", calls[had.tool_call :]),
        )
        take_back = [_RESET] if place.has_text and not is_kept else []
        return [*take_back, *(chunk for chunk in rest if chunk.text)]

    def _reviewed(self, entry: e.Reviewed) -> list[Item]:
        """The chunks that leave the reader with an accepted answer, and with nothing of any other."""
        is_shown = not self.hides_text and not self.record.hold_on("answer", entry.index)
        is_accepted = entry.verdict.has_passed
        if is_shown and is_accepted and entry.text is None:
            return []
        text = self.record.conversation[entry.index].content if entry.text is None else entry.text
        return [*[_RESET] * is_shown, *[Chunk("content", text)] * is_accepted]


def _without_text(message: Message) -> Message:
    return attrs.evolve(message, content="", thinking="", state=None, attachments=())

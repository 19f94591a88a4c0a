"""What listeners see of a ReAct reply while it streams.

The preview only guesses. The parser reads the whole text afterwards, and `finish` makes what was
shown agree with it: by adding the rest, or on a wrong guess by a `reset` and the right text.
"""

from .._core import Chunk, Message
from ._labels import FENCE, leading_label

# A line's start is held back until it is this long, or else plainly has a label.
_HEAD = 40
_TRAILING = " \t\r\n`*"


class Preview:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._shown: dict[str, list[str]] = {"thinking": [], "content": []}
        self._kind: str | None = "thinking"
        """What the text now is. None from an action on, which is shown only once it is whole."""
        self._head: str | None = ""
        self._held: list[str] = []

    def take(self, chunk: Chunk) -> list[Chunk]:
        """What to show for one of the wrapped model's chunks."""
        if chunk.kind == "reset":
            self._reset()
            return [chunk]
        if chunk.kind == "thinking" and chunk.text:
            self._shown["thinking"].append(chunk.text)
            self._held = ["\n"]
            return [chunk]
        return self._text(chunk.text) if chunk.kind == "content" else []

    def _text(self, text: str) -> list[Chunk]:
        chunks: list[Chunk] = []
        *lines, last = text.replace("\r", "").split("\n")
        for piece in [*(f"{line}\n" for line in lines), last]:
            if self._kind == "thinking" and self._head is not None:
                piece = self._after_label(self._head + piece)
            if self._kind and piece:
                chunks += self._show(self._kind, piece)
                if piece.endswith("\n"):
                    self._head = ""
        return chunks

    def finish(self, message: Message) -> list[Chunk]:
        final = {"thinking": message.thinking, "content": message.content}
        shown = {kind: "".join(parts) for kind, parts in self._shown.items()}
        if all(final[kind].startswith(shown[kind]) for kind in final):
            chunks = [Chunk(kind, final[kind][len(shown[kind]) :]) for kind in final]
        else:
            chunks = [Chunk("reset"), *(Chunk(kind, text) for kind, text in final.items())]
        return [chunk for chunk in chunks if chunk.text or chunk.kind == "reset"]

    def _after_label(self, head: str) -> str:
        """The start of a line without its label, or nothing while that is still unsure."""
        label, ended = leading_label(head), head.endswith("\n")
        if not (ended or len(head) >= _HEAD or (label and head[label.end :].strip(" *_`"))):
            self._head = head
            return ""
        self._head = "" if ended else None
        if head.lstrip().startswith(("<think", "{")):
            self._kind = None
        elif head.startswith(FENCE) and not label:
            return ""
        elif label and label.kind == "thought":
            return head[label.end :].lstrip(" \t")
        elif label and label.kind == "answer" and not label.weak:
            self._kind, self._held = "content", []
            return head[label.end :]
        elif label and label.kind != "question":
            self._kind = None
        return head

    def _show(self, kind: str, text: str) -> list[Chunk]:
        """Show `text`, but for an end that may turn out to be space or closing markup."""
        body = text.rstrip(_TRAILING)
        if not body:
            self._held.append(text)
            return []
        ready, self._held = "".join(self._held) + body, [text[len(body) :]]
        self._shown[kind].append(ready if self._shown[kind] else ready.lstrip())
        return [Chunk(kind, self._shown[kind][-1])]

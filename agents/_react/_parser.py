"""Reading a reply in the ReAct format, as models really write it. Pure, and linear in the text.

The first action or answer decides. After an action, the rest is invented, and is dropped. After
`Final Answer:`, the rest is the answer. A label at the start of a line beats one inside a line.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import attrs

from .._base import Json, dumps, is_object
from .._core import ToolCall
from ._input import Schema, bind, read_call, read_input
from ._labels import FENCE, Label, find_labels, leading_label
from ._literals import QUOTES, Literals

Tools = Mapping[str, Schema]

_THINK = re.compile(r"(?:^[ \t]*<(?P<opens>think|thinking)>|</think(?:ing)?>)", re.MULTILINE)
_END_TOKEN = re.compile(r"(?:<\|\w{1,20}\|>|</s>|<end_of_turn>)\Z")
_FENCE_LINE = re.compile(r"^[ \t]*```\w*[ \t]*$\n?", re.MULTILINE)
_WAITING = re.compile(
    r"\n[(\[*]?(?:PAUSE\b|(?:I will |I'll |Let me |Please )(?:now )?wait\b|Waiting for )|\n\n[-*_]{3,}\Z"
)
_NAME = re.compile(
    r"(?:```\w*\n)?[\s*`\"'\[<]*(?:functions\.|tools\.)?(?P<name>\w(?:\\?[\w-])*)[*`\"'\]>]*",
    re.IGNORECASE,
)
_VERB = re.compile(r"(?:I will |I'll |I need to )?(?:use|using|call|run|invoke) (?:the )?", re.IGNORECASE)
_NO_ACTION = re.compile(r"[\s*`\"'(\[-]*(?:(?:none|null|n/a|no|nothing|not)\b|\Z)", re.IGNORECASE)
_FINISH = re.compile(r"[*`\"']*(?:final[ _]?answer|finish)\b[*`\"']*", re.IGNORECASE)
_BLOB = re.compile(r"\s*(?:```\w*\s*|<tool_call>\s*)?(?=\{)")
_BLOB_LINE = re.compile(r"^(?:```\w*\n|<tool_call>\n?)?\{\s*\"(?:action|thought|name|tool)\"", re.MULTILINE)
_BRACKETS = {"(": ")", "[": "]"}
_ANY_INPUT: Schema = {"properties": {"input": {}}}


@attrs.frozen
class Parsed:
    """What a reply says. With neither `call` nor `answer`, it is malformed."""

    thought: str
    reasoning: str = ""
    """What stood in `<think>` blocks."""
    call: ToolCall | None = None
    answer: str = ""
    runs_on: bool = False
    """Whether an invented observation follows, which shows that the call was not cut off."""


def parse(text: str, tools: Tools) -> Parsed:
    """Read one reply. `tools` gives each tool's parameters by its name."""
    reasoning, text = _split_reasoning(text.replace("\r\n", "\n").removeprefix("\ufeff"))
    text = _without_ending(text)
    reply = _Reply(text, find_labels(text), tools)
    start, outcome = reply.outcome()
    observed = next((each.start for each in reply.labels if each.kind == "observation"), None)
    if not outcome:
        return Parsed(_thought(text[:observed]), reasoning)
    if isinstance(outcome, str):
        return Parsed(_thought(text[:start]), reasoning, answer=outcome)
    return Parsed(_thought(text[:start]), reasoning, outcome, runs_on=(observed or 0) > start)


def _split_reasoning(text: str) -> tuple[str, str]:
    """The `<think>` blocks, and the rest. Some chat templates write the opening tag themselves."""
    decisive = [label.start for label in find_labels(text) if label.kind in ("action", "answer")]
    blocks: list[str] = []
    kept: list[str] = []
    position, inside = 0, False
    for tag in _THINK.finditer(text):
        before = text[position : tag.start()]
        if tag["opens"] and not inside:
            if any(label.kind in ("action", "answer") for label in find_labels(before)):
                break
            kept.append(before)
        elif tag["opens"]:
            continue
        elif inside or (not position and _ends_reasoning(text, tag, decisive)):
            blocks.append(before)
        else:
            break
        position, inside = tag.end(), bool(tag["opens"])
    (blocks if inside else kept).append(text[position:])
    return "\n".join(block.strip() for block in blocks).strip(), "".join(kept)


def _ends_reasoning(text: str, tag: re.Match[str], decisive: Sequence[int]) -> bool:
    """Whether a closing tag that nothing opened is meant, and not just quoted."""
    before, after = text[: tag.start()], text[tag.end() :].lstrip(" ")
    if "<think" in before:
        return False
    if leading_label(after) or (after[:1] in "\n" and before[-1:] in "\n"):
        return True
    return after.startswith("\n") and any(start > tag.start() for start in decisive)


def _without_ending(text: str) -> str:
    """Drop an end-of-turn token, and the piece of the stop word that some servers let through."""
    text = _END_TOKEN.sub("", text.rstrip()).rstrip()
    body, _, last = text.rpartition("\n")
    word = last.strip(" *:")
    if body and word and "Observation".startswith(word) and (len(word) > 2 or "nput" in body[-200:]):
        return body.rstrip()
    return text


def _thought(text: str) -> str:
    lines: list[str] = []
    for line in _FENCE_LINE.sub("", text).split("\n"):
        label = leading_label(line + "\n")
        lines.append(line[label.end :].lstrip() if label and label.kind == "thought" else line)
    return "\n".join(lines).strip()


@attrs.frozen
class _Reply:
    text: str
    labels: Sequence[Label]
    tools: Tools

    def outcome(self) -> tuple[int, ToolCall | str | None]:
        """Where the thought ends, and the call or the answer that stands there."""
        for index in self._candidates():
            label = self.labels[index]
            if label.kind == "answer":
                return label.start, self._answer(label)
            if not self._is_idle(index):
                return label.start, self._action(index)
        if found := _BLOB_LINE.search(self.text):
            return found.start(), self._blob(self.text[found.start() :])
        return 0, None

    def _candidates(self) -> Iterator[int]:
        """The actions and answers, the most believable first."""
        doubtful: list[int] = []
        for index, label in enumerate(self.labels):
            if label.kind not in ("action", "answer"):
                continue
            given = self._input_of(index) if label.kind == "action" else None
            if not (label.weak or label.inline) or (given and not given.inline):
                yield index
            elif given or label.kind == "answer" or not label.weak:
                doubtful.append(index)
        yield from doubtful

    def _input_of(self, index: int) -> Label | None:
        following = (label for label in self.labels[index + 1 : index + 3] if label.kind != "thought")
        label = next(following, None)
        return label if label and label.kind == "input" else None

    def _head(self, index: int) -> str:
        """An action's text, up to the next label."""
        end = self.labels[index + 1].start if index + 1 < len(self.labels) else None
        return self.text[self.labels[index].end : end].strip()

    def _is_idle(self, index: int) -> bool:
        """Whether an action calls nothing, as in `Action: None` or `Action: I will just answer`."""
        head = self._head(index)
        following = self.labels[index + 1].kind if index + 1 < len(self.labels) else None
        if self._tool(head)[0] in self.tools:
            return following == "action" and not self._tool(head)[1]
        if _BLOB.match(head) or _FINISH.match(head):
            return following == "answer" and not self._input_of(index) and _FINISH.fullmatch(head) is not None
        if _NO_ACTION.match(head):
            return True
        return following in ("action", "answer", "thought") and not (
            self._input_of(index) or self._tool(head)[1][:1] in _BRACKETS
        )

    def _tool(self, head: str) -> tuple[str, str]:
        """The name that an action begins with, as the tool spells it, and what follows the name."""
        name, after = "", ""
        for text in (head, head[verb.end() :]) if (verb := _VERB.match(head)) else (head,):
            if found := _NAME.match(text):
                name, after = found["name"].replace("\\", ""), text[found.end() :]
                alike = [known for known in self.tools if _folded(known) == _folded(name)]
                if name in self.tools or len(alike) == 1:
                    return name if name in self.tools else alike[0], after
                # A name written with spaces, as in `Web Search`.
                line = _folded(text.partition("\n")[0].strip("*`\"'. "))
                if spaced := next((known for known in self.tools if _folded(known) == line), None):
                    return spaced, ""
        return name[:100], after

    def _action(self, index: int) -> ToolCall | str | None:
        label, given = self.labels[index], self._input_of(index)
        head = self._head(index)
        if _BLOB.match(head):
            return self._blob(self.text[label.end :])
        name, after = self._tool(head)
        if name not in self.tools and (finish := _FINISH.match(head)):
            if given:
                return _unquoted(self._answer(given))
            said = self._bare(label)[finish.end() :].strip()
            return _unquoted(_bracketed(said) or "") if said[:1] in _BRACKETS else said.lstrip(": \n")
        if not name or self._names_another(after):
            return None
        schema = self.tools.get(name, _ANY_INPUT)
        bare = self._bare(given) if given else ""
        try:
            arguments = read_input(bare, self.text[given.end :].strip(), schema) if given else None
            if arguments is None and after:
                whole = self._bare(label) if not given else head
                bare = self._tool(whole)[1]
                arguments = self._beside_name(bare, schema)
        except ValueError:
            return ToolCall("", name, unparsed=bare)
        if arguments is None and (schema.get("required") or name not in self.tools):
            return None
        return ToolCall("", name, arguments or {})

    def _names_another(self, after: str) -> bool:
        other = re.match(r"(?:,| and| or| then)+ (\w+)", after[:100])
        return other is not None and other[1] in self.tools

    def _beside_name(self, text: str, schema: Schema) -> Mapping[str, Json] | None:
        """Arguments on the action's own line: `add(1, 2)`, `search[tides]` or `add {"a": 1}`."""
        opened = text.lstrip(": \n")
        if text[:1] in _BRACKETS or re.match(r" (?:\[|\((?:[\"'{]|\w+=))", text):
            if (inside := _bracketed(opened)) is None:
                raise ValueError("the bracket is not closed")
            return read_call(inside, schema) if opened[0] == "(" else read_input(inside, inside, schema)
        if text.startswith(":") or opened.startswith(("{", FENCE, *QUOTES)):
            return read_input(opened, opened, schema)
        return None

    def _blob(self, text: str) -> ToolCall | str | None:
        """An action written as one JSON object."""
        found = _BLOB.match(text)
        try:
            blob = Literals(text[found.end() if found else 0 :]).value()
        except ValueError:
            return None
        name = next((blob[key] for key in ("action", "tool", "name") if key in blob), None)
        keys = ("action_input", "tool_input", "arguments", "parameters", "args", "input")
        value = next((blob[key] for key in keys if key in blob), None)
        if not isinstance(name, str):
            return None
        known, _ = self._tool(name)
        if known not in self.tools and _FINISH.fullmatch(name):
            return value if value is None or isinstance(value, str) else dumps(value).decode()
        schema = self.tools.get(known, _ANY_INPUT)
        if value is None:
            return ToolCall("", known) if known in self.tools and not schema.get("required") else None
        try:
            return ToolCall("", known, value if is_object(value) else bind(value, schema))
        except ValueError:
            return ToolCall("", known, unparsed=dumps(value).decode())

    def _bare(self, label: Label) -> str:
        """A label's text, up to the next one that is surely a label."""
        ends = (
            other.start
            for other in self.labels
            if other.start >= label.end and not other.weak and (label.inline or not other.inline)
        )
        text = self._value(label, next(ends, None))
        return text[: waiting.start()].rstrip() if (waiting := _WAITING.search(text)) else text

    def _answer(self, label: Label) -> str:
        later = [other for other in self.labels if other.start >= label.end]
        if later and later[0].kind == "answer" and not self.text[label.end : later[0].start].strip():
            label = later[0]  # The label was written twice.
        # A base model goes on to make up the next question, and to think about it.
        pairs = itertools.pairwise(later)
        end = next((a.start for a, b in pairs if (a.kind, b.kind) == ("question", "thought")), None)
        fenced = self.text.count(FENCE, label.end, end) % 2 and not self.text.count(FENCE, 0, label.end) % 2
        return self._value(label, None if fenced else end)

    def _value(self, label: Label, end: int | None) -> str:
        """The text from a label to `end`, without markup that opened before it."""
        text = self.text[label.end : end].strip()
        wrapped = self.text.count(FENCE, 0, label.end) % 2 or text.endswith(f"\n{FENCE}")
        if wrapped and text.count(FENCE) % 2:
            text = text.rpartition(FENCE)[0].rstrip()
        line, newline, rest = text.partition("\n")
        if label.unclosed and line.count(label.unclosed) % 2:
            line = "".join(line.rsplit(label.unclosed, 1))
        return (line + newline + rest).strip()


def _folded(name: str) -> str:
    return re.sub(r"[ _-]", "", name.lower())


def _bracketed(text: str) -> str | None:
    """What is inside the bracket that opens `text`, or None if it is never closed."""
    closing = _BRACKETS[text[0]]
    depth = 0
    for mark in re.finditer(rf"\"(?:[^\"\\\n]|\\.){{0,10000}}\"?|[\{text[0]}\{closing}]", text):
        depth += (mark[0] == text[0]) - (mark[0] == closing)
        if not depth:
            last = text.partition("\n")[0].rstrip(" .`*")
            quoted = text[1] == "'" and last.endswith(f"'{closing}")
            return (last[1:-1] if quoted else text[1 : mark.start()]).strip()
    return text[1:-1].strip() if text.endswith(closing) else None


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' and text.count('"') == 2 else text

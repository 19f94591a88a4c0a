"""`creche run`: one session, streamed to the terminal, where its approvals are asked too."""

import math
import os
import re
import sys
import time
from collections.abc import Sequence

import trio

from ...agents import Attachment, Chunk, ConfigError, Message
from ...agents._base import in_thread, open_plain_nursery, plain
from .. import Allow, Approval, Deny, Result, Supervisor, events, open_sessions, open_supervisor
from ._decisions import whole_arguments
from ._journals import find_journal, journal_flag, journals_here
from ._process import COMPLETED, FELL_SHORT, INTERRUPTED, WAITING, watch_signals
from ._progress import answer_of, fields_of, why
from ._sessions import find_session
from ._setup import Setup
from ._steering import user_name
from ._terminal import as_json, command, is_terminal, one_line, out, say
from ._wording import asking, call_text, wait_text

_QUESTION = "Allow it? [y]es, [n]o, [e]dit, [l]ater: "
_LONGEST_TIMER = 600  # Seconds. For a longer one the command ends, and says how to go on.
_JOURNAL = "creche.journal"
_AGENT = re.compile(r"\S+\.(toml|py)|\S+:[A-Za-z_][\w.]*")


def split_words(words: Sequence[str], *, has_model: bool, has_session: bool) -> tuple[str | None, str | None]:
    """The agent and the prompt, where either may be left out."""
    if len(words) > 2:
        raise ConfigError("put the prompt in quotes, as one argument")
    if len(words) == 2:
        return words[0], words[1]
    word = words[0] if words else None
    agent, prompt = (word, None) if word and _AGENT.fullmatch(word) else (None, word)
    if not (agent or has_model):
        raise ConfigError('name an agent or a model, as in: creche run --model local "Name three rivers."')
    if prompt is None and not has_session:
        raise ConfigError('give a prompt (- for standard input), as in: creche run agent.toml "Hello."')
    return agent, prompt


def message_of(prompt: str, files: Sequence[str]) -> Message:
    """The prompt, with each file or link attached. Raises `ConfigError` for one that cannot be."""
    attachments = [
        Attachment.from_url(file) if re.match("(?i)https?://", file) else Attachment.from_path(file)
        for file in files
    ]
    return Message("user", prompt, attachments=attachments)


def without_input(arguments: Sequence[str], prompt: str | None) -> list[str]:
    """The command that goes on with the session, which has the prompt and its attachments already."""
    kept: list[str] = []
    words = iter(arguments)
    for word in words:
        if word == "--attach":
            next(words, None)
        elif not word.startswith("--attach="):
            kept.append(word)
    if prompt in kept:
        last = max(index for index, word in enumerate(kept) if word == prompt)
        del kept[last]
    return kept


async def converse(
    setup: Setup, prompt: Message | None, id: str | None, journal: str | None, in_json: bool, again: list[str]
) -> int:
    """Returns the exit status. `again` is the command without its prompt."""
    if id and not journal:
        here = journals_here()
        journal = find_journal(None) if here and _JOURNAL not in here else _JOURNAL
    if id and journal and prompt is None:  # A mistyped id must not make a session.
        async with open_sessions(journal, read_only=True) as sessions:
            id = (await find_session(sessions, id)).id
    printer, result, session_id = _Printer(streams=is_terminal(sys.stdout) and not in_json), None, id
    async with open_plain_nursery() as nursery:

        def suspend(_signal: object) -> None:
            nursery.cancel_scope.cancel()

        await nursery.start(watch_signals, suspend)
        async with (
            setup.open_agent() as agent,
            open_supervisor(journal=journal, **setup.options) as supervisor,
        ):
            on_chunk = printer.chunk if printer.streams else None
            accepted_only = True if on_chunk and setup.review else None  # A terminal cannot take text back.
            session = await supervisor.create(
                agent, id=id, on_chunk=on_chunk, on_tool_progress=printer.tool, accepted_only=accepted_only
            )
            session_id = session.id
            if journal and not session.conversation:
                say(f"New session: {session.id}")
            last = await session.run([prompt] if prompt else None, rerun=True)
            while last.status == "waiting":
                printer.end_line()
                if not await _end_waits(supervisor, last):
                    break
                last = await session.result()
            result = last
        nursery.cancel_scope.cancel()
    printer.end_line()
    if result and in_json:
        out(as_json(plain(fields_of(result))))
    elif result and result.status == "completed" and not printer.has_answered:
        out(answer_of(result))
    if result and result.status == "completed":
        return COMPLETED
    say(why(result) if result else "\nInterrupted.")
    for approval in result.approvals if result else ():
        how = f"\n    {command(['approve', approval.id, *journal_flag(journal)])}" if journal else ""
        say(f"  {asking(approval)}{how}")
    for wait in result.waits if result else ():
        if wait.kind != "approval":
            say(f"  It waits for {wait_text(wait)}.")
    if journal and session_id:
        say(f"To go on:\n  {command(again if id else [*again, '--session', session_id])}")
    elif not result or result.status == "waiting":
        say("Nothing was kept. With --session ID, a session can go on later.")
    return INTERRUPTED if not result else WAITING if result.status == "waiting" else FELL_SHORT


async def _end_waits(supervisor: Supervisor, result: Result) -> bool:
    """Ask for approvals and answers, or sit out a short timer. False if the session is left waiting."""
    questions = [wait for wait in result.waits if wait.kind == "signal" and wait.prompt]
    if not (result.approvals or questions):
        return await _sit_out_timer(result)
    if not is_terminal(sys.stdin):
        return False
    for approval in result.approvals:
        say(f"Approval needed: {asking(approval)}")
        if not await _ask(supervisor, approval):
            return False
    for question in questions:
        if not (reply := await _read(f"{one_line(question.prompt, 2000)} ")):
            return False
        await supervisor.sessions.signal(question.session_id, question.name or "", reply, by=user_name())
    return True


async def _sit_out_timer(result: Result) -> bool:
    deadlines = [wait.until for wait in result.waits if wait.until]
    seconds = min(deadlines, default=math.inf) - time.time() if result.waits else 0
    if seconds > _LONGEST_TIMER:
        return False
    await trio.sleep(max(0, seconds) + 0.05)  # The supervisor resumes it meanwhile.
    return True


async def _ask(supervisor: Supervisor, approval: Approval) -> bool:
    while (choice := await _read(_QUESTION)) is not None and (choice := choice.lower()) not in ("l", "later"):
        try:
            if choice in ("y", "yes"):
                decision = Allow()
            elif choice in ("n", "no"):
                decision = Deny(await _read("Why? The model reads this: ") or "")
            elif choice in ("e", "edit"):
                changes = whole_arguments(await _read("The arguments to change, as JSON: ") or "")
                decision = Allow({**approval.call.arguments, **changes})
            else:
                continue
            await supervisor.decide(approval.id, decision, by=user_name())
            return True
        except ConfigError as error:
            say(f"Error: {error}")
    return False


async def _read(question: str) -> str | None:
    """`None` at the end of input. Unbuffered, as a thread left in `sys.stdin` would block the exit."""
    say(question, end="")
    line = await in_thread(lambda: os.read(sys.stdin.fileno(), 1 << 16))
    return line.decode(errors="replace").strip() if line else None


class _Printer:
    """A terminal sees each reply as it comes. A pipe gets only the answer, as text cannot be taken back."""

    def __init__(self, *, streams: bool) -> None:
        self.streams, self.has_answered, self._in_line = streams, False, False

    def chunk(self, chunk: Chunk) -> None:
        if chunk.kind == "content":
            out(chunk.text.removesuffix("\r"), end="")
            self.has_answered, self._in_line = True, not chunk.text.endswith("\n")
        elif chunk.kind == "reset" and self.has_answered:
            self._note("(that reply is withdrawn)")

    def tool(self, event: events.ToolCallStarted | events.ToolCallEnded) -> None:
        if isinstance(event, events.ToolCallStarted):
            self._note(f"-> {one_line(call_text(event.call))}")
        else:
            self._note(f"<- {one_line(event.result.content)}")

    def end_line(self) -> None:
        if self._in_line:
            self._in_line = False
            out()

    def _note(self, text: str) -> None:
        self.end_line()
        self.has_answered = False
        if is_terminal(sys.stderr):
            say(text)

"""A session's record: what its entries add up to.

Invariants:

- A record depends on its entries alone. It never reads a clock, and cannot know whether its runner lives.
- The results of one reply's calls join the conversation together, in call order. Until then they are in
  `calls`, so the conversation never has a result out of place.
- The conversation only grows. A review may replace a text in it before any model has been sent that text.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, assert_never

import attrs
from msgspec import Struct, field
from msgspec.structs import replace

from ...agents import Message, ToolCall, Usage
from ...agents._agent import call_key
from ...agents._core import NO_USAGE, unanswered
from . import entries as e
from ._parts import Compaction, OpenCall, Run, Turn, UnknownCall, add_costs, compaction_of
from ._steps import Steps


class Record(Struct, eq=False, weakref=True):
    """Changed only by `apply`. Collections that most sessions leave empty are tuples, which cost nothing."""

    id: str
    opened: e.Opened | None = None
    length: int = 0
    """How many entries it is made of."""
    queue: str | None = None
    """The cluster's task queue whose workers run it."""
    spec: e.RunSpec | None = None
    """That of the latest run. Format 1 did not record it."""
    first_spec: e.RunSpec | None = None
    """What the session was made with, which holds for all its turns."""
    earlier_specs: tuple[e.RunSpec, ...] = ()
    """The last of each other agent that a run was opened with. The conversation may go back to it."""
    handed_off: e.HandedOff | None = None
    handing_off: e.HandedOff | None = None
    """A handoff takes effect once the other calls of its reply have their results."""
    handoffs: tuple[tuple[int, str], ...] = ()
    """For each that took effect, the length of the conversation then, and the agent."""
    conversation: list[Message] = []
    compaction: Compaction | None = None
    compaction_failed_at: int = 0
    """The length of the conversation when a summary last failed, if none has been made since."""
    repaired: e.Repaired | None = None
    """The latest."""
    last_input_tokens: int = 0
    """The model's count of its latest request, if no summary has been made since."""
    question: int | None = None
    latest_input: int | None = None
    """The indices of the user's last message in an input, and of their last of all, which may be mail."""
    run: Run = field(default_factory=Run)
    turns: tuple[Turn, ...] = ()
    """The first input and the latest."""
    mail: list[e.Mailed] = []
    """What is still unread."""
    is_woken: bool = False
    """Whether some of that mail asks for a run."""
    signals: tuple[e.Signalled, ...] = ()
    """Those that no wait has taken, oldest first."""
    timed_out: tuple[str | None, ...] = ()
    """The names whose latest wait got no signal in time."""
    calls: dict[int, OpenCall] = {}
    """By position."""
    holds: tuple[OpenCall, ...] = ()
    """The texts that are held for a person."""
    awaited_reply: e.Awaited | None = None
    unreviewed: dict[int, e.Verdict | None] = {}
    """The index of each input that no model has seen, with any verdict from before it was stored."""
    decisions: dict[int, e.Decided] = {}
    """What people decided, by position."""
    earlier_usage: Usage = NO_USAGE
    earlier_cost: float | None = 0
    """These two add up the runs before the latest."""
    said: tuple[int, ...] = ()
    """The indices of the supervisor's own words to the model."""
    next_position: int = 0
    relabelled: e.Relabelled | None = None
    steps: Steps | None = None
    """A workflow's. Each of its open calls belongs to one, and none joins the conversation."""
    earlier_turns_with_steps: int = 0

    @property
    def agent(self) -> str:
        """The name of the agent whose conversation this is now."""
        source = self.handed_off or self.spec or self.opened
        return source.agent if source else ""

    @property
    def metadata(self) -> dict[str, Any]:
        source = self.relabelled or self.opened
        return source.metadata if source else {}

    @property
    def parent(self) -> str | None:
        return self.opened.parent if self.opened else None

    @property
    def is_subagent(self) -> bool:
        """Whether it runs inside its parent's task."""
        return self.opened is not None and self.opened.parent is not None and self.opened.child_of is None

    @property
    def trace(self) -> dict[str, str]:
        """A child's spans go under its workflow's, and a workflow's later passes under its first."""
        if self.opened and self.opened.child_of:
            return self.opened.child_of.trace
        return (
            next(iter(self.steps.by_position.values())).began.trace if self.steps and self.steps.size else {}
        )

    @property
    def is_held(self) -> bool:
        """Whether a text that is held for a person stops the run. A step's value stops only that step."""
        if not (self.holds and self.steps):
            return bool(self.holds)
        return any(hold.asked and hold.asked.held and not hold.asked.held.result for hold in self.holds)

    @property
    def unpassed_answer(self) -> int | None:
        """The index of an answer that has yet to pass the review hooks which its run was under."""
        run = self.run
        has_passed = run.is_answer_reviewed or (run.ended and run.ended.status == "completed")
        if run.stop_reason != "stop" or has_passed:
            return None
        index = len(self.conversation) - 1
        has_hooks = self.spec is not None and "review" in (*self.spec.hooks, *self.spec.live)
        return index if has_hooks or self.hold_on("answer", index) else None

    @property
    def summarised_through(self) -> int:
        """The index before which a summary stands for the conversation."""
        return self.compaction.entry.through if self.compaction else 0

    def to_send(self) -> Sequence[Message]:
        """The conversation as a model is given it, with any summary in place of its old turns."""
        if compaction := self.compaction:
            return [*compaction.head, *compaction.latest, *self.conversation[compaction.end :]]
        return self.conversation

    def with_calls_closed(self) -> list[Message]:
        """A copy of the conversation that can be sent to a model, though the record's calls are open."""
        calls = () if self.steps else self.calls.values()
        return self.conversation + [call.result or call.cut_short("interrupted") for call in calls]

    def unanswered(self) -> list[OpenCall]:
        return [call for call in self.calls.values() if call.result is None]

    def open_at(self, position: int) -> OpenCall | None:
        """The open call, or the held text, at a position."""
        held = (each for each in self.holds if each.position == position)
        return self.calls.get(position) or next(held, None)

    def key_of(self, call: OpenCall) -> str:
        """The call's idempotency key, which is also the id of any child session that it runs."""
        return (call.started and call.started.key) or self._key_at(call.position)

    def _key_at(self, position: int) -> str:
        return call_key(self.opened.token if self.opened else self.id, position)

    def signal_for(self, awaited: e.Awaited) -> e.Signalled | None:
        """The signal that a wait would take."""
        return self.signal_named(awaited.name, awaited.position, awaited.deadline)

    def signal_named(
        self, name: str | None, position: int | None = None, deadline: float | None = None
    ) -> e.Signalled | None:
        """The oldest of this name that is for any wait, or for that of the call at `position`.

        It is `None` if that one was sent after the `deadline`.
        """
        named = (signal for signal in self.signals if signal.name == name)
        signal = next((signal for signal in named if signal.position in (None, position)), None)
        is_late = signal and signal.at and deadline is not None and signal.at > deadline
        return None if is_late else signal

    def turn_of(self, messages: Sequence[Message]) -> Turn | None:
        """The latest turn that began with this input, among those that are remembered."""
        return next((turn for turn in reversed(self.turns) if turn.was_given(messages)), None)

    def copy(self) -> "Record":
        """A record that further entries can be applied to, leaving this one as it is."""
        return replace(
            self,
            conversation=self.conversation.copy(),
            run=copy.copy(self.run),
            mail=self.mail.copy(),
            calls={position: copy.copy(call) for position, call in self.calls.items()},
            holds=tuple(map(copy.copy, self.holds)),
            decisions=self.decisions.copy(),
            unreviewed=self.unreviewed.copy(),
            steps=self.steps and self.steps.copy(),
        )

    def apply(self, entry: e.Entry) -> None:
        """Fold in the next entry. Raises `KeyError` if it names a call that is not open."""
        self.length += 1
        match entry:  # The commonest come first.
            case e.Replied():
                self._add_reply(entry)
            case e.Started():
                self.calls[entry.position].started = entry
                self.run.worked_since = entry.worked
            case e.Answered():
                self._answer(entry)
            case e.Opened():
                self._open(entry)
            case e.Began():
                self._begin(entry, is_queued=entry.queued)
            case e.Ended():
                self._end(entry)
            case e.Resumed():
                self._resume(entry)
            case e.Decided():
                self._decide(entry)
            case e.Asked():
                self._ask(entry)
            case e.Mailed():
                self.mail.append(entry)
                self.is_woken |= entry.wake
            case e.Read():
                self._read_mail(entry.count)
            case e.Said():
                self.said += (len(self.conversation),)
                self.conversation.append(entry.message)
                self.run.stop_reason = None
            case e.Stopped():
                self.conversation.append(entry.message)
                self.unreviewed.clear()
                self.run.stop_reason = None
            case e.Reviewed():
                self._pass_review(entry)
            case e.Awaited():
                self._await(entry)
            case e.Signalled():
                self.signals += (entry,)
            case e.Resolved():
                self._resolve(entry)
            case e.Reported():
                self._take_report(entry)
            case e.Forwarded():
                self._forward(entry)
            case e.Repaired():
                self.repaired = entry
            case e.Spent():
                self._spend(entry.usage, entry.cost)
            case e.Compacted():
                self._compact(entry)
            case e.HandedOff():
                self._hand_off(entry)
            case e.Placed():
                self._place(entry)
            case e.Unstarted():
                self.calls[entry.position].started = None
            case e.Abandoned():
                self.calls[entry.position].abandoned = entry
            case e.Unknown():
                self._add_unknown(entry)
            case e.Known():
                self.run.unknown = tuple(each for each in self.run.unknown if each.key != entry.key)
            case e.Relabelled():
                self.relabelled = entry
            case e.Isolated():
                self.run.is_isolated = not entry.survived
            case e.Cancel():
                self._ask_to_cancel(entry)
            case _:
                self._apply_to_steps(entry)

    # Sessions and runs.

    def _open(self, entry: e.Opened) -> None:
        if self.opened is not None:  # Two callers made the session at once.
            return
        self.opened = entry
        if entry.placed:
            self._place(entry.placed)
        self._take_spec(entry.spec)
        self._take_history(entry.history)
        self.said = entry.said
        if entry.unreviewed:
            self.unreviewed = dict.fromkeys(sorted({*entry.unreviewed, *self.unreviewed}))
        if entry.forked_from and entry.spec and entry.spec.agent != entry.agent:
            self._hand_off(e.HandedOff(entry.agent))
        needs_reply = bool(entry.history) and entry.history[-1].role != "assistant"
        if entry.messages or needs_reply:
            self._begin(entry, is_queued=True)
        if entry.unknown:
            self.run.unknown = tuple(UnknownCall(it.call, it.key, is_inherited=True) for it in entry.unknown)

    def _take_history(self, history: Sequence[Message]) -> None:
        """A fork's input that no model has answered may not have been reviewed either."""
        for message in history:
            self._add_input(message, None)
            if message.role == "assistant":
                self.unreviewed.clear()

    def _take_spec(self, spec: e.RunSpec | None) -> None:
        if spec is None:
            return
        if self.spec and self.spec.agent != spec.agent:
            known = (*self.earlier_specs, self.spec)
            self.earlier_specs = tuple(each for each in known if each.agent != spec.agent)
        self.spec = spec
        self.first_spec = self.first_spec or spec
        self.queue = spec.queue or self.queue

    def _place(self, entry: e.Placed) -> None:
        self._take_spec(e.RunSpec(entry.agent, options=entry.options, queue=entry.queue))

    def _begin(self, entry: e.Opened | e.Began, *, is_queued: bool) -> None:
        last = self.run
        is_answered = last.ended is not None and last.ended.status == "completed"
        if entry.messages or is_answered or self.is_woken:  # Otherwise the same turn gets fresh counts.
            self._close_turn()
            self.earlier_turns_with_steps += self.steps is not None
            self.steps = None
        if last.number:
            self.earlier_usage += last.usage
            self.earlier_cost = add_costs(self.earlier_cost, last.cost)
        self.run = Run(
            last.number + 1, len(self.conversation), is_queued=is_queued, not_before=entry.not_before
        )
        self.run.is_for_mail = self.is_woken and not entry.messages
        is_users_turn = entry.messages or any(mailed.sender is None for mailed in self.mail)
        self.run.unknown = () if is_users_turn else last.unknown
        self._take_spec(entry.spec)
        self.is_woken = False
        self.holds = ()
        self.awaited_reply = None
        if entry.messages:
            self.turns = (*self.turns[:1], Turn(entry.messages, entry.digest))
            self._read_mail()  # Mail that came first is read first.
            for number, message in enumerate(entry.messages):
                self._add_input(message, entry.verdicts[number] if entry.verdicts else None)
            self.question = self.latest_input
            self._open_calls(unanswered(entry.messages))

    def _close_turn(self) -> None:
        if self.turns and self.turns[-1].last_run is None:
            closed = replace(self.turns[-1], last_run=self.run, end=len(self.conversation))
            self.turns = (*self.turns[:-1], closed)

    def _resume(self, entry: e.Resumed) -> None:
        run = self.run
        self._take_spec(entry.spec)
        if entry.after_death:
            run.deaths += 1
            run.deaths_in_isolation += run.is_isolated
            run.suspects = frozenset(call.call.name for call in self.unanswered() if call.started)
        if run.ended and run.ended.paused:  # This is the try that any waking mail asked for.
            self.is_woken = False
        run.worked += run.worked_since
        run.worked_since = 0
        run.ended = None
        run.is_queued = entry.queued
        run.is_isolated = False

    def _ask_to_cancel(self, entry: e.Cancel) -> None:
        if entry.run not in (None, self.run.number):
            return
        is_over = self.run.ended.is_final if self.run.ended else not self.run.number
        if is_over and self.is_woken and entry.run is None:  # No worker has begun the next run yet.
            spec = self.spec and replace(self.spec, options=_without_notify(self.spec.options))
            self._begin(e.Began(spec=spec), is_queued=True)
            is_over = False
        self.run.cancelling |= not is_over
        self.is_woken = False

    def _end(self, entry: e.Ended) -> None:
        run = self.run
        run.ended = entry
        run.stops += 1
        if self.steps and entry.is_final:
            self.steps.to_reopen = self.steps.to_retry
        run.elapsed += entry.elapsed
        run.worked += entry.worked
        run.worked_since = 0
        run.is_queued = False
        run.is_isolated = False
        self._count_as_harmless()

    def _count_as_harmless(self) -> None:
        self.run.deaths = 0
        self.run.deaths_in_isolation = 0
        self.run.suspects = frozenset()

    # The conversation.

    def _add_input(self, message: Message, verdict: e.Verdict | None) -> None:
        if message.role == "user":
            self.unreviewed[len(self.conversation)] = verdict
            self.latest_input = len(self.conversation)
        self.conversation.append(message)

    def _read_mail(self, count: int | None = None) -> None:
        for mailed in self.mail[:count]:
            self._add_input(mailed.message, mailed.verdict)
            self.run.hops = max(self.run.hops, mailed.hops)
        self.mail = [] if count is None else self.mail[count:]
        self.is_woken = count is not None and any(mailed.wake for mailed in self.mail)
        self.run.stop_reason = None

    def _add_reply(self, entry: e.Replied) -> None:
        run = self.run
        self.conversation.append(entry.message)
        self.unreviewed.clear()
        self.awaited_reply = None
        if not entry.by_tool:
            self.last_input_tokens = entry.usage.input_tokens
            run.iterations += 1
            run.model = entry.model
        run.stop_reason = entry.stop_reason
        run.is_answer_reviewed = False
        self._spend(entry.usage, entry.cost)
        self._open_calls(entry.message.tool_calls)

    def _compact(self, entry: e.Compacted) -> None:
        self.awaited_reply = None
        if entry.model:
            self._spend(entry.usage, entry.cost)
        if entry.summary:
            self.compaction = compaction_of(entry, self.conversation)
            self.compaction_failed_at = 0
            self.last_input_tokens = 0
        else:
            self.compaction_failed_at = len(self.conversation)

    def _spend(self, usage: Usage, cost: float | None) -> None:
        self.run.usage += usage
        self.run.cost = add_costs(self.run.cost, cost)

    def _pass_review(self, entry: e.Reviewed) -> None:
        if entry.text is not None:
            first_form = self.conversation[entry.index]
            files = () if entry.verdict.word == "deny" else first_form.attachments
            # A vendor's state may hold the first form too.
            changed = attrs.evolve(first_form, content=entry.text, attachments=files, state=None)
            self.conversation[entry.index] = changed
            if self.compaction and entry.index < self.compaction.end:
                self.compaction = compaction_of(self.compaction.entry, self.conversation)
        self._release_hold(entry.subject, entry.index)
        if entry.subject == "answer":
            self.run.is_answer_reviewed = True
        else:
            self.unreviewed.pop(entry.index, None)
        if entry.verdict.word == "deny":
            self.run.denial = entry

    def _release_hold(self, subject: e.Subject, target: int) -> None:
        released = self.hold_on(subject, target)
        self.holds = tuple(hold for hold in self.holds if hold is not released)

    def hold_on(self, subject: e.Subject, target: int) -> OpenCall | None:
        """The hold on a text, if a person has been asked about it."""
        for hold in self.holds:
            held = hold.asked.held if hold.asked else None
            if held and (held.subject, held.target) == (subject, target):
                return hold
        return None

    # Tool calls.

    def _open_calls(self, calls: Iterable[ToolCall]) -> None:
        for call in calls:
            self.calls[self.next_position] = OpenCall(self.next_position, call)
            self.next_position += 1
            self.run.tool_calls += 1
            self.run.stop_reason = None

    def _ask(self, entry: e.Asked) -> None:
        if entry.held:
            self.holds += (OpenCall(entry.position, entry.call, asked=entry),)
            self.next_position += 1
            if entry.held.result:
                self.calls[entry.held.target].outcome = entry.held.result
        else:
            self.calls[entry.position].asked = entry
            self.calls[entry.position].decided = None  # The hooks may have allowed an older tool.

    def _decide(self, entry: e.Decided) -> None:
        if entry.by_person:
            self.decisions[entry.position] = entry
        if call := self.open_at(entry.position):  # A person may answer after a cancel.
            call.decided = entry

    def _await(self, entry: e.Awaited) -> None:
        if entry.name in self.timed_out:
            self.timed_out = tuple(name for name in self.timed_out if name != entry.name)
            if entry.prompt:  # A late answer to the last question is no answer to this one.
                self.signals = tuple(it for it in self.signals if it.name != entry.name or it.at is None)
        if entry.position is None:
            self.awaited_reply = entry
        else:
            self.calls[entry.position].awaited = entry

    def _resolve(self, entry: e.Resolved) -> None:
        awaited = self.awaited_reply if entry.position is None else self.calls[entry.position].awaited
        signal = self._take_signal(awaited.name, awaited.position) if entry.signalled and awaited else None
        if awaited and awaited.name and not entry.signalled:
            self.timed_out += (awaited.name,)
        if entry.position is None:
            self.awaited_reply = None
        else:
            call = self.calls[entry.position]
            call.awaited = None
            call.outcome = entry.result
            call.signal = signal
            call.verdict = signal.verdict if signal else None

    def _add_unknown(self, entry: e.Unknown) -> None:
        if all(each.key != entry.key for each in self.run.unknown):
            self.run.unknown += (UnknownCall(entry.call, entry.key),)

    def _take_report(self, entry: e.Reported) -> None:
        call = self.calls.get(entry.position)
        if call and call.result is None:
            call.outcome = entry.message
        key = self._key_at(entry.position)
        self.run.unknown = tuple(
            replace(each, result=entry.message) if each.key == key else each for each in self.run.unknown
        )

    def _forward(self, entry: e.Forwarded) -> None:
        if signal := self._take_signal(entry.name):
            self.calls[entry.position].forwarded += ((entry.to, signal),)

    def _take_signal(self, name: str | None, position: int | None = None) -> e.Signalled | None:
        taken = self.signal_named(name, position)
        self.signals = tuple(signal for signal in self.signals if signal is not taken)
        return taken

    def _answer(self, entry: e.Answered) -> None:
        run = self.run
        call = self.calls[entry.position]
        call.result = entry.message
        call.verdict = entry.verdict
        run.worked_since = entry.worked
        if entry.usage is not NO_USAGE and entry.usage != NO_USAGE:
            run.usage += entry.usage
            run.cost = add_costs(run.cost, entry.cost)
        if self.holds:
            self._release_hold("tool_result", entry.position)
        if self.steps:
            return
        results = [each.result for each in self.calls.values() if each.result]
        if len(results) == len(self.calls):
            if run.deaths and not any(result.is_error for result in results):
                self._clear_suspects(self.calls.values())
            self.conversation += results
            self.calls = {}
            self._complete_handoff()

    def _clear_suspects(self, calls: Iterable[OpenCall]) -> None:
        """A step's calls have all succeeded, so those tools do not kill their process."""
        self.run.suspects -= {call.call.name for call in calls}
        if not self.run.suspects:
            self._count_as_harmless()

    def _hand_off(self, entry: e.HandedOff) -> None:
        self.handing_off = entry
        self._complete_handoff()

    def _complete_handoff(self) -> None:
        if self.handing_off and not self.calls:
            self.handed_off = self.handing_off
            self.handoffs += ((len(self.conversation), self.handed_off.agent),)
            self.handing_off = None

    # Workflows.

    def _apply_to_steps(self, entry: e.WorkflowEntry) -> None:
        if isinstance(entry, e.ChildStopped):
            return self._take_childs_report(entry)
        steps = self.steps = self.steps or Steps()
        match entry:
            case e.StepBegan():
                steps.begin(entry, self.next_position)
                if entry.call:
                    self.calls[self.next_position] = OpenCall(self.next_position, entry.call)
                self.run.tool_calls += entry.step == "call"
                self.next_position += 1
            case e.StepEnded():
                self._end_step(steps, entry)
            case e.Spawned():
                steps.by_position[entry.position].is_spawned = True
            case e.Restarted():
                steps.restart(entry)
            case e.Scoped():
                steps.by_name[entry.name].scoped = entry
            case e.Busy():
                steps.busy.append(entry)
            case e.Expired():
                steps.expire(entry)
            case e.Escaped():
                steps.mark_to_retry(entry.names)
            case e.Reopened():
                kept = (steps.by_name[name].kept_call for name in entry.names)
                self.calls |= {call.position: copy.copy(call) for call in kept if call}
                steps.reopen(entry)
            case e.Idled():
                steps.idled = entry
            case _:
                assert_never(entry)
        return None

    def _end_step(self, steps: Steps, entry: e.StepEnded) -> None:
        """Nothing that had come for a cancelled step is lost: a value is kept, and a signal put back."""
        step = steps.by_name[entry.name]
        call = self.calls.pop(step.position, None)
        result = call and (call.result or (call.outcome if entry.how == "done" else None))
        steps.end(entry, result, self.next_position)
        if self.holds:
            self._release_hold("tool_result", step.position)
        if call and entry.how == "done" and self.run.deaths:
            self._clear_suspects([call])
        if call and entry.how == "cancelled" and call.outcome and not call.result:
            if call.started:
                step.kept_call = call
            elif call.signal and call.signal.position is None:
                self.signals = (call.signal, *self.signals)

    def _take_childs_report(self, report: e.ChildStopped) -> None:
        """One from an earlier turn finds no step."""
        step = self.steps.by_position.get(report.position) if self.steps else None
        if self.steps is None or step is None:
            return
        last = step.reports.latest.get(report.index)
        self.steps.take_report(step, report)
        if last is None:
            self._spend(report.usage, report.cost)
        else:
            self._spend(report.usage - last.usage, add_costs(report.cost, last.cost and -last.cost))
            settled = {each.key for each in last.unknown} - {each.key for each in report.unknown}
            self.run.unknown = tuple(each for each in self.run.unknown if each.key not in settled)
        for unknown in report.unknown:
            self._add_unknown(unknown)


def _without_notify(options: dict[str, Any]) -> dict[str, Any]:
    """A job's monitor hears of that job's run, and not of those that mail starts later."""
    return {name: value for name, value in options.items() if name != "notify"}

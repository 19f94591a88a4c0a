"""The entries that a session's record is made of.

Their JSON is the journal's format (docs/journal-format.md), and so is that of the messages in them. A
field may be added, with a default. None is ever renamed or removed.

A `position` numbers a session's tool calls, and the texts that are held for a person, from 0. An `index`
is a place in its conversation. Times are seconds since 1970.
"""

from typing import Any, Literal

import msgspec

from ...agents import Message, ToolCall, Usage
from ...agents._base import dumps
from ...agents._core import NO_USAGE

Status = Literal["completed", "waiting", "limited", "failed", "cancelled"]
Subject = Literal["input", "tool_result", "answer"]


class _Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """Something that an entry holds."""


class RunSpec(_Part, frozen=True):
    """What a run was started with. Whoever resumes it is held to these."""

    agent: str
    fingerprint: str = ""
    """That of the agent at work. It is empty until a process that has the agent takes the run."""
    options: dict[str, Any] = {}
    """The options that JSON can hold."""
    live: tuple[str, ...] = ()
    """The names of the options that were functions or other live objects."""
    by_hand: bool = False
    """Whether its caller moves it on, as with `create` and `step`. No supervisor claims it unasked."""
    queue: str | None = None
    """The cluster's task queue whose workers run the session, from here on."""
    hooks: tuple[str, ...] = ()
    """Which of `permission` and `review` its supervisor had. No process that lacks one goes on with it."""
    accepted_only: bool = False
    """Whether readers get none of the model's text but an answer that has passed its review."""


class Verdict(_Part, frozen=True):
    """What the review hooks said of a text."""

    word: Literal["allow", "rewrite", "revise", "ask", "deny"]
    reason: str = ""
    expires: float | None = None
    """With `ask`, the seconds that a person has to answer."""
    by_run: str = ""
    """For a text that was reviewed before it was stored, the `review_token` of the hooks."""

    @property
    def has_passed(self) -> bool:
        return self.word in ("allow", "rewrite")


class Held(_Part, frozen=True):
    """A text that a review holds back until a person has seen it."""

    subject: Subject
    target: int
    """The position of the call whose result it is, or else its index."""
    result: Message | None = None
    """A tool's result, which is nowhere else in the record yet."""


class ChildOf(_Part, frozen=True):
    """A session's place in the workflow that is its parent."""

    step: str
    position: int
    """These two name the step."""
    index: int | None = None
    """Its place among the inputs of a `map`."""
    audience: str = "service"
    """Who waits for its root, which decides how long it waits for a provider."""
    holds: tuple[str, ...] = ()
    """The `exclusive` values of the workflows above it, under which it runs."""
    trace: dict[str, str] = {}
    """As in its step."""


class ChildJob(_Part, frozen=True):
    """What one of a step's children is opened with. What it leaves out is as for the whole step."""

    messages: tuple[Message, ...]
    id: str | None = None
    spec: RunSpec | None = None
    metadata: dict[str, Any] | None = None


class _Entry(msgspec.Struct, frozen=True, omit_defaults=True, gc=False, tag_field="kind", tag=str.lower):
    pass


# How sessions and runs begin.


class Placed(_Entry, frozen=True):
    """A run spec with a queue, as formats 1 and 2 stored it. It is only read."""

    queue: str
    agent: str
    options: dict[str, Any] = {}


class Opened(_Entry, frozen=True):
    """The session exists. With `messages`, its first run begins too."""

    agent: str
    token: str
    """Random, so that idempotency keys differ between two sessions that were given one id."""
    metadata: dict[str, Any] = {}
    parent: str | None = None
    messages: tuple[Message, ...] = ()
    placed: Placed | None = None
    root: str | None = None
    """For a subagent's session, the one at the top of its tree."""
    spec: RunSpec | None = msgspec.field(default=None, name="terms")
    verdicts: tuple[Verdict | None, ...] = ()
    digest: str | None = None
    """These two are as in `Began`."""
    not_before: float | None = None
    """When a job that was submitted with a delay is due."""
    forked_from: str | None = None
    history: tuple[Message, ...] = ()
    """The conversation that a fork starts with."""
    said: tuple[int, ...] = ()
    """The indices of the supervisor's own words in that."""
    unreviewed: tuple[int, ...] = ()
    """Those of the inputs in it that no model has seen."""
    child_of: ChildOf | None = None
    """For a workflow's child, which is claimed on its own. Any other session with a parent is a subagent."""
    unknown: "tuple[Unknown, ...]" = ()
    """The calls elsewhere in such a child's tree, or in a fork's original, whose outcome was unknown."""


class Began(_Entry, frozen=True):
    """A new run, with fresh counts."""

    messages: tuple[Message, ...] = ()
    spec: RunSpec | None = msgspec.field(default=None, name="terms")
    verdicts: tuple[Verdict | None, ...] = ()
    """One for each message, if they were reviewed before they were stored."""
    digest: str | None = None
    """If a review changed the messages, the digest of their first form, by which the job is known."""
    queued: bool = False
    """Whether it was begun for a worker to claim, and not by one."""
    not_before: float | None = None
    """When such a run is due."""


class Resumed(_Entry, frozen=True):
    """The last run goes on."""

    worker: str | None = None
    """The cluster's worker that claimed it, in formats 1 and 2."""
    spec: RunSpec | None = msgspec.field(default=None, name="terms")
    """Only if they have changed."""
    after_death: bool = False
    """Whether its last worker died, or fell silent, while holding it."""
    queued: bool = False
    """As in `Began`."""


class Relabelled(_Entry, frozen=True):
    """The session's metadata from here on."""

    metadata: dict[str, Any] = {}


class HandedOff(_Entry, frozen=True, tag="handed_off"):
    """The conversation is another agent's from here on."""

    agent: str
    fingerprint: str = ""


# The conversation.


class Mailed(_Entry, frozen=True):
    """A message waits to be read before the next model call."""

    message: Message
    wake: bool = False
    """Whether it starts a run in a session that has none under way."""
    key: str | None = None
    """Of two with one key, only the first is recorded."""
    sender: str | None = None
    """The session that wrote it."""
    hops: int = 0
    """How many sessions in a row have each been woken by the last, to get to this message."""
    verdict: Verdict | None = None


class Read(_Entry, frozen=True):
    """The mail so far joins the conversation."""

    count: int | None = None
    """If only the oldest so many do."""


class Said(_Entry, frozen=True):
    """The supervisor's own word to the model: a correction or a warning."""

    message: Message


class Replied(_Entry, frozen=True):
    """The model's reply. Its tool calls take the next positions."""

    message: Message
    stop_reason: str
    model: str
    usage: Usage = NO_USAGE
    cost: float | None = None
    """`None` if the model has no price."""
    by_tool: bool = False
    """Whether it is a `final` tool's result, and no model was called."""


class Stopped(_Entry, frozen=True):
    """What had been streamed of a reply when its run was cancelled. A `Spent` has its tokens."""

    message: Message


class Spent(_Entry, frozen=True):
    """A model call that was stopped, or gave no usable reply, may still be billed. It may be an estimate."""

    model: str
    usage: Usage
    cost: float | None = None


class Repaired(_Entry, frozen=True):
    """The model refused a request as it was, and the reply at `index` answers it with these `changes`.

    If they are `sure`, and no passing outage explains the refusal, later requests have them too.
    """

    model: str
    changes: dict[str, Any]
    index: int
    sure: bool


class Reviewed(_Entry, frozen=True):
    """An input or an answer has had its review. With `text`, that replaces it in the conversation."""

    subject: Subject
    index: int
    verdict: Verdict
    text: str | None = None


class Compacted(_Entry, frozen=True):
    """In what is sent, `summary` stands for the turns before the index `through`.

    With an empty summary it records a try that failed, and what that cost.
    """

    through: int
    summary: str
    model: str = ""
    usage: Usage = NO_USAGE
    cost: float | None = None
    kept: tuple[int, ...] = ()
    """The indices before `through` that are still sent word for word."""
    rooms: dict[str, int] = {}
    """By model, the bytes that its refusals had shown a request may have."""


# Tool calls.


class Asked(_Entry, frozen=True):
    """A call waits for a person, who is shown `call`. Any edit of theirs must fit `schema`.

    With `held`, it is a text that waits. It takes the next position, and `call` shows the text.
    """

    position: int
    reason: str
    call: ToolCall
    schema: dict[str, Any]
    rewritten: bool = False
    at: float | None = None
    expires: float | None = None
    held: Held | None = None
    repeats: ToolCall | None = None
    """The earlier call, whose outcome is unknown, that this one would repeat."""
    description: str = ""
    """The tool's."""


class Decided(_Entry, frozen=True):
    """The answer to whether a call may run: the permission hooks', or that to an `Asked`."""

    position: int
    allowed: bool
    arguments: dict[str, Any] | None = None
    reason: str = ""
    by_person: bool = False
    """Whether it answers an `Asked`. An expiry does."""
    by: str | None = None
    at: float | None = None
    expired: bool = False
    signature: str | None = None
    """From the hooks, that of the tool's parameters as they were."""


class Started(_Entry, frozen=True):
    """A call may have taken effect from here on. With `delegated`, it runs a child session."""

    position: int
    delegated: bool = False
    idempotent: bool | None = None
    """How the tool was marked then. Format 1 does not say."""
    signature: str | None = None
    """That of an idempotent tool's parameters as they were."""
    worked: float = 0
    """As in `Ended`, so far. It counts if the worker dies before the run ends."""
    key: str | None = None
    """If it repeats an idempotent call whose outcome is unknown, the idempotency key of that one."""


class Unstarted(_Entry, frozen=True):
    """The run was stopped between marking a call started and making it."""

    position: int


class Abandoned(_Entry, frozen=True):
    """A started call may still be running, though no worker has waited for it `since` then."""

    position: int
    since: float
    process: str | None = None
    """The one in whose thread it runs, if that is known."""


class Unknown(_Entry, frozen=True):
    """A call in the session's tree may or may not have taken effect. It is in the record of the root."""

    call: ToolCall
    """With the arguments that it ran with."""
    key: str
    """Its idempotency key."""


class Known(_Entry, frozen=True):
    """A repeat of the unknown call with this key has succeeded."""

    key: str


class Awaited(_Entry, frozen=True):
    """A call waits for the signal `name`, or for its deadline. With no position, a model's reply does."""

    position: int | None
    wait: str
    """The kind of wait: `signal`, `timer` or `batch`. More may come."""
    name: str | None = None
    deadline: float | None = None
    prompt: str | None = None
    at: float | None = None
    detail: dict[str, Any] = {}
    """For a batch, what the call's earlier attempts have taught."""


class Signalled(_Entry, frozen=True):
    """A value for the wait of this name. It is kept until such a wait takes it."""

    name: str
    value: Any = None
    by: str | None = None
    key: str | None = None
    """Of two with one name and key, only the first is recorded."""
    verdict: Verdict | None = None
    """If the value was reviewed before it was stored."""
    position: int | None = None
    """If it is for the wait of one call, and for no other of that name."""
    at: float | None = None
    """When it was sent. It does not end a wait that had run out of time by then."""

    @property
    def text(self) -> str:
        """The value as a model reads it."""
        return self.value if isinstance(self.value, str) else dumps(self.value).decode()


class Forwarded(_Entry, frozen=True):
    """The oldest signal of this name is for the session `to`, a subagent under the call at `position`."""

    position: int
    name: str
    to: str


class Answered(_Entry, frozen=True):
    """A call's result, and what its child session spent."""

    position: int
    message: Message
    usage: Usage = NO_USAGE
    cost: float | None = None
    verdict: Verdict | None = None
    worked: float = 0
    """As in `Started`."""
    is_answer: bool = False
    """Whether it is a `final` tool's, which readers may see only as they may see an answer."""


class Reported(_Entry, frozen=True):
    """A call's result, from a worker that lost its claim before it could record that."""

    position: int
    message: Message


class Resolved(_Entry, frozen=True):
    """A wait is over: it took the oldest signal of its name, or else ran out of time.

    A call's wait gives the call its `result`, which a review may yet change.
    """

    position: int | None
    signalled: bool
    result: Message | None = None


# How runs end.


class Isolated(_Entry, frozen=True):
    """Its workers keep dying, so its next piece of work is done apart from that of other such sessions."""

    survived: bool = False
    """With this, that piece of work is over."""


class Cancel(_Entry, frozen=True):
    """Cancels the run that is unfinished at this point, or else the one that mail has asked for."""

    run: int | None = None
    """In formats 1 and 2, it is only for the run of this number."""
    by: str | None = None


class Ended(_Entry, frozen=True):
    """The run stopped, for good or for now. The times are those since it began or last resumed."""

    status: Status
    reason: str | None = None
    error: str | None = None
    http_status: int | None = None
    output_type: str | None = None
    paused: bool = False
    """Whether a failure left its calls open, since a child session will go on when it does."""
    elapsed: float = 0
    worked: float = 0
    """The part of `elapsed` that counts against `run_timeout`."""
    traceback: str | None = None
    """That of the exception which failed a workflow."""

    @property
    def is_final(self) -> bool:
        """Whether the run is over, and has not only paused."""
        return not (self.status == "waiting" or self.reason in ("suspended", "budget") or self.paused)


# Workflows.


class StepBegan(_Entry, frozen=True, tag="step_began"):
    """A workflow's step takes the next position. It makes `call`, or has a child for each of `jobs`."""

    name: str
    step: Literal["run", "map", "call", "wait", "sleep", "approve"]
    at: float
    call: ToolCall | None = None
    jobs: tuple[ChildJob, ...] = ()
    spec: RunSpec | None = None
    prefix: str = ""
    """What its children's ids are made from."""
    trace: dict[str, str] = {}
    """Where a tracer is among the `on_event` hooks, the context of the workflow's span."""


class Spawned(_Entry, frozen=True):
    """All of a step's children exist."""

    position: int


class ChildStopped(_Entry, frozen=True, tag="child_stopped"):
    """A child's run has ended, or waits for people or money. It is written in one commit with that."""

    position: int
    index: int
    run: int
    ended: Ended
    urgent: bool = False
    """Whether the workflow must hear at once, and not only when the last of the step's children stops."""
    answer: str | None = None
    iterations: int = 0
    tool_calls: int = 0
    model: str | None = None
    usage: Usage = NO_USAGE
    cost: float | None = None
    """These two cover all the child's runs."""
    unknown: tuple[Unknown, ...] = ()
    at: float = 0


class Restarted(_Entry, frozen=True):
    """A child whose run of this number failed is queued to go on."""

    position: int
    index: int
    run: int


class StepEnded(_Entry, frozen=True, tag="step_ended"):
    """From here on the step gives this outcome, in this order among the others."""

    name: str
    how: Literal["done", "failed", "unknown", "denied", "timed_out", "cancelled"]
    index: int | None = None
    """The child whose failure ended it."""


class Scoped(_Entry, frozen=True):
    """The function waits in this step under a cancel scope, whose deadline holds in later passes too."""

    name: str
    ends_at: float
    nested: tuple[float, ...] = ()
    """If there are several, each one's, innermost first. `ends_at` is then the nearest."""
    given_at: float | None = None
    """Once the step has its outcome, when that came."""

    @property
    def times(self) -> tuple[float, ...]:
        return self.nested or (self.ends_at,)


class Busy(_Entry, frozen=True):
    """Whether a task of the function waited for a clock or a thread, from the outcome in this place on."""

    place: int
    is_busy: bool


class Expired(_Entry, frozen=True):
    """A cancel scope's deadline passed while the function waited in this step. Later passes do not wait."""

    name: str


class Escaped(_Entry, frozen=True):
    """The errors of these steps were not caught, and fail the workflow."""

    names: tuple[str, ...] = ()


class Reopened(_Entry, frozen=True):
    """These steps are tried again."""

    names: tuple[str, ...]
    at: float


class Idled(_Entry, frozen=True):
    """The workflow has acted on all that is recorded so far, and is unloaded."""

    countdown: int = 0
    """How many more children must stop, if none is urgent, before it can go on."""
    until: float | None = None
    """When it is due in any case."""
    ignored: tuple[int, ...] = ()
    """The positions of open steps that its function did not reach."""


InboxEntry = Opened | Mailed | Decided | Signalled | Reported | Relabelled | ChildStopped | Cancel
"""What anyone may add to a record. The rest is for its runner alone."""

WorkflowEntry = (
    StepBegan
    | Spawned
    | ChildStopped
    | Restarted
    | StepEnded
    | Scoped
    | Busy
    | Expired
    | Escaped
    | Reopened
    | Idled
)

Entry = (
    InboxEntry
    | Placed
    | Began
    | Resumed
    | HandedOff
    | Read
    | Said
    | Replied
    | Stopped
    | Spent
    | Repaired
    | Reviewed
    | Compacted
    | Asked
    | Started
    | Unstarted
    | Abandoned
    | Unknown
    | Known
    | Awaited
    | Answered
    | Resolved
    | Forwarded
    | Isolated
    | WorkflowEntry
    | Ended
)

COMPLETED = Ended("completed")
CANCELLED = Ended("cancelled", "cancelled")
SUSPENDED = Ended("cancelled", "suspended")
OUT_OF_TOKENS = Ended("limited", "max_total_tokens")
OVER_BUDGET = Ended("limited", "budget")
AWAITING_APPROVAL = Ended("waiting", "approval")
AWAITING_BATCH = Ended("waiting", "batch")
AWAITING_CHILDREN = Ended("waiting", "children")


def inbox_key(entry: InboxEntry) -> str | None:
    """What makes two of a session's inbox entries the same one. `None` if every such entry is new."""
    match entry:
        case Opened():
            return "opened"
        case Decided():
            return f"decided:{entry.position}"
        case Reported():
            return f"reported:{entry.position}"
        case Mailed(key=str(key)):
            return f"mail:{key}"
        case Signalled(key=str(key)):
            return f"signal:{len(entry.name)}:{entry.name}:{key}"
        case _:
            return None


def may_wake(entry: InboxEntry) -> bool:
    """Whether an inbox entry can give a session something to do."""
    return entry.wake if isinstance(entry, Mailed) else not isinstance(entry, (Opened, Relabelled))

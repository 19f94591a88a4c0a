"""A simulated world for supervisors, in which any run can be replayed exactly.

The clock is virtual and Trio's scheduler is seeded. The journal is real SQLite, but its turns run inline
and take virtual time. A `Process` is one supervisor; it crashes by losing its journal on the spot, and
nothing that it does afterwards counts. The model, the tools and the hooks watch the invariants.

In a world that is `served`, each supervisor answers for the agent's sessions, and each is a new deploy.

A session's prompt is its script: `plan NAME charge,look refund` asks for two calls, then one, and then
answers. Each call carries a label, which is the same whenever the model is asked for that turn again. As real
models do, it asks again for a call that failed or was denied, and now and then for one that succeeded.

The workflow `tree` has a script too, which `Process.grow` describes.
"""

import collections
import contextlib
import gc
import json
import math
import random
import re
import sqlite3
import tempfile
import weakref
import zlib
from pathlib import Path
from unittest import mock

import attrs
import httpx
import structlog
import trio
import trio.testing

from creche.agents import Agent, ConfigError, ToolContext, Wait, provider_for, tool
from creche.supervisor import (
    Allow,
    Ask,
    CallFailed,
    ChildFailed,
    Closed,
    Deny,
    JournalError,
    Limits,
    RetryPolicy,
    SessionBusy,
    events,
    handoff,
    open_supervisor,
    subagent,
    workflow,
)
from creche.supervisor._journal import _sqlite
from support import completion

KEY = "sk-simulated-0123456789abcdef"
MAX_SESSIONS = 2
CHILDREN = {"team": "charge,look", "board": "refund,team"}
"""The subagents, and the plan that each is given."""
TOOLS = ["charge", "pay", "look", "refund", "flaky", "broken", "slow", "forbidden", "missing", *CHILDREN]
WAITS = {"pause": Wait("go", timeout=3), "nap": Wait(timeout=1)}
SERVED_TOOLS = [*TOOLS, *WAITS, *WAITS, "handoff_to_relief"]
FEWER_TOOLS = ["look", "refund", "pause"]
FAULTS = ["500", "429", "401", "hang", "cut off", "permission", "shape", "on_event"]
RESTARTING = ("spawn", "submit", "plant", "wake", "run", "resume", "send", "chat")
LIMITS = Limits(max_iterations=6, model_timeout=3, tool_timeout=2, max_restarts=1)


def simulate(story, *, seed=0, journal=True, served=False, kind=None):
    """Run `await story(world)`, bring every session to its end, and check all that happened."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        world = World(seed, folder / "runs.db" if journal else None, served, kind or Process)
        for patch in (
            mock.patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True),
            mock.patch("trio._core._run._r", random.Random(seed)),
            mock.patch("random.uniform", world.random.uniform),
            mock.patch("secrets.token_hex", lambda size: world.random.randbytes(size).hex()),
            mock.patch("trio.to_thread.run_sync", world.inline),
            mock.patch.object(_sqlite, "SQLite", lambda path, create: Disk(path, world)),
        ):
            stack.enter_context(patch)
        gc.freeze()  # So that a collection looks only at what this story made.
        stack.callback(gc.unfreeze)
        logs = stack.enter_context(structlog.testing.capture_logs())
        trio.run(world.live, story, clock=trio.testing.MockClock(autojump_threshold=0))
        world.expect(KEY not in repr(logs), "5: the key is in a log")
        for file in folder.iterdir():
            world.expect(KEY.encode() not in file.read_bytes(), "5: the key is in the journal")
    assert not world.broken, "\n".join([*world.broken, "", *world.history])
    return world


class Disk(_sqlite.SQLite):
    """A journal file whose transactions can be counted and cut off."""

    process = None

    def __init__(self, path, world):
        super().__init__(path, create=True)
        self.process, world.opening.disk = world.opening, self

    def _use_wal(self):
        self.execute("PRAGMA synchronous = OFF")  # No power is cut here.
        self.execute("PRAGMA journal_mode = WAL")

    def transact(self, work, *, write):
        if (process := self.process) is None:
            return super().transact(work, write=write)
        if process.dead:
            raise JournalError("the process is dead")
        if write and process.failing_writes:
            process.failing_writes -= 1
            process.world.disk_was_full = True
            raise JournalError("the disk is full")
        answer = super().transact(work, write=write)
        if write:
            process.world.writes += 1
            process.world.after_write(process)
        return answer


@attrs.define
class Mail:
    session: str
    sent: int
    acknowledged: float = math.inf
    wakes: bool = False


class Deps:
    """Held by a session alone, so it lives exactly as long."""


class World:
    def __init__(self, seed, path, served, kind):
        self.kind = kind
        self.calls = collections.defaultdict(set)  # From a label to the ids of the model's calls.
        self.approvals = collections.defaultdict(set)  # From a label to those that were allowed.
        self.unheard = set()  # The labels of the attempts that have not returned.
        self.in_doubt = {}  # The labels that the model asks for again though unknown, with their keys.
        self.restarts = collections.Counter()  # For each session, what has been begun that may start a run.
        self.restarting = collections.Counter()
        self.stopped = set()
        self.trees, self.finishing = set(), set()
        self.step_labels = set()  # Those of the calls that workflows make themselves.
        self.has_model_failed = False
        self.random, self.path, self.served = random.Random(seed), path, served
        self.deploys = 0
        self.submitted, self.restricted, self.ever_cancelled = set(), set(), set()
        self.signals = {}  # From a value to its session, and to when it was known to be recorded.
        self.deadlines, self.approved_amounts = {}, {}  # By label.
        self.broken, self.history = [], []
        self.processes, self.opening, self.starting = {}, None, trio.Lock()
        self.writes, self.after_write = 0, lambda process: None
        self.faults, self.prompts, self.mail, self.results = [], {}, {}, {}
        self.attempts = collections.defaultdict(list)  # From a label to the key of each attempt.
        self.allowed, self.answered, self.closed = set(), set(), set()
        self.cancelled, self.continued = set(), set()
        self.disk_was_full = False
        self.last_reply = {}
        self.deps = weakref.WeakSet()

    def note(self, text):
        """Add to the history, and return a number that orders this among all that happens."""
        self.history.append(f"{trio.current_time():9.4f} {text}")
        return len(self.history)

    def expect(self, holds, otherwise):
        """As `assert`, which a supervisor would take for a tool's or a hook's own failure."""
        if not holds:
            self.broken.append(f"after line {len(self.history)}, invariant {otherwise}")

    def strikes(self, fault):
        if due := fault in self.faults:
            self.faults.remove(fault)
            self.has_model_failed |= fault in ("500", "429", "401", "hang")
        return due

    @contextlib.contextmanager
    def may_restart(self, name):
        self.stopped.discard(name)
        self.restarts[name] += 1
        self.restarting[name] += 1
        try:
            yield
        finally:
            self.restarting[name] -= 1

    async def pause(self, longest):
        await trio.sleep(self.random.choice([0, longest / 10, longest]))

    async def inline(self, function, *arguments, **_):
        await trio.lowlevel.checkpoint_if_cancelled()
        with trio.CancelScope(shield=True):
            await self.pause(0.01)
            answer = function(*arguments)
            await self.pause(0.01)
        return answer

    def stored(self, session_id):
        """The entries that would survive a crash now."""
        with contextlib.closing(sqlite3.connect(self.path)) as db:
            rows = db.execute("SELECT entry FROM entries WHERE session = ? ORDER BY seq", [session_id])
            return [json.loads(text) for (text,) in rows]

    async def process(self, number=0):
        """The process of that number, started anew if it has gone. Without a journal there is one."""
        number = number if self.path else 0
        async with self.starting:
            if number not in self.processes or self.processes[number].gone:
                self.processes[number] = self.opening = self.kind(self, number)
                await self.nursery.start(self.opening.live)
        return self.processes[number]

    async def live(self, story):
        async with trio.open_nursery() as self.nursery:
            with trio.move_on_after(600) as patience:
                await story(self)
                await self.settle()
            self.expect(not patience.cancelled_caught, "none lost: the sessions never came to an end")
            self.nursery.cancel_scope.cancel()

    async def settle(self):
        """With the faults over, every session completes, has read all its mail, and is then freed."""
        self.faults, self.after_write = [], lambda process: None
        for process in self.processes.values():
            process.failing_writes = 0
        await trio.sleep(1)
        if self.served:
            await self.leave_to_the_supervisors()
        self.stopped.clear()
        if self.path and 1 in self.processes:
            await self.processes[1].stop()
        process = await self.process()
        if process.drained:
            await process.stop()
            if not self.path:
                return
            process = await self.process()
        if 1 not in self.processes and not self.disk_was_full:
            await process.approve_until_none_waits()
        for name in self.prompts:
            self.results[name] = conversation = await process.finish(name)
            self.check_mail(name, conversation)
            self.check_effects(conversation)
            self.check_signals(name, conversation)
        process.sessions.clear()
        await trio.sleep(1)
        self.deps = weakref.WeakSet(deps for deps in self.deps if deps.process is process)
        if self.deps:
            gc.collect()
        self.expect(not self.deps, "4: a finished session is not freed")
        counts = process.supervisor.statistics()
        self.expect(not (counts.running or counts.queued or counts.waiting), f"4: places leaked: {counts}")

    async def leave_to_the_supervisors(self):
        """Given only people's answers, every submitted session ends, and reads its waking mail."""
        process = await self.process()
        if process.drained:
            if not self.path:
                return
            await process.stop()
            process = await self.process()
        with trio.move_on_after(300) as patience:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(process.approve_for_ever)
                for name in sorted(self.submitted):
                    self.note(f"leaves {name} to the supervisors")
                    result = await process.supervisor.sessions.result(name)
                    self.check_woken(name, result.conversation)
                    if name in self.trees:
                        await self.check_tree(process.supervisor.sessions, name)
                nursery.cancel_scope.cancel()
        self.expect(not patience.cancelled_caught, "6: a session that could go on did not")

    async def check_tree(self, sessions, name):
        infos = await sessions.list(prefix=f"{name}/", limit=10_000)
        orphans = [(info.id, info.status) for info in infos if not info.has_ended]
        self.expect(not orphans, f"orphans: {name} has ended, and left {orphans}")

    def check_woken(self, name, conversation):
        read = [message.content for message in conversation]
        for text, mail in self.mail.items():
            if mail.session == name and mail.wakes and mail.acknowledged < math.inf:
                self.expect(text in read or name in self.ever_cancelled, f"6: {text} woke nobody")

    def check_signals(self, name, conversation):
        """No signal ends two waits, and no wait times out while a signal that came in time is left."""
        results = [message.content for message in conversation if message.role == "tool"]
        taken = [text for text in results if text.startswith("signal ")]
        self.expect(len(set(taken)) == len(taken), f"signals: taken twice in {taken}")
        left = [at for value, (to, at) in self.signals.items() if to == name and value not in taken]
        for label, result in labelled_results(conversation):
            if "timed out: no signal" in result.content:
                self.expect(all(at >= self.deadlines[label] for at in left), f"signals: {label} missed one")

    def check_mail(self, name, conversation):
        read = [message.content for message in conversation if message.content in self.mail]
        self.expect(len(set(read)) == len(read), f"mail: read twice in {read}")
        for text, mail in self.mail.items():
            if mail.session == name and mail.acknowledged < math.inf:
                self.expect(text in read, f"mail: {text} was dropped")
        for index, text in enumerate(read):
            sent = self.mail[text].sent
            self.expect(all(self.mail[t].acknowledged > sent for t in read[index:]), f"mail: order of {read}")

    def check_effects(self, conversation):
        """What the model was told about each call is true."""
        for label, result in labelled_results(conversation):
            if "did not run" in result.content and len(self.calls[label]) == 1:
                self.expect(not self.attempts[label], f"2: {label} ran, but: {result.content}")
            if not result.is_error:
                self.expect(self.attempts[label], f"2: {label} has a result, but never ran")


class Process:
    def __init__(self, world, number):
        self.world, self.number = world, number
        self.dead = self.gone = self.drained = False
        self.failing_writes, self.disk = 0, None
        self.billed = 0
        self.unread = 0  # Requests whose answers it has not read, so that it can only estimate their cost.
        self.scope, self.ended = trio.CancelScope(), trio.Event()
        self.sessions, self.names, self.active = {}, {}, []
        transport = httpx.MockTransport(self.reply)
        model = provider_for("openai-chat:m", base_url="http://127.0.0.1", api_key=KEY, transport=transport)
        world.deploys += world.served
        tools = [self.tool(name) for name in (*TOOLS, *WAITS) if name not in ("missing", *CHILDREN)]
        for name in CHILDREN:
            tools.append(subagent(Agent(model, name=name, tools=tools)))
        self.agent = Agent(model, tools=[*tools, handoff(Agent(model, name="relief", tools=tools))])
        self.agents = [self.agent, self.new_tree(tools[1])]

    async def live(self, task_status):
        with self.scope:
            async with (
                open_supervisor(
                    journal=self.world.path,
                    max_sessions=MAX_SESSIONS,
                    max_queued=1,
                    limits=LIMITS,
                    retry=None if self.world.served else RetryPolicy(max_attempts=2, max_outage=10),
                    permission=self.permission,
                    shape=self.shape,
                    on_event=self.on_event,
                    agents=self.agents if self.world.served else None,
                ) as self.supervisor,
                trio.open_nursery() as self.nursery,
            ):
                task_status.started()
                await trio.sleep_forever()
        self.world.expect(not self.active, f"3: {self.active} outlived their supervisor")
        counted = self.supervisor.statistics().usage.input_tokens
        is_right = counted >= self.billed if self.unread else counted == self.billed
        self.world.expect(
            self.dead or is_right, f"11: {counted} tokens are counted, and {self.billed} billed"
        )
        self.ended.set()

    def note(self, text):
        return self.world.note(f"p{self.number}{' (dead)' * self.dead} {text}")

    def start(self, action, *arguments):
        """Do one of the things below in the background, as one of many callers would."""

        async def act():
            self.note(f"{action} {arguments}")
            try:
                with self.world.may_restart(arguments[0] if action in RESTARTING else None):
                    await getattr(self, action)(*arguments)
            except (Closed, ConfigError, JournalError, SessionBusy) as refusal:
                self.note(f"{action} {arguments} raised {refusal!r}")

        if not self.gone:
            self.nursery.start_soon(act)

    # What can happen to it.

    def crash(self):
        self.note("crashes")
        self.dead = self.gone = True
        self.disk.close()
        self.scope.cancel()

    async def stop(self):
        """As Ctrl-C does."""
        self.note("is stopped")
        self.gone = True
        self.scope.cancel()
        await self.ended.wait()

    async def drain(self, timeout):
        self.drained = True
        await self.supervisor.drain(timeout)
        counts = self.supervisor.statistics()
        self.world.expect(not (self.active or counts.running), f"3: {self.active} outlived a drain")

    # What its callers do.

    def options(self, name):
        deps = Deps()
        deps.process = self
        self.world.deps.add(deps)
        return {"id": name, "deps": deps}

    async def spawn(self, name, plan, rerun=False):
        prompt = self.world.prompts.setdefault(name, f"plan {name} {plan}")
        if rerun:
            self.world.continued.add(name)
        self.sessions[name] = await self.supervisor.spawn(
            self.agent, prompt, rerun=rerun, **self.options(name)
        )
        if self.world.path and not (self.dead or self.world.disk_was_full):
            self.world.expect(self.world.stored(name), f"none lost: {name} was spawned, but is not recorded")

    async def submit(self, name, plan, is_restricted):
        if name in self.world.prompts:
            return
        prompt = self.world.prompts[name] = f"plan {name} {plan}"
        tools = FEWER_TOOLS if is_restricted else None
        await self.supervisor.sessions.submit(self.agent.name, prompt, id=name, tools=tools)
        self.world.submitted.add(name)
        if is_restricted:
            self.world.restricted.add(name)

    async def signal(self, name):
        value = f"signal {self.note('signals')}"
        await self.supervisor.sessions.signal(name, "go", value)
        self.world.signals[value] = name, trio.current_time()

    async def wake(self, name):
        self.world.continued.add(name)
        text = f"mail {len(self.world.mail)}"
        self.world.mail[text] = mail = Mail(name, self.note(f"sends {text}"), wakes=True)
        await self.supervisor.sessions.send(name, text, wake=True)
        mail.acknowledged = self.note(f"sent {text}")

    async def cancel_by_id(self, name):
        self.world.ever_cancelled.add(name)
        await self.cancelling(name, lambda: self.supervisor.sessions.cancel(name))

    async def cancelling(self, name, cancel):
        """Unless something else was done to it meanwhile, the session is then stopped."""
        world = self.world
        before = None if world.restarting[name] else world.restarts[name]
        await cancel()
        if world.restarts[name] == before and not self.dead:
            self.note(f"has cancelled {name}")
            world.stopped.add(name)

    async def plant(self, name, node):
        name = f"tree-{name}"
        if name not in self.world.trees:
            self.world.trees.add(name)
            with self.world.may_restart(name):
                await self.supervisor.sessions.submit("tree", node, id=name)
            self.world.submitted.add(name)

    async def fell(self, name):
        await self.cancel_by_id(f"tree-{name}")

    async def prune(self, name, number):
        """Cancel one of a tree's sessions."""
        if infos := await self.supervisor.sessions.list(prefix=f"tree-{name}/"):
            await self.supervisor.sessions.cancel(infos[number % len(infos)].id)

    async def replant(self, name):
        name = f"tree-{name}"
        self.world.continued.add(name)
        with self.world.may_restart(name):
            await self.supervisor.sessions.resume(name)

    async def session(self, name):
        if name not in self.sessions:
            prompt = self.world.prompts.setdefault(name, f"plan {name} charge")
            self.sessions[name] = await self.supervisor.create(self.agent, prompt, **self.options(name))
        return self.sessions[name]

    async def send(self, name):
        session, text = await self.session(name), f"mail {len(self.world.mail)}"
        self.world.mail[text] = mail = Mail(name, self.note(f"sends {text}"))
        await session.send(text)
        mail.acknowledged = self.note(f"sent {text}")

    async def chat(self, name):
        for _ in range(3):
            await self.send(name)

    async def run(self, name, patience=math.inf):
        self.world.continued.add(name)
        session = await self.session(name)
        with trio.move_on_after(patience):
            await session.run()

    async def cancel(self, name):
        await self.cancelling(name, (await self.session(name)).cancel)

    async def decide(self, allow, most=None):
        for approval in (await self.supervisor.approvals())[:most]:
            if allow:
                arguments = approval.call.arguments
                self.world.allowed.add(arguments["label"])
                self.world.approvals[arguments["label"]].add(approval.id)
                if approval.repeats:
                    self.world.in_doubt.pop(arguments["label"], None)
                self.world.approved_amounts[arguments["label"]] = arguments["amount"]
            await self.supervisor.decide(approval.id, Allow() if allow else Deny("no"))

    async def approve_until_none_waits(self):
        """A parked session needs nothing but its answers."""
        while (counts := self.supervisor.statistics()).waiting or counts.running or counts.queued:
            with contextlib.suppress(ConfigError):
                await self.decide(True)
            await trio.sleep(1)

    async def approve_for_ever(self):
        while True:
            with contextlib.suppress(ConfigError):
                await self.decide(True)
            await trio.sleep(1)

    async def finish(self, name):
        self.world.finishing.add(name)
        self.world.continued.add(name)
        while True:
            self.note(f"finishes {name}")
            try:
                await self.decide(True)
                session = await self.session(name)
                await session.result()
                for _ in range(2):  # Mail may have come after the first run's end.
                    result = await session.run(rerun=True)
                if result.status == "completed":
                    return result.conversation
            except (ConfigError, SessionBusy) as refusal:
                self.note(f"finish {name} raised {refusal!r}")
                self.sessions.pop(name, None)  # Its first write may have failed.
            await trio.sleep(1)

    # What its sessions call.

    @contextlib.contextmanager
    def at_work(self, label):
        root = label.partition("/")[0]
        self.world.expect(
            self.dead or root in self.world.continued or root not in self.world.cancelled,
            f"cancel: {label} is at work after its session was cancelled",
        )
        self.world.expect(self.dead or root not in self.world.stopped, f"10: {label} starts after a cancel")
        self.active.append(label)
        steps = self.world.step_labels.intersection(self.active)
        # An agent that waits for a failing model lends its slot to a workflow, and both may then be at work.
        for labels in (steps, set(self.active) - steps) if self.world.has_model_failed else (self.active,):
            roots = {each.partition("/")[0] for each in labels}
            self.world.expect(len(roots) <= MAX_SESSIONS, f"4: {roots} run at once")
        try:
            yield
        finally:
            self.active.remove(label)

    async def reply(self, request):
        world, messages = self.world, json.loads(request.content)["messages"]
        prompt = next((m["content"] for m in messages if m["content"].startswith("plan ")), None)
        if prompt is None:  # The gate's probe.
            return self.refusal(request) or self.bill(completion("OK"))
        _, name, *plan = prompt.split()
        pairs = [([call["id"] for call in m.get("tool_calls", ())], m.get("tool_call_id")) for m in messages]
        world.expect(is_paired(pairs), f"1: a request of {name} is {pairs}")
        turn = sum(m["tool_calls"][0]["id"].startswith("call") for m in messages if "tool_calls" in m)
        self.note(f"model {name} turn {turn}")
        self.unread += 1
        with self.at_work(name):
            await world.pause(0.3)
            if world.strikes("hang"):
                self.unread += 1  # Its timeout will end the call, with nothing read.
                await trio.sleep_forever()
        if refusal := self.refusal(request):
            return refusal
        if world.strikes("cut off"):
            body = completion("I was about to", finish="length")
            body["usage"]["completion_tokens"] = 100_000  # Any fewer would show that the window is full.
            return self.bill(body)
        world.last_reply[self, name] = self.note(f"model {name} replies")
        calls = self.calls_again(messages)
        for index, kind in enumerate(plan[turn].split(",") if turn < len(plan) and not calls else ()):
            label = f"{name}/{turn}.{index}"
            world.calls[label].add("call")
            calls.append((f"call_{turn}_{index}", kind, json.dumps(arguments_for(kind, label))))
        return self.bill(completion("Working." if calls else "Done.", *calls))

    def refusal(self, request):
        for status in (500, 429, 401):
            if self.world.strikes(str(status)):
                return httpx.Response(status, json={"error": {"message": request.headers["authorization"]}})
        return None

    def bill(self, body):
        self.billed += body["usage"]["prompt_tokens"]
        return httpx.Response(200, json=body)

    def calls_again(self, messages):
        """Those of the last reply's calls that the model wants once more, having read their results."""
        world = self.world
        results = {m["tool_call_id"]: m["content"] for m in messages if m["role"] == "tool"}
        last = next((m["tool_calls"] for m in reversed(messages) if "tool_calls" in m), [])
        again = []
        for call in last if messages[-1]["role"] == "tool" else ():
            kind, arguments = call["function"]["name"], call["function"]["arguments"]
            label, result = json.loads(arguments).get("label"), results[call["id"]]
            is_wanted = result.startswith("Error") or zlib.crc32(arguments.encode()) % 5 == 0
            if call["id"].startswith("call") and label and kind not in WAITS and is_wanted:
                if world.attempts[label] and ("may or may not" in result or label in world.unheard):
                    world.in_doubt[label] = world.attempts[label][0]
                world.calls[label].add("again")
                world.closed.discard(label)
                world.approved_amounts.pop(label, None)
                again.append((call["id"].replace("call", "again"), kind, arguments))
        return again

    def new_tree(self, pay):
        """The workflow whose input is a node of a tree."""

        @workflow(agents=[self.agent])
        async def tree(flow, node: list) -> str:
            await self.grow(flow, "n", node, pay)
            return "Grown."

        self.tree = tree
        return tree

    async def grow(self, flow, name, node, pay):
        """A node is its kind, and then what that kind takes."""
        label = f"{flow.session_id}/{name}"
        match node:
            case ["agent", plan, restarts]:
                await flow.run(name, self.agent, f"plan {label} {plan}", restarts=restarts)
            case ["map", nodes, tolerate]:
                await flow.map(name, self.tree, nodes, tolerate=tolerate, timeout=60)
            case ["pay"]:
                self.world.calls[label].add("call")
                self.world.closed.discard(label)
                self.world.step_labels.add(label)
                await flow.call(name, pay, label=label)
            case ["sleep"]:
                await flow.sleep(name, 1)
            case ["raise"]:
                raise RuntimeError("the workflow failed")
            case ["try", inner]:
                with contextlib.suppress(ChildFailed, CallFailed, TimeoutError):
                    await self.grow(flow, f"{name}t", inner, pay)
            case ["each", nodes]:
                for number, inner in enumerate(nodes):
                    await self.grow(flow, f"{name}e{number}", inner, pay)
            case ["all" | "race" as kind, nodes]:

                async def branch(number):
                    await self.grow(flow, f"{name}b{number}", nodes[number], pay)
                    if kind == "race":
                        nursery.cancel_scope.cancel()

                async with trio.open_nursery() as nursery:
                    for number in range(len(nodes)):
                        nursery.start_soon(branch, number)

    def tool(self, name):
        world, idempotent = self.world, name in ("look", "flaky", *WAITS)
        default = world.deploys // 2

        async def function(label: str, context: ToolContext, amount: int = default) -> str | Wait:
            if self.dead:
                await trio.sleep_forever()
            self.note(f"{name} {label} starts")
            keys = world.attempts[label]
            keys.append(context.idempotency_key)
            world.expect(label in world.allowed, f"2: {label} runs without a decision")
            world.expect(label not in world.closed, f"2: {label} runs after its run has ended")
            calls = len(world.calls[label]) + world.restarts[label.partition("/")[0]] * (name == "pay")
            world.expect(len(set(keys) if idempotent else keys) <= calls, f"2: {label} has the keys {keys}")
            world.expect(
                name != "refund" or len(keys) <= len(world.approvals[label]), f"2: {label} was denied"
            )
            first_key = world.in_doubt.get(label, context.idempotency_key)
            world.expect(context.idempotency_key == first_key, f"9: {label} is repeated under a new key")
            world.expect(
                world.approved_amounts.get(label, amount) == amount, f"7: {label} has other arguments"
            )
            is_restricted = label.partition("/")[0] in world.restricted
            world.expect(name in FEWER_TOOLS or not is_restricted, f"7: {label} is not one of its tools")
            if world.path:
                marks = marks_of(label, world.stored(context.session_id))
                world.expect(marks[-1:] == ["started"], f"2: {label} runs, and the journal has {marks}")
            else:
                is_answered = context.idempotency_key in world.answered and len(world.calls[label]) == 1
                world.expect(not is_answered, f"2: {label} has a result")
            world.unheard.add(label)
            with self.at_work(label):
                await (trio.sleep_forever() if name == "slow" else world.pause(0.5))
            world.unheard.discard(label)
            if name == "broken" or (name == "flaky" and len(keys) == 1):
                raise RuntimeError("the tool failed")
            if name in WAITS:
                world.deadlines[label] = trio.current_time() + WAITS[name].timeout
            return WAITS.get(name, f"did {label}")

        async def find(label: str, context: ToolContext) -> str | None:
            if context.idempotency_key not in world.attempts[label]:
                return None
            world.unheard.discard(label)
            return f"did {label}"

        recover = find if name == "pay" else None
        return tool(function, name=name, description=name, idempotent=idempotent, recover=recover)

    async def permission(self, request):
        call = request.call
        if not call.arguments:
            return Allow()
        label = call.arguments.get("label") or call.arguments["task"].split()[1]
        with self.at_work(label):
            await self.world.pause(0.05)
        if self.world.strikes("permission"):
            raise RuntimeError("the hook failed")
        if call.name in ("refund", "forbidden"):
            return Ask("money") if call.name == "refund" else Deny("never")
        self.world.allowed.add(label)
        return Allow()

    def shape(self, outgoing):
        if self.world.strikes("shape"):
            raise RuntimeError("the hook failed")
        return outgoing.messages

    async def on_event(self, event):
        world = self.world
        world.expect(KEY not in repr(event), f"5: the key is in a {type(event).__name__}")
        if isinstance(event, events.ModelCallEnded):
            self.unread -= 1
        if isinstance(event, events.ToolCallEnded):
            world.answered.add(event.idempotency_key)
        if isinstance(event, events.RunEnded) and not self.dead:
            self.check_end(event.result)
        await world.pause(0.002)
        if world.strikes("on_event"):
            raise RuntimeError("the hook failed")

    def check_end(self, result):
        world, texts = self.world, [message.content for message in result.conversation]
        if not texts[0].startswith("plan "):
            self.note(f"{result.session_id} ends {result.status} {result.reason} {result.error or ''}")
            is_expected = result.reason == "journal" or re.search("the (step|workflow)", str(result.error))
            world.expect(result.status != "failed" or is_expected, f"a workflow fails: {result.error}")
            return
        name = texts[0].split()[1]
        self.note(f"{name} ends {result.status} {result.reason} {result.error or ''}")
        alive = [label for label in self.active if f"{label}/".startswith(f"{name}/")]
        world.expect(not alive, f"3: {name} has ended, and {alive} are alive")
        pairs = [([call.id for call in m.tool_calls], m.tool_call_id) for m in result.conversation]
        world.expect(result.status == "waiting" or is_paired(pairs), f"1: {name} ended with {pairs}")
        deaths = sum(line.endswith("crashes") for line in world.history)
        has_died_too_often = "died" in str(result.error) and deaths > LIMITS.max_restarts
        is_explained = has_died_too_often or "hook failed" in str(result.error)
        world.expect(result.reason != "crash" or is_explained, f"crash: {result.error}")
        if result.status == "failed" and world.served and name.partition("/")[0] not in world.finishing:
            world.expect(
                result.reason in ("crash", "length", "journal"), f"8: {name} failed: {result.reason}"
            )
        if result.is_final:
            world.closed.update(c.arguments.get("label") for m in result.conversation for c in m.tool_calls)
        if result.reason == "cancelled":
            world.cancelled.add(name)
        if result.status == "completed":
            for text, mail in world.mail.items():
                if mail.session == name and mail.acknowledged < world.last_reply.get((self, name), 0):
                    world.expect(text in texts, f"mail: {name} completed without reading {text}")


def arguments_for(kind, label):
    if kind in CHILDREN:
        return {"task": f"plan {label} {CHILDREN[kind]}"}
    return {} if kind.startswith("handoff") else {"label": label}


def labelled_results(conversation):
    for message in conversation:
        if message.tool_calls:
            calls = {call.id: call for call in message.tool_calls}
        elif message.role == "tool" and (label := calls[message.tool_call_id].arguments.get("label")):
            yield label, message


def is_paired(messages):
    """Whether each call has one result, straight after it. A message is (its calls, the call it answers)."""
    waiting = []
    for calls, answered in messages:
        if answered != (waiting.pop(0) if waiting else None):
            return False
        waiting += calls
    return not waiting


def marks_of(label, entries):
    """What the stored entries say has become of a call."""
    calls = [
        call
        for entry in entries
        if entry["kind"] == "replied"
        for call in entry["message"].get("tool_calls", ())
    ]
    calls = calls or [entry.get("call", {}) for entry in entries if entry["kind"] == "step_began"]
    positions = [position for position, call in enumerate(calls) if call.get("arguments") == {"label": label}]
    marks = [entry["kind"] for entry in entries if entry.get("position") in positions]
    return [mark for mark in marks if mark in ("started", "unstarted", "answered")]

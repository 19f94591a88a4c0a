"""A simulated model endpoint on Trio's virtual clock, with the limits that vendors really set."""

import collections
import contextlib
import math
import random

import attrs
import trio
import trio.testing

from creche.agents import Agent, Allowance, Message, ModelInfo, ProviderError, Reply, ToolCall, Usage
from creche.supervisor import open_supervisor


def throttled(retry_after, *allowances):
    return ProviderError("too many requests", status=429, retry_after=retry_after, allowances=allowances)


@attrs.define
class Metered:
    """A limit for a minute as large vendors keep it: it trickles back, and each answer says what is left.

    `cost` takes a request's input and output tokens. `ours(now)` is the share that other clients leave.
    """

    unit: str
    limit: int
    cost: object = lambda input, output: 1
    ours: object = lambda now: 1
    level: float = math.inf
    at: float = 0

    def admit(self, endpoint, now, job, tokens):
        rate, cost = self.limit / 60, self.cost(tokens, endpoint.output)
        self.level = min(self.limit, self.level + (now - self.at) * rate * self.ours(now))
        self.at = now
        if self.level < cost:
            raise throttled((cost - self.level) / rate, self._said())
        self.level -= cost
        return self._said()

    def _said(self):
        reset = 60 * (1 - self.level / self.limit)
        return Allowance(unit=self.unit, limit=self.limit, remaining=int(self.level), reset=reset)


@attrs.define
class Bucket:
    """A token bucket that holds `burst` seconds of its rate. `rate` may be a function of the time."""

    rate: object
    burst: float = 1
    retry_after: float | None = 1
    unit: str = "requests"
    announced: bool = False
    level: float = math.inf
    at: float = 0

    def admit(self, endpoint, now, job, tokens):
        rate = self.rate(now) if callable(self.rate) else self.rate
        size, cost = max(1, rate * self.burst), 1 if self.unit == "requests" else tokens
        self.level, self.at = min(size, self.level + (now - self.at) * rate), now
        if self.level < cost:
            raise throttled(self.retry_after)
        self.level -= cost
        said = Allowance(
            unit=self.unit, limit=size, remaining=int(self.level), reset=(size - self.level) / rate
        )
        return said if self.announced else None


@attrs.define
class Windows:
    """So many requests in each fixed window."""

    limit: int
    seconds: float = 60
    says_when: bool = True
    announced: bool = False
    used: collections.Counter = attrs.Factory(collections.Counter)

    def admit(self, endpoint, now, job, tokens):
        window, left = now // self.seconds, self.seconds - now % self.seconds
        if self.used[window] >= self.limit:
            raise throttled(math.ceil(left) if self.says_when else None)
        self.used[window] += 1
        said = Allowance(
            unit="requests", limit=self.limit, remaining=self.limit - self.used[window], reset=left
        )
        return said if self.announced else None


@attrs.define
class Cap:
    """So many requests at once."""

    limit: int

    def admit(self, endpoint, now, job, tokens):
        if endpoint.in_flight >= self.limit:
            raise throttled(1)


@attrs.define
class Faults:
    """Fails a request with `status` where `when(now, job)`, and then only for a `share` of them."""

    when: object = lambda now, job: True
    share: float = 1
    status: int | None = 503
    retry_after: float | None = 1

    def admit(self, endpoint, now, job, tokens):
        if self.when(now, job) and endpoint.dice.random() < self.share:
            if self.status is None:
                raise ProviderError("cannot connect", kind="unreachable")
            if self.status == 429:
                raise throttled(self.retry_after)
            raise ProviderError("down", status=self.status)


class Endpoint:
    """Asks for a tool `steps - 1` times and then answers. The prompt is the job's number.

    With `workers`, it serves so many requests at once and queues the rest.
    """

    def __init__(
        self,
        *rules,
        latency=(0.05, 0.05),
        steps=6,
        tokens=(100, 100),
        outputs=None,
        workers=None,
        seed=0,
        name="simulated",
    ):
        self.outputs, self.output, self.jobs = outputs, 0, []
        self.workers = trio.CapacityLimiter(workers) if workers else contextlib.nullcontext()
        self.info, self.dice = ModelInfo(name), random.Random(seed)
        self.rules, self.latency, self.steps, self.tokens = rules, latency, steps, tokens
        self.in_flight = self.peak = self.spent = 0
        self.accepted, self.refused = [], []

    async def complete(self, request, on_chunk):
        prompt = request.messages[0].content
        job, tokens = int(prompt) if prompt.isdigit() else -1, self.dice.randint(*self.tokens)
        await trio.sleep(self.dice.uniform(0.004, 0.005))
        now = trio.current_time()
        self.output = output = self.dice.randint(*self.outputs) if self.outputs else 0
        try:
            said = [rule.admit(self, now, job, tokens) for rule in self.rules]
        except ProviderError:
            self.refused.append(now)
            await trio.sleep(0.005)
            raise
        self.accepted.append(now)
        self.jobs.append(job)
        self.spent += tokens + output
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            async with self.workers:
                await trio.sleep(self.dice.uniform(*self.latency))
        finally:
            self.in_flight -= 1
        await trio.sleep(0.005)
        more = len(request.messages) // 2 + 1 < self.steps
        message = Message("assistant", "done", tool_calls=[ToolCall("c", "work")] * more)
        return Reply(message, Usage(tokens, output), allowances=list(filter(None, said)))

    @property
    def refused_share(self):
        return len(self.refused) / (len(self.refused) + len(self.accepted))

    @property
    def rate(self):
        """Accepted requests a second, up to the last of them."""
        return len(self.accepted) / self.accepted[-1]


async def work() -> str:
    """Do some work."""
    return "ok"


def simulate(main, seed=0):
    """Run `main` on a virtual clock that starts at 0, with Trio's scheduler and the backoff jitter seeded."""
    scheduler = trio._core._run
    random.seed(seed)
    scheduler._r.seed(seed)
    before, scheduler._ALLOW_DETERMINISTIC_SCHEDULING = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, True
    try:
        return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = before


def all_completed(ended):
    return all(result.status == "completed" for result, _ in ended)


def last_end(ended):
    return max(at for _, at in ended)


def run_fleet(endpoint, sessions, *, seed=0, fallbacks=(), max_tokens=None, **options):
    """Each job's result and the time at which it ended, in the order of the jobs."""

    async def main():
        agent, ended = Agent(endpoint, tools=[work], fallbacks=fallbacks, max_tokens=max_tokens), {}
        async with (
            open_supervisor(**options) as supervisor,
            supervisor.map(agent, map(str, range(sessions))) as results,
        ):
            async for result in results:
                ended[result.index] = result, trio.current_time()
        return [ended[job] for job in range(sessions)]

    return simulate(main, seed)

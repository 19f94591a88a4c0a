"""A user's program. It runs, and passes strict pyright and strict mypy."""

import asyncio
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, assert_type

import trio

from creche.agents import (
    Agent,
    Chunk,
    Message,
    Request,
    Tool,
    ToolCall,
    ToolContext,
    ToolError,
    execute_step,
    tool,
)
from creche.agents.testing import ScriptedModel, call
from creche.agents.toolbox import calculator
from creche.supervisor import (
    Allow,
    Approval,
    Ask,
    AsyncioPool,
    AsyncioSession,
    Budget,
    Deny,
    Failure,
    GiveUp,
    Job,
    Limits,
    Outgoing,
    PermissionRequest,
    Pool,
    PoolSession,
    RateLimit,
    Result,
    Retry,
    RetryPolicy,
    Rules,
    SequentialChain,
    Session,
    Statistics,
    events,
    open_supervisor,
    subagent,
)


@dataclass
class Verdict:
    refunded: int


async def refund(amount: int, context: ToolContext) -> str:
    """Refund the customer."""
    if amount < 0:
        raise ToolError("the amount must not be negative")
    return f"refunded {amount} under {context.idempotency_key}"


@tool(idempotent=True, timeout=5)
def order_status(order: int) -> str:
    """Look up an order."""
    return f"{order} has shipped"


def script(request: Request) -> str | ToolCall:
    last = request.messages[-1]
    if last.role == "tool":
        return '{"refunded": 90}'
    return call("refund", amount=900 if "large" in last.content else 90)


async def large_refunds(request: PermissionRequest) -> Allow | Ask | Deny:
    return Ask("large refund") if request.call.arguments.get("amount", 0) > 100 else Allow()


def retry(failure: Failure) -> Retry | GiveUp:
    return GiveUp() if failure.call else RetryPolicy(max_attempts=3)(failure)


def recent(outgoing: Outgoing) -> list[Message]:
    return outgoing.messages[-20:]


def watch(event: events.Event) -> None:
    if isinstance(event, events.RunEnded):
        assert_type(event.result, Result)


def shout(result: Result) -> str:
    text: str = result.output
    return text.upper()


assert shout(Result(session_id="made in a test", status="completed", output="a")) == "A"

helper = Agent(ScriptedModel(lambda request: "Hello."), name="helper", instructions="Greet {name}.")
clerk = Agent(
    ScriptedModel(script),
    instructions="Settle the ticket.",
    tools=[refund, order_status, calculator, subagent(helper, description="Greets.")],
    output_type=Verdict,
    fallbacks=[ScriptedModel(script, name="spare")],
)
assert_type(order_status, Tool)


async def on_trio() -> None:
    async with open_supervisor(
        limits=Limits(max_iterations=4, run_timeout=None),
        retry=retry,
        permission=[Rules(allow=["*"]), large_refunds],
        journal="runs.db",
        rate_limits={"scripted": RateLimit(max_concurrency=8)},
        budget=Budget(tokens=1_000_000),
        shape=recent,
        on_event=watch,
    ) as supervisor:
        verdict: Verdict = (await supervisor.run(clerk, "small", id=1)).raise_for_status().output
        assert verdict == Verdict(90)

        assert_type((await supervisor.run(clerk, "small", id=1)).output, Verdict | None)
        assert_type((await supervisor.run(clerk, "small", id=1)).raise_for_status().output, Verdict)
        known = await supervisor.get(1, agent=clerk)
        assert known
        assert_type(known.output, Verdict | None)
        assert shout(await supervisor.run(helper, "Hi")) == "HELLO."
        assert_type((await supervisor.run(helper, "Hi")).output, Any)
        assert_type((await (await supervisor.create(clerk)).run("small")).output, Verdict | None)

        session = await supervisor.spawn(clerk, "large", metadata={"tenant": "a"})
        assert_type(session, Session[Verdict])
        assert (await session.result()).status == "waiting"
        [approval] = assert_type(await supervisor.approvals(), list[Approval])
        await supervisor.decide(approval.id, Allow({"amount": 90}))
        assert (await session.result()).output == verdict

        async with supervisor.map(clerk, (Job("small", id=f"t{n}") for n in range(3))) as results:
            assert [assert_type(each.output, Verdict | None) async for each in results] == [verdict] * 3

        chain = SequentialChain([supervisor.chain(helper)])
        assert "Hello." in (await chain.invoke({"input": "Hi", "name": "Ada"})).values()

    step = await execute_step(helper, "Hi")
    assert assert_type(step.is_finished, bool)


def blocking() -> None:
    chunks: list[Chunk] = []
    with Pool(max_sessions=10, retry=RetryPolicy(max_delay=1), permission=large_refunds) as pool:
        assert assert_type(pool.run(helper, "Hi", on_chunk=chunks.append), Result).output == "Hello."
        assert assert_type(pool.submit(clerk, "small"), Future[Result[Verdict]]).result().output == Verdict(
            90
        )
        assert_type(pool.run(clerk, "small").output, Verdict | None)
        assert_type(pool.create(clerk).run("small").output, Verdict | None)
        held = pool.spawn(clerk, "small", id="a")  # Without a journal, that keeps its id known.
        assert_type(held.result().output, Verdict | None)
        assert_type(pool.sessions.result("a", agent=clerk).output, Verdict | None)
        assert_type(pool.sessions.result("a").output, Any)
        with pool.map(clerk, ["small"]) as verdicts:
            assert_type(next(verdicts).output, Verdict | None)
        untyped: tuple[Agent, Result, PoolSession] = clerk, pool.run(clerk, "small"), pool.create(clerk)
        assert untyped[1].output.refunded == 90
        with pool.map(helper, ["a", "b"], priority=1) as results:
            assert [assert_type(result, Result).output for result in results] == ["Hello."] * 2
        with assert_type(pool.create(helper), PoolSession).stream("Hi") as stream:
            assert any(isinstance(assert_type(event, events.Event), events.Streamed) for event in stream)
        assert "Hello." in pool.chain(helper).invoke({"input": "Hi", "name": "Ada"}).values()
        assert assert_type(pool.statistics(), Statistics).failed == 0
    assert chunks


async def on_asyncio() -> None:
    async with AsyncioPool(on_event=[watch]) as pool:
        assert assert_type((await pool.run(clerk, "small")).output, Verdict | None) == Verdict(90)
        assert_type((await pool.submit(clerk, "small")).output, Verdict | None)
        assert_type((await (await pool.create(clerk)).run("small")).output, Verdict | None)
        assert_type((await (await pool.spawn(clerk, "small")).result()).output, Verdict | None)
        async with pool.map(clerk, ["small"]) as verdicts:
            assert_type((await anext(verdicts)).output, Verdict | None)
        assert assert_type(await pool.submit(helper, "Hi"), Result).output == "Hello."
        running = asyncio.create_task(pool.run(helper, "Hi"))
        assert assert_type(await running, Result).output == "Hello."
        async with pool.map(helper, ["a", "b"]) as results:
            assert [assert_type(result, Result).output async for result in results] == ["Hello."] * 2
        session = assert_type(await pool.create(helper), AsyncioSession)
        async with session.stream("Hi") as stream:
            texts = [event.chunk.text async for event in stream if isinstance(event, events.Streamed)]
        assert "".join(texts) == "Hello."


trio.run(on_trio)
blocking()
asyncio.run(on_asyncio())
print("done")

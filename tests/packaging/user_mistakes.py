"""A user's mistakes. A type checker must flag each line that is marked wrong, and no other."""

from creche.agents import Agent, Message, tool
from creche.supervisor import (
    AsyncioPool,
    Failure,
    Job,
    Limits,
    PermissionRequest,
    Pool,
    Supervisor,
    open_supervisor,
)

agent = Agent("openai:gpt-6.1-sol")
counter = Agent("local", output_type=int)


def says_yes(request: PermissionRequest) -> bool:
    return True


def says_when(failure: Failure) -> float:
    return 1.0


def values() -> None:
    Agent(5)  # wrong
    Agent("local", instruction="Be brief.")  # wrong
    Agent("local", tools=["calculator"])  # wrong
    agent.name = "other"  # wrong
    Message("robot", "Hi")  # wrong
    tool(says_yes, timeout="5")  # wrong
    Limits(max_iterations="3")  # wrong
    Job("Hi", priority="high")  # wrong
    open_supervisor(permission=says_yes)  # wrong
    open_supervisor(retry=says_when)  # wrong


async def on_trio(supervisor: Supervisor) -> None:
    await supervisor.run("Hi", agent)  # wrong
    await supervisor.run(agent, "Hi", max_token=5)  # wrong
    await supervisor.decide("id", True)  # wrong
    print(supervisor.run(agent, "Hi").output)  # wrong
    print((await supervisor.get("id")).output)  # wrong
    print((await supervisor.run(agent, "Hi")).status == "complete")  # wrong


async def in_a_pool(pool: Pool) -> None:
    Pool(max_sessions="10")  # wrong
    Pool(permission=says_yes)  # wrong
    pool.run(agent, "Hi", temperature="hot")  # wrong
    await pool.run(agent, "Hi")  # wrong
    print(pool.submit(agent, "Hi").output)  # wrong
    print(pool.run(counter, "Hi").output.bit_length())  # wrong
    print(pool.run(counter, "Hi").raise_for_status().output.upper())  # wrong
    pool.create(agent).send(5)  # wrong
    with pool.map(agent, ["Hi"]) as results:
        print(next(results).answer)  # wrong


async def in_an_asyncio_pool(pool: AsyncioPool) -> None:
    AsyncioPool(max_session=10)  # wrong
    await pool.run(agent, 5)  # wrong
    print(pool.run(agent, "Hi").output)  # wrong
    async with pool.map(agent, ["Hi"]) as results:
        print((await anext(results)).answer)  # wrong

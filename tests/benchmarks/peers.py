"""The peers: one agent and one client each, shared by all sessions, with telemetry off.

Each builder returns two ways to get an answer: whole, and as an iterator over a stream's text.
"""

import asyncio
import functools
import os

from script import tools_for

os.environ.update(AGNO_TELEMETRY="false", LANGSMITH_TRACING="false", OPENAI_AGENTS_DISABLE_TRACING="1")


def turns(work):
    return work.steps + 2


def pydantic_model(client):
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    given = {"openai_client": AsyncOpenAI(**client)} if "max_retries" in client else client
    return OpenAIChatModel("m", provider=OpenAIProvider(**given))


def pydantic_ai(client, work):
    from pydantic_ai import Agent, UsageLimits

    agent = Agent(pydantic_model(client), tools=tools_for(work))
    limits = UsageLimits(request_limit=turns(work))

    async def whole(prompt, id):
        return (await agent.run(prompt, usage_limits=limits)).output

    async def stream(prompt, id):
        async with agent.run_stream(prompt, usage_limits=limits) as result:
            async for text in result.stream_text(delta=True):
                yield text

    return whole, stream


def dbos(client, work):
    """pydantic-ai with each session a workflow, and each model call and tool call a step, in SQLite."""
    from dbos import DBOS, SetWorkflowID
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    async def read(context, events):
        async for _ in events:
            pass

    DBOS(config={"name": "bench", "system_database_url": "sqlite:///dbos.db", "log_level": "ERROR"})
    agent = Agent(
        pydantic_model(client),
        name="adder",
        tools=[DBOS.step()(function) for function in tools_for(work)],
        capabilities=[DBOSDurability(event_stream_handler=read if work.chunks else None)],
    )

    @DBOS.workflow()
    async def session(prompt):
        return (await agent.run(prompt, usage_limits=UsageLimits(request_limit=turns(work)))).output

    launched = []

    async def whole(prompt, id):
        if not launched:  # On the loop, so that the workflows that it recovers run there too.
            launched.append(DBOS.launch())
        with SetWorkflowID(id):
            return await session(prompt)

    async def stream(prompt, id):
        yield await whole(prompt, id)  # Inside a workflow, a stream goes to the handler.

    return whole, stream


def openai_agents(client, work):
    from openai import AsyncOpenAI

    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("m", AsyncOpenAI(**client))
    agent = Agent(name="adder", model=model, tools=[*map(function_tool, tools_for(work))])

    async def whole(prompt, id):
        return (await Runner.run(agent, prompt, max_turns=turns(work))).final_output

    async def stream(prompt, id):
        async for event in Runner.run_streamed(agent, prompt, max_turns=turns(work)).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta

    return whole, stream


def langgraph(client, work):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="m", **client), tools=tools_for(work))
    config = {"recursion_limit": 2 * turns(work)}

    async def whole(prompt, id):
        state = await agent.ainvoke({"messages": [("user", prompt)]}, config)
        return state["messages"][-1].content

    async def stream(prompt, id):
        async for chunk, _ in agent.astream({"messages": [("user", prompt)]}, config, stream_mode="messages"):
            if chunk.type != "tool":
                yield chunk.content

    return whole, stream


def agno(client, work):
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat

    agent = Agent(model=OpenAIChat(id="m", **client), tools=tools_for(work), telemetry=False)

    async def whole(prompt, id):
        return (await agent.arun(prompt)).content

    async def stream(prompt, id):
        async for event in agent.arun(prompt, stream=True):
            if event.event == "RunContent":
                yield event.content or ""

    return whole, stream


def inspect(client, work):
    """Inspect AI runs a whole data set itself, so this returns the `run` that `prepare` would."""
    import anyio
    from inspect_ai import Task, eval_set
    from inspect_ai.dataset import Sample
    from inspect_ai.log import read_eval_log_samples
    from inspect_ai.solver import generate, solver, use_tools
    from inspect_ai.tool import ToolDef

    def as_tool(function):
        """Its tools are async, so a blocking one goes to a thread."""

        @functools.wraps(function)
        async def in_thread(**arguments):
            return await anyio.to_thread.run_sync(functools.partial(function, **arguments))

        described = {"a": "The first.", "b": "The second."} if function.__name__ == "add" else None
        is_async = asyncio.iscoroutinefunction(function)
        return ToolDef(function if is_async else in_thread, name=function.__name__, parameters=described)

    os.environ["BENCH_API_KEY"] = client["api_key"]
    tools = [*map(as_tool, tools_for(work))]

    def run(work, record):
        @solver
        def report():
            async def solve(state, generate):
                record(state.sample_id - 1, state.output.completion)
                return state

            return solve

        samples = [Sample(work.prompt(job), id=job + 1) for job in range(work.sessions)]
        _, (log,) = eval_set(
            Task(samples, solver=[use_tools(tools), generate(), report()], name="adder"),
            log_dir=f"log-of-{work.sessions}-by-{work.steps}",
            model="openai-api/bench/m",
            model_base_url=client["base_url"],
            model_args={"stream": bool(work.chunks), "strict_tools": False},
            max_connections=None if work.is_hostile or work.named else work.sessions,
            display="none",
            ctl_server=False,
        )
        if work.named:  # Those that an earlier process finished are only in the log.
            for sample in read_eval_log_samples(log.location):
                record(sample.id - 1, sample.output.completion)

    return run


BUILDERS = {
    "dbos": dbos,
    "pydantic-ai": pydantic_ai,
    "openai-agents": openai_agents,
    "langgraph": langgraph,
    "agno": agno,
}


def prepare(work):
    client = {"base_url": work.url, "api_key": "none"} | (
        {"max_retries": work.retries} if work.retries else {}
    )
    if work.who == "inspect":
        return inspect(client, work)
    whole, stream = BUILDERS[work.who](client, work)
    runner = asyncio.Runner()  # One loop for every run, since the clients' connections belong to it.

    async def session(work, job, record):
        prompt, id = work.prompt(job), work.id(job)
        try:
            answer = (
                "".join([text async for text in stream(prompt, id)])
                if work.chunks
                else await whole(prompt, id)
            )
        except Exception as error:
            answer = repr(error)
        record(job, answer)

    async def sessions(work, record):
        await asyncio.gather(*(session(work, job, record) for job in range(work.sessions)))

    return lambda work, record: runner.run(sessions(work, record))

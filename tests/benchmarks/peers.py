"""The four peers: one agent and one client each, shared by all sessions, with telemetry off.

Each function returns two ways to get an answer: whole, and as an iterator over a stream's text.
"""

import asyncio
import os

from script import add

os.environ.update(AGNO_TELEMETRY="false", LANGSMITH_TRACING="false", OPENAI_AGENTS_DISABLE_TRACING="1")


def pydantic_ai(client, turns):
    from openai import AsyncOpenAI
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    given = {"openai_client": AsyncOpenAI(**client)} if "max_retries" in client else client
    agent = Agent(OpenAIChatModel("m", provider=OpenAIProvider(**given)), tools=[add])

    async def whole(prompt):
        return (await agent.run(prompt, usage_limits=UsageLimits(request_limit=turns))).output

    async def stream(prompt):
        async with agent.run_stream(prompt) as result:
            async for text in result.stream_text(delta=True):
                yield text

    return whole, stream


def openai_agents(client, turns):
    from openai import AsyncOpenAI

    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("m", AsyncOpenAI(**client))
    agent = Agent(name="adder", model=model, tools=[function_tool(add)])

    async def whole(prompt):
        return (await Runner.run(agent, prompt, max_turns=turns)).final_output

    async def stream(prompt):
        async for event in Runner.run_streamed(agent, prompt).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta

    return whole, stream


def langgraph(client, turns):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="m", **client), tools=[add])

    async def whole(prompt):
        state = await agent.ainvoke({"messages": [("user", prompt)]}, {"recursion_limit": 2 * turns})
        return state["messages"][-1].content

    async def stream(prompt):
        async for chunk, _ in agent.astream({"messages": [("user", prompt)]}, stream_mode="messages"):
            if chunk.type != "tool":
                yield chunk.content

    return whole, stream


def agno(client, turns):
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat

    agent = Agent(model=OpenAIChat(id="m", **client), tools=[add], telemetry=False)

    async def whole(prompt):
        return (await agent.arun(prompt)).content

    async def stream(prompt):
        async for event in agent.arun(prompt, stream=True):
            if event.event == "RunContent":
                yield event.content or ""

    return whole, stream


BUILDERS = {"pydantic-ai": pydantic_ai, "openai-agents": openai_agents, "langgraph": langgraph, "agno": agno}


def prepare(work):
    client = {"base_url": work.url, "api_key": "none"} | (
        {"max_retries": work.retries} if work.retries else {}
    )
    whole, stream = BUILDERS[work.who](client, work.steps + 2)
    runner = asyncio.Runner()  # One loop for every run, since the clients' connections belong to it.

    async def session(work, job, record):
        prompt = work.prompt(job)
        try:
            answer = "".join([text async for text in stream(prompt)]) if work.chunks else await whole(prompt)
        except Exception as error:
            answer = repr(error)
        record(job, answer)

    async def sessions(work, record):
        await asyncio.gather(*(session(work, job, record) for job in range(work.sessions)))

    return lambda work, record: runner.run(sessions(work, record))

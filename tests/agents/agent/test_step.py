import subprocess
import sys
from pathlib import Path

import pytest
import trio

from creche.agents import (
    Agent,
    Chunk,
    ConfigError,
    Message,
    ProviderError,
    Reply,
    Step,
    ToolCall,
    Usage,
    call_model,
    execute_step,
    run_tools,
)
from creche.agents.testing import ScriptedModel, call

TASK = [Message("user", "Go")]


async def add(a: int, b: int):
    return a + b


async def search(query: str = "everything"):
    return f"found {query}"


async def nap(seconds: int):
    await trio.sleep(seconds)
    return seconds


def agent_that_says(*script, **options):
    return Agent(ScriptedModel(script), tools=[add, search, nap], **options)


def results(step):
    return [message.content for message in step.conversation if message.role == "tool"]


async def test_a_step_runs_tools_and_the_next_one_answers():
    agent, asked = (
        agent_that_says(ToolCall("1", "add", {"a": 2, "b": 3}), "5"),
        ToolCall("1", "add", {"a": 2, "b": 3}),
    )
    first = await execute_step(agent, TASK)
    second = await execute_step(agent, first.conversation)
    history = [Message("user", "Go"), Message("assistant", tool_calls=[asked]), asked.result("5")]
    assert first == Step(conversation=history, tool_calls=1, usage=Usage(10, 5))
    assert (first.errors, first.is_finished, first.final_result, first.error) == (0, False, "", None)
    answered = [*history, Message("assistant", "5")]
    assert second == Step(conversation=answered, is_finished=True, final_result="5", usage=Usage(10, 5))
    assert len(TASK) == 1


async def test_text_beside_a_call_is_no_answer():
    step = await execute_step(
        agent_that_says(Message("assistant", "Wait.", tool_calls=[call("search")])), TASK
    )
    assert (step.is_finished, step.final_result, step.tool_calls) == (False, "", 1)


async def test_errors_is_one_however_many_tools_fail_and_every_call_counts():
    step = await execute_step(agent_that_says([call("add"), call("nothing"), call("search")]), TASK)
    assert (step.tool_calls, step.errors, step.error, step.is_finished) == (3, 1, None, False)


async def test_a_failed_model_call_is_raised_by_call_model_and_returned_by_execute_step():
    error = ProviderError("busy", status=503)
    agent = agent_that_says(error, error)
    with pytest.raises(ProviderError, match="busy"):
        await call_model(agent, TASK)
    step = await execute_step(agent, TASK)
    assert step == Step(conversation=TASK, errors=1, error=error)
    assert (step.conversation is not TASK, error.retryable, len(agent.model.requests)) == (True, True, 2)


async def test_a_providers_own_exception_is_a_failed_call_too():
    error = OSError("cable cut")
    step = await execute_step(agent_that_says(error), TASK)
    assert (step.conversation, step.errors, step.error.__cause__) == (TASK, 1, error)
    assert (str(step.error), step.error.retryable) == ("OSError: cable cut", False)


async def test_the_callers_own_mistakes_are_raised():
    with pytest.raises(ZeroDivisionError):
        await execute_step(agent_that_says("Hi"), TASK, on_chunk=lambda chunk: 1 / 0)
    with pytest.raises(ConfigError, match="no key"):
        await execute_step(agent_that_says(ConfigError("no key")), TASK)


@pytest.mark.parametrize(
    ("text", "reason", "words"),
    [("It i", "length", "max_tokens"), ("No.", "refusal", "refused"), (" ", "stop", "empty")],
)
async def test_a_cut_off_refused_or_empty_reply_is_a_failed_call_that_was_paid_for(text, reason, words):
    step = await execute_step(agent_that_says(Reply(Message("assistant", text), Usage(7, 1), reason)), TASK)
    assert step == Step(conversation=TASK, errors=1, usage=Usage(7, 1), error=step.error)
    assert words in str(step.error)


async def test_the_last_call_of_a_cut_off_reply_does_not_run():
    message = Message("assistant", tool_calls=[call("search"), call("search", query="ow")])
    step = await execute_step(agent_that_says(Reply(message, stop_reason="length")), TASK)
    assert [result.is_error for result in step.conversation[2:]] == [False, True]


@pytest.mark.parametrize(
    "text", ['query = "tide tables"', '{"query": "tide ta', "[1, 2]", "x" * 9999], ids=len
)
async def test_unparsable_arguments_never_run_but_their_siblings_do(text):
    step = await execute_step(
        agent_that_says([ToolCall.parse("", "search", text), call("add", a=1, b=2)]), TASK
    )
    bad, good = results(step)
    assert ("could not parse" in bad, len(bad) < 250, good) == (True, True, "3")


async def test_an_unknown_tool_is_answered_with_the_real_ones_and_the_run_goes_on():
    agent, step = agent_that_says(*[call("search")] * 5, call("web_lookup"), "Done"), Step(conversation=TASK)
    for _ in range(7):
        step = await execute_step(agent, step.conversation)
    assert results(step)[-1] == "Error: There is no tool named 'web_lookup'. The tools are: add, search, nap."
    assert step.final_result == "Done"


@pytest.mark.parametrize(
    ("name", "recorded"),
    [("search<|channel|>commentary", "search"), ("functions.search", "search"), ("sear<|x|>", "sear<|x|>")],
)
async def test_a_suffix_is_dropped_if_what_remains_is_a_tool(name, recorded):
    step = await execute_step(agent_that_says(call(name)), TASK)
    assert (step.conversation[1].tool_calls[0].name, step.errors) == (recorded, int(recorded != "search"))


async def test_calls_that_share_an_id_each_get_their_own_result():
    step = await execute_step(agent_that_says([ToolCall("1", "nap", {"seconds": 0})] * 3), TASK)
    ids = [each.id for each in step.conversation[1].tool_calls]
    assert len(set(ids)) == 3
    assert [result.tool_call_id for result in step.conversation[2:]] == ids


async def test_a_reply_with_too_many_calls_runs_none():
    step = await execute_step(agent_that_says([call("search")] * 10_000), TASK)
    assert (step.conversation, "the limit is 1000" in str(step.error)) == (TASK, True)


async def test_calls_run_at_once_and_results_keep_their_order(autojump_clock):
    step = await execute_step(agent_that_says([call("nap", seconds=n) for n in (3, 1, 2)]), TASK)
    assert (results(step), trio.current_time()) == (["3", "1", "2"], 3)


async def test_only_unanswered_calls_run_and_the_model_is_not_asked():
    agent = agent_that_says([call("add", a=1, b=1), call("search")])
    reply = await call_model(agent, TASK)
    denied, allowed = reply.message.tool_calls
    conversation = [*TASK, reply.message, denied.result("Denied", is_error=True)]
    assert await run_tools(agent, conversation) == [allowed.result("found everything")]
    step = await execute_step(agent, conversation)
    assert (step.tool_calls, step.errors, step.usage, len(agent.model.requests)) == (1, 0, Usage(), 1)
    assert await run_tools(agent, step.conversation) == []


async def test_a_correction_does_not_force_the_tool_again():
    agent = agent_that_says(call("search"), "many", "3", tool_choice="search", output_type=int)
    conversation = TASK
    for _ in range(3):
        conversation = (await execute_step(agent, conversation)).conversation
    assert [request.tool_choice for request in agent.model.requests] == ["search", "auto", "auto"]


async def test_the_request_carries_the_agents_settings_and_forces_a_tool_only_once():
    agent = agent_that_says(
        call("search"), "ok", instructions="Be brief.", tool_choice="search", extra={"seed": 1}
    )
    step = await execute_step(agent, [Message("system", "In French."), *TASK])
    await execute_step(agent, step.conversation)
    first, second = agent.model.requests
    assert first.messages == [Message("system", "Be brief.\n\nIn French."), *TASK]
    assert (first.temperature, first.max_tokens, first.extra) == (0.7, 4096, {"seed": 1})
    assert (first.tool_choice, second.tool_choice) == ("search", "auto")
    assert step.conversation[0].content == "In French."


async def test_a_temperature_of_zero_is_kept():
    agent = agent_that_says("ok", temperature=0, max_tokens=9)
    await call_model(agent, TASK)
    assert (agent.model.requests[0].temperature, agent.model.requests[0].max_tokens) == (0, 9)


async def test_a_listener_may_be_async():
    chunks = []

    async def listen(chunk):
        await trio.lowlevel.checkpoint()
        chunks.append(chunk)

    await execute_step(agent_that_says(Message("assistant", "Hello", thinking="Hm")), TASK, on_chunk=listen)
    assert chunks == [Chunk("thinking", "Hm"), Chunk("content", "Hell"), Chunk("content", "o")]


async def test_a_scripted_model_plays_its_lines_and_then_fails(autojump_clock):
    async def echo(request):
        return request.messages[-1].content

    model = ScriptedModel(["a", echo], latency=2, usage=Usage(1, 1))
    steps = [await execute_step(Agent(model), TASK) for _ in range(3)]
    assert [step.final_result for step in steps] == ["a", "Go", ""]
    assert (model.called_at, steps[0].usage) == ([0, 2, 4], Usage(1, 1))
    assert "no line for request 3" in str(steps[2].error)


async def test_a_function_in_place_of_a_script_answers_every_request():
    agent = Agent(ScriptedModel(lambda request: request.messages[0].content.upper()))
    assert [(await execute_step(agent, text)).final_result for text in "abc"] == ["A", "B", "C"]


def test_the_example_of_a_hand_written_loop():
    example = Path(__file__).parents[3] / "docs/examples/own_loop.py"
    run = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert run.stdout.splitlines() == [
        "retrying: overloaded",
        "looked up order 17",
        "paused",
        "answer: It arrived broken.",
        "deny refund {'order': 17, 'amount': 250}",
        "allow refund {'order': 17, 'amount': 100}",
        "refunded 100 on order 17",
        "answer: I refunded 100 of the 250.",
    ]

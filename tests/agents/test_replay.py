import json

import attrs
import pytest

from creche.agents import Agent, Attachment, ConfigError, Message, execute_step
from creche.agents._base import plain
from creche.agents.testing import ReplayModel, ScriptedModel, call
from creche.supervisor import open_supervisor

IMAGE = Attachment(b"\x89PNG\r\n\x1a\n", "image/png")
TASK = [Message("system", "Be exact."), Message("user", "Total?", attachments=[IMAGE])]


async def price(item: str):
    return ["x" * 500 + " costs 4", IMAGE]


def clerk(model, **options):
    return Agent(model, **{"instructions": "Sell.", "tools": [price], "output_type": int} | options)


@pytest.fixture
async def recorded():
    model = ScriptedModel([call("price", item="nail"), "Four", "4", "8"])
    async with open_supervisor() as supervisor:
        session = await supervisor.create(clerk(model))
        await session.run(TASK)
        return (await session.run("And two?")).conversation


async def finish(agent, conversation):
    while not (step := await execute_step(agent, conversation)).is_finished:
        conversation = step.conversation
    return step


@pytest.mark.parametrize("form", ["messages", "json", "utf-8", "utf-8-sig", "utf-16"])
async def test_a_session_plays_again_in_any_number_of_sessions(recorded, form, tmp_path):
    source = recorded if form == "messages" else {"id": "s", "conversation": plain(recorded)}
    if form.startswith("utf"):
        (tmp_path / "s.json").write_text(json.dumps(source), encoding=form)
        source = tmp_path / "s.json"
    agent = clerk(ReplayModel(source), instructions="New instructions.")
    async with open_supervisor() as supervisor:
        for _ in range(2):
            session = await supervisor.create(agent)
            assert (await session.run(TASK)).output == 4
            result = await session.run("And two?")
            assert (result.output, result.conversation) == (8, recorded)


async def test_it_fails_where_a_tools_result_first_differs(recorded):
    async def price(item: str):
        return ["x" * 500 + " costs 5", IMAGE]

    with pytest.raises(AssertionError, match=r"conversation\[3\] differs.*\n.*costs 4.*\n.*costs 5"):
        await finish(clerk(ReplayModel(recorded), tools=[price]), TASK)


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (TASK[1:], "the system prompt differs"),
        ([TASK[0], attrs.evolve(TASK[1], attachments=())], r"conversation\[1\] differs"),
        (TASK[:1], r"asked for conversation\[1\], where the recording has 'user: Total"),
    ],
)
async def test_it_fails_on_another_input(recorded, task, words):
    with pytest.raises(AssertionError, match=words):
        await finish(clerk(ReplayModel(recorded)), task)


async def test_it_fails_past_the_end_of_the_recording(recorded):
    with pytest.raises(AssertionError, match="where the recording has ended"):
        await finish(clerk(ReplayModel(recorded)), [*recorded, Message("user", "And three?")])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "No such file"),
        ("{", "Expecting"),
        ("[]", "creche export"),
        ('{"conversation": []}', "no reply"),
    ],
)
def test_a_file_that_is_no_export_is_refused(text, words, tmp_path):
    if text is not None:
        (tmp_path / "s.json").write_text(text)
    with pytest.raises(ConfigError, match=words):
        ReplayModel(tmp_path / "s.json")

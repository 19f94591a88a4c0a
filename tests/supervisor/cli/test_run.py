"""`creche run`, agent files, and the help."""

import json
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

MODEL = 'model = "openai-chat:m"\n'
CALCULATING = MODEL + 'tools = ["calculator"]\n'
ASKING = CALCULATING + '[permission]\nask = ["calc*"]\n'


def calculates(request):
    last = request["messages"][-1]
    return f"it is {last['content']}" if last["role"] == "tool" else [("calculator", {"expression": "6*7"})]


def test_a_pipe_gets_only_the_answer_and_nothing_is_kept(creche):
    assert creche("run", "--model", "openai-chat:m", "-", input="hi \x1b[2J").stdout == "echo hi \ufffd[2J\n"
    assert list(creche.folder.iterdir()) == []


def test_a_session_continues_its_conversation(creche, model):
    for text in ("one", "two"):
        creche("run", "-m", "openai-chat:m", text, "--session", "chat")
    assert [message["content"] for message in model.requests[1]["messages"]] == ["one", "echo one", "two"]
    assert "no session 'chta'" in creche("run", "-m", "openai-chat:m", "--session", "chta", status=2).stderr


def test_files_are_attached_once_and_the_command_to_go_on_leaves_them_out(creche, model):
    (creche.folder / "scan").write_bytes(b"%PDF-1.7\n\xff")
    creche.write("agent.toml", ASKING)
    model.reply = lambda request: [("calculator", {"expression": "6*7"})]
    words = [
        "agent.toml",
        "Total?",
        "--attach",
        "scan",
        "--attach=https://localhost/a.png",
        "--reasoning",
        "low",
    ]
    done = creche("run", *words, "--session", "bill", status=3)
    [request] = model.requests
    assert [part["type"] for part in request["messages"][0]["content"]] == ["file", "image_url", "text"]
    assert request["reasoning_effort"] == "low"
    assert done.stderr.endswith("creche run agent.toml --reasoning low --session bill\n")
    shown = creche("show", "bill").stdout
    assert "scan" in shown
    assert "JVBER" not in shown + creche("show", "bill", "--json").stdout
    assert (
        "cannot attach gone.png" in creche("run", "agent.toml", "Hi", "--attach", "gone.png", status=2).stderr
    )


def test_approvals_are_asked_at_the_terminal_and_the_answer_is_streamed(creche, model):
    creche.write("agent.toml", ASKING)
    model.reply = calculates
    answers = [
        ("Allow it?", "e\n"),
        ("as JSON", "7\n"),
        ("Allow it?", "e\n"),
        ("as JSON", '{"expression": "50*9"}\n'),
    ]
    screen = creche.on_terminal("run", "agent.toml", "go", answers=answers)
    assert "must be a JSON object" in screen
    assert (screen.count("it is "), "450" in screen, model.requests[-1]["stream"]) == (1, True, True)


def test_off_a_terminal_an_approval_waits_for_the_commands_that_are_printed(creche, model):
    creche.write("agent.toml", ASKING)
    model.reply = calculates
    said = creche("run", "agent.toml", "go", "--journal", "my runs.db", status=3).stderr
    approve, resume = (shlex.split(line)[1:] for line in said.splitlines() if "  creche " in line)
    creche(*approve)
    assert creche(*resume).stdout == "it is 42\n"


def test_ctrl_c_suspends_a_session(creche, model):
    gate = threading.Event()
    model.reply = lambda request: gate.wait(60) and "late"
    process = creche.start("run", "-m", "openai-chat:m", "hi", "--session", "s")
    creche.wait_for(lambda: model.requests)
    process.send_signal(signal.SIGINT)
    assert "creche run -m openai-chat:m --session s" in creche.finish(process, 130).stderr
    gate.set()
    assert creche("run", "-m", "openai-chat:m", "--session", "s").stdout == "late\n"


def test_paths_are_relative_to_the_file_and_flags_override_it(creche, model):
    creche.write("team/helpers.py", 'def greet(name: str) -> str:\n    """Greet."""\n    return name\n')
    creche.write("team/rules.md", "Be kind.")
    creche.write("team/shape.json", '{"type": "object", "required": ["n"]}')
    creche.write(
        "team/agent.toml",
        '\ufeffmodel = "anthropic:keyless"\ninstructions_file = "rules.md"\noutput_schema = "shape.json"\n'
        'temperature = 1\nmax_tokens = 9\ntools = ["helpers:greet", { project_tools = "." }]\n'
        "[limits]\nrun_timeout = false\n[rate_limits]\nmax_concurrency = 2\n",
    )
    model.reply = lambda request: '{"n": 1}'
    done = creche("run", "team/agent.toml", "hi", "--model", "openai-chat:m", "--temperature", "0", "--json")
    assert json.loads(done.stdout)["output"] == {"n": 1}
    (request,) = model.requests
    assert (request["model"], request["temperature"]) == ("m", 0)
    assert request["messages"][0]["content"].startswith("Be kind.")
    assert [tool["function"]["name"] for tool in request["tools"]][:2] == ["greet", "list_files"]


def test_one_item_stands_for_a_list_and_a_budget_is_written_as_its_flag(creche, model):
    keys = 'tools = "calculator"\rfallbacks = "openai-chat:spare"\rbudget = "10 tokens"\r'
    creche.write("agent.toml", f'{MODEL}{keys}instructions_file = "rules.md"')
    creche.write("rules.md", "Be\r\nkind.")
    model.reply = lambda request: calculates(request) if request["model"] == "spare" else (404, "gone")
    assert "limited (budget)" in creche("run", "agent.toml", "go", status=1).stderr
    assert model.requests[-1]["messages"][0]["content"] == "Be\nkind."


def test_a_conversation_is_found_though_a_batch_has_left_a_journal_beside_it(creche, model):
    creche.write("agent.toml", MODEL)
    creche("run", "agent.toml", "one", "--session", "chat")
    creche("batch", "agent.toml", "-", "-o", "out.jsonl", input="row")
    creche("run", "agent.toml", "two", "--session", "chat")
    assert len(model.requests[-1]["messages"]) == 3


def test_an_ascii_locale_loses_no_letter(creche, model):
    creche.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    model.reply = lambda request: "Köln"
    assert creche("run", "-m", "openai-chat:m", "hi").stdout == "Köln\n"


@pytest.mark.parametrize(
    "command", ['["${PYTHON}", "SERVER"]', '"${PYTHON}"\nargs = ["SERVER"]', "\"${PYTHON} 'SERVER'\""]
)
def test_an_mcp_server_s_tools_join_the_agent(creche, model, command):
    server = Path(__file__).parents[2] / "agents" / "mcp_server.py"
    creche.env["PYTHON"] = sys.executable
    creche.write(
        "agent.toml", f'{MODEL}[[mcp]]\nprefix = "m_"\ncommand = {command}'.replace("SERVER", str(server))
    )
    model.reply = lambda request: (
        request["messages"][-1]["content"] if request["messages"][1:] else [("m_add", {"a": 40, "b": 2})]
    )
    assert "42" in creche("run", "agent.toml", "go").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL + 'instrutions = "x"', "did you mean 'instructions'?"),
        (MODEL + "[limits]\nmax_iteration = 3", "in [limits]; did you mean 'max_iterations'?"),
        (MODEL + "max_iterations = 3", "move it under [limits]"),
        (MODEL + "[limits]\ntools = []", "move it above"),
        (MODEL + "[retry]\nmax_attempts = -1", "[retry] max_attempts must be"),
        (MODEL + "tools = 3", "tools has the wrong type"),
        (MODEL + 'system = "x"', "did you mean 'instructions'?"),
        (MODEL + '[mcp.files]\ncommand = "x"', "as an [[mcp]] table"),
        (MODEL + '[output_schema]\ntype = "objet"', "output_schema: this is not a valid JSON Schema"),
        (MODEL + 'instructions_file = "C:\\Users"', "'single quotes'"),
        ("model = “m”", "type its quotes and spaces again"),
        (MODEL + 'tools = ["tools.py:ad"]', "did you mean 'add'?"),
        (MODEL + 'tools = ["tools.py:add"]', "type hint"),
        ('agent = "desks.py"', "desks.py has no 'agent'; choose from: billing"),
        (MODEL + 'tools = ["broken.py:x"]', "broken.py, line 2: json.loads('{')"),
        (MODEL + 'tools = ["unparsable:x"]', "unparsable.py, line 1: def ("),
        (MODEL + "[budget]\ncost = 5", "--price"),
        (MODEL + "[prices]\ninput = 5", "output is missing"),
        (MODEL + '[[mcp]]\nurl = "${NO_SUCH_VARIABLE}"', "NO_SUCH_VARIABLE; set it"),
        (CALCULATING + '[permission]\nallow = ["*"]\ndeny = ["calculater"]', "did you mean 'calculator'?"),
        ('model = "anthropic:m"', "ANTHROPIC_API_KEY"),
        ("model = ", "agent.toml: this is not TOML"),
        ("", "names no model"),
    ],
)
def test_a_bad_agent_file_is_refused_with_its_remedy(creche, model, text, message):
    creche.write("agent.toml", text)
    creche.write("tools.py", "def add(a, b): ...")
    creche.write("broken.py", "import json\njson.loads('{')")
    creche.write("unparsable.py", "def (")
    creche.write("desks.py", "from creche.agents import Agent\nbilling = Agent('local')")
    assert message in creche("run", "agent.toml", "hi", status=2).stderr
    assert model.requests == []


def test_help_has_examples_and_imports_nothing_heavy(creche):
    creche.env["PYTHONPROFILEIMPORTTIME"] = "1"
    done = creche("batch", "--help")
    assert "Examples:" in done.stdout
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert imported & {"click", "rich", "structlog", "httpx", "trio", "attrs", "msgspec"} == {"click"}


def test_names_that_are_yet_to_load_are_listed():
    program = "import creche.supervisor as s; assert {*s.__all__} <= {*dir(s)}; assert not hasattr(s, 'Run')"
    subprocess.run([sys.executable, "-c", program], check=True)


WAITING = """
from creche.agents import Agent, Wait
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import handoff

def wait(name: str | None = None, seconds: float | None = None, question: str | None = None) -> Wait:
    "Wait."
    return Wait(name, timeout=seconds, prompt=question)

question = call("wait", name="size", question="Which size?")
script = [call("wait", seconds=0.2), question, call("wait", seconds=7200)]
shop = Agent(ScriptedModel(script), name="shop", tools=[wait])
desk = Agent(ScriptedModel([call("handoff_to_shop")]), name="desk", tools=[handoff(shop)])
"""


def test_a_short_timer_is_sat_out_a_question_is_asked_and_a_long_timer_is_left(creche):
    creche.write("app.py", WAITING)
    creche.write("agent.toml", 'agent = "app.py:desk"\n[permission]\nallow = ["handoff_*", "wait"]')
    words = ["run", "agent.toml", "go", "--session", "s"]
    screen = creche.on_terminal(*words, answers=[("Which size? ", "large\n")], status=3)
    assert "It waits for a timer until" in screen
    assert "result     large" in creche("show", "s").stdout

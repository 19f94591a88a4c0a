import os

import pytest

from creche.agents import Agent, ConfigError, ToolError, execute_step
from creche.agents.testing import ScriptedModel, call
from creche.agents.toolbox import calculator, project_tools


@pytest.mark.parametrize(
    ("expression", "answer"),
    [
        ("(17 + 4) * 2", "42"),
        (" 2^3 + 1 =", "9"),
        ("6 \u00d7 7", "42"),
        ("0.1 + 0.2", "0.3"),
        ("84 / 2", "42"),
        ("-7 // 2 % 3", "2"),
        ("2 ** 100", str(2**100)),
        ("2 ** -2", "0.25"),
        ("round(sqrt(2) * pi, 2)", "4.44"),
        ("max(1, factorial(5))", "120"),
    ],
)
def test_calculator_does_arithmetic(expression, answer):
    assert calculator(expression) == answer


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("9 ** 9 ** 9", "too large"),
        ("pow(10, 10 ** 9)", "too large"),
        ("10**999 * 10**999", "too large"),
        ("factorial(10 ** 9)", "too large"),
        ("round(5, -10 ** 9)", "too large"),
        ("1e308 * 10", "too large"),
        ("1 / 0", "divides by zero"),
        ("(-8) ** 0.5", "not a real number"),
        ("sqrt(-1)", "cannot be worked out"),
        ("1,000 + 1", "commas"),
        ("1 << 99", "not arithmetic"),
        ("'a' * 3", "not arithmetic"),
        ("print(1)", "not arithmetic"),
        ("pi.real", "not arithmetic"),
        ("", "not an arithmetic"),
        ("-" * 1900 + "1", "too deeply"),
        ("1+" * 2000 + "1", "characters"),
    ],
    ids=lambda text: text[:20],
)
def test_calculator_refuses_with_a_reason(expression, reason):
    with pytest.raises(ToolError, match=reason):
        calculator(expression)


@pytest.fixture
def root(tmp_path):
    files = {
        "outside.txt": "needle outside",
        "project-2/near.txt": "needle next door",
        "project/README.md": "# Title\nA Needle here\n",
        "project/src/app.py": "def main(x):\n    return needle(x)\n",
        "project/.git/config": "needle",
        "project/.env": "needle",
        "project/.env.example": "KEY=",
        "project/sandbox/pyvenv.cfg": "needle",
        "project/node_modules/a.js": "needle",
        "project/logo.png": "needle\0",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    root = tmp_path / "project"
    for name, target in {"out": "../outside.txt", "up": "..", "loop": "loop", "alias": ".env"}.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    return root


def test_listing_shows_the_projects_own_files(root):
    list_files, _, _ = project_tools(root)
    assert list_files().split() == [".env.example", "README.md", "logo.png", "src/app.py"]
    assert list_files(glob="**/*.py") == list_files("src") == "src/app.py"
    assert list_files("node_modules") == "node_modules/a.js"


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        *[
            (path, "not in the project")
            for path in ("../outside.txt", "../project-2/near.txt", "out", "up/outside.txt", "loop", "a\0")
        ],
        *[(path, "credentials") for path in (".env", "alias", ".git/config")],
        ("pipe", "not a regular file"),
        ("src", "list_files"),
        ("logo.png", "binary"),
    ],
)
def test_reading_is_confined_to_the_projects_text(root, path, reason):
    with pytest.raises(ToolError, match=reason):
        project_tools(root)[1](path)


def test_no_tool_takes_an_absolute_path_outside(root):
    list_files, read_file, search_files = project_tools(root)
    for use in (list_files, read_file, lambda path: search_files("needle", path)):
        with pytest.raises(ToolError, match="not in the project"):
            use(str(root.parent / "outside.txt"))


def test_search_takes_text_or_a_regular_expression(root):
    search = project_tools(root)[2]
    assert search("needle") == "README.md:2: A Needle here\nsrc/app.py:2: return needle(x)"
    assert search("main(") == search("main(x)") == search(r"^DEF \w+") == "src/app.py:1: def main(x):"
    assert search("title|absent", "README.md") == "README.md:1: # Title"


def test_a_backtracking_pattern_ends(root):
    (root / "a.txt").write_text("a" * 1000 + "!")
    for pattern in ("^(a+)+$", r"^(a+)+\1$", "^(?=(a+)+$)", "((a{999}){999}){999}"):
        assert project_tools(root)[2](pattern) == "No matches."


def test_output_is_bounded_and_says_how_to_go_on(root):
    _, read_file, search_files = project_tools(root)
    (root / "long.txt").write_text("x" * 100_000 + "\n" + "row\n" * 50_000)
    for text in (read_file("long.txt"), search_files("row")):
        assert len(text) < 21_000
        assert "There is more" in text
    assert read_file("long.txt", 50_001) == "50001: row"
    os.truncate(root / "long.txt", 10**8)
    with pytest.raises(ToolError, match="the limit is"):
        read_file("long.txt")


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="needs a folder"):
        project_tools(tmp_path / "absent")


async def test_an_agent_uses_the_toolbox(root):
    model = ScriptedModel([[call("read_file", path="README.md"), call("calculator", expression="6*7")]])
    agent = Agent(model, tools=[calculator, *project_tools(root)])
    step = await execute_step(agent, "Look")
    assert [m.content for m in step.conversation[-2:]] == ["1: # Title\n2: A Needle here", "42"]
    assert all(tool.idempotent for tool in agent.tools)


PRIVATE = """
    prod.env env.production .env.local .env-prod .pgpass credentials.json Credentials.JSON credentials
    client_secret_1.json service-account.json db_password.txt api_key.txt token.json .htpasswd .my.cnf
    terraform.tfstate prod.tfvars store.p12 id_rsa_work prod.env.bak .kube/config .docker/config.json
    secrets.yaml secrets/db .streamlit/secrets.toml
"""
ORDINARY = """
    environment.py env.py secrets.py credentials.go test_password.py tokens.py tokenizer.json secretary.txt
    .env.example secrets.example.yaml id_rsa.pub src/credentials/load.py docs/secrets.md environment.yml
"""


def test_project_tools_hide_files_of_credentials_and_show_their_lookalikes(tmp_path):
    for name in [*PRIVATE.split(), *ORDINARY.split()]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("needle")
    (tmp_path / "notes.txt").write_text("needle\n-----BEGIN RSA PRIVATE KEY-----\nbm90IGEga2V5\n")
    _, read_file, search_files = project_tools(tmp_path)
    assert {line.partition(":")[0] for line in search_files("needle").splitlines()} == set(ORDINARY.split())
    for name in [*PRIVATE.split(), "notes.txt"]:
        with pytest.raises(ToolError, match="not shown"):
            read_file(name)

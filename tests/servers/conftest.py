"""llama.cpp and Ollama on loopback, serving the GGUF file that the `local` model converts."""

import subprocess
from importlib.resources import files
from pathlib import Path

import pytest
from programs import answers, free_port, program, running

from creche.agents.providers._local import DEFAULT_MODEL

MODEL = "smollm2-tools"


@pytest.fixture(scope="session")
def gguf_file():
    from creche.agents.providers._local._server import fetch  # Slow, and only these tests need it.

    return fetch(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def llama_cpp(request):
    """The server's root URL."""
    command, port = program("llama-server"), free_port()
    url = f"http://127.0.0.1:{port}"
    options = ["--model", request.getfixturevalue("gguf_file"), "--alias", MODEL, "--ctx-size", 2048]
    options += [
        "--jinja",
        "--chat-template-file",
        files("creche.agents.providers._local") / "chatml_tools.jinja",
    ]
    options += ["--host", "127.0.0.1", "--port", port, "--parallel", 1, "--offline", "--no-webui"]
    with running(
        [command, *options], ready=lambda: answers(f"{url}/health"), env={"OMP_WAIT_POLICY": "PASSIVE"}
    ):
        yield url


@pytest.fixture(scope="session")
def ollama(request, tmp_path_factory):
    """The server's root URL."""
    command, home = program("ollama"), tmp_path_factory.mktemp("ollama")
    url = f"http://127.0.0.1:{free_port()}"
    env = {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": url,
        "OLLAMA_NO_CLOUD": "1",
    }
    template = Path(__file__).with_name("ollama.tmpl").read_text()
    (home / "Modelfile").write_text(
        f'FROM "{request.getfixturevalue("gguf_file")}"\nTEMPLATE """{template}"""\nPARAMETER num_ctx 2048\n'
    )
    with running([command, "serve"], ready=lambda: answers(url), env=env | {"OMP_WAIT_POLICY": "PASSIVE"}):
        made = subprocess.run([command, "create", MODEL], cwd=home, env=env, capture_output=True, text=True)
        assert made.returncode == 0, made.stderr
        yield url

"""The program behind `local`: fetch one model, and serve it with the llama.cpp that xllamacpp embeds.

It is a child process, so that native code cannot hold its parent's GIL, write on its terminal, take its
signals or crash it. It reads a key from standard input, writes one line of JSON to standard output, and
exits when standard input closes, which happens however the parent ends.
"""

import importlib
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub

from ..._base import ConfigError, describe
from . import _gguf
from ._provider import CONTEXT, log_path, model_path

_MAX_THREADS = 8


def fetch(model: str) -> Path:
    """A model's GGUF file. The first process to ask for a repository downloads and converts it."""
    path = model_path(model)
    if not path.exists():
        # The system drops the lock when its holder dies, and the next holder overwrites what was left.
        with filelock.FileLock(path.with_suffix(".lock")):
            if not path.exists():
                folder, partial = _download(model), path.with_suffix(".partial")
                print(f"Converting {model} to {path}", file=sys.stderr)
                _gguf.convert(folder, partial)
                with partial.open("r+b") as file:
                    os.fsync(file.fileno())
                partial.replace(path)
    return path


def _download(repository: str) -> Path:
    print(f"Downloading {repository}, for this first run only", file=sys.stderr)
    hub: Any = huggingface_hub
    hub.logging.set_verbosity_error()
    try:
        folder = Path(hub.hf_hub_download(repository, "config.json")).parent
        for name in ("tokenizer.json", "tokenizer_config.json"):
            hub.hf_hub_download(repository, name, revision=folder.name)
        _gguf.check_family(folder)  # Before gigabytes of weights that would be of no use.
        hub.snapshot_download(repository, revision=folder.name, allow_patterns=["model*.safetensors"])
    except ConfigError:
        raise
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise ConfigError(
            f"cannot download it ({describe(error).splitlines()[0]}); check the name and the network, "
            "or name a file as local:PATH.gguf"
        ) from error
    return folder


def _serve(path: Path, key: str) -> tuple[Any, dict[str, Any]]:
    """The running server, and what the parent needs to know of it."""
    llama: Any = importlib.import_module("xllamacpp")  # It has no type hints.
    params, template = llama.CommonParams(), _gguf.chat_template(path)
    # llama.cpp silently drops tools that the template does not mention, and SmolLM2's does not.
    taught = "tools" not in template and ("<|im_start|>" in template or not template)
    if taught:
        params.chat_template = Path(__file__).with_name("chatml_tools.jinja").read_text()
    params.model.path = str(path)
    params.hostnames, params.port, params.api_keys = ["127.0.0.1"], 0, [key]
    params.offline, params.ui, params.use_jinja = True, False, True
    # One call at a time: each then reuses the prompt that the last one left, which is most of the work.
    params.n_parallel, params.n_ctx = 1, CONTEXT
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = _threads()
    params.cache_ram_mib = 512
    params.verbosity = 1  # Errors only.
    server = llama.Server(params)
    return server, {"url": server.listening_address, "taught": taught, "tools": taught or "tools" in template}


def _threads() -> int:
    if not (given := os.environ.get("CRECHE_LOCAL_THREADS")):
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return min(cores, _MAX_THREADS)
    if not (given.isdecimal() and 1 <= int(given) <= 512):
        raise ConfigError(f"set CRECHE_LOCAL_THREADS to a whole number from 1 to 512, not {given!r}")
    return int(given)


def _exit_with_parent() -> None:
    while os.read(0, 1024):
        pass
    os._exit(0)


def main(model: str) -> None:
    key, report = sys.stdin.readline().strip(), os.fdopen(os.dup(1), "w", buffering=1)
    watcher = threading.Thread(target=_exit_with_parent, daemon=True)
    watcher.start()
    try:
        log_path(model).parent.mkdir(parents=True, exist_ok=True)
        with log_path(model).open("w") as log:
            os.dup2(log.fileno(), 1)
            path = fetch(model)
            os.dup2(log.fileno(), 2)
        _server, facts = _serve(path, key)
    except ConfigError as error:
        facts = {"error": str(error)}
    except ImportError as error:
        facts = {"error": f"llama.cpp cannot start ({error}); on Linux, install the libgomp1 package"}
    except OSError as error:
        facts = {"error": f"{describe(error)}; set CRECHE_CACHE to a writable folder with room for the model"}
    except Exception as error:
        remedy = f"see {log_path(model)}, and replace the file if it is damaged"
        facts = {"error": f"cannot load it ({describe(error)}); {remedy}"}
    print(json.dumps(facts), file=report)
    watcher.join()


if __name__ == "__main__":
    main(sys.argv[1])

"""The local model, on a tiny made-up checkpoint in an offline copy of the hub's cache."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import gguf
import httpx
import numpy as np
import pytest
import trio

from creche.agents import Agent, ConfigError, Message, ProviderError, call_model, provider_for
from creche.agents.providers._local._gguf import convert
from creche.agents.toolbox import calculator
from support import completion, http, serving

SPEC = "local:made-up/tiny"
HELLO = [Message("user", "Hello")]
WIDTH = 32
RUN = f"""
import os, signal, trio
from creche.agents import Agent, Message, call_model
reply = trio.run(call_model, Agent({SPEC!r}, max_tokens=2), [Message("user", "Hello")])
print(reply.usage.output_tokens, flush=True)
"""


def write_checkpoint(folder, template="<|im_start|>{{ messages[-1].content }}"):
    """One layer, two heads, and a token for each byte. Returns the weights."""
    letters = [*range(33, 127), *range(161, 173), *range(174, 256), *range(256, 324)]
    vocab = {text: id for id, text in enumerate(["<|im_start|>", "<|im_end|>", *map(chr, letters), "He"])}
    config = {
        "model_type": "llama",
        "vocab_size": len(vocab),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    tokenizer = {
        "model": {"vocab": vocab, "merges": [["H", "e"]]},
        "added_tokens": [{"id": id, "content": text, "special": True} for text, id in [*vocab.items()][:2]],
        "pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]},
    }
    square = ["self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    layer = dict.fromkeys(square, (WIDTH, WIDTH))
    layer |= dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (WIDTH // 2, WIDTH))
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,))
    shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {
        "model.norm": (WIDTH,),
        "model.embed_tokens": (len(vocab), WIDTH),
        "lm_head": (len(vocab), WIDTH),
    }
    random = np.random.default_rng(0)
    weights = {name: random.integers(-64, 64, shape).astype("<f4") / 64 for name, shape in shapes.items()}
    weights["lm_head"][np.r_[:2, 96 : len(vocab)]] = 0  # It writes ASCII, and never stops.
    index, data = {}, b""
    for name, values in weights.items():
        bfloat16 = (values.view("<u4") >> 16).astype("<u2").tobytes()
        offsets = [len(data), len(data) + len(bfloat16)]
        index[f"{name}.weight"] = {"dtype": "BF16", "shape": values.shape, "data_offsets": offsets}
        data += bfloat16
    header = json.dumps(index).encode()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return weights


@pytest.fixture(autouse=True)
def checkpoint(tmp_path, monkeypatch):
    """The folder of made-up/tiny. Nothing is downloaded, and no server outlives the test."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("CRECHE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CRECHE_LOCAL_THREADS", "1")
    repository, commit = tmp_path / "hub" / "models--made-up--tiny", "0" * 40
    write_checkpoint(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return repository / "snapshots" / commit


@pytest.fixture(autouse=True)
def children(monkeypatch):
    """The processes that the test has started."""
    started = []

    class Recorded(subprocess.Popen):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            started.append(self)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    yield started
    for child in started:
        child.kill()
        child.wait()


def python(code):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], text=True, **pipes)


async def ask(model, **options):
    return await call_model(Agent(model, max_tokens=2, **options), HELLO)


def test_conversion_keeps_the_weights_and_interleaves_each_heads_rows(tmp_path):
    weights = write_checkpoint(tmp_path / "model")
    convert(tmp_path / "model", tmp_path / "model.gguf")
    reader = gguf.GGUFReader(tmp_path / "model.gguf")
    found = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}
    rows = [head + half + row for head in (0, 16) for row in range(8) for half in (0, 8)]
    for name, expected in {
        "blk.0.attn_q": weights["model.layers.0.self_attn.q_proj"][rows],
        "blk.0.attn_k": weights["model.layers.0.self_attn.k_proj"][rows[:16]],
        "blk.0.attn_v": weights["model.layers.0.self_attn.v_proj"],
        "output_norm": weights["model.norm"],
    }.items():
        np.testing.assert_allclose(found[f"{name}.weight"], expected, atol=0.01)
    assert len(found) == len(weights)
    assert reader.fields["tokenizer.ggml.merges"].contents() == ["H e"]


def test_providers_and_runs_share_one_server_which_is_replaced_if_it_dies(children):
    first, second = provider_for(SPEC), provider_for(SPEC)
    assert (first.info.name, first.info.gate_key, children) == (SPEC, second.info.gate_key, [])

    async def give_up_waiting():
        with trio.move_on_after(0) as scope:
            await first.prepare()
        return scope.cancelled_caught

    async def ask_both():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, first)
            nursery.start_soon(ask, second)

    assert trio.run(give_up_waiting)
    trio.run(ask_both)
    [server] = children
    server.kill()
    server.wait()
    assert trio.run(ask, second).usage.output_tokens == 2
    assert len(children) == 2


async def test_the_server_wants_its_key_and_is_not_reached_through_a_proxy(monkeypatch):
    async with serving(http(completion("from the proxy"))) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        provider = provider_for(SPEC)
        assert (await ask(provider)).stop_reason == "length"
        assert not proxy.requests
    url = (await provider._server.wait_running()).url
    assert url.startswith("http://127.0.0.1:")
    assert httpx.post(url, json={"messages": []}, trust_env=False).status_code == 401


def test_two_processes_convert_once_over_an_interrupted_attempt_and_later_runs_are_silent(tmp_path):
    cache = tmp_path / "cache"
    cache.mkdir()
    (cache / "made-up--tiny.q8_0.partial").write_bytes(b"GGUF, cut short")
    outputs, notes = zip(*(child.communicate() for child in [python(RUN), python(RUN)]), strict=True)
    assert outputs == ("2\n", "2\n"), notes
    assert "".join(notes).count("Converting") == 1
    assert not list(cache.glob("*.partial"))

    (tmp_path / "hub").rename(tmp_path / "gone")
    later = python(RUN)
    assert (*later.communicate(), later.returncode) == ("2\n", "", 0)


@pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="this build of Python has no pidfd_open")
async def test_the_server_ends_when_its_parent_is_killed():
    parent = python(
        RUN + "from creche.agents.providers._local._provider import _servers\n"
        "print(trio.run(*[each.wait_running for each in _servers.values()]).process.pid, flush=True)\n"
        "signal.pause()"
    )
    assert parent.stdout.readline() == "2\n"
    server = os.pidfd_open(int(parent.stdout.readline()))
    parent.send_signal(signal.SIGKILL)
    with trio.fail_after(60):
        await trio.lowlevel.wait_readable(server)
    os.close(server)
    parent.communicate()


async def test_a_failed_conversion_caches_nothing_and_the_next_call_tries_again(checkpoint, tmp_path):
    weights = checkpoint / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ConfigError, match="damaged"):
        await ask(SPEC)
    assert not list((tmp_path / "cache").glob("*.gguf"))
    write_checkpoint(checkpoint)
    assert (await ask(SPEC)).usage.output_tokens == 2


async def test_examples_go_only_with_tools_and_only_to_a_model_without_a_tool_template(checkpoint, tmp_path):
    assert (await ask(SPEC)).usage.input_tokens < 100
    assert (await ask(SPEC, tools=[calculator])).usage.input_tokens > 1000
    write_checkpoint(
        checkpoint, "{% if tools %}T{% endif %}{% for each in messages %}{{ each.content }}{% endfor %}"
    )
    convert(checkpoint, tmp_path / "own.gguf")
    assert (await ask(f"local:{tmp_path}/own.gguf", tools=[calculator])).usage.input_tokens < 100


async def test_tools_are_not_dropped_silently_by_a_template_that_has_none(checkpoint, tmp_path):
    write_checkpoint(checkpoint, "[INST]{{ messages[-1].content }}")
    convert(checkpoint, tmp_path / "own.gguf")
    with pytest.raises(ProviderError, match="has no tools; use TextReAct"):
        await ask(f"local:{tmp_path}/own.gguf", tools=[calculator])


async def test_a_model_that_cannot_be_had_says_what_to_change(checkpoint, tmp_path):
    with pytest.raises(ConfigError, match=r"made-up/absent: cannot download it .* check the name"):
        await ask("local:made-up/absent")
    (checkpoint / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ConfigError, match="only SmolLM2 checkpoints"):
        await ask(SPEC)
    (tmp_path / "cut.gguf").write_bytes(b"GGUF, cut short")
    with pytest.raises(ConfigError, match=r"cut\.log.*damaged"):
        await ask(f"local:{tmp_path}/cut.gguf")


@pytest.mark.parametrize("name", ["absent.gguf", "models/absent.gguf", "notes.txt", "hub", "../a/b", "a\0b"])
def test_a_bad_path_is_refused_at_once(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("not a model")
    with pytest.raises(ConfigError, match=r"write local:PATH\.gguf"):
        provider_for(f"local:{name}")


async def test_a_missing_system_library_is_named(tmp_path, monkeypatch):
    (tmp_path / "xllamacpp.py").write_text("raise ImportError('libgomp.so.1: cannot open shared object')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=r"libgomp\.so\.1.*install the libgomp1 package"):
        await ask(SPEC)


def test_a_missing_extra_is_refused_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(ConfigError, match=r"needs xllamacpp: run pip install '\.\[local\]'"):
        provider_for("local")

"""GGUF, llama.cpp's model format: make a file from a SmolLM2 checkpoint, and read a file's chat template."""

import json
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from ..._base import ConfigError, Object

_Tensor = NDArray[np.float32]

_TEMPLATE_KEY = b"tokenizer.chat_template"
_HEADER_BYTES = 64 << 20
_Q8 = gguf.GGMLQuantizationType.Q8_0
_Q8_BLOCK = 32


def chat_template(path: Path) -> str:
    """The template in a GGUF file, or "". `gguf.GGUFReader` takes seconds, as it parses the vocabulary."""
    marker = struct.pack("<Q", len(_TEMPLATE_KEY)) + _TEMPLATE_KEY + struct.pack("<I", 8)  # 8: a string.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if (found := data.find(marker, 0, _HEADER_BYTES)) < 0:
            return ""
        start = found + len(marker) + 8
        return data[start : start + int.from_bytes(data[start - 8 : start], "little")].decode(
            errors="replace"
        )


def check_family(folder: Path) -> None:
    """Refuse a checkpoint that `convert` would turn into nonsense. It needs only the JSON files."""
    config, tokenizer = _read(folder / "config.json"), _read(folder / "tokenizer.json")
    splitter: Object = tokenizer.get("pre_tokenizer") or {}
    steps = [step["type"] for step in splitter.get("pretokenizers", ())]
    if config.get("model_type") != "llama" or config.get("rope_scaling") or steps != ["Digits", "ByteLevel"]:
        raise ConfigError(
            "only SmolLM2 checkpoints can be converted; download a GGUF file of this model "
            "and name it as local:PATH.gguf"
        )


def convert(folder: Path, target: Path) -> None:
    """Write the checkpoint in `folder` to `target`, with 8-bit weights."""
    config = _read(folder / "config.json")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _tensors(folder):
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows of a head, where the checkpoint pairs its two halves.
            halves = tensor.reshape(count, 2, -1, config["hidden_size"])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        if (renamed := names.get_name(name, try_suffixes=(".weight",))) is None:
            raise ConfigError(f"the checkpoint has an unknown tensor, {name!r}; use a GGUF file of it")
        if tensor.ndim == 2 and len(tensor[0]) % _Q8_BLOCK == 0:
            writer.add_tensor(renamed, gguf.quantize(tensor, _Q8), raw_dtype=_Q8)
        else:
            writer.add_tensor(renamed, tensor)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_shape(writer: gguf.GGUFWriter, config: Object) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: Object) -> None:
    tokenizer = _read(folder / "tokenizer.json")
    tokens = {id: (text, gguf.TokenType.NORMAL) for text, id in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = (added["content"], kind)
    listed = [tokens.get(id, (f"[PAD{id}]", gguf.TokenType.UNUSED)) for id in range(config["vocab_size"])]
    merges: list[str | list[str]] = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text for text, _ in listed])
    writer.add_token_types([kind for _, kind in listed])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    if template := _read(folder / "tokenizer_config.json").get("chat_template"):
        writer.add_chat_template(template)


def _tensors(folder: Path) -> Iterator[tuple[str, _Tensor]]:
    """Every weight in the safetensors files. The safetensors package cannot give numpy bfloat16."""
    if not (paths := sorted(folder.glob("model*.safetensors"))):
        raise ConfigError(
            "the repository has no model.safetensors; use a GGUF file of it, as local:PATH.gguf"
        )
    for path in paths:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            index: Object = json.loads(file.read(size))
            index.pop("__metadata__", None)
            for name, entry in index.items():
                start, end = entry["data_offsets"]
                file.seek(8 + size + start)
                yield name, _floats(file.read(end - start), entry["dtype"]).reshape(entry["shape"])


def _floats(data: bytes, dtype: str) -> _Tensor:
    if dtype == "BF16":  # The upper half of a float32.
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, {"F16": "<f2", "F32": "<f4"}[dtype]).astype(np.float32)


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())

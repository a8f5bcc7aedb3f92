"""Writes a checkpoint as GGUF, by the conventions of llama.cpp's converter."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from gguf import GGMLQuantizationType as Type

from harness import gguf_qwen4

Array = Any
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
}
SETTINGS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
}
REALS = ("epsilon", "freq_base", "scale", "factor")
# Where a block's halves are, in the types that only llama.cpp itself can quantise to.
HALVES = {
    Type.Q2_K: [80, 82],
    Type.Q3_K: [108],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
    Type.IQ4_NL: [0],
    Type.IQ4_XS: [0],
}


def read_tensors(folder: Path) -> dict[str, Array]:
    """BF16 comes as float32. The library gives tensors in a new order each time, and tests deal
    types out by their order."""
    tensors = {}
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in sorted(safetensors.deserialize(shard.read_bytes())):
            kind = {"BF16": "u2", "F32": "f4", "I64": "i8"}[tensor["dtype"]]
            values = np.frombuffer(tensor["data"], kind).reshape(tensor["shape"])
            tensors[name] = (values.astype("u4") << 16).view("f4") if kind == "u2" else values
    return tensors


def quantise(values: Array, kind: Type) -> Array:
    """Where the package cannot, the blocks are random, with about the same spread."""
    if kind not in HALVES:
        return gguf.quantize(values, kind)
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(int(values.flat[0].view("u4")))
    blocks = random.integers(256, size=(values.size // columns, size), dtype="u1")
    halves = blocks.view("f2")
    places = [at // 2 for at in HALVES[kind]]
    halves[:, places] = random.normal(size=(len(blocks), len(places)))
    halves[:, places] *= values.std() / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(*values.shape[:-1], -1)


def stack_experts(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Under names that the package's table knows."""
    stacked: dict[str, Any] = {}
    for name, values in tensors.items():
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(.*)", name):
            stacked.setdefault(f"{found[1]}.{found[3]}", {})[int(found[2])] = values
        elif "input_linear" in name:
            for part, half in zip(["gate", "up"], np.split(values, 2, axis=1), strict=True):
                stacked[
                    name.replace("block_sparse_moe.input_linear", f"mlp.experts.{part}_proj")
                ] = half
        else:
            stacked[name] = values
    return {
        name: np.stack([item[i] for i in range(len(item))]) if isinstance(item, dict) else item
        for name, item in stacked.items()
    }


def decoder_tensors(config: Mapping[str, Any], tensors: Mapping[str, Array]) -> dict[str, Array]:
    names = gguf.get_tensor_name_map(
        ARCHITECTURES[config["model_type"]], config["num_hidden_layers"]
    )
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    converted: dict[Any, Array] = {}
    scaling = config.get("rope_scaling") or {}
    if scaling.get("rope_type") == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        frequencies = config["rope_theta"] ** -(np.arange(0, head, 2) / head)
        turns = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        converted["rope_freqs.weight"] = (1 / (kept + (1 - kept) / scaling["factor"])).astype("f4")
    for name, values in stack_experts(tensors).items():
        # For these, llama.cpp rotates neighbouring rows where transformers pairs a head's halves.
        if config["model_type"] in ("llama", "granitemoe") and re.search(r"[qk]_proj", name):
            values = (
                values.reshape(-1, 2, head // 2, values.shape[1])
                .swapaxes(1, 2)
                .reshape(values.shape)
            )
        converted[names.get_name(name, try_suffixes=[".weight"])] = values
    return converted


def decoder_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = {theirs: config[ours] for ours, theirs in SETTINGS.items() if ours in config}
    if "head_dim" in config:
        settings["attention.value_length"] = config["head_dim"]
    scaling = config.get("rope_scaling") or {}
    if scaling.get("rope_type") == "yarn":
        settings["rope.scaling.type"] = "yarn"
        settings["rope.scaling.factor"] = scaling["factor"]
        settings["rope.scaling.original_context_length"] = scaling[
            "original_max_position_embeddings"
        ]
    return settings


def tokenizer_metadata(folder: Path, pre: str, size: int = 0) -> dict[str, Any]:
    """`size` is the number of the embedding's rows, to which the tokens are padded."""
    source = json.loads((folder / "tokenizer.json").read_text())
    about = json.loads((folder / "tokenizer_config.json").read_text())
    kinds = gguf.TokenType
    known = {number: (text, kinds.NORMAL) for text, number in source["model"]["vocab"].items()}
    for token in source["added_tokens"]:
        known[token["id"]] = (
            token["content"],
            kinds.CONTROL if token["special"] else kinds.USER_DEFINED,
        )
    rows = [known.get(i, (f"[PAD{i}]", kinds.UNUSED)) for i in range(max(size, max(known) + 1))]
    tokens = [text for text, _ in rows]
    merges = [
        pair if isinstance(pair, str) else " ".join(pair) for pair in source["model"]["merges"]
    ]
    fields: dict[str, Any] = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges}
    fields["token_type"] = [int(kind) for _, kind in rows]
    for role in "bos", "eos":
        if about.get(f"{role}_token"):
            fields[f"{role}_token_id"] = tokens.index(about[f"{role}_token"])
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return metadata | {"tokenizer.chat_template": about.get("chat_template")}


def new_writer(
    target: Path, architecture: str, metadata: Mapping[str, Any], each: int = 0
) -> gguf.GGUFWriter:
    """A part has `each` tensors. A tuple in the metadata is a list of 64-bit integers."""
    writer = gguf.GGUFWriter(target, architecture, split_max_tensors=each)
    kinds = gguf.GGUFValueType
    for key, value in metadata.items():
        if isinstance(value, tuple):
            writer.add_key_value(key, value, kinds.ARRAY, kinds.UINT64)
        elif key.endswith(REALS):
            writer.add_float32(key, value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif value not in (None, []):
            writer.add_key_value(key, value, kinds.get_type(value))
    return writer


def write_file(
    target: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, tuple[Array, Type]],
    parts: int = 1,
) -> list[Path]:
    """The tensors are quantised already."""
    target.parent.mkdir(parents=True, exist_ok=True)
    each = -(-len(tensors) // parts) if parts > 1 else 0
    writer = new_writer(target, architecture, metadata, each)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(target)


def convert(
    folder: Path,
    target: Path,
    choose: Callable[[str, Array], Type] = lambda name, values: Type.BF16,
    pre: str | None = None,
    parts: int = 1,
    exact_twin: Path | None = None,
) -> list[Path]:
    """`choose` gives a matrix its type. With `pre`, the tokenizer goes in under that name.
    `exact_twin` gets the same values, dequantised by the package."""
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    given, settings = read_tensors(folder), decoder_settings(config)
    if config["model_type"] == "qwen4_exp_text":
        architecture = "qwen4exp"
        settings |= gguf_qwen4.settings(config, given)
        given = gguf_qwen4.tensors(config, stack_experts(given))
    else:
        architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config["model_type"]]]
        given = decoder_tensors(config, given)
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata[f"{architecture}.vocab_size"] = config["vocab_size"]
    metadata |= (
        tokenizer_metadata(folder, pre, config["vocab_size"])
        if pre
        else {"tokenizer.ggml.model": "none"}
    )
    tensors = {}
    for name, values in given.items():
        is_small = values.ndim == 1 or "gate_inp" in name or "conv1d" in name
        kind = Type.F32 if is_small else choose(name, values)
        tensors[name] = quantise(values, kind), kind
    if exact_twin:
        wide = {name: (gguf.dequantize(*item), Type.F32) for name, item in tensors.items()}
        write_file(exact_twin, architecture, metadata, wide)
    return write_file(target, architecture, metadata, tensors, parts)

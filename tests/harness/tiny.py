"""A checkpoint that starts in no time, for tests of everything but the arithmetic."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from harness.cluster import Cluster

WIDTH, HIDDEN, VOCABULARY = 64, 128, 256
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def write_tiny_llama(folder: Path) -> Path:
    """One layer of random weights with four heads, in two shards, and no tokenizer."""
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_attention_heads": 4,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 1024,
        "rope_theta": 10000.0,
        "tie_word_embeddings": True,
        "eos_token_id": 0,
    }
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        **{f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qkvo"},
        "mlp.gate_proj": (HIDDEN, WIDTH),
        "mlp.up_proj": (HIDDEN, WIDTH),
        "mlp.down_proj": (WIDTH, HIDDEN),
    }
    shapes: list[dict[str, tuple[int, ...]]] = [
        {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)},
        {f"model.layers.0.{name}.weight": shape for name, shape in layer.items()},
    ]

    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    weight_map: dict[str, str] = {}
    for shard, tensors in zip(SHARDS, shapes, strict=True):
        values = {
            name: random.normal(0, 0.2, shape).astype("f4") for name, shape in tensors.items()
        }
        save_file(values, folder / shard)
        weight_map |= dict.fromkeys(tensors, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tokens_of(cluster: Cluster, prompt: list[int] | None = None, count: int = 8) -> list[int]:
    """The greedy answer to a prompt of token ids."""
    request = {"max_tokens": count, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    reply = cluster.post("/v1/completions", prompt=prompt or [1, 2, 3], **request)
    return reply["choices"][0]["token_ids"]

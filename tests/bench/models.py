"""The shapes that are measured. Most have no weights: workers fill in random ones."""

import json
from pathlib import Path
from typing import Any

from harness import ROOT, shoal

CONFIGS = ROOT / "tests/models/configs"

V4_RATIOS = [0, 0] + [4, 128] * 20 + [4]
QWEN3_30B = {"vocab_size": 151936, "num_hidden_layers": 48}

# For rehearsing on the CPU.
V4_SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "num_attention_heads": 8,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "index_n_heads": 8,
    "index_topk": 16,
    "n_routed_experts": 8,
    "moe_intermediate_size": 512,
}
QWEN3_SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_experts": 8,
    "moe_intermediate_size": 64,
}
QWEN4_SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "num_hidden_layers": 12,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "num_attention_heads": 2,
    "num_experts": 32,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "ple_embed_dim": 128,
    "ngram_vocab_size_base": 101,
}


SMALL: dict[str, dict[str, Any]] = {
    "deepseek_v4": V4_SMALL,
    "qwen3_moe": QWEN3_SMALL,
    "qwen4_wide": QWEN4_SMALL,
}


def v4_flash(layers: int = len(V4_RATIOS), experts: int = 256) -> dict[str, Any]:
    return {
        "vocab_size": 129280,
        "num_hidden_layers": layers,
        "compress_ratios": V4_RATIOS[:layers],
        "num_hash_layers": min(3, layers),
        "n_routed_experts": experts,
    }


def v4_state_bytes(layers: int, tokens: int, sequences: int, snapshots: int) -> float:
    """What the model's shapes predict, with no padding: packed entries, and float32 inputs of the
    compressors' unfinished blocks."""
    entry, key = 584, 68
    fine, coarse = (V4_RATIOS[:layers].count(ratio) for ratio in (4, 128))
    windows, fine_block = layers * 128 * entry, fine * 4 * 2 * (1024 + 256) * 4
    token = fine * (entry + key) / 4 + coarse * entry / 128
    sequence = windows + 2 * fine_block + coarse * 128 * 2 * 512 * 4
    return tokens * token + sequences * sequence + snapshots * (windows + fine_block)


def write_model(folder: Path, family: str, changes: dict[str, Any], weights: bool = False) -> Path:
    """The tests' config of this family, which has the real widths, with these changes."""
    config = json.loads((CONFIGS / f"{family}.json").read_text()) | changes
    source = folder.with_suffix(".json")
    source.write_text(json.dumps(config))
    shoal("synth", source, folder, *([] if weights else ["--no-weights"]))
    return folder

"""Qwen3.8-Flash-Next at full size, but for an n-gram table of a two-hundredth of the rows."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from bench import kernels, served
from bench.campaign import Campaign
from bench.routers import ROUTERS
from bench.served import K, against_floor, lengths, profiled
from harness.measuring import bench

FULL_SIZE = {
    "vocab_size": 248320,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "ngram_vocab_size_base": 100_000,
}
LIMITS = ["--max-sequences", 1, "--snapshots", 2, "--cache-tokens", "16K"]
ROUND_ROWS, ANSWER = 4, 256
CASES = ["delta_net/", "block_attention/", "gate_streams/", "ngrams/"]


def model_of(campaign: Campaign, name: str, quantisation: dict[str, Any]) -> Path:
    return campaign.model(name, "qwen4_wide", FULL_SIZE | {"quantization_config": quantisation})


def resident(campaign: Campaign) -> None:
    """Qwen3.8-Flash-Next in NVFP4 with every expert resident: a decode step, and prefill."""
    model = model_of(campaign, "flash-next", {"quant_method": "modelopt"})
    cluster = campaign.cluster(model, *LIMITS, "--max-rows", 8 * K)
    if "experts: " in cluster.log():
        raise RuntimeError("some experts do not fit on the device")
    rank, timed = served.one_sequence(campaign, cluster, "flash-next", 4 * K, 4)
    measured = against_floor(served.token_ms(timed), rank)
    measured += f"; {rank['decode']['kernels']:.0f} kernels"
    campaign.note("Qwen3.8-Flash-Next, NVFP4, one sequence, 4K", measured, "≤ 1.4 × floor")
    served.time_prefill(campaign, cluster, "flash-next-prefill")


def write_routing(campaign: Campaign, model: Path) -> int:
    """Gives the bytes of a quarter of the trunk's experts, in Q2_0."""
    config, draw = json.loads((model / "config.json").read_text()), np.random.default_rng(0)
    g = draw.standard_normal((config["num_hidden_layers"], config["num_experts"]), "f4")
    tokens = campaign.tokens(4 * K) + 2 * ANSWER
    picks = ROUTERS["mild"].picks(g, tokens, config["num_experts_per_tok"], draw)
    save_file({f"layers.{i}.expert_ids": layer for i, layer in enumerate(picks)}, model / "picks")
    return g.size // 4 * 3 * config["hidden_size"] * config["moe_intermediate_size"] * 18 // 64


def hybrid(campaign: Campaign) -> None:
    """The same in Q2_0 with a quarter of the experts resident, in rounds of 4 rows."""
    model = model_of(campaign, "flash-next-hybrid", {"quant_method": "gguf", "type": "Q2_0"})
    flags = ["--expert-cache", write_routing(campaign, model), "--impose-picks", model / "picks"]
    flags += ["--draft", "model", "--draft-length", ROUND_ROWS - 1]
    cluster = campaign.cluster(model, *LIMITS, *flags)
    steps = 4 if campaign.small else 32
    prompt, answer = campaign.tokens(4 * K) + 1, 4 * steps if campaign.small else ANSWER
    bench(cluster, "--seed", 4, *lengths(prompt, 1))
    ms = bench(cluster, "--seed", 4, *lengths(prompt, answer))["gap_ms"]["p50"]
    load = ["--seed", 4, *lengths(prompt, 2 * steps)]
    rank, _ = profiled(campaign, cluster, "hybrid", ["--decoding", 1, "--steps", steps], load)
    step = rank["decode"]
    # A random drafter is mostly wrong, so a round has fewer misses than a real one.
    cache = step["tiers"]
    measured = (
        f"{against_floor(ms, rank)}; {step['accepted']:.2f} of {step['drafts']:.2f} drafts right; "
        f"hit rate {cache['hit_rate']:.3f}, {cache['fetched'] + cache['computed']:.0f} misses"
    )
    campaign.note("a round of 4 rows at 4K, Q2_0, mild routers", measured, "≤ 1.4 × floor")
    # The floor counts a missed expert as if it were on the device.
    unstalled = step["ms"] - cache["fetching_ms"] - cache["waiting_ms"]
    campaign.note("that round, stalls on misses apart, with CUPTI", against_floor(unstalled, rank))
    campaign.note("kernels in that round", f"{step['kernels']:.0f}", "≤ 800")
    idle = f"{step['idle_ms'] / step['ms']:.2%} of {step['ms']:.3f} ms, with CUPTI attached"
    campaign.note("GPU idle in that round, stalls on misses apart", idle, "≤ 3%")


def operations(campaign: Campaign) -> None:
    """Its delta net, block attention, mixers and n-grams, each alone."""
    campaign.stop_cluster()
    for name, timed in kernels.time_cases(campaign, CASES).items():
        campaign.note(name, f"{timed.us:.1f} µs, floor {timed.floor_us:.1f}")

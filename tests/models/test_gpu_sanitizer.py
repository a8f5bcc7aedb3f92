"""compute-sanitizer: memcheck on a worker that serves, and racecheck on single operations."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu_rig import cluster_of

from harness import program, run
from reference.cases import Synthetic

pytestmark = pytest.mark.gpu

SANITIZER = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"

# Parts of the names of tests/kernels' cases. They are small, as racecheck is far too slow for a
# model's real widths. Each line is one process.
RACE_CASES = [
    "linear/formats_a8/4 experts/mxfp4_a8/3",
    "linear/formats_norm/7 experts/two_sets/6",
    "linear/formats_a8/9",
    "experts/two_sets/1",
    "linear/split_4/13",
    "experts/guests/13",
    "experts/packed_mixed/4 experts/packed_nvfp4/33 linear/packed_short/20",
    "experts/packed_layer_q5_k/5",
    "experts/one_expert/70",
    "mix_streams/chain/bf16/3x4096 route/v4/8 sample/top_p/1x store_entries/packed/r4/h0/k0/decode",
    "select_entries/packed/r4/h8/k16/ragged paged_attention/bf16/9:3x64/d",
    "sparse_attention/packed/r4/h64/k512/single sparse_attention/packed/r0/h3/k0/ragged",
    "sparse_attention/packed/r4/h48/k300/dozens",
    "sparse_attention/packed/r128/h32/k0/one-run",
    "paged_attention/bf16/2:2x128/ragged",
    "delta_net/bf16/6:2x128x128/r gate_streams/bf16/512x320/added/2",
    "block_attention/bf16/3:1x256/r gate_streams/bf16/512x320/added/12",
    "block_attention/bf16/3:1x256/long_prompts",
]


@pytest.mark.parametrize(
    ("config", "tokens", "flags"),
    [
        ("deepseek_v4", 2300, []),
        ("qwen3_moe", 700, []),
        ("qwen4_wide", 2300, ["--draft", "model"]),
        ("deepseek_v4", 620, ["--expert-cache", "500M", "--cpu-lane", "on"]),
    ],
    ids=["deepseek_v4", "qwen3_moe", "qwen4", "tiers"],
)
def test_memcheck_finds_nothing_at_real_widths(tmp_path, config, tokens, flags):
    folder = Synthetic(config, 0, tokens).write(tmp_path / "model", "--no-weights")
    log = tmp_path / "memcheck.log"
    wrapper = ["--", SANITIZER, "--tool", "memcheck", "--log-file", log]
    small = ["--max-rows", 600, "--max-sequences", 20, "--cache-tokens", "16K"]
    prompt = random.Random(0).choices(range(1000), k=tokens)
    try:
        with cluster_of(folder, 1, "--random-weights", *small, *flags, *wrapper) as recorder:
            answers = [recorder.complete(prompt, 2)]
            answers += recorder.complete_together([(prompt[:-i], 3 + i // 2) for i in range(1, 21)])
    finally:
        print(log.read_text()[:3000])
    assert "ERROR SUMMARY: 0 errors" in log.read_text()
    assert all(np.isfinite(answer.logits).all() for answer in answers)


def test_racecheck_finds_nothing():
    def check(parts):
        tool = [SANITIZER, "--tool", "racecheck", "--print-limit", 4]
        cases = [program("kernel_cases"), "--racecheck", *parts.split()]
        found = run(*tool, *cases, check=False).stdout
        print(found[:3000])
        return found

    with ThreadPoolExecutor(len(RACE_CASES)) as pool:
        reports = list(pool.map(check, RACE_CASES))
    for parts, found in zip(RACE_CASES, reports, strict=True):
        assert "RACECHECK SUMMARY: 0 hazards" in found, parts
        assert " 0 failed" in found, parts
        assert all(f"ok   {part}" in found for part in parts.split()), parts


def test_racecheck_finds_nothing_in_the_cache_of_experts():
    tool = [SANITIZER, "--tool", "racecheck", "--launch-count", 400]
    assert "RACECHECK SUMMARY: 0 hazards" in run(*tool, program("experts_test_expert_cache")).stdout

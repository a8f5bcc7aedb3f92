"""A worker under compute-sanitizer, at real widths, with weights filled on the device."""

import random
import shutil

import numpy as np
import pytest
from gpu_rig import cluster_of

from reference.cases import Synthetic

pytestmark = pytest.mark.gpu


# racecheck is much the slower, so its model has one layer of a kind, and an indexer that drops
# entries from a short prompt.
FEW_LAYERS = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "index_topk": 16}
CASES = {
    "memcheck-v4": Synthetic("deepseek_v4", 0, 2300),
    "memcheck-qwen": Synthetic("qwen3_moe", 0, 700),
    "racecheck-v4": Synthetic("deepseek_v4", 0, 140, FEW_LAYERS | {"n_routed_experts": 6}),
    "racecheck-qwen": Synthetic("qwen3_moe", 0, 140, {"num_hidden_layers": 1, "num_experts": 8}),
}
CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}


@pytest.mark.parametrize("name", CASES)
def test_the_sanitizer_finds_nothing(tmp_path, name):
    case, tool = CASES[name], name.split("-")[0]
    folder = case.write(tmp_path / "model", "--no-weights")
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    log = tmp_path / "sanitizer.log"
    wrapper = ["--", sanitizer, "--tool", tool, "--log-file", log]
    crowd = 20 if tool == "memcheck" else 3
    small = ["--max-rows", min(case.tokens, 600), "--max-sequences", crowd, "--cache-tokens", "16K"]
    prompt = random.Random(0).choices(range(1000), k=case.tokens)
    try:
        with cluster_of(folder, 1, "--random-weights", *small, *wrapper) as recorder:
            answers = [recorder.complete(prompt, 2)]
            answers += recorder.complete_together(
                [(prompt[: -1 - i], 3 + i // 2) for i in range(crowd)]
            )
    finally:
        print(log.read_text()[:3000])
    assert CLEAN[tool] in log.read_text()
    assert all(np.isfinite(answer.logits).all() for answer in answers)

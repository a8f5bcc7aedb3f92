"""A worker under compute-sanitizer, at real widths, with weights filled on the device."""

import random
import shutil

import numpy as np
import pytest
from gpu_rig import cluster_of

from reference.cases import Synthetic

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("config", "long_prompt"), [("deepseek_v4", 2300), ("qwen3_moe", 700)])
def test_memcheck_finds_nothing(tmp_path, config, long_prompt):
    folder = Synthetic(config, 0, 0).write(tmp_path / "model", "--no-weights")
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    log = tmp_path / "memcheck.log"
    wrapper = ["--", sanitizer, "--tool", "memcheck", "--log-file", log]
    small = ["--max-rows", 600, "--max-sequences", 20, "--cache-tokens", "16K"]
    prompt = random.Random(0).choices(range(1000), k=long_prompt)
    with cluster_of(folder, 1, "--random-weights", *small, *wrapper) as recorder:
        answers = [recorder.complete(prompt, 6)]
        answers += recorder.complete_together([(prompt[:-i], 3 + i // 2) for i in range(1, 21)])
    print(log.read_text()[-3000:])
    assert "ERROR SUMMARY: 0 errors" in log.read_text()
    assert all(np.isfinite(answer.logits).all() for answer in answers)

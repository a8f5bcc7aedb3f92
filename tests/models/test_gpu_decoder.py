"""The ordinary decoder on the GPU, against transformers in float32: Qwen3-MoE at its real widths
with random weights, and trained weights on real prompts."""

import os
from pathlib import Path

import numpy as np
import pytest
from gpu_rig import (
    MARKS,
    ON_GPU,
    Subject,
    assert_decoded_together,
    assert_exact_with_own_picks,
    assert_greedy,
    cluster_of,
    reference_for,
)
from recorded import BF16

from harness import SMOLLM2, hub_model
from reference.cases import OPENINGS, QUESTIONS, SMALL_QWEN3_MOE, Synthetic

pytestmark = MARKS

PROMPT = 600 if ON_GPU else 150
STEPS = 8
CASE = Synthetic("qwen3_moe", 12, PROMPT + STEPS, {} if ON_GPU else SMALL_QWEN3_MOE)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    made = Subject(CASE, tmp_path_factory.mktemp("qwen"), PROMPT)
    yield made
    made.close()


def test_qwen3_moe_exact(qwen):
    with cluster_of(qwen.folder, 2, "--precision", "exact") as recorder:
        alone = recorder.complete(qwen.prompt, STEPS)
        together = recorder.complete_together([(p, STEPS) for p in qwen.branches(3, 128)])
    assert_exact_with_own_picks(qwen.reference, [alone, *together], "Qwen3-MoE exact, 2 ranks")


def test_qwen3_moe_native_with_imposed_picks(qwen):
    with cluster_of(qwen.folder, 1, *qwen.impose) as recorder:
        batches = {1: [recorder.complete(qwen.prompt, STEPS)]}
        for count in 3, 12:
            prompts = qwen.branches(count, 128)
            batches[count] = recorder.complete_together([(prompt, STEPS) for prompt in prompts])
        for count in batches:
            assert_decoded_together(recorder, count)
    results = [(f"a batch of {n}", *qwen.rerun(batches[n], imposed=True)) for n in batches]
    BF16.check_all(results, "Qwen3-MoE native")
    for answers in batches.values():
        for answer in answers:
            assert_greedy(answer)


@pytest.fixture(scope="module")
def trained():
    """SmolLM2, or on a host without it what reference/cut_checkpoint.py wrote."""
    given = os.environ.get("SHOAL_TEST_TRAINED")
    folder = Path(given).resolve() if given else hub_model(SMOLLM2)
    return folder, reference_for(folder)


def answer_real_prompts(folder, precision):
    with cluster_of(folder, 1, "--precision", precision) as recorder:
        bodies = [{"messages": [{"role": "user", "content": text}]} for text in QUESTIONS[::2]]
        bodies += [{"prompt": text} for text in OPENINGS]
        prompts = [recorder.cluster.post("/tokenize", **body)["tokens"] for body in bodies]
        alone = recorder.complete(prompts[0], 32)
        return [alone, *recorder.complete_together([(prompt, 32) for prompt in prompts[1:]])]


def test_trained_weights_exact(trained):
    folder, reference = trained
    assert_exact_with_own_picks(reference, answer_real_prompts(folder, "exact"), "SmolLM2 exact")


def test_trained_weights_native(trained):
    folder, reference = trained
    answers = answer_real_prompts(folder, "native")
    wanted = [reference.run(answer.ids[:-1]).logits[answer.positions] for answer in answers]
    got = np.concatenate([answer.logits for answer in answers])
    BF16.check(got, np.concatenate(wanted), "SmolLM2 native")

"""The ordinary decoder on the GPU, against transformers in float32: Qwen3-MoE at its real widths
with random weights, and trained weights on real prompts."""

import os
from pathlib import Path

import numpy as np
import pytest
from gpu_rig import (
    GRAPH_ROWS,
    LONG_STEPS,
    MARKS,
    ON_GPU,
    SHORT_STEPS,
    Subject,
    assert_decoded_together,
    assert_exact_with_own_picks,
    cluster_of,
    reference_for,
)
from recorded import Rounded, row_errors

from harness import SMOLLM2, hub_model
from reference.cases import OPENINGS, QUESTIONS, SMALL_QWEN3_MOE, Synthetic

pytestmark = MARKS

CACHED = 1024 if ON_GPU else 128
PROMPT = CACHED + 124
STEPS = 8
# BF16 alone costs at most 0.004 here, on either back end.
IMPOSED = Rounded(median=0.007, worst=0.01, same_argmax=0.9)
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
    with cluster_of(qwen.folder, 1, *qwen.impose, "--no-prefix-cache") as recorder:
        answers = [recorder.complete(qwen.ids[:n]) for n in SHORT_STEPS + LONG_STEPS if n <= PROMPT]
        answers += recorder.complete_together(qwen.crowd(GRAPH_ROWS[-1], CACHED))
        assert_decoded_together(recorder, GRAPH_ROWS)
        names = recorder.step_names(answers)
    qwen.check_each_step_size(IMPOSED, "Qwen3-MoE native", answers, names)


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
    """Trained weights have outliers that rounding moves far more than random ones, so the bound is
    what BF16 costs transformers itself on the same rows."""
    folder, reference = trained
    answers = answer_real_prompts(folder, "native")

    def rows_of(model):
        pairs = zip(model.run_together([each.ids[:-1] for each in answers]), answers, strict=True)
        return np.concatenate([trace.logits[answer.positions] for trace, answer in pairs])

    wanted, rounded = rows_of(reference), rows_of(reference_for(folder, "bfloat16"))
    ours = row_errors(np.concatenate([answer.logits for answer in answers]), wanted)
    theirs = row_errors(rounded, wanted)
    for measure, slack in (np.median, 1), (np.max, 2):  # the largest is one row's luck
        print(
            f"{measure.__name__}: {measure(ours):.4f}; transformers in BF16 {measure(theirs):.4f}"
        )
        assert measure(ours) <= slack * measure(theirs)

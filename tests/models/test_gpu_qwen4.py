"""Qwen3.8-Flash-Next at its real widths, with random weights, against transformers in float32."""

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
    assert_greedy,
    cluster_of,
)
from recorded import BF16, Rounded

from harness import LONG
from reference.cases import Synthetic

pytestmark = MARKS

# The end of a page, past the position from which the indexer drops blocks. transformers' indexer
# takes a row at a time, so the budget is a 16th of the real one, which the kernels' cases have.
CACHED = 192 if ON_GPU else 128
PROMPT = CACHED + 124
STEPS = 8
# On the CPU, BF16 alone costs a median of 0.006 at either width. A row has cost 0.036: the n-grams'
# gate takes a root, which magnifies the error of a score near 0.
IMPOSED = Rounded(median=0.012, worst=0.05, same_argmax=0.85)
CASE = (
    Synthetic(
        "qwen4_wide", 13, PROMPT + STEPS, {"indexer_budget": 128, "ngram_vocab_size_base": 1000}
    )
    if ON_GPU
    else Synthetic("qwen4", 13, PROMPT + STEPS)
)


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    made = Subject(CASE, tmp_path_factory.mktemp("qwen4"), PROMPT)
    yield made
    made.close()


def test_exact(subject):
    with cluster_of(subject.folder, 2, "--precision", "exact", "--max-rows", 500) as recorder:
        alone = recorder.complete(subject.prompt, STEPS)
        together = recorder.complete_together([(p, STEPS) for p in subject.branches(3, CACHED)])
    assert_exact_with_own_picks(subject.reference, [alone, *together], "Qwen3.8 exact, 2 ranks")


def test_native_with_imposed_picks(subject):
    graphs = [rows for rows in GRAPH_ROWS if rows <= 8]
    with cluster_of(subject.folder, 1, *subject.impose) as recorder:
        answers = [recorder.complete(subject.prompt, STEPS)]
        # All but the last few tokens come from the cache, so each of these is one short step.
        answers += [recorder.complete(subject.ids[: CACHED + length]) for length in SHORT_STEPS]
        answers += recorder.complete_together(subject.crowd(graphs[-1], CACHED))
        assert_decoded_together(recorder, graphs)
        names = recorder.step_names(answers)
    subject.check_each_step_size(IMPOSED, "Qwen3.8 native", answers, names)


@pytest.mark.parametrize("ranks", [1, pytest.param(4, marks=LONG)])
def test_native_prompts_of_many_lengths(subject, ranks):
    with cluster_of(subject.folder, ranks, *subject.impose, "--no-prefix-cache") as recorder:
        answers = [recorder.complete(subject.ids[:n]) for n in [*LONG_STEPS, PROMPT] if n <= PROMPT]
        names = recorder.step_names(answers)
    subject.check_each_step_size(IMPOSED, f"Qwen3.8 native, {ranks} ranks", answers, names)


def test_native_with_its_own_picks_and_weights_filled_on_the_device(subject):
    random = ["--random-weights", "--weights-seed", subject.seed]
    with cluster_of(subject.folder, 1, *random, "--max-rows", 300) as recorder:
        answer = recorder.complete(subject.prompt, 16)
    assert_greedy(answer)
    logits, wanted = subject.rerun([answer], imposed=False)

    results = [
        ("prefill", logits[:PROMPT], wanted[:PROMPT]),
        ("decoding", logits[PROMPT:], wanted[PROMPT:]),
    ]
    BF16.check_all(results, "Qwen3.8 native, own picks", picks_can_flip=True)

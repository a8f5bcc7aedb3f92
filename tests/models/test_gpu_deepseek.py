"""DeepSeek-V4 at its real widths, with random weights, against transformers in float32.

Rounding flips picks and hides faults, so the logic is proved in `exact`, and the tuned kernels with
the reference's picks imposed.
"""

import shutil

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
)
from recorded import QUANTISED

from reference.cases import SMALL_V4, Synthetic

pytestmark = MARKS

# The end of a page, past the position from which the indexer drops entries (2,050 at real widths).
CACHED = 2176 if ON_GPU else 256
# Decoding from here completes an entry of every compressor, and opens a page.
PROMPT = CACHED + 124
STEPS = 8
CASE = Synthetic("deepseek_v4", 11, PROMPT + STEPS, {} if ON_GPU else SMALL_V4)


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    made = Subject(CASE, tmp_path_factory.mktemp("deepseek"), PROMPT)
    yield made
    made.close()


@pytest.mark.parametrize("ranks", [1, 2])
def test_exact(subject, ranks):
    with cluster_of(subject.folder, ranks, "--precision", "exact", "--max-rows", 1000) as recorder:
        alone = recorder.complete(subject.prompt, STEPS)
        together = recorder.complete_together([(p, STEPS) for p in subject.branches(3, CACHED)])
        assert_decoded_together(recorder, 1)
        assert_decoded_together(recorder, 3)
    assert len(alone.rows) >= PROMPT
    assert_exact_with_own_picks(subject.reference, [alone, *together], f"V4 exact, {ranks} ranks")


@pytest.mark.parametrize("ranks", [1, 2])
def test_native_with_imposed_picks(subject, ranks):
    label = f"V4 native, {ranks} ranks"
    with cluster_of(subject.folder, ranks, *subject.impose) as recorder:
        alone = recorder.complete(subject.prompt, STEPS)
        # All but the last few tokens come from the cache, so each of these is one short step.
        lengths = [*range(1, 9), 13, 33, 70] if ranks == 1 else [1, 2, 5, 8]
        short = [recorder.complete(subject.ids[: CACHED + length]) for length in lengths]
        batches = {
            count: recorder.complete_together([(p, STEPS) for p in subject.branches(count, CACHED)])
            for count in (3, 12)
        }
        for count in 1, *batches:
            assert_decoded_together(recorder, count)

    assert [len(answer.rows) for answer in short] == lengths
    logits, wanted = subject.rerun([alone], imposed=True)
    parts = {
        "prefill": slice(PROMPT),
        "the end of prefill": slice(CACHED, PROMPT),
        "decoding alone": slice(PROMPT, None),
    }
    results = [(name, logits[part], wanted[part]) for name, part in parts.items()]
    for answer in short:
        expected = subject.trace.logits[answer.positions]
        results.append((f"a step of {len(answer.rows)} rows", answer.logits, expected))
    for count, answers in batches.items():
        results.append((f"a batch of {count}", *subject.rerun(answers, imposed=True)))
    QUANTISED.check_all(results, label)
    for answer in alone, *batches[3], *batches[12]:
        assert_greedy(answer)


def test_native_with_its_own_picks_and_weights_filled_on_the_device(subject):
    random = ["--random-weights", "--weights-seed", subject.seed]
    with cluster_of(subject.folder, 1, *random, "--max-rows", 700) as recorder:
        answer = recorder.complete(subject.prompt, 32)
    assert_greedy(answer)
    logits, wanted = subject.rerun([answer], imposed=False)
    results = [
        ("prefill", logits[:PROMPT], wanted[:PROMPT]),
        ("the end of prefill", logits[CACHED:PROMPT], wanted[CACHED:PROMPT]),
        ("decoding", logits[PROMPT:], wanted[PROMPT:]),
    ]
    QUANTISED.check_all(results, "V4 native, own picks", picks_can_flip=True)


@pytest.mark.gpu
def test_compute_sanitizer_finds_nothing(subject, tmp_path):
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    log = tmp_path / "memcheck.log"
    wrapper = ["--", sanitizer, "--tool", "memcheck", "--log-file", log]
    small = ["--max-rows", 600, "--max-sequences", 4, "--cache-tokens", "12K"]
    with cluster_of(subject.folder, 1, *small, *wrapper) as recorder:
        answer = recorder.complete(subject.prompt, STEPS)
        recorder.complete_together([(p, 4) for p in subject.branches(3, CACHED)])
    print(log.read_text()[-3000:])
    assert "ERROR SUMMARY: 0 errors" in log.read_text()
    assert np.isfinite(answer.logits).all()

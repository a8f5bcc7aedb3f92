"""The tiny DeepSeek-V4 checkpoint of ../shared, against the logits that come with it."""

import json
import random

import numpy as np
import pytest
from recorded import QUANTISED, assert_exact, recording
from safetensors.numpy import load_file

RANKS = [1, 2, 4]


class Expected:
    def __init__(self, folder):
        self.path = folder / "expected" / "tensors.safetensors"
        self.cases = json.loads((folder / "expected" / "cases.json").read_text())
        self.prompt, self.greedy = (self.cases["long"][key] for key in ("prompt_ids", "greedy_ids"))
        self.tensors = load_file(self.path)
        decoded = np.arange(len(self.greedy)) + len(self.prompt) - 1
        self.positions = np.concatenate([self.tensors["logit_positions"], decoded])
        self.logits = np.concatenate([self.tensors["logits"], self.tensors["greedy_logits"]])
        self.request = (self.prompt, len(self.greedy))

    def check(self, answer):
        """Every row that was run, also one that was run again."""
        assert answer.generated == self.greedy
        wanted = dict(zip(self.positions, self.logits, strict=True))
        stored = np.isin(answer.positions, self.positions)
        assert_exact(
            answer.logits[stored], np.stack([wanted[at] for at in answer.positions[stored]])
        )
        logits, next_ids = answer.logits.astype(np.float64), np.array(answer.ids)[1:]
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        known = np.flatnonzero(answer.positions < len(self.tensors["next_logprob"]))
        at = answer.positions[known]
        assert_exact(logprobs[known, next_ids[at]], self.tensors["next_logprob"][at], "logprobs")


@pytest.fixture(scope="module")
def expected(deepseek_tiny):
    return Expected(deepseek_tiny)


def exact(model, ranks, *flags):
    return recording(model, "--precision", "exact", "--ranks", ranks, *flags)


def other_requests(count, longest_prompt, most_tokens):
    draw = random.Random(count)
    return [
        (draw.choices(range(512), k=draw.randint(1, longest_prompt)), draw.randint(1, most_tokens))
        for _ in range(count)
    ]


@pytest.mark.parametrize("ranks", RANKS)
def test_alone_and_among_others(deepseek_tiny, expected, ranks):
    with exact(deepseek_tiny, ranks, "--no-prefix-cache") as recorder:
        alone = recorder.complete(*expected.request)
        expected.check(alone)
        for name in "short", "thinking", "stops":
            case = expected.cases[name]
            answer = recorder.complete(case["prompt_ids"], len(case["greedy_ids"]))
            assert answer.generated == case["greedy_ids"]

        others = other_requests(16, 70, 30)
        crowded = recorder.complete_together([*others[:8], expected.request, *others[8:]])[8]
        expected.check(crowded)
        assert max(step["sequences"] for step in recorder.steps()) >= 12
        assert np.array_equal(crowded.by_position(), alone.by_position())


@pytest.mark.parametrize(("ranks", "rows"), [(1, 1), (1, 3), (2, 7), (4, 61), (2, 129), (1, 1000)])
def test_any_chunk_size(deepseek_tiny, expected, ranks, rows):
    with exact(deepseek_tiny, ranks, "--max-rows", rows) as recorder:
        expected.check(recorder.complete(*expected.request))
        assert max(step["rows"] for step in recorder.steps()) <= rows


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("flags", [[], ["--no-prefix-cache"]], ids=["cached", "recomputed"])
def test_after_preemption(deepseek_tiny, expected, ranks, flags):
    # Both prompts fit in three pages, which leaves one. The later request needs that one first, and
    # must give way when its rival needs a fourth, a few tokens on.
    rival = (random.Random(0).choices(range(512), k=len(expected.prompt) - 9), 110)
    with exact(deepseek_tiny, ranks, "--cache-tokens", 7 * 128, *flags) as recorder:
        answer = recorder.complete_together([rival, expected.request], in_order=True)[1]
    expected.check(answer)
    repeated = np.flatnonzero(np.bincount(answer.positions) > 1)
    assert len(repeated) > 0, "the request was not pre-empted"
    assert repeated[0] == (0 if flags else 3 * 128)


@pytest.mark.parametrize("ranks", RANKS)
def test_from_a_cached_prefix(deepseek_tiny, expected, ranks):
    with exact(deepseek_tiny, ranks) as recorder:
        recorder.complete(expected.prompt[:270] + [5] * 40)
        recorder.complete_together(other_requests(3, 200, 4))  # which reuse its slot
        answer = recorder.complete(*expected.request)
        assert answer.cached_tokens == answer.positions.min() == 256
        expected.check(answer)


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("imposed", [False, True], ids=["own picks", "imposed picks"])
def test_native_arithmetic(deepseek_tiny, expected, ranks, imposed):
    flags = ["--impose-picks", expected.path] if imposed else []
    with recording(deepseek_tiny, "--ranks", ranks, "--max-rows", 100, *flags) as recorder:
        logits = recorder.complete(expected.tensors["ids"]).by_position()[expected.positions]
    QUANTISED.check(logits, expected.logits, picks_can_flip=not imposed)
    assert np.abs(logits - expected.logits).max() > 0.01, "this is not the quantised arithmetic"

"""What the GPU tests share. They run transformers themselves, so they need torch.

With SHOAL_TEST_DEVICE=cpu they run on the CPU at small widths, which is for working on the tests.
"""

import os
import shutil

import numpy as np
import pytest
from recorded import assert_exact, recording
from safetensors.numpy import save_file

DEVICE = os.environ.get("SHOAL_TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
MARKS = [pytest.mark.gpu] if ON_GPU else []


def reference_for(folder):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from reference.model import Reference

    return Reference(folder, DEVICE)


def cluster_of(folder, ranks, *flags):
    """It leaves most of the memory to the reference."""
    limits = ["--cache-tokens", "48K", "--max-sequences", 16, "--max-context", "4K"]
    return recording(folder, "--device", DEVICE, "--ranks", ranks, *limits, *flags)


class Subject:
    """A random checkpoint, a prompt without near-ties, and transformers' picks for every position
    of that prompt. The tests use only its first `prompt_tokens`, and generate the rest."""

    def __init__(self, case, scratch, prompt_tokens):
        self.folder = case.write(scratch / "model")
        self.seed, self.prompt_tokens = case.seed, prompt_tokens
        self.reference = reference_for(self.folder)
        self.ids, self.trace = self.reference.prompt_without_ties(case.tokens, case.seed)
        self.prompt = self.ids[:prompt_tokens]
        save_file(self.trace.picks, scratch / "picks.safetensors")
        self.impose = ["--impose-picks", scratch / "picks.safetensors"]

    def close(self):
        del self.reference
        shutil.rmtree(self.folder)

    def branches(self, count, start):
        """Prompts that share the first `start` tokens, and then differ in tokens and length."""
        return [self.ids[:start] + self.ids[7 * i : 8 * i + 1] for i in range(count)]

    def rerun(self, answers, imposed):
        """Our rows and transformers' for the same ids. With imposed picks, both sides take the same
        table by position, whatever the tokens are."""
        picks = self.trace.picks if imposed else None
        wanted = [self.reference.run(a.ids[:-1], picks).logits[a.positions] for a in answers]
        return np.concatenate([answer.logits for answer in answers]), np.concatenate(wanted)


def assert_greedy(answer):
    rows = dict(answer.rows)
    steps = range(answer.prompt_tokens - 1, len(answer.ids) - 1)
    assert answer.generated == [int(rows[position].argmax()) for position in steps]


def assert_exact_with_own_picks(reference, answers, label):
    """Generated tokens may lead to a near-tie, which either side may settle either way: a sequence
    counts up to its first, and most rows must count."""
    got, wanted = [], []
    for answer in answers:
        assert_greedy(answer)
        trace = reference.run(answer.ids[:-1])
        sound = answer.positions < trace.first_near_tie()
        got.append(answer.logits[sound])
        wanted.append(trace.logits[answer.positions[sound]])
    left_out = sum(len(answer.rows) for answer in answers) - sum(map(len, got))
    assert_exact(
        np.concatenate(got), np.concatenate(wanted), f"{label}, less {left_out} near a tie"
    )
    assert left_out <= sum(len(answer.generated) for answer in answers) / 2


def assert_decoded_together(recorder, sequences):
    """There was such a step, and on a GPU it ran as a graph."""
    steps = [s for s in recorder.steps() if s["rows"] == s["sequences"] == sequences]
    assert any(step["graph"] == ON_GPU for step in steps), f"no such step of {sequences} rows"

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

# Kernels are chosen by a step's rows, so steps of all these sizes are compared: every size that has
# a graph, and both sides of every power of two, and of its half again.
GRAPH_ROWS = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 72] if ON_GPU else [1, 2, 3, 4, 6, 8, 12]
SHORT_STEPS = [*range(1, 18), 24, 25, 32, 33, 48, 49, 64, 65, 96, 97]
LONG_STEPS = [128, 129, 192, 193, 256, 257, 512, 513, 1024, 1025]


def reference_for(folder, dtype="float32"):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from reference.model import Reference

    return Reference(folder, DEVICE, dtype)


def cluster_of(folder, ranks, *flags):
    """It leaves most of the memory to the reference."""
    limits = ["--cache-tokens", "64K", "--max-sequences", GRAPH_ROWS[-1], "--max-rows", 4096]
    return recording(folder, "--device", DEVICE, "--ranks", ranks, *limits, *flags)


def traces_of(reference, sequences, imposed=None):
    """By sequence. Short ones run in one batch: a pass waits for the device hundreds of times."""
    short = [ids for ids in sequences if len(ids) <= 400]
    batches = [short, *([ids] for ids in sequences if len(ids) > 400)]
    return {
        tuple(ids): trace
        for batch in filter(None, batches)
        for ids, trace in zip(batch, reference.run_together(batch, imposed), strict=True)
    }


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

    def crowd(self, count, start):
        """Requests that end one after another, so that their batch passes through every size. Every
        twelfth goes on from the first `start` tokens; the rest are short, and quick to compare."""
        prompts = self.branches(count, start)
        return [
            (
                prompts[i] if i % 12 == 0 else self.ids[i : 100 + 2 * i],
                12 + count - i + 3 * max(0, 12 - i),  # the order of arrival shifts ends a little
            )
            for i in range(count)
        ]

    def rerun(self, answers, imposed):
        """Our rows and transformers' for the same ids. With imposed picks, both sides take the same
        table by position, whatever the tokens are."""
        sequences = [answer.ids[:-1] for answer in answers]
        new = [ids for ids in sequences if ids != self.ids[: len(ids)]]
        traces = traces_of(self.reference, new, self.trace.picks if imposed else None)
        wanted = [traces.get(tuple(a.ids[:-1]), self.trace).logits[a.positions] for a in answers]
        return np.concatenate([answer.logits for answer in answers]), np.concatenate(wanted)

    def check_each_step_size(self, bounds, label, answers, step_names):
        """With imposed picks. A fault of one size must not hide among the rows of the others."""
        got, wanted = self.rerun(answers, imposed=True)
        rows_of = {name: step_names == name for name in sorted(set(step_names))}
        bounds.check_all([(name, got[at], wanted[at]) for name, at in rows_of.items()], label)
        for answer in answers:
            assert_greedy(answer)


def assert_greedy(answer):
    rows = dict(answer.rows)
    steps = range(answer.prompt_tokens - 1, len(answer.ids) - 1)
    assert answer.generated == [int(rows[position].argmax()) for position in steps]


def assert_exact_with_own_picks(reference, answers, label):
    """Generated tokens may lead to a near-tie, which either side may settle either way: a sequence
    counts up to its first, and most rows must count."""
    got, wanted = [], []
    traces = traces_of(reference, [answer.ids[:-1] for answer in answers])
    for answer in answers:
        assert_greedy(answer)
        trace = traces[tuple(answer.ids[:-1])]
        sound = answer.positions < trace.first_near_tie()
        got.append(answer.logits[sound])
        wanted.append(trace.logits[answer.positions[sound]])
    left_out = sum(len(answer.rows) for answer in answers) - sum(map(len, got))
    assert_exact(
        np.concatenate(got), np.concatenate(wanted), f"{label}, less {left_out} near a tie"
    )
    assert left_out <= sum(len(answer.generated) for answer in answers) / 2


def assert_decoded_together(recorder, sizes):
    """There were such steps, and on a GPU they ran as graphs."""
    steps = [s for s in recorder.steps() if (s["graph"] if ON_GPU else s["rows"] == s["sequences"])]
    missing = set(sizes) - {step["rows"] for step in steps}
    assert not missing, f"no decode step had {sorted(missing)} rows"

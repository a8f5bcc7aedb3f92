"""Steps that run as two halves, with --overlap-rows, give what whole ones give."""

import json
from dataclasses import replace

import numpy as np
import pytest
from drafted import LIMITS, MODELS, ask, ask_all, counts, write_script
from layouts import Subjects, run_in_halves
from recorded import assert_exact, recording

from harness import LONG, shoal
from harness.measuring import profiling
from reference.cases import SYNTHETIC

HALVES = ["--overlap-rows", 16]


def answers_of(model, drafts, *flags):
    """A prompt with a snapshot in a chunk's middle; again, from there; and then many at once."""
    with recording(model, *LIMITS, "--threads", 1, "--record-drafts", drafts, *flags) as recorder:
        first = ask(recorder, 3)
        drafted = drafts.read_bytes()
        together = ask_all(recorder)
        assert counts(recorder)[0] > 100
    return [first, *together.values()], drafted


@LONG
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("dspark", ["--dp", 2]),
        ("mtp", ["--dp", 2, "--tp", 2]),
        ("mtp", ["--dp", 3, "--transport", "mpi"]),
        ("dspark", ["--dp", 2, "--pp", 2]),
        ("qwen4_mtp", ["--dp", 2, "--tp", 2]),
        ("qwen4_mtp", ["--dp", 2, "--pp", 2]),
    ],
)
def test_halves_change_no_bit(tmp_path, name, layout):
    model = MODELS[name].write(tmp_path / "model", "--draft", "model")
    flags = [*layout, "--draft-length", 3]
    wanted, wanted_drafts = answers_of(model, tmp_path / "whole", *flags)
    script = write_script(tmp_path / "script", {1: wanted[1].ids, 2: wanted[2].ids})
    got, drafts = answers_of(model, tmp_path / "halves", *flags, *HALVES, "--draft-script", script)
    assert got[3].cached_tokens == (192 if name == "qwen4_mtp" else 128)
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.ids == theirs.ids
        rows = dict(wanted[0].rows) if ours is got[3] else dict(theirs.rows)
        assert all(np.array_equal(logits, rows[position]) for position, logits in ours.rows)
    shared = min(len(drafts), len(wanted_drafts))
    assert shared > 50 * 4 * 300
    assert drafts[:shared] == wanted_drafts[:shared]


@pytest.mark.parametrize(
    ("name", "precision", "layout"),
    [
        pytest.param("qwen", "exact", ["--dp", 2, "--tp", 2], marks=LONG),
        ("v4", "native", ["--dp", 3]),
    ],
)
def test_chunks_and_decoding_in_halves_give_what_one_rank_gives(tmp_path, name, precision, layout):
    run_in_halves(Subjects(tmp_path, "cpu"), name, precision, layout)


def test_arithmetic_lies_between_every_exchange_and_its_wait(tmp_path):
    """With experts in host memory too, which the first chunk streams."""
    case, layers = SYNTHETIC["granite_moe"], 4
    model = replace(case, changes={**case.changes, "num_hidden_layers": layers}).write(tmp_path)
    config = json.loads((model / "config.json").read_text())
    held = (config["num_local_experts"] + 1) // 2
    layer_bytes = held * 6 * config["hidden_size"] * config["intermediate_size"]
    common = [model, "--precision", "exact", "--threads", 1, "--max-rows", 500]
    prompt = [(7 * i * i + i) % 250 for i in range(500)]
    with recording(*common) as recorder:
        wanted = recorder.complete(prompt)
    with (
        recording(*common, "--dp", 2, *HALVES, "--expert-cache", 2 * layer_bytes) as recorder,
        profiling(recorder.cluster, "--trace", tmp_path / "trace", teams=2),
    ):
        assert_exact(recorder.complete(prompt).by_position(), wanted.by_position())
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    letters = {"exchange": "(", "exchange_wait": ")", "paged_attention": "a", "experts": "e"}
    for rank in {event["pid"] for event in events}:
        own = sorted((e["ts"], e["name"]) for e in events if e["pid"] == rank and "ts" in e)
        order = "".join(letters.get(name, "") for _, name in own)
        # The first half's way out, the second's, and then each one's way back.
        assert order == "a(a)(e)(e)" + "(a)(a)(e)(e)" * (layers - 1) + "()"


def test_a_threshold_that_cannot_be_halved_is_refused(tmp_path):
    model = MODELS["v4"].write(tmp_path, "--no-weights")
    refusal = shoal("plan", model, "--overlap-rows", 8, check=False).stderr
    assert "--overlap-rows is 8, and must be 0 or at least 16" in refusal

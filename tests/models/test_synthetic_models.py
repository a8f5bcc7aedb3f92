"""Every family, at sizes of our own, against logits that reference/make_expected.py stored."""

import functools
import random

import numpy as np
import pytest
from recorded import BF16, QUANTISED, assert_exact, recording
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from harness import failed_start
from reference.cases import EXPECTED, SYNTHETIC, weights_digest


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = SYNTHETIC[name].write(tmp_path_factory.mktemp(name), "--shard-size", "500K")
        with safe_open(EXPECTED / f"{name}.safetensors", "np") as stored:
            assert weights_digest(folder) == stored.metadata()["weights"], (
                "`shoal synth` now writes other weights; run reference/make_expected.py"
            )
        return folder

    return write


def run_exact(folder, name, *flags):
    """Checks the stored columns and the sum over all; gives the whole rows."""
    expected = load_file(EXPECTED / f"{name}.safetensors")
    with recording(folder, "--precision", "exact", *flags) as recorder:
        logits = recorder.complete(expected["ids"]).by_position()
    assert_exact(logits[:, expected["columns"]], expected["logits"])
    assert_exact(np.logaddexp.reduce(logits.astype(np.float64), 1), expected["logsumexp"], "sums")
    return logits


def check_native(folder, name, exact, *flags):
    path = EXPECTED / f"{name}.safetensors"
    expected = load_file(path)
    has_picks = any(key.startswith("layers.") for key in expected)
    with recording(folder, *flags, *(["--impose-picks", path] if has_picks else [])) as recorder:
        native = recorder.complete(expected["ids"]).by_position()
    (QUANTISED if name.startswith("v4") else BF16).check(native, exact)


@pytest.mark.parametrize("name", SYNTHETIC)
def test_exact_on_three_ranks_then_native_on_two(checkpoint, name):
    exact = run_exact(checkpoint(name), name, "--ranks", 3, "--tp", 3, "--max-rows", 37)
    check_native(checkpoint(name), name, exact, "--ranks", 2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SYNTHETIC)
def test_on_the_gpu(checkpoint, name):
    """These widths take the general kernels. Steps of one row run as graphs."""
    gpu = ["--device", "cuda", "--cache-tokens", "4K", "--max-sequences", 1]
    exact = run_exact(checkpoint(name), name, *gpu, "--max-rows", 1)
    check_native(checkpoint(name), name, exact, *gpu, "--max-rows", 37)


@pytest.mark.parametrize(("name", "ranks"), [("v4_narrow", 1), ("v4_wider", 2), ("granite_moe", 2)])
def test_random_weights_are_those_of_synth(tmp_path, name, ranks):
    case = SYNTHETIC[name]
    folder = case.write(tmp_path, "--no-weights")
    assert not list(folder.glob("*.safetensors"))
    run_exact(folder, name, "--ranks", ranks, "--random-weights", "--weights-seed", case.seed)


@pytest.mark.parametrize("name", ["v4_narrow", "llama3"])
def test_a_repeated_long_prefix_comes_from_the_cache(checkpoint, name):
    draw = random.Random(4)
    prefix = draw.choices(range(300), k=4096)
    first, second = (prefix + draw.choices(range(300), k=30) for _ in range(2))
    with recording(checkpoint(name), "--precision", "exact") as recorder:
        cold = recorder.complete(first, 8)
        repeated, branched = recorder.complete(first, 8), recorder.complete(second, 8)
    assert cold.cached_tokens == 0
    for answer in repeated, branched:
        assert answer.cached_tokens >= 0.9 * answer.prompt_tokens
        assert answer.positions.min() == answer.cached_tokens
    assert np.array_equal(repeated.logits, cold.by_position()[repeated.positions])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (np.full((9, 2), 7, np.int32), "picks 7 at position 0, outside 0 to 6"),
        (np.zeros((9, 3), np.int32), "is I32 [9, 3], where the model takes I32 [positions, 2]"),
    ],
)
def test_bad_imposed_picks_are_refused(checkpoint, tmp_path, table, cause):
    save_file({"layers.1.expert_ids": table}, tmp_path / "picks")
    assert cause in failed_start(checkpoint("v4_narrow"), "--impose-picks", tmp_path / "picks")

"""Experts placed by their load, with copies, against one rank and against the target."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from layouts import EXPERTS, REQUESTS, Subjects, arithmetic, skewed, write_usage
from recorded import assert_exact, recording

from bench import balance
from bench.routers import ROUTERS
from harness import LONG, serve, shoal
from reference.cases import SYNTHETIC


@pytest.mark.parametrize(
    ("name", "precision", "layout"),
    [
        ("v4", "exact", ["--dp", 2, "--tp", 2]),
        pytest.param("v4", "native", ["--dp", 3], marks=LONG),
        pytest.param("qwen", "exact", ["--tp", 2, "--whole-experts"], marks=LONG),
    ],
)
def test_a_balanced_layout_gives_what_one_rank_gives(tmp_path, name, precision, layout):
    subjects = Subjects(tmp_path, "cpu")
    flags = write_usage(tmp_path / "usage", skewed(3 if name == "qwen" else 2, EXPERTS[name]))
    how = arithmetic(precision)
    with subjects.cluster(name, *layout, *flags, "--expert-copies", 2, **how) as recorder:
        alone = recorder.complete(*REQUESTS[0])
        together = recorder.complete_together(REQUESTS)
        assert re.search(r"balance: [468] copies a layer", recorder.cluster.log())
    subjects.assert_as_one_rank(name, together, **how)
    if precision == "exact":
        assert np.array_equal(alone.by_position(), together[0].by_position())


@LONG
def test_copies_of_stacked_experts_may_lie_in_host_memory(tmp_path):
    case = SYNTHETIC["granite_moe"]
    folder = replace(case, changes={**case.changes, "num_hidden_layers": 4}).write(tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    experts, record = config["num_local_experts"], 6 * config["hidden_size"]
    layer_bytes = (experts // 2 + 2) * record * config["intermediate_size"]
    common = [folder, "--precision", "exact", "--threads", 1, "--max-rows", 200]
    # The first chunk is streamed, and the second is fetched on demand.
    request = [(7 * i * i + i) % 250 for i in range(210)], 3
    with recording(*common) as recorder:
        wanted = recorder.complete(*request)
    flags = write_usage(tmp_path / "usage", skewed(4, experts))
    with recording(*common, "--dp", 2, *flags, "--expert-cache", 2 * layer_bytes) as recorder:
        assert_exact(recorder.complete(*request).by_position(), wanted.by_position())
        assert re.search(r"(?s)balance: 2 copies.*experts: .* in a cache", recorder.cluster.log())


def test_the_busiest_rank_is_near_the_mean(tmp_path):
    """The experts with low ids are the popular ones, and the first is in every row."""
    experts, rows, ranks, draw = 32, 512, 4, np.random.default_rng(1)
    popularity = np.tile(np.r_[9, 1.5 - np.arange(experts - 1) / 8].astype("f4"), (rows, 1))
    past, present = (ROUTERS["mild"].picks(popularity, 1, balance.PICKS, draw) for _ in range(2))
    by_id = np.bincount(present.ravel() * ranks // experts)
    assert by_id.max() > 2 * by_id.mean()
    flags = [
        *(balance.write_model(tmp_path / "model", 1, experts), "--random-weights"),
        *("--impose-picks", balance.write_picks(tmp_path / "picks", present.swapaxes(0, 1))),
        *write_usage(tmp_path / "usage", [np.bincount(past.ravel(), minlength=experts)]),
    ]
    with serve(*flags, "--dp", ranks, "--threads", 1, "--max-rows", rows) as cluster:
        counts = balance.rows_by_rank(cluster, rows, ranks, tmp_path / "trace")
    assert balance.busiest_over_mean(counts) < 1.15


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--balance-experts"], "needs --expert-usage FILE"),
        (["--expert-copies", 2], "needs --balance-experts"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(tmp_path, flags, cause):
    model = balance.write_model(tmp_path / "model", 1, 8)
    assert cause in shoal("plan", model, *flags, check=False).stderr

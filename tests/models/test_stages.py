"""Pipeline stages give what one rank gives."""

import functools
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from drafted import LIMITS, ask, ask_all, counts, prompt, undrafted, write_script
from recorded import assert_exact, recording

from harness import LONG, shoal, wait_until
from harness.measuring import profiling
from harness.metrics import Metrics
from reference.cases import DRAFTERS, SYNTHETIC


def deeper(case, layers, **changes):
    return replace(case, changes={**case.changes, "num_hidden_layers": layers, **changes})


# V4's first layer has no pages. DSpark reads layers of several stages, but not the first of four.
RATIOS = {"compress_ratios": [0, 4, 128, 4]}
MODELS = {
    "mtp": deeper(DRAFTERS["mtp"], 4, **RATIOS),
    "dspark": deeper(DRAFTERS["dspark"], 4, **RATIOS, dspark_target_layer_ids=[1, 3]),
    "granite": deeper(SYNTHETIC["granite_moe"], 5, vocab_size=300),  # its head is its embedding
    "qwen4_mtp": DRAFTERS["qwen4_mtp"],  # its n-grams are in the third layer of four
    "llama": deeper(SYNTHETIC["llama3"], 4, vocab_size=300),
}
DRAFTS = {
    "mtp": ["--draft-length", 3],
    "dspark": ["--draft-length", 5],
    "qwen4_mtp": ["--draft-length", 3],
    "granite": ["--draft", "lookup", "--draft-length", 4],
    "llama": ["--draft", "lookup", "--draft-length", 7],
}
LAYOUTS = [(2, 1, 1), (3, 1, 1), (4, 1, 1), (2, 1, 2), (2, 2, 1)]  # pp, dp, tp
QUICK = {
    ("granite", 2, 1, 1, "ucx"),
    ("mtp", 2, 1, 2, "ucx"),
    ("mtp", 2, 2, 1, "mpi"),
    ("qwen4_mtp", 2, 1, 2, "mpi"),
}
EVERY_CASE = [
    pytest.param(*case, marks=[] if case in QUICK else [LONG])
    for name in MODELS
    for layout in LAYOUTS
    for case in [(name, *layout, "mpi"), (name, *layout, "ucx")]
]
ON_A_GPU = [
    pytest.param(*case, "nccl", marks=pytest.mark.gpu)
    for case in [("mtp", 2, 2, 1), ("qwen4_mtp", 3, 1, 1)]
]
COMMON = [*LIMITS, "--threads", 1]


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    """Gives a model's folder, one rank's answers, and a script of nearly right drafts."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        model = MODELS[name].write(folder / "model", *["--draft", "model"] * (name in DRAFTERS))
        wanted = undrafted(model)
        # The last request's drafts are the drafter's own.
        right = {seed: wanted[seed].ids for seed in list(wanted)[:-1]}
        return model, wanted, write_script(folder / "script", right)

    return make


def assert_same(answers, wanted, to_the_bit):
    for seed, answer in answers.items():
        assert answer.ids == wanted[seed].ids
        rows = wanted[seed].by_position()[answer.positions]
        assert_exact(answer.logits, rows)
        assert not to_the_bit or np.array_equal(answer.logits, rows)


@pytest.mark.parametrize(("name", "pp", "dp", "tp", "transport"), EVERY_CASE + ON_A_GPU)
def test_every_layout_with_drafts_penalties_and_a_schema(subject, name, pp, dp, tp, transport):
    model, wanted, script = subject(name)
    layout = ["--pp", pp, "--dp", dp, "--tp", tp, "--transport", transport]
    on_gpu = transport == "nccl"
    layout += ["--device", "cuda" if on_gpu else "cpu"]
    with recording(model, *COMMON, *layout, *DRAFTS[name], "--draft-script", script) as recorder:
        assert_same(ask_all(recorder), wanted, to_the_bit=dp * tp == 1 and not on_gpu)
        made, accepted = counts(recorder)
        assert made > accepted > 100
        cluster = recorder.cluster
        assert f"stages pass their rows on over {transport.upper()}" in cluster.log()
        assert cluster.stop() == 0
        assert not re.search("error|warn", cluster.log(), re.IGNORECASE)


# Nearly every message then moves only while its sender is inside the same library, as long ones do.
NOTHING_EAGER = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_eager_limit": "96",
    "OMPI_MCA_btl_tcp_rndv_eager_limit": "96",
    "UCX_RNDV_THRESH": "64",
}


def test_plans_and_figures_pass_though_ranks_wait_outside_mpi(subject):
    model, wanted, _ = subject("mtp")
    flags = ["--pp", 2, "--transport", "ucx", "--draft", "none", "--step-timeout", 20]
    with recording(model, *COMMON, *flags, env=NOTHING_EAGER) as recorder:
        cluster = recorder.cluster
        assert_same(ask_all(recorder), wanted, to_the_bit=True)

        def has_every_layer():
            return all(map(any, cluster.http.get("/status/experts").json()["total"]))

        wait_until(has_every_layer, "the first stage's picks")
        assert not re.search("error|warn", cluster.log(), re.IGNORECASE)


def drafts_of(model, path, *flags):
    """The drafter's logits, as they are recorded, for a prompt of two chunks."""
    with recording(model, *COMMON, *flags, "--record-drafts", path) as recorder:
        ask(recorder, 3)
    return path.read_bytes()


@pytest.mark.parametrize("name", ["dspark", pytest.param("mtp", marks=LONG)])
def test_a_drafter_sees_what_it_would_on_one_rank(subject, tmp_path, name):
    model, flags = subject(name)[0], DRAFTS[name]
    alone = drafts_of(model, tmp_path / "alone", *flags)
    assert len(alone) > 50 * 4 * 300
    assert drafts_of(model, tmp_path / "stages", *flags, "--pp", 4) == alone


def test_caches_and_figures_cover_every_stage(subject):
    model, wanted, _ = subject("mtp")
    flags = ["--pp", 4, "--cache-tokens", 512, "--host-cache", "64M", "--draft", "none"]
    with recording(model, *COMMON, *flags) as recorder:
        cluster = recorder.cluster
        with profiling(cluster, "--steps", 6) as profile:
            first = ask(recorder, 3)
        again = ask(recorder, 3)
        recorder.complete(prompt(500))  # pushes it out
        fetched = ask(recorder, 3)
        assert [answer.cached_tokens for answer in (first, again, fetched)] == [0, 128, 128]
        for answer in first, again, fetched:
            assert_same({3: answer}, wanted, to_the_bit=True)
        wait_until(lambda: Metrics(cluster.http)("host_cache_fetches_total"), "the counts")

        rows = sum(step["rows"] for step in recorder.steps() if step["sequences"])

        def picks():
            return [sum(layer) for layer in cluster.http.get("/status/experts").json()["total"]]

        wait_until(lambda: picks() == [2 * rows] * 4, "every layer's picks")
        ranks = cluster.status()["groups"][0]["ranks"]
        assert [(rank["rank"], rank["stage"]) for rank in ranks] == [(0, 3), (1, 2), (2, 1), (3, 0)]
        assert len({rank["pid"] for rank in ranks}) == 4
        assert all(rank["own_seconds"] > 0 and not rank["slow"] for rank in ranks)

    assert [rank["stage"] for rank in profile.ranks] == [3, 2, 1, 0]
    assert [set(rank["decode"]["collectives"]) for rank in profile.ranks] == [
        {"receive"},
        *[{"receive", "send"}] * 2,
        {"send"},
    ]
    assert all(rank["decode"]["steps"] + rank["prefill"]["steps"] == 6 for rank in profile.ranks)


def test_a_rank_holds_only_its_stage(subject):
    def check(*flags):
        return json.loads(shoal("check", model, "--json", *flags).stdout)["ranks"]

    model = subject("granite")[0]
    (whole,), (last, first) = check(), check("--pp", 2)
    assert [(rank["first_layer"], rank["layers"]) for rank in (first, last)] == [(0, 3), (3, 2)]
    # Both have the embedding, which is also the head.
    embedding = 2 * 300 * json.loads((model / "config.json").read_text())["hidden_size"]
    assert first["bytes"] + last["bytes"] - whole["bytes"] == embedding
    # A stage with more ranks than a team can have gets several teams, as a group would.
    assert check("--ranks", 32, "--pp", 2) == check("--pp", 2, "--tp", 4, "--dp", 4)
    assert "stage 0, layers 0 to 2" in shoal("check", model, "--pp", 2).stdout
    for flags, message in [
        (["--pp", 6], "6 stages (--pp), when this model has 5 layers"),
        (["--ranks", 3, "--pp", 2], "--pp 2 does not divide 3 ranks"),
        (["--ranks", 4, "--pp", 2, "--tp", 4], "--tp 4 does not divide 2 ranks in a stage"),
    ]:
        assert message in shoal("check", model, *flags, check=False).stderr

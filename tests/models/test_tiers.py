"""Experts that do not all fit on the device, against the same model with all of them there."""

import json
import re
import resource
from dataclasses import dataclass, replace

import numpy as np
import pytest
from recorded import recording, row_errors
from safetensors.numpy import save_file

from harness import LONG, failed_start, launch, serve, wait_until
from harness.measuring import profiling
from harness.metrics import Metrics
from harness.tiny import tokens_of
from reference.cases import SMALL_V4, SYNTHETIC, Synthetic

LAYERS, EXPERTS = 5, 8
DEEP = {"num_hidden_layers": LAYERS, "compress_ratios": [0, 4, 128, 4, 0]}
SMALL = Synthetic("deepseek_v4", 3, 0, SMALL_V4 | DEEP | {"n_routed_experts": EXPERTS})
SMALL_RECORD = 3 * 128 * 128 * 17 // 32
# The first chunk is streamed, and the second is fetched on demand.
ROWS, PROMPT = 200, [(7 * i * i + i) % 250 for i in range(230)]


@dataclass
class Subject:
    case: Synthetic
    record: int  # bytes of one rank's part of an expert
    flags: tuple = ()
    layer_experts: int = EXPERTS  # on one rank

    def tiers(self, layers_on_device, layers_on_host=LAYERS + 1):
        layer = self.layer_experts * self.record
        return [
            *("--expert-cache", int(layers_on_device * layer)),
            *("--expert-host-memory", int(layers_on_host * layer)),
        ]


GRANITE = SYNTHETIC["granite_moe"]
SUBJECTS = {
    "v4": Subject(SMALL, SMALL_RECORD),
    "v4, two teams that draft": Subject(
        replace(SMALL, changes={**SMALL.changes, "num_nextn_predict_layers": 1}),
        SMALL_RECORD,
        ("--ranks", 2, "--dp", 2, "--draft", "model", "--draft-length", 2),
        EXPERTS // 2,
    ),
    "v4, a team in stages that drafts": Subject(
        replace(SMALL, changes={**SMALL.changes, "num_nextn_predict_layers": 1}),
        SMALL_RECORD,
        ("--pp", 2, "--draft", "model", "--draft-length", 2),
    ),
    "stacked, exact": Subject(
        replace(GRANITE, changes={**GRANITE.changes, "num_hidden_layers": LAYERS}),
        0,
        ("--precision", "exact"),
    ),
    "gpu": Subject(
        Synthetic("deepseek_v4", 3, 0, DEEP | {"n_routed_experts": 24}),
        13369344,
        ("--device", "cuda"),
        24,
    ),
    "gpu, a team that drafts": Subject(
        Synthetic("deepseek_v4", 3, 0, DEEP | {"num_nextn_predict_layers": 1}),
        13369344 // 2,
        ("--device", "cuda", "--ranks", 2, "--draft", "model", "--draft-length", 2),
        16,
    ),
}


def marked(*names):
    return [
        pytest.param(name, marks=[pytest.mark.gpu] * ("gpu" in name) + [LONG] * ("stages" in name))
        for name in names
    ]


def serving(folder, subject, *flags):
    limits = ["--max-rows", ROWS, "--max-sequences", 4, "--cache-tokens", "2K", "--threads", 2]
    return recording(folder, *limits, "--no-prefix-cache", *subject.flags, *flags)


def logits_of(recorder):
    """Steps of every size that the lane takes, and one prompt twice: the cache has changed."""
    requests = [(PROMPT, 12), *((PROMPT[n : 2 * n], 2) for n in range(2, 10)), (PROMPT, 12)]
    return np.concatenate([recorder.complete(*request).by_position() for request in requests])


def wait_for_counts(cluster, lookups, reasons):
    def are_counted():
        metrics = Metrics(cluster.http)
        return all(metrics("expert_lookups_total", result=name) for name in lookups) and all(
            metrics("expert_copied_bytes_total", reason=name) for name in reasons
        )

    wait_until(are_counted, f"counts of {lookups} and {reasons}")


@pytest.mark.parametrize("name", marked(*SUBJECTS))
def test_bits_do_not_depend_on_the_cache(tmp_path, name):
    subject = SUBJECTS[name]
    folder = subject.case.write(tmp_path / "model", *(["--draft", "model"] * ("draft" in name)))
    if not subject.record:
        config = json.loads((folder / "config.json").read_text())
        subject = replace(subject, record=6 * config["hidden_size"] * config["intermediate_size"])
    with serving(folder, subject) as recorder:
        wanted = logits_of(recorder)
        assert "experts: " not in recorder.cluster.log()
    anchoring = [*subject.tiers(3.7, 3.5), "--random-weights", "--weights-seed", subject.case.seed]
    for flags in [subject.tiers(2), anchoring][: 1 if "team" in name else 2]:
        with serving(folder, subject, *flags, "--cpu-lane", "off") as recorder:
            assert np.array_equal(logits_of(recorder), wanted)
            assert (", 0 anchored" in recorder.cluster.log()) == (flags is not anchoring)
            wait_for_counts(recorder.cluster, ["hit", "fetched"], ["streamed"])


@pytest.mark.parametrize("name", marked("v4", "gpu"))
def test_the_lane_changes_only_the_rounding(tmp_path, name):
    """A flipped pick would hide a fault, so picks are imposed, and no token is sampled."""
    subject = SUBJECTS[name]
    folder = subject.case.write(tmp_path / "model", "--no-weights")
    config = json.loads((folder / "config.json").read_text())
    shape = (LAYERS, 16, config["n_routed_experts"])
    order = np.random.default_rng(0).random(shape).argsort().astype("i4")
    picks = order[..., : config["num_experts_per_tok"]].copy()
    save_file({f"layers.{i}.expert_ids": picks[i] for i in range(LAYERS)}, tmp_path / "picks")
    common = ["--random-weights", "--impose-picks", tmp_path / "picks"]

    def answers(recorder):
        prompts = [PROMPT[first : first + n] for first in (0, 50) for n in (1, 2, 4, 6, 8, 1, 1)]
        return np.concatenate([recorder.complete(prompt).by_position() for prompt in prompts])

    with serving(folder, subject, *common) as recorder:
        wanted = answers(recorder)
    with serving(folder, subject, *common, *subject.tiers(2), "--cpu-lane", "on") as recorder:
        errors = row_errors(answers(recorder), wanted)
        wait_for_counts(recorder.cluster, ["hit", "fetched", "cpu"], ["admitted"])
    print(f"median row error {np.median(errors):.4f}, worst {errors.max():.4f}")
    # On the CPU only the order of a sum differs. Beside a GPU, the quantisers round apart.
    assert errors.max() < (0.1 if name == "gpu" else 0.01)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return [
        SMALL.write(tmp_path_factory.mktemp("small") / "model", "--no-weights"),
        "--random-weights",
    ]


def lookups(cluster, total):
    def counts():
        found = Metrics(cluster.http).all("expert_lookups_total")
        return {sample.labels["result"]: sample.value for sample in found}

    wait_until(lambda: sum(counts().values()) == total, "the lookups")
    return counts()


def picks_of(cluster):
    def total():
        return cluster.http.get("/status/experts").json()["total"]

    wait_until(total, "the picks")
    return total()


def assert_metrics_have(cluster, step):
    wait_until(lambda: Metrics(cluster.http).all("profiled_step_seconds"), "the profile's metrics")
    metrics = Metrics(cluster.http)
    wanted = {"whole": step["ms"], "floor": step["floor_ms"], "idle": step["idle_ms"]}
    wanted |= {key[:-3]: ms for key, ms in step["tiers"].items() if key.endswith("_ms")}
    found = {each.labels["part"]: 1e3 * each.value for each in metrics.all("profiled_step_seconds")}
    assert found == pytest.approx(wanted)
    assert metrics("profiled_step_kernels") == pytest.approx(step["kernels"])


def test_saved_usage_warms_the_next_start(small, tmp_path):
    path = tmp_path / "usage.json"
    flags = [*small, *SUBJECTS["v4"].tiers(2.5, 4.5), "--expert-usage", path]
    fetched = []
    for start in 1, 2:
        with serve(*flags) as cluster:
            with profiling(cluster) as profile:
                tokens_of(cluster, [9], 1)
            fetched.append(lookups(cluster, 2 * LAYERS)["fetched"])
            hit_rate = profile.ranks[0]["decode"]["tiers"]["hit_rate"]
            assert hit_rate == pytest.approx(1 - fetched[-1] / (2 * LAYERS))
            assert f"experts: {hit_rate:.2%} hits" in profile.table
            assert_metrics_have(cluster, profile.ranks[0]["decode"])
            picks_of(cluster)
        saved = json.loads(path.read_text())
        assert saved["version"] == 1
        assert [sum(layer) for layer in saved["picks"]] == [2 * start] * LAYERS
    assert fetched[0] > fetched[1] == 0


def test_version_1_of_the_usage_opens_whole_and_fades(small, tmp_path):
    rows = ",\r\n".join(
        f"[{2**24 + 2}, 4.0, 6, 8, 10, 12, 14, {16 + 4 * i}]" for i in range(LAYERS)
    )
    path = tmp_path / "usage.json"
    text = f'\ufeff{{"format": "shoal expert usage", "version": 1, "picks": [{rows}]}}'
    path.write_text(text)
    with serve(*small, "--expert-usage", path) as cluster:
        tokens_of(cluster, [9], 1)
        news = picks_of(cluster)
    total = np.array(json.loads(text[1:])["picks"]) + news
    assert json.loads(path.read_text())["picks"] == (total // 2).tolist()
    assert [file.name for file in tmp_path.iterdir()] == ["usage.json"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 2}, "it has version 2, and this release reads 1"),
        ({"picks": [[1] * 9] * LAYERS}, "it has 5 layers of 9 experts, and this model has 5 of 8"),
        ({"picks": [[-1] * EXPERTS] * LAYERS}, "picks[0][0] is not a count"),
        ({"picks": [[1.5] * EXPERTS] * LAYERS}, "picks[0][0] is not a count"),
        ({"version": "1"}, '"version" is missing, or is no whole number'),
        ({"format": None}, "it is not a file of expert usage"),
    ],
)
def test_a_file_of_usage_that_does_not_fit_is_left_whole(small, tmp_path, changes, cause):
    sound = {"format": "shoal expert usage", "version": 1, "picks": [[1] * EXPERTS] * LAYERS}
    path, text = tmp_path / "usage.json", json.dumps(sound | changes)
    path.write_text(text)
    assert cause in failed_start(*small, "--expert-usage", path)
    assert path.read_text() == text


def test_too_little_memory_is_reported_with_the_need(small):
    message = failed_start(*small, *SUBJECTS["v4"].tiers(3, 3.9))
    assert "too little host memory: a rank needs 0.8 MiB" in message
    assert f"two layers' experts: {16 * SMALL_RECORD}" in failed_start(*small, "--expert-cache", 9)


def test_a_low_lock_limit_is_reported_before_loading(small):
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 10, limits[1]))
    try:
        with serve(*small, *SUBJECTS["v4"].tiers(2)) as cluster:
            log = cluster.log()
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)
    assert re.search(r"(?s)needs 1.0 MiB of pinned .* may lock only 0.1 MiB.*weights: ", log)


def test_a_host_cache_that_cannot_be_had_is_refused_before_loading(small):
    with launch(*small, "--host-cache", "60000G") as cluster:
        assert cluster.process.wait(120) > 0
        assert re.search(r"too little host memory: a rank needs [\d.]+ GiB", cluster.log())
        assert "weights: " not in cluster.log()

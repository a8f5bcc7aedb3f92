"""`shoal plan`: its layouts, its memory against real ranks', and its cost model by hand."""

import json
import re
from pathlib import Path

import pytest

from bench import models
from bench.planning import gpu_bytes_in_use
from harness import LONG, serve, shoal
from harness.measuring import plan

RATES = "read_rate=1e10,flops=1e11,scaled_flops=1e11,operation_seconds=1e-6,row_seconds=1e-9"
CPU = ["--hardware", "cpu", "--hardware-set", RATES]
FREE = "read_rate=1e20,flops=1e20,scaled_flops=1e20,operation_seconds=0,entry_seconds=0"


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return models.write_model(
        tmp_path_factory.mktemp("v4") / "m", "deepseek_v4", models.v4_flash(4)
    )


def by_layout(report):
    return {(each["tp"], each["dp"], each["pp"]): each for each in report["layouts"]}


def only(model, *flags):
    (layout,) = plan(model, *flags)["layouts"]
    return layout


def test_every_possible_layout_is_listed(v4):
    found = by_layout(plan(v4, "--ranks", 16))
    assert set(found) == {(tp, 16 // pp // tp, pp) for pp in (1, 2, 4) for tp in (1, 2, 4, 8)} - {
        (8, 0, 4)
    }
    assert all(len(each["memory"]) == pp for (_, _, pp), each in found.items())
    assert set(by_layout(plan(v4, "--pp", 3, "--tp", 2))) == {(2, 1, 3)}
    assert re.search(r"(?m)^  8   1   2 ", shoal("plan", v4, "--pp", 2).stdout)


def test_the_table_has_the_fullest_stage(v4):
    """The first stage has a layer more than the others, and the second has the most cache."""
    flags = ["--tp", 1, "--pp", 3, "--draft", "none"]
    stages = only(v4, *flags)["memory"]
    fullest = max(stages, key=lambda stage: stage["bytes"])
    assert fullest["weights"] < max(stage["weights"] for stage in stages)
    assert f"  3   {fullest['bytes'] / 2**30:.2f} GiB" in shoal("plan", v4, *flags).stdout


def test_weights_are_staged_for_three_rows_or_more(tmp_path):
    model = models.write_model(tmp_path / "m", "llama", {})
    costs = f"{FREE},row_seconds=0,staging_seconds=1e-6"
    flags = ["--hardware", "cpu", "--hardware-set", costs, "--concurrency"]
    two, three = (only(model, *flags, rows) for rows in (2, 3))
    assert two["batch"]["step_ms"] < 1e-6
    config = json.loads((model / "config.json").read_text())
    embedding = 2 * config["vocab_size"] * config["hidden_size"]
    multiplied = three["memory"][0]["weights"] - embedding
    assert three["batch"]["step_ms"] == pytest.approx(1e-3 * multiplied, rel=0.02)


def test_experts_go_to_the_host_and_then_nothing_fits(v4):
    def memory(changes):
        return only(v4, "--ranks", 1, "--max-rows", 256, "--hardware-set", changes)

    assert memory("memory=40e9")["memory"][0]["resident_share"] == 1
    tiered = memory("memory=14e9")
    assert 0.5 <= tiered["memory"][0]["resident_share"] < 1
    assert tiered["memory"][0]["bytes"] <= 14e9
    assert tiered["one_sequence"]["miss_ms"] > 0
    assert "too little host memory" in memory("memory=14e9,host_memory=1e9")["reason"]


def test_links_cost_what_the_docs_say(v4):
    """With arithmetic free, a token is its transfers: each a latency, and its bytes at the rate."""

    def seconds(*layout):
        links = "ranks_per_host=1,network_rate=1e6,network_latency=1e-3"
        return (
            only(v4, *layout, "--hardware-set", f"{FREE},{links}")["one_sequence"]["step_ms"] / 1e3
        )

    sums, row, logits = 1 + 2 * 4, 4 * 4096, 4 * 129280 / 2
    assert seconds("--tp", 2) == pytest.approx((sums + 1) * 1e-3 + (sums * row + logits) / 1e6)
    assert seconds("--tp", 1, "--pp", 2) == pytest.approx(1e-3 + 41056 / 1e6)
    assert seconds("--dp", 2) == pytest.approx(4 * (2e-3 + (16 + 4176 + 8192) / 1e6))


def test_halves_pay_on_a_slow_link_and_not_on_a_fast_one(v4):
    def gain(rate):
        flags = ["--dp", 2, "--input-tokens", "4K"]
        flags += ["--hardware-set", f"ranks_per_host=1,network_rate={rate}"]
        whole, halves = (only(v4, *flags, "--overlap-rows", rows) for rows in (0, 1024))
        return halves["prefill"]["tokens_per_second"] / whole["prefill"]["tokens_per_second"]

    assert gain(1e13) < 1 < 1.3 < gain(12e9)


def bytes_in_use(cluster, device):
    """Of all the ranks. --poison has touched every page."""
    if device == "cuda":
        return gpu_bytes_in_use()
    pids = [rank["pid"] for rank in cluster.status()["groups"][0]["ranks"]]
    texts = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
    return sum(int(re.search(r"RssAnon:\s*(\d+) kB", text)[1]) << 10 for text in texts)


@pytest.mark.parametrize(
    ("device", "tp", "dp", "pp"),
    [
        ("cpu", 1, 1, 1),
        pytest.param("cpu", 1, 1, 2, marks=LONG),
        pytest.param("cpu", 2, 2, 1, marks=LONG),
        pytest.param("cuda", 1, 1, 1, marks=pytest.mark.gpu),
    ],
)
def test_memory_is_within_three_per_cent_of_what_the_system_counts(tmp_path, device, tp, dp, pp):
    """A process's own memory, such as MPI's or CUDA's, is taken from a start with a tiny model."""
    wider = {"hidden_size": 1024, "n_routed_experts": 32, "vocab_size": 8192}
    large = models.v4_flash(4) if device == "cuda" else models.V4_SMALL | wider
    planned, used = [], []
    for name, sizes, rows, cache in (
        ("tiny", models.V4_SMALL, 16, 256),
        ("large", large, 512, "128K"),
    ):
        model = models.write_model(tmp_path / name, "deepseek_v4", sizes)
        flags = ["--random-weights", "--tp", tp, "--dp", dp, "--pp", pp, "--threads", 1]
        flags += ["--max-rows", rows, "--max-sequences", 16, "--cache-tokens", cache]
        stages = only(model, *flags, *(CPU if device == "cpu" else []))["memory"]
        planned.append(tp * dp * sum(stage["bytes"] for stage in stages))
        with serve(model, *flags, "--device", device, "--poison") as cluster:
            used.append(bytes_in_use(cluster, device))
    print(f"planned {planned}, in use {used}")
    assert planned[1] > 5 * planned[0]
    assert planned[1] - planned[0] == pytest.approx(used[1] - used[0], rel=0.03)


def test_a_file_of_hardware_as_people_save_it(v4, tmp_path):
    wanted = plan(v4, "--ranks", 1, "--hardware", "H200", "--hardware-set", "flops = 1e14")
    path = tmp_path / "host.json"
    path.write_bytes(b'\xef\xbb\xbf{\r\n"like": "h200",\r\n\r\n"Flops": 1e14}\r\n')
    assert plan(v4, "--ranks", 1, "--hardware", path) == wanted
    path.write_text(json.dumps(wanted["hardware"]))
    assert plan(v4, "--ranks", 1, "--hardware", path)["hardware"] == wanted["hardware"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--hardware", "a100"], "is not h100, h200 or cpu, nor a file"),
        (["--hardware-set", "network_rate=10G"], "network_rate must be a number"),
        (["--hardware-set", "netwrok_rate=1e9"], "network_rate"),
        (["--hardware-set", "memory"], "KEY=NUMBER is needed"),
        (["--hardware-set", "memory=80"], "figures are in bytes, seconds and operations"),
        (["--hardware-set", "network_latency=25"], "network_latency must be a number from 0 to 1"),
        (["--hardware-set", "ranks_per_host=1.5"], "ranks_per_host must be a whole number"),
        (["--device", "cpu"], "--device cpu does not go with --hardware h100"),
        (["--peer-ranks", 4], "--peer-ranks needs --transport peer"),
        (["--ranks", 8, "--tp", 3], "cannot make 8 ranks"),
        (["--tp", 16], "splits at most 8 ways"),
        (["--pp", 5], "5 stages (--pp), when this model has 4 layers"),
        (["--max-context", "1G"], "--max-context"),
    ],
)
def test_what_cannot_be_planned_is_named(v4, flags, cause):
    refused = shoal("plan", v4, *flags, check=False)
    assert refused.returncode != 0
    assert cause in refused.stderr

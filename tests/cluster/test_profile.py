"""`shoal profile` and --one-of, on the CPU."""

import itertools
import json
import os
import signal

import pytest

from bench import models
from harness import failed_start, launch, serve, wait_until
from harness.measuring import bench, profiling, start_profile

WIDTH, HIDDEN = models.V4_SMALL["hidden_size"], models.V4_SMALL["moe_intermediate_size"]
LAYERS, PICKS, INDEX_PICKS = 3, 6, models.V4_SMALL["index_topk"]
ROUTED_BYTES = 3 * WIDTH * HIDDEN * (1 / 2 + 1 / 32)  # MXFP4
SHARED_BYTES = 3 * WIDTH * HIDDEN * (1 + 1 / 128**2)  # FP8
ENTRY_BYTES, KEY_BYTES = 592, 68
FLAGS = ["--random-weights", "--threads", 1, "--cache-tokens", "4K"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    changes = models.V4_SMALL | {"n_routed_experts": 24}
    return models.write_model(tmp_path_factory.mktemp("model") / "v4", "deepseek_v4", changes)


@pytest.fixture(scope="module")
def alone(model):
    with serve(model, *FLAGS) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def pair(model):
    with serve(model, *FLAGS, "--ranks", 2) as cluster:
        yield cluster


def complete(cluster, prompts, tokens):
    body = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
    choices = cluster.post("/v1/completions", prompt=prompts, **body)["choices"]
    return [choice["token_ids"] for choice in choices]


def decode_step(cluster, prompts, tokens=2):
    """Each rank's figures for the first step in which all the prompts decode."""
    with profiling(cluster, "--decoding", len(prompts), "--steps", 1) as profile:
        complete(cluster, prompts, tokens)
    return [rank["decode"] for rank in profile.ranks]


def test_floors_count_the_weights_and_the_cache_that_a_token_reads(alone):
    length = 300  # with the row that decodes
    (step,) = decode_step(alone, [list(range(length - 1))])
    read = {name: row["bytes"] for name, row in step["operations"].items()}
    assert step["max_length"] == length
    assert read["experts"] == LAYERS * (PICKS * ROUTED_BYTES + SHARED_BYTES)
    assert read["linear BF16 512x128"] == 512 * WIDTH * 2
    assert read["sparse_attention"] == 128 * ENTRY_BYTES
    assert read["sparse_attention ratio 4"] == (128 + INDEX_PICKS) * ENTRY_BYTES
    assert read["sparse_attention ratio 128"] == (128 + length // 128) * ENTRY_BYTES
    assert read["select_entries"] == length // 4 * KEY_BYTES
    assert step["bytes"] == sum(read.values())


def test_an_expert_that_two_rows_pick_is_read_once(alone):
    same, different = (
        decode_step(alone, prompts, 200)[0]["operations"]["experts"]
        for prompts in ([[5, 6]] * 2, [[5, 6], [7, 8]])
    )
    one = decode_step(alone, [[5, 6]])[0]["operations"]["experts"]
    assert same["flops"] == different["flops"] == 2 * one["flops"]
    assert LAYERS * PICKS < different["distinct_experts"] < 2 * LAYERS * PICKS
    for row in (same, different):
        assert row["bytes"] == row["distinct_experts"] * ROUTED_BYTES + LAYERS * SHARED_BYTES


def test_every_rank_accounts_for_all_of_its_time(pair, tmp_path):
    prompts = [list(range(40))]
    unprofiled = complete(pair, prompts, 12)
    with profiling(pair, "--steps", 6, "--trace", tmp_path / "trace.json") as profile:
        assert complete(pair, prompts, 12) == unprofiled
    assert [rank["rank"] for rank in profile.ranks] == [0, 1]
    for rank in profile.ranks:
        assert "random weights" in rank["model"]
        assert (rank["prefill"]["steps"], rank["prefill"]["rows"]) == (1, 40)
        step = rank["decode"]
        assert step["steps"] == 5
        assert step["floor_ms"] == pytest.approx(1e3 * step["bytes"] / rank["bandwidth"])
        rows = [*step["operations"].values(), *step["collectives"].values()]
        assert step["ms"] == pytest.approx(step["idle_ms"] + sum(row["ms"] for row in rows))
        reduce = step["collectives"]["all_reduce"]
        assert reduce["count"] == pytest.approx(1 + 2 * LAYERS)
        assert reduce["ms"] == pytest.approx(reduce["transfer_ms"] + reduce["waiting_ms"])
    assert profile.table.count("times the floor") == 4
    assert "waiting ms" in profile.table

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = sorted((e["pid"], e["tid"], e["ts"], e["dur"], e["name"]) for e in events if "ts" in e)
    assert sum(name == "sample" for *_, name in slices) == 2 * 6
    for before, after in itertools.pairwise(slices):
        assert before[:2] != after[:2] or before[2] + before[3] <= after[2] + 1e-3


def test_teams_that_share_experts_read_each_pick_once_between_them(model):
    with serve(model, *FLAGS, "--dp", 2) as cluster, profiling(cluster, teams=2) as profile:
        complete(cluster, [[5]], 4)
    steps = [rank["decode"] for rank in profile.ranks]
    assert sorted(step["rows"] for step in steps) == [0, 1]
    distinct = sum(step["operations"]["experts"]["distinct_experts"] for step in steps)
    assert distinct == pytest.approx(LAYERS * PICKS)
    assert all("exchange" in step["collectives"] for step in steps)


def test_a_profile_ends_with_the_work(alone):
    with profiling(alone, "--steps", 1000) as profile:
        complete(alone, [[1, 2, 3]], 5)
    assert profile.ranks[0]["decode"]["steps"] == 4


def test_refusals_name_their_cause(alone, tmp_path):
    for flags, cause in (
        (["--wait", 0], "ran no step"),
        (["--wait", 0, "--decoding", 3], "3 sequences decoding"),
        (["--trace", tmp_path / "missing/trace.json"], "cannot write"),
        (["--steps", 0], "--steps"),
    ):
        result = alone.shoal("profile", *flags, check=False)
        assert result.returncode > 0
        assert cause in result.stderr


def test_one_profile_runs_at_a_time_and_a_killed_one_frees_its_place(alone):
    with start_profile(alone, "--decoding", 9):
        assert "another profile" in alone.shoal("profile", check=False).stderr

    def is_free():
        return "another" not in alone.shoal("profile", "--wait", 0, check=False).stderr

    wait_until(is_free, "the coordinator to miss the client")
    assert decode_step(alone, [[1, 2]])[0]["steps"] == 1


def test_every_group_reports_and_a_lost_one_ends_the_profile(tiny_llama):
    with launch(tiny_llama, "--groups", 2, "--threads", 1) as cluster:
        wait_until(lambda: cluster.log().count("takes requests") == 2, "both groups")
        cluster.wait_ready()
        with profiling(cluster, "--steps", 2, teams=2) as profile:
            bench(cluster, "--concurrency", 4, "--input-tokens", 4, "--output-tokens", 200)
        assert len({rank["group"] for rank in profile.ranks}) == 2

        with start_profile(cluster, teams=2) as waiting:
            os.kill(cluster.status()["groups"][0]["ranks"][0]["pid"], signal.SIGKILL)
            assert "is gone" in waiting.communicate(timeout=60)[1]
        cluster.stop()


def test_one_of_two_does_the_work_of_a_teams_first_rank(model, pair):
    prompt = [list(range(1, 200))]
    real = decode_step(pair, prompt)[0]
    with serve(model, *FLAGS, "--one-of", 2) as cluster:
        (lone,) = decode_step(cluster, prompt)
        assert "its answers mean nothing" in cluster.log()
    assert lone["collectives"] == {}
    for key in ("count", "bytes", "flops"):
        assert {name: row[key] for name, row in lone["operations"].items()} == {
            name: row[key] for name, row in real["operations"].items()
        }


def test_one_of_refuses_peers_and_impossible_teams(model):
    assert "one rank alone" in failed_start(model, *FLAGS, "--one-of", 2, "--ranks", 2)
    assert "at most 8 ways" in failed_start(model, *FLAGS, "--one-of", 9)

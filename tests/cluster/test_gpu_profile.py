"""What a decode step asks of CUDA, as CUPTI counts it."""

import contextlib

import pytest

from harness import ROOT, serve, shoal
from harness.measuring import bench, profiling

pytestmark = pytest.mark.gpu
STEPS = 24


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / "v4"
    shoal("synth", ROOT / "tests/models/configs/deepseek_v4.json", folder, "--no-weights")
    return folder


def serve_on_gpu(model, *flags):
    limits = ["--max-rows", 64, "--max-sequences", 4, "--cache-tokens", "4K"]
    return serve(model, "--device", "cuda", "--random-weights", *limits, *flags)


def counts(table):
    return {name: round(row["count"], 6) for name, row in table.items()}


def test_a_decode_step_is_one_graph_launch_and_two_pinned_copies(model):
    with serve_on_gpu(model) as cluster:
        # The second profile attaches CUPTI again, to another graph.
        for sequences in (1, 3):
            with profiling(cluster, "--steps", STEPS, "--decoding", sequences) as profile:
                bench(cluster, "--concurrency", sequences, "--requests", sequences,
                      "--input-tokens", 20, "--output-tokens", 100)  # fmt: skip
            decode = profile.ranks[0]["decode"]
            assert decode["steps"] == STEPS
            assert counts(decode["calls"]) == {
                "cudaGraphLaunch": 1,
                "cudaMemcpyAsync": 2,
                "cudaEventRecord": 1,
            }
            # A memset, or a copy of pageable memory, would be listed here, in a graph or not.
            assert counts(decode["copies"]) == {"copy to the GPU": 1, "copy to the host": 1}
            # Kernels are charged to the operations that launched them.
            for name in ("begin_step", "gather_rows", "store_entries ratio 128"):
                (kernel,) = decode["operations"][name]["kernels"]
                assert kernel.startswith(name.split()[0])

        # The count can tell: a prefill step is launched kernel by kernel.
        with profiling(cluster, "--steps", 1) as profile:
            bench(cluster, "--requests", 1, "--input-tokens", 20, "--output-tokens", 1)
        prefill = profile.ranks[0]["prefill"]
        assert "cudaGraphLaunch" not in prefill["calls"]
        assert prefill["calls"]["cudaLaunchKernelExC"]["count"] == prefill["kernels"] > 40


def test_nccl_kernels_are_charged_to_their_collectives(model):
    with serve_on_gpu(model, "--ranks", 2) as cluster, profiling(cluster, "--steps", 3) as profile:
        bench(cluster, "--requests", 1, "--input-tokens", 4, "--output-tokens", 3)
    assert len(profile.ranks) == 2
    for rank in profile.ranks:
        for phase in (rank["prefill"], rank["decode"]):
            assert counts(phase["collectives"]) == {"all_reduce": 9, "all_gather": 1}
            for row in phase["collectives"].values():
                assert all(kernel.startswith("nccl") for kernel in row["kernels"])
                assert sum(counts(row["kernels"]).values()) == pytest.approx(row["count"])


def test_dispatch_stays_in_the_graph_and_no_count_comes_to_the_host(model):
    request = {"prompt": [1, 2, 3], "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with serve_on_gpu(model, "--dp", 2) as cluster, contextlib.ExitStack() as later:
        with profiling(cluster, "--steps", 1, teams=2) as first:
            stream = cluster.http.stream("POST", "/v1/completions", json=request)
            lines = later.enter_context(stream).iter_lines()
            next(lines)
        with profiling(cluster, "--steps", 4, teams=2) as profile:
            pass  # one team decodes, and the other serves it
    assert len(profile.ranks) == 2
    for rank in profile.ranks:
        decode = rank["decode"]
        assert counts(decode["calls"]) == {
            "cudaGraphLaunch": 1,
            "cudaMemcpyAsync": 2,
            "cudaEventRecord": 1,
        }
        assert counts(decode["copies"]) == {"copy to the GPU": 1, "copy to the host": 1}
        assert counts(decode["collectives"])["exchange"] == 8
    # The count can tell: a prompt's step reads the counts of each of the four layers.
    copies = [counts(rank["prefill"]["copies"]) for rank in first.ranks if rank.get("prefill")]
    assert max(each["copy to the host"] for each in copies) == 5

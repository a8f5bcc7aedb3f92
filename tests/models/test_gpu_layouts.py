"""Layouts of GPU ranks give what one rank gives. Ranks may share a GPU."""

import os
import signal
import threading

import pytest
from gpu_rig import DEVICE, MARKS, ON_GPU
from layouts import (
    EXPERTS,
    REQUESTS,
    ROUTED_LAYERS,
    Subjects,
    arithmetic,
    assert_teams_kept_step,
    ranks_of,
    run_in_halves,
    skewed,
    write_usage,
)

pytestmark = MARKS


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    return Subjects(tmp_path_factory.mktemp("layouts"), DEVICE)


def run_as_one_rank(subjects, name, precision, flags):
    """One request alone, and then all together. Gives the steps and the log."""
    how = arithmetic(precision)
    with subjects.cluster(name, *flags, **how) as recorder:
        for answers in [recorder.complete(*REQUESTS[0])], recorder.complete_together(REQUESTS):
            subjects.assert_as_one_rank(name, answers, **how)
        return recorder.steps(), recorder.cluster.log()


@pytest.mark.parametrize(
    ("name", "precision", "dp", "tp", "transport"),
    [
        ("v4", "exact", 1, 2, "auto"),
        ("v4", "exact", 2, 1, "auto"),
        ("v4", "exact", 2, 2, "auto"),
        ("v4", "exact", 2, 1, "ucx"),
        ("real", "native", 1, 2, "auto"),
        ("real", "native", 1, 8, "mpi"),
        ("real", "native", 2, 1, "auto"),
        ("qwen", "exact", 2, 2, "auto"),
        ("qwen", "exact", 2, 2, "ucx"),
        ("qwen", "native", 3, 1, "auto"),
    ],
)
def test_a_layout(subjects, name, precision, dp, tp, transport):
    flags = ["--dp", dp, "--tp", tp, "--transport", transport]
    steps, log = run_as_one_rank(subjects, name, precision, flags)
    uses_nccl = ON_GPU and transport == "auto"
    assert ("over NCCL" in log) == uses_nccl

    together = assert_teams_kept_step(steps, dp) if dp > 1 else [[step] for step in steps]
    for each in together:
        assert len({(step["graph"], step["graph"] and step["rows"]) for step in each}) == 1
    # The first request is two chunks and three tokens more. The last may have only one more.
    graphs = [each[0]["graph"] for each in together]
    assert graphs[:5] + graphs[-1:] == [False] * 2 + [uses_nccl] * 4


@pytest.mark.parametrize(
    ("name", "precision", "dp", "tp", "circle", "carried"),
    [
        ("v4", "exact", 1, 2, 8, ["add up"]),
        ("v4", "exact", 2, 1, 8, ["experts"]),
        ("real", "native", 1, 2, 8, ["add up"]),
        ("real", "native", 2, 1, 8, ["experts"]),
        # Circles of two pose as hosts, with NCCL between them.
        ("v4", "exact", 2, 2, 2, ["add up"]),
        ("qwen", "exact", 4, 1, 2, ["experts"]),
    ],
)
def test_peer_memory(subjects, name, precision, dp, tp, circle, carried):
    flags = ["--dp", dp, "--tp", tp, "--transport", "peer", "--peer-ranks", circle]
    steps, log = run_as_one_rank(subjects, name, precision, flags)
    assert steps[-1]["graph"] == ON_GPU
    for use in "add up", "experts":
        assert (f"{use} over peer memory" in log) == (
            use in carried and (ON_GPU or use == "add up")
        )


@pytest.mark.parametrize(
    ("name", "precision", "dp", "tp", "transport"),
    [
        ("v4", "exact", 1, 1, "nccl"),
        ("v4", "exact", 1, 2, "nccl"),
        ("qwen", "exact", 2, 1, "nccl"),
        ("qwen", "exact", 1, 1, "ucx"),
        ("real", "native", 1, 1, "nccl"),
    ],
)
def test_two_stages(subjects, name, precision, dp, tp, transport):
    uses_nccl = ON_GPU and transport == "nccl"
    flags = ["--pp", 2, "--dp", dp, "--tp", tp, "--transport", "nccl" if uses_nccl else "ucx"]
    steps, log = run_as_one_rank(subjects, name, precision, flags)
    assert ("pass their rows on over NCCL" in log) == uses_nccl
    graphs = [step["graph"] for step in steps if step["team"] == 0]
    assert graphs[:5] + graphs[-3:] == [False] * 2 + [uses_nccl] * 6


@pytest.mark.parametrize(
    ("name", "precision", "tp", "transport"),
    [
        ("real", "native", 1, "peer"),
        ("v4", "exact", 2, "auto"),
        ("qwen", "native", 1, "ucx"),
    ],
)
def test_halves_with_copies_of_experts(subjects, tmp_path, name, precision, tp, transport):
    usage = write_usage(tmp_path / "usage", skewed(ROUTED_LAYERS[name][-1] + 1, EXPERTS[name]))
    flags = ["--dp", 2, "--tp", tp, "--transport", transport, *usage]
    in_graphs, log = run_in_halves(subjects, name, precision, flags)
    assert in_graphs == (ON_GPU and transport != "ucx")
    assert f"balance: {2 * tp} copies a layer" in log


def test_a_product_outwaits_a_late_peer(subjects):
    """It starts behind the exchange, and its own barriers give up after 17 s at most."""
    flags = ["--tp", 2, "--transport", "peer", "--hang-timeout", 60, "--max-rows", 8]
    how = arithmetic("native")
    with subjects.cluster("real", *flags, **how) as recorder:
        late = ranks_of(recorder.cluster)[1]
        os.kill(late, signal.SIGSTOP)
        threading.Timer(19, os.kill, (late, signal.SIGCONT)).start()
        subjects.assert_as_one_rank("real", [recorder.complete(*REQUESTS[0])], **how)
        assert " is gone" not in recorder.cluster.log()

"""Video jobs on real ranks, with a tiny random MiniMax-H3."""

import os
import re
import shutil
import signal

import pytest

from harness import failed_start, serve, wait_until
from harness.measuring import profiling
from harness.video import create, look, outcome
from reference import h3_cases

FLAGS = ["--precision", "exact", "--threads", 1, "--restart-delay", 0.01]
NO_NAPS = {"OMPI_MCA_odls_base_sigkill_timeout": "0"}
SHORT = {"size": "64x64", "num_frames": 22, "num_inference_steps": 3, "seed": 5}
LONG_JOB = SHORT | {"size": "256x128", "num_inference_steps": 51}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return h3_cases.write_model(tmp_path_factory.mktemp("h3") / "model", {})


@pytest.fixture(scope="module")
def pair(model):
    with serve(model, "--ranks", 2, *FLAGS, env=NO_NAPS) as cluster:
        yield cluster


def content(cluster, job):
    assert outcome(cluster, job)["status"] == "completed", look(cluster, job)
    return cluster.http.get(f"/v1/videos/{job}/content").raise_for_status().content


def make(cluster, fields):
    return content(cluster, create(cluster, **fields))


def wait_passes(cluster, job):
    wait_until(lambda: look(cluster, job)["progress"] >= 10, "some passes", pause=0.005)


@pytest.fixture(scope="module")
def short(pair):
    return make(pair, SHORT)


def test_a_job_does_not_depend_on_the_one_before(pair, short):
    """The table of the schedule is kept only while it is the job's."""
    changes = [{"seed": 6}, {"flow_shift": 2}, {"num_inference_steps": 4}, {"prompt": "a gull"}]
    others = {make(pair, SHORT | change) for change in changes}
    assert len(others | {short}) == 1 + len(changes)
    assert make(pair, SHORT) == short


def test_both_ranks_drop_a_cancelled_job_and_take_the_next(pair, short):
    job = create(pair, **LONG_JOB)
    wait_passes(pair, job)
    pair.http.delete(f"/v1/videos/{job}").raise_for_status()
    assert make(pair, SHORT) == short
    assert "the job has ended: the job was cancelled" in pair.log()


def test_a_profile_has_the_table_of_a_block(pair, short):
    with profiling(pair, "--steps", 5) as profile:
        assert make(pair, SHORT) == short
    assert len(profile.ranks) == 2
    for rank in profile.ranks:
        step = rank["denoise"]
        assert (step["steps"], step["blocks"], step["rows"]) == (2, 2, 4 + 74 + 7 * 4)
        # Two of the four heads, one in each wave, of 32 channels each.
        assert step["operations"]["full_attention"]["flops"] == 2 * 4 * 106**2 * 2 * 32
        assert step["block"]["attention"]["count"] == 2
        total = sum(part["ms"] for part in step["block"].values())
        assert 2 * total == pytest.approx(step["ms"] - step["idle_ms"])
    assert re.search(r"one block +launches +ms +share +floor ms\n  attention", profile.table)


def test_a_job_whose_rank_dies_goes_on_from_a_saved_pass(pair):
    whole = make(pair, LONG_JOB)
    victim = pair.status()["groups"][0]["ranks"][1]["pid"]
    assert victim in pair.processes()
    job = create(pair, **LONG_JOB)
    wait_passes(pair, job)
    os.kill(victim, signal.SIGKILL)
    assert content(pair, job) == whole
    assert 0 < int(re.findall(r"(\d+) of 50 passes done", pair.log())[-1]) < 50


def test_components_take_turns_in_little_memory_and_a_job_too_large_fails_alone(model, short):
    with serve(model, "--memory-limit", "12M", "--log-level", "debug", *FLAGS) as cluster:
        assert make(cluster, SHORT) == short
        assert "the text encoder makes room for the video decoder" in cluster.log()
        failed = outcome(cluster, create(cluster, **SHORT | {"size": "512x256", "num_frames": 362}))
        assert "the denoiser needs" in failed["error"]["message"]
        assert make(cluster, SHORT) == short


def test_weights_that_give_no_number_fail_the_job_alone(model, tmp_path):
    damaged = shutil.copytree(model, tmp_path / "model")
    with next((damaged / "transformer").glob("*.safetensors")).open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\xff" * 4)
    with serve(damaged, *FLAGS) as cluster:
        for _ in range(2):
            failed = outcome(cluster, create(cluster, **SHORT))
            assert "pass 1 of the denoiser gave values that are not" in failed["error"]["message"]
        assert "is gone" not in cluster.log()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--memory-limit", "1M"], "the text encoder's weights need"),
        (["--ranks", 2, "--dp", 2], "share out the rows of one job"),
        (["--role", "prefill"], "--role and --prefill-groups do not apply"),
    ],
)
def test_a_start_that_cannot_work_names_the_cause(model, flags, message):
    assert message in failed_start(model, *flags)

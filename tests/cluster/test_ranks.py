"""Ranks among their peers: how they compare themselves, share a host, and show who is slow."""

import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import mpirun, program, run, serve, shoal, wait_until
from harness.tiny import SHARDS, tokens_of


def refusal(model, tmp_path, *odd_words, odd_program=None):
    """Starts three ranks by hand, of which rank 1 is odd, and returns the one error."""
    worker = program("shoal-worker")
    usual = ["--model", model, "--device", "cpu", "--run-dir", tmp_path]
    programs = [[worker, *usual], [odd_program or worker, *usual, *odd_words], [worker, *usual]]
    words = [word for words in programs for word in (":", "-np", 1, *words)][1:]
    result = mpirun("--mca", "odls_base_sigkill_timeout", 0, *words, check=False)
    assert result.returncode != 0
    assert "weights:" not in result.stderr
    (line,) = [line for line in result.stderr.splitlines() if "error: " in line]
    assert f"rank 1 on {os.uname().nodename} differs in its " in line
    return line


def test_a_rank_with_another_setting(tiny_llama, tmp_path):
    line = refusal(tiny_llama, tmp_path, "--max-rows", "1K", "--threads", 1)
    assert "--max-rows: it has 1024, and rank 0" in line


def test_a_rank_of_another_version(tiny_llama, tmp_path):
    version = shoal("--version").stdout.split()[1].encode()
    older = tmp_path / "shoal-worker"
    older.write_bytes(
        program("shoal-worker").read_bytes().replace(version + b"\0", b"0" * len(version) + b"\0")
    )
    older.chmod(0o755)
    assert "version: it has 00000" in refusal(tiny_llama, tmp_path, odd_program=older)


def change_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 500.0}))


def change_a_header(folder):
    shard = folder / SHARDS[0]
    data = shard.read_bytes()
    size = int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8 : 8 + size]) | {"__metadata__": {"step": "2"}}).encode()
    header += b" " * (-len(header) % 8)
    shard.write_bytes(len(header).to_bytes(8, "little") + header + data[8 + size :])


@pytest.mark.parametrize(
    ("change", "named"), [(change_config, "config.json"), (change_a_header, "tensors")]
)
def test_a_rank_with_another_checkpoint(tiny_llama, tmp_path, change, named):
    other = shutil.copytree(tiny_llama, tmp_path / "other")
    change(other)
    assert f"checkpoint's {named}" in refusal(tiny_llama, tmp_path, "--model", other)


def cores_of_ranks(cluster):
    """By rank, as the system has them for every thread. They must be what was printed."""
    found = []
    for rank in [rank for group in cluster.status()["groups"] for rank in group["ranks"]]:
        threads = os.listdir(f"/proc/{rank['pid']}/task")
        (cores,) = {frozenset(os.sched_getaffinity(int(thread))) for thread in threads}
        runs = [
            run.split("-") for run in rank["device"].split("; cores ")[1].split(";")[0].split(",")
        ]
        assert cores == {n for run in runs for n in range(int(run[0]), int(run[-1]) + 1)}
        assert f"rank {rank['rank']}: runs on {rank['device']}\n" in cluster.log()
        found.append(cores)
    return found


def whole_cores():
    path = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return {run("cat", path.format(number)).stdout for number in os.sched_getaffinity(0)}


@pytest.mark.parametrize("flag", ["--ranks", "--groups"])
def test_two_ranks_split_the_cores(tiny_llama, flag):
    if len(whole_cores()) < 2:
        pytest.skip("needs two cores")
    with serve(tiny_llama, flag, 2) as cluster:
        first, second = cores_of_ranks(cluster)
    assert not first & second
    assert first | second == os.sched_getaffinity(0)


def test_binding_can_be_left_out(tiny_llama):
    with serve(tiny_llama, "--ranks", 2, "--bind", "none") as cluster:
        assert cores_of_ranks(cluster) == [os.sched_getaffinity(0)] * 2


def slow_ranks(cluster):
    return [rank["rank"] for rank in cluster.status()["groups"][0]["ranks"] if rank["slow"]]


def test_status_names_a_slow_rank(tiny_llama):
    """Rank 1 is stopped for nine tenths of the time."""
    with serve(tiny_llama, "--ranks", 2) as cluster, ThreadPoolExecutor() as pool:
        assert slow_ranks(cluster) == []
        victim = cluster.status()["groups"][0]["ranks"][1]["pid"]

        def is_named_after_an_answer():
            answer = pool.submit(tokens_of, cluster, count=1000)
            while not answer.done():
                os.kill(victim, signal.SIGSTOP)
                time.sleep(0.009)
                os.kill(victim, signal.SIGCONT)
                time.sleep(0.001)
            time.sleep(1)  # for the last heartbeat
            return slow_ranks(cluster) == [1]

        # Few stops fall in so small a model's own work, and on a busy host rank 0 is held up too.
        wait_until(is_named_after_an_answer, "the rank to be named", 120)
        assert f"rank 1 on {os.uname().nodename} is slow" in cluster.shoal("status").stdout


@pytest.mark.gpu
def test_gpu_ranks_are_bound_and_timed(tiny_llama):
    flags = ["--device", "cuda", "--ranks", 2, "--cache-tokens", "4K", "--max-sequences", 1]
    with serve(tiny_llama, *flags) as cluster:
        tokens_of(cluster, count=36)

        def ranks():
            return cluster.status()["groups"][0]["ranks"]

        wait_until(lambda: all(rank["own_seconds"] > 0 for rank in ranks()), "the next heartbeat")
        print(cluster.shoal("status").stdout, ranks())
        assert all(" at " in rank["device"] and rank["own_seconds"] < 1 for rank in ranks())
        assert all(cores <= os.sched_getaffinity(0) for cores in cores_of_ranks(cluster))

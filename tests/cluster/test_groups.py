"""Groups that join a running cluster, share its requests, and leave."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

from harness import failed_start, launch, run, serve, wait_until
from harness.tiny import tokens_of, write_tiny_llama

EXACT = ["--precision", "exact"]


def states(cluster):
    return [group["state"] for group in cluster.status()["groups"]]


def requests_by_group(cluster):
    return [group["teams"][0]["requests"] for group in cluster.status()["groups"]]


def wait_joined(guest):
    def has_joined():
        assert guest.process.poll() is None
        return "\nServing " in guest.log()

    wait_until(has_joined, "the group to join", 120)


def test_a_group_joins_works_and_leaves(tiny_llama):
    flags = [tiny_llama, *EXACT, "--team-timeout", 600, "--drain-timeout", 600]
    with serve(*flags) as cluster, ThreadPoolExecutor() as pool:
        expected = tokens_of(cluster)
        with launch(*flags, "--join", "--ranks", 2, "--run-dir", cluster.run_dir) as guest:
            wait_joined(guest)
            first, second = cluster.status()["groups"]
            held = [first["ranks"][0]["pid"], second["ranks"][1]["pid"]]
            for pid in held:
                os.kill(pid, signal.SIGSTOP)
            answers = [pool.submit(tokens_of, cluster) for _ in range(2)]
            wait_until(lambda: requests_by_group(cluster) == [2, 1], "a request for each group")
            os.kill(held[0], signal.SIGCONT)

            guest.process.terminate()
            wait_until(lambda: states(cluster) == ["ready", "leaving"], "the group to say so")
            assert [tokens_of(cluster) for _ in range(3)] == [expected] * 3
            assert requests_by_group(cluster) == [5, 1]
            os.kill(held[1], signal.SIGCONT)
            assert [answer.result() for answer in answers] == [expected] * 2
            assert guest.process.wait(60) == 0
        assert states(cluster) == ["ready"]
        assert "warning" not in cluster.log()


def test_teams_on_other_hosts_join_and_leave_together(tiny_llama, hosts):
    flags = [tiny_llama, *EXACT, "--interface", "eth1"]
    with serve(*flags, hosts=hosts) as cluster:
        expected = tokens_of(cluster)
        flags += ["--join", "--run-dir", cluster.run_dir, "--dp", 2]
        with launch(*flags, "--", "--hostfile", hosts.hostfile(1), hosts=hosts) as guest:
            wait_joined(guest)
            # Each new prompt goes to a team that has cached nothing yet.
            answers = [tokens_of(cluster, [opening] * 64) for opening in (1, 2, 3)]
            _, joined = cluster.status()["groups"]
            assert [rank["host"] for rank in joined["ranks"]] == ["node1", "node2"]
            assert [team["requests"] for team in joined["teams"]] == [1, 1]
        assert states(cluster) == ["ready"]
        assert [tokens_of(cluster, [opening] * 64) for opening in (1, 2, 3)] == answers
        assert tokens_of(cluster) == expected
        assert "warning" not in cluster.log()


def test_a_cluster_lasts_as_long_as_any_group(tiny_llama, tmp_path, monkeypatch):
    """Also on a host with an OpenCL driver that takes SIGUSR1 when it is loaded, as LLVM does."""
    monkeypatch.delenv("HWLOC_COMPONENTS", raising=False)
    source = "__attribute__((constructor)) void take(void) { signal(SIGUSR1, SIG_IGN); }"
    driver = tmp_path / "driver.so"
    run("cc", "-shared", "-include", "signal.h", "-o", driver, "-xc", "-", stdin=source)
    with (
        serve(tiny_llama, env={"OCL_ICD_VENDORS": str(driver)}) as cluster,
        launch(tiny_llama, "--join", "--run-dir", cluster.run_dir) as guest,
    ):
        wait_joined(guest)
        cluster.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: "shoal-worker" not in cluster.processes().values(), "its own to leave")
        assert len(tokens_of(cluster)) == 8
        assert guest.stop() == 0
        assert cluster.process.wait(60) == 0


def test_an_mpirun_that_loses_its_scratch_folder_is_started_again(tiny_llama, tmp_path):
    def failing(times):
        fake = tmp_path / str(times) / "mpirun"
        fake.parent.mkdir()
        fake.write_text(f"""#!/bin/sh
echo >>"$0.tries"
[ "$(wc -l <"$0.tries")" -gt {times} ] && exec {shutil.which("mpirun")} "$@"
printf '%s\\n' {"-" * 74} 'A call to mkdir was unable to create the desired directory:' {"-" * 74}
exit 1
""")
        fake.chmod(0o755)
        return {"PATH": f"{fake.parent}:{os.environ['PATH']}"}

    with serve(tiny_llama, env=failing(2)) as cluster:
        assert len(tokens_of(cluster)) == 8
    assert "A call to mkdir was unable" in failed_start(tiny_llama, env=failing(3))


def test_a_group_with_another_checkpoint_is_refused(tiny_llama, tmp_path):
    other = write_tiny_llama(tmp_path / "other")
    config = other / "config.json"
    config.write_text(config.read_text().replace("10000.0", "500.0"))
    with serve(tiny_llama) as cluster:
        message = failed_start(other, "--join", "--run-dir", cluster.run_dir)
        assert f"its checkpoint, {other}, differs" in message
        assert states(cluster) == ["ready"]


def test_nothing_to_join(tiny_llama):
    assert "nothing to join" in failed_start(tiny_llama, "--join")


def test_conversations_return_to_the_group_that_has_them(tiny_llama):
    def turn(prompt):
        request = {"max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
        reply = cluster.post("/v1/completions", prompt=prompt, **request)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return [*prompt, *reply["choices"][0]["token_ids"], 9, 9], cached

    with serve(tiny_llama, "--groups", 2) as cluster:
        conversations = [turn([opening] * 320)[0] for opening in (1, 2, 3, 4)]
        assert requests_by_group(cluster) == [2, 2]
        assert [turn(history)[1] for history in reversed(conversations)] == [320] * 4

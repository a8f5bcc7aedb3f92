"""Every way to spread a mixture of experts over CPU ranks gives what one rank gives."""

import os
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from drafted import CONSTRAINED
from layouts import MODELS, REQUESTS, Subjects, assert_teams_kept_step, ranks_of

from harness import LONG, failed_start, shoal

LAYOUTS = [(1, 2), (1, 3), (1, 4), (2, 1), (3, 1), (4, 1), (2, 2)]
TRANSPORTS = ["ucx", "mpi"]


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    return Subjects(tmp_path_factory.mktemp("layouts"), "cpu")


def check_alone_and_together(subjects, name, recorder, dp):
    alone = recorder.complete(*REQUESTS[0])
    together = recorder.complete_together(REQUESTS)
    subjects.assert_as_one_rank(name, together)
    assert np.array_equal(alone.by_position(), together[0].by_position())
    if dp > 1:
        assert_teams_kept_step(recorder.steps(), dp)


def assert_stops_quietly(cluster):
    assert cluster.stop() == 0
    assert not re.search("error|warn", cluster.log(), re.IGNORECASE)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("dp", "tp"), LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_every_layout_of_up_to_four_ranks(subjects, name, dp, tp, transport):
    with subjects.cluster(name, "--dp", dp, "--tp", tp, "--transport", transport) as recorder:
        check_alone_and_together(subjects, name, recorder, dp)
        assert f"over {transport.upper()}" in recorder.cluster.log()
        assert_stops_quietly(recorder.cluster)


@pytest.mark.parametrize(("name", "dp", "tp"), [("v4", 1, 2), ("v4", 2, 2), ("qwen", 1, 3)])
def test_teams_that_add_up_over_peer_memory(subjects, name, dp, tp):
    with subjects.cluster(name, "--dp", dp, "--tp", tp, "--transport", "peer") as recorder:
        check_alone_and_together(subjects, name, recorder, dp)
        assert "add up over peer memory and MPI" in recorder.cluster.log()
        assert_stops_quietly(recorder.cluster)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("name", "dp", "tp"), [("v4", 2, 2), ("qwen", 4, 1)])
def test_every_row_to_one_expert(subjects, name, dp, tp, transport):
    flags = ["--dp", dp, "--tp", tp, "--transport", transport]
    full_steps = [REQUESTS[0]] * 2 * dp
    with subjects.cluster(name, *flags, routing="one expert") as recorder:
        for answer in recorder.complete_together(full_steps):
            subjects.assert_as_one_rank(name, [answer], routing="one expert")


@pytest.mark.parametrize(("dp", "tp"), [(1, 4), (3, 1), (2, 2)])
@pytest.mark.parametrize("name", MODELS)
def test_native_arithmetic(subjects, name, dp, tp):
    arithmetic = {"precision": "native", "routing": "random"}
    with subjects.cluster(name, "--dp", dp, "--tp", tp, **arithmetic) as recorder:
        subjects.assert_as_one_rank(name, recorder.complete_together(REQUESTS), **arithmetic)


def test_a_team_cuts_experts_unless_told_not_to(subjects, tmp_path):
    def rank_sizes(*flags):
        report = shoal("check", folder, *flags).stdout
        assert "every byte of every served tensor" in report
        return [float(line.split()[2]) for line in report.splitlines() if line.startswith("rank")]

    folder = MODELS["v4"].write(tmp_path)
    cut, whole = rank_sizes("--tp", 2), rank_sizes("--tp", 2, "--whole-experts")
    assert abs(cut[0] - cut[1]) < 0.02 < 0.15 < whole[1] - whole[0]  # MB
    assert max(rank_sizes("--tp", 2, "--dp", 2)) < min(cut) - 0.4
    with subjects.cluster("v4", "--tp", 2, "--whole-experts") as recorder:
        subjects.assert_as_one_rank("v4", recorder.complete_together(REQUESTS))


@pytest.mark.parametrize(("dp", "tp"), [(2, 2), (3, 1)])
def test_teams_that_start_and_stop_at_random(subjects, dp, tp):
    """Clients pause for about as long as a step or a nap, and some leave in mid-answer."""

    def client(seed):
        draw = random.Random(seed)
        for _ in range(25):
            time.sleep(draw.choice([0, 0.001, 0.003, 0.03]))
            index = draw.randrange(len(REQUESTS))
            prompt, tokens = REQUESTS[index]
            body = {"prompt": prompt, "temperature": 0, "ignore_eos": True}
            if draw.random() < 0.2:
                body |= {"max_tokens": 1000, "stream": True}
                with cluster.http.stream("POST", "/v1/completions", json=body) as stream:
                    next(stream.iter_lines())
                continue
            reply = cluster.post(
                "/v1/completions", **body, max_tokens=tokens, return_token_ids=True
            )
            assert reply["choices"][0]["token_ids"] == wanted[index].generated

    with subjects.cluster("v4", "--dp", dp, "--tp", tp, "--step-timeout", 30) as recorder:
        cluster, wanted = recorder.cluster, recorder.complete_together(REQUESTS)
        subjects.assert_as_one_rank("v4", wanted)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(client, range(3)))
        assert_stops_quietly(cluster)


def processor_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_an_idle_group_sleeps_until_there_is_work(subjects):
    with subjects.cluster("qwen", "--dp", 2, "--tp", 2) as recorder:
        recorder.complete(*REQUESTS[0])
        ranks = ranks_of(recorder.cluster)
        time.sleep(0.2)
        steps, before = len(recorder.steps()), sum(map(processor_seconds, ranks))
        time.sleep(2)
        # Spinning ranks would take all that there is of the cores.
        assert sum(map(processor_seconds, ranks)) - before < 0.1 * 2 * len(ranks)
        assert len(recorder.steps()) == steps
        subjects.assert_as_one_rank("qwen", recorder.complete_together(REQUESTS[:2]))


@pytest.mark.parametrize(
    ("late", "transport", "message"),
    [(2, "auto", "2 in the teams' choice"), (3, "auto", ""), (3, "peer", "")],
)
def test_a_rank_that_hangs_ends_the_group(subjects, late, transport, message):
    flags = ["--dp", 2, "--tp", 2, "--step-timeout", 3, "--max-restarts", 0]
    with subjects.cluster("qwen", *flags, "--transport", transport) as recorder:
        cluster = recorder.cluster
        os.kill(ranks_of(cluster)[late], signal.SIGSTOP)
        reply = cluster.http.post("/v1/completions", json={"prompt": [1, 2], "max_tokens": 2})
        assert reply.status_code >= 500
        assert cluster.process.wait(60) > 0
        # Within a step, a rank may be waiting for one that is waiting too.
        assert f"waited 3 s for rank {message}" in cluster.log()
        assert f"is gone: rank {late} on " in cluster.log()


@LONG
def test_a_failed_sum_is_named_though_masks_follow_it(subjects):
    flags = ["--tp", 4, "--transport", "mpi", "--step-timeout", 3, "--max-restarts", 0]
    # Over TCP a short message leaves though its rank has stopped, and so the step begins.
    over_tcp = {"OMPI_MCA_btl": "tcp,self", "OMPI_MCA_btl_tcp_if_include": "lo"}
    with subjects.cluster("qwen", *flags, env=over_tcp) as recorder:
        cluster = recorder.cluster
        os.kill(ranks_of(cluster)[3], signal.SIGSTOP)
        reply = cluster.http.post("/v1/completions", json={"prompt": [1, 2], **CONSTRAINED})
        assert reply.status_code >= 500
        assert cluster.process.wait(60) > 0
        assert "rank 0: error: waited 3 s for rank 3 in an all-reduce" in cluster.log()


# UCX calls a send done while the part that its socket has no room for is still in its own buffer.
NARROW_SOCKETS = {"UCX_TLS": "tcp,self", "UCX_TCP_SNDBUF": "16k"}


def test_ucx_sends_the_rest_while_a_rank_waits_in_mpi(subjects):
    flags = ["--dp", 2, "--tp", 2, "--transport", "ucx"]
    with subjects.cluster("qwen", *flags, env=NARROW_SOCKETS, timeout=30) as recorder:
        subjects.assert_as_one_rank("qwen", recorder.complete_together(REQUESTS))
        assert_stops_quietly(recorder.cluster)


def test_transports_that_cannot_work_are_refused(tmp_path):
    flags = [MODELS["qwen"].write(tmp_path), "--dp", 2]
    assert "--transport nccl joins GPUs" in failed_start(*flags, "--transport", "nccl")
    assert "UCX cannot" in failed_start(*flags, env={"UCX_TLS": "self"})


def on_two_hosts(hosts, dp, tp):
    return ["--dp", dp, "--tp", tp, "--", "--hostfile", hosts.hostfile(dp * tp // 2)]


@pytest.mark.parametrize(("dp", "tp"), [(2, 8), (16, 1)])
@pytest.mark.parametrize("name", MODELS)
def test_the_layouts_of_two_real_nodes(subjects, hosts, name, dp, tp):
    with subjects.cluster(name, *on_two_hosts(hosts, dp, tp), hosts=hosts) as recorder:
        check_alone_and_together(subjects, name, recorder, dp)
        assert_stops_quietly(recorder.cluster)


@pytest.mark.parametrize(
    ("transport", "precision", "dp", "tp"),
    [
        ("auto", "exact", 2, 1),
        ("auto", "native", 2, 1),
        ("mpi", "exact", 2, 1),
        ("mpi", "exact", 1, 2),
        ("auto", "exact", 1, 2),
    ],
)
def test_each_transport_carries_its_own_bytes(subjects, hosts, transport, precision, dp, tp):
    """UCX is given the second link and MPI the first, so the counters tell who sent what."""
    links = ["-x", "UCX_NET_DEVICES=eth1", "--mca", "btl_tcp_if_include", "eth0"]
    flags = ["--transport", transport, "--max-rows", 256, *on_two_hosts(hosts, dp, tp), *links]

    def sent():
        return np.array([sum(n.sent_bytes(link) for n in hosts.nodes) for link in ("eth0", "eth1")])

    rows, width = 1000, MODELS["v4"].changes["hidden_size"]
    options = {"precision": precision, "routing": "one expert", "hosts": hosts}
    with subjects.cluster("v4", *flags, **options) as recorder:
        before = sent()
        recorder.complete([7] * rows)
        by_mpi, by_ucx = sent() - before

    if dp == 1:  # each rank's term of five sums
        payload = 2 * 5 * rows * 4 * width
    else:  # one layer's expert is on the other host; a row goes once for its three picks
        out, back = (4 * width, 4 * width) if precision == "exact" else (width + 16, 2 * width)
        payload = rows * (out + 32 + back)
    if dp == 1:  # and its half of the logits
        payload += 2 * rows * 4 * 160
    carried, other = (by_ucx, by_mpi) if transport == "auto" else (by_mpi, by_ucx)
    assert payload <= carried <= 1.15 * payload
    assert other < 0.1 * payload

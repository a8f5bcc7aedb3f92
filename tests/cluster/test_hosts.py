"""Ranks on two hosts, under mpirun, and the coordinator on a third."""

import pytest

from harness import failed_start, launch, serve
from harness.tiny import tokens_of


def hosts_of(group):
    return [rank["host"] for rank in group["ranks"]]


def test_a_hostfile_spreads_a_team_over_hosts(tiny_llama, hosts):
    with serve(tiny_llama, "--ranks", 4, "--precision", "exact") as cluster:
        expected = tokens_of(cluster)
    flags = ["--precision", "exact", "--", "--hostfile", hosts.hostfile(2)]
    with serve(tiny_llama, *flags, hosts=hosts) as cluster:
        (group,) = cluster.status()["groups"]
        assert hosts_of(group) == ["node1", "node1", "node2", "node2"]
        assert "shoal-coordinator" in hosts.front.processes().values()
        assert "shoal-worker" not in hosts.front.processes().values()
        assert tokens_of(cluster) == expected


@pytest.mark.parametrize("interface", ["eth1", "10.0.1.0/24"])
def test_one_setting_moves_all_traffic(tiny_llama, hosts, interface):
    flags = ["--interface", interface, "--", "--hostfile", hosts.hostfile(1)]
    with (
        hosts.cut(hosts.nodes[0], "eth0"),
        hosts.cut(hosts.nodes[1], "eth0"),
        serve(tiny_llama, *flags, hosts=hosts) as cluster,
    ):
        assert cluster.rpc.startswith(f"tcp://{hosts.front.address('eth1')}:")
        before = [node.sent_bytes("eth1") for node in hosts.nodes]
        tokens_of(cluster, prompt=list(range(1, 201)))
        for node, earlier in zip(hosts.nodes, before, strict=True):
            # Three all-reduces of 200 rows, each of 64 floats.
            assert node.sent_bytes("eth1") - earlier > 3 * 200 * 64 * 4
            assert f"interface eth1 ({node.address('eth1')})" in cluster.log()


def test_groups_get_hosts_of_their_own(tiny_llama, hosts):
    flags = ["--groups", 2, "--", "--hostfile", hosts.hostfile(2)]
    with serve(tiny_llama, *flags, hosts=hosts) as cluster:
        placed = sorted(hosts_of(group) for group in cluster.status()["groups"])
        assert placed == [["node1", "node1"], ["node2", "node2"]]


@pytest.mark.parametrize("flags", [[], ["--interface", "eth1"]], ids=["unpicked", "picked"])
def test_a_dead_link_is_named_before_loading(tiny_llama, hosts, flags):
    flags = [*flags, "--link-timeout", 2, "--", "--hostfile", hosts.hostfile(1)]
    with hosts.apart("eth1"):
        message = failed_start(tiny_llama, *flags, hosts=hosts)
    assert "could not reach rank" in message
    assert "--interface" in message


def test_a_coordinator_out_of_reach_is_named_before_loading(tiny_llama, hosts):
    flags = ["--worker-rpc", "127.0.0.1:0", "--coordinator-timeout", 1]
    with launch(tiny_llama, *flags, "--", "--hostfile", hosts.hostfile(1), hosts=hosts) as cluster:
        assert cluster.process.wait(120) == 1
        assert "weights:" not in cluster.log()
        assert "the coordinator at tcp://127.0.0.1:" in cluster.log().splitlines()[-1]


def test_an_interface_that_is_not_there(tiny_llama, hosts):
    message = failed_start(tiny_llama, "--interface", "eth7", hosts=hosts)
    assert f"eth1 ({hosts.front.address('eth1')})" in message


def test_a_host_that_is_not_there(tiny_llama, hosts, tmp_path):
    (tmp_path / "hosts").write_text("node1\nnode9\n")
    assert "node9" in failed_start(tiny_llama, "--", "--hostfile", tmp_path / "hosts", hosts=hosts)

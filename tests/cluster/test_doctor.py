"""`shoal doctor`. tests/unit/doctor/ covers its advice on hardware that is not here."""

import json
import re
import shutil

import pytest

from harness import mpirun, program, run, shoal

LINK = r"ranks (\d) and (\d) \((\S+), (\S+)\): latency (\S+) us, (\S+) GB/s"


def sections(report):
    return {title: body for title, _, body in (s.partition("\n") for s in report.split("\n\n"))}


def on_hosts(hosts, *flags, slots=1, **options):
    words = ["doctor", "--device", "cpu", *flags, "--", "--hostfile", hosts.hostfile(slots)]
    return hosts.front.run(program("shoal"), *words, env=hosts.env, **options)


def test_every_rank_tries_every_transport():
    report = sections(shoal("doctor", "--device", "cpu", "--ranks", 3).stdout)
    assert len(re.findall(r"rank \d on \S+: .*cores .*\n +reads [\d.]+ GB/s", report["Ranks"])) == 3
    for transport in ("MPI", "UCX"):
        assert "all 3 ranks" in report[transport]
        assert [pair[:2] for pair in re.findall(LINK, report[transport])] == [
            ("0", "1"),
            ("0", "2"),
        ]
    assert "Faults" not in report


def test_under_a_launcher_that_binds_too_tightly():
    flags = ["-np", 1, "--bind-to", "hwthread"]
    report = mpirun(*flags, program("shoal"), "doctor", "--device", "cpu").stdout
    if int(run("nproc").stdout) < 2:
        pytest.skip("needs two cores")
    assert "--bind-to none" in sections(report)["To be faster"]


def test_across_hosts_it_measures_the_chosen_link(hosts):
    """The links are held to 50 MB/s, which shared memory or the other link would exceed."""
    if not shutil.which("tc", path="/usr/sbin:/sbin"):
        pytest.skip("needs tc")
    limit = ["root", "tbf", "rate", "400mbit", "burst", "256kb", "latency", "1s"]
    for node in hosts.nodes:
        added = node.run("/sbin/tc", "qdisc", "add", "dev", "eth1", *limit, check=False)
        if added.returncode:
            pytest.skip(f"cannot limit a link's rate: {added.stderr.strip()}")
    report = sections(on_hosts(hosts, "--interface", "eth1").stdout)
    for transport in ("MPI", "UCX"):
        ((*pair, _, rate),) = re.findall(LINK, report[transport])
        assert pair == ["0", "1", "node1", "node2"]
        assert 0 < float(rate) < 0.06
    assert "node2 has no active RDMA port" in report["To be faster"]
    assert "--interface" not in report["To be faster"]


def test_a_dead_link(hosts):
    with hosts.apart("eth0"):
        result = on_hosts(hosts, "--interface", "eth0", "--link-timeout", 2, check=False)
    assert result.returncode == 1
    assert "could not reach rank" in result.stderr.splitlines()[-1]
    assert not hosts.processes()


def test_a_transport_that_fails():
    broken = ["--", "--mca", "pml", "ob1", "-x", "UCX_TLS=rc"]
    result = shoal("doctor", "--device", "cpu", *broken, check=False)
    assert result.returncode == 1
    report = sections(result.stdout)
    assert "all 2 ranks" in report["MPI"]
    assert "UCX failed for rank 0" in report["Faults"]
    assert "UCX_TLS" in result.stderr.splitlines()[-1]


@pytest.mark.gpu
def test_gpus():
    printed = shoal("doctor", "--device", "cuda", "--ranks", 2).stdout
    print(printed)
    report = sections(printed)
    health = r"GPU \d .* at \S+; cores .*\n +reads (\S+) GB/s; \d+ of \d+ MHz, .* ECC .*; driver \d"
    assert len(re.findall(health, report["Ranks"])) == 2
    for transport in ("MPI", "NCCL", "UCX"):
        assert len(re.findall(LINK, report[transport])) == 1


def test_the_report_as_json():
    report = json.loads(shoal("doctor", "--device", "cpu", "--json").stdout)
    assert [rank["read_bytes_per_second"] > 0 for rank in report["ranks"]] == [True, True]
    assert [transport["links"][0]["ranks"] for transport in report["transports"]] == [[0, 1]] * 2
    assert report["faults"] == []

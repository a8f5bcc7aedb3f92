"""Runs time_dispatch between two hosts made of namespaces, so over TCP. It needs root.

PYTHONPATH=tests .venv/bin/python tests/comm/time_between_hosts.py
"""

from harness import program
from harness.hosts import make_hosts

MPI = "--allow-run-as-root --bind-to none --mca pml ob1 --mca mpi_yield_when_idle 1"
ONE_LINK = "--mca btl_tcp_if_include eth0 -x UCX_NET_DEVICES=eth0"

with make_hosts() as hosts:
    flags = [*MPI.split(), *ONE_LINK.split(), "--hostfile", hosts.hostfile(1)]
    timed = hosts.front.run("mpirun", *flags, program("time_dispatch"), env=hosts.env)
    print(timed.stdout, end="")

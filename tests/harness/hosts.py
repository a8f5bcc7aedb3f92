"""Several hosts on one machine, as namespaces: `front`, `node1` and `node2`.

Each has its own name, network, /dev/shm and two links: eth0, where names resolve, and eth1. Files
are shared, as on a cluster. The nodes have process ids of their own too, so nothing on `front` can
end their processes but through a launcher. No namespace has a name, and each is held by a process
that ends with this one: nothing is left on the machine, and any number of rigs can run at once.
"""

import contextlib
import ctypes
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import pytest

from harness.programs import run

NAMES = ["front", "node1", "node2"]
LINKS = {"eth0": "10.0.0", "eth1": "10.0.1"}  # each a /24

# UCX and hwloc find the links under /sys. As a node's first process, bash reaps its orphans.
HOLDER = """
set -e
echo "$1" >/proc/sys/kernel/hostname
mount --bind "$2" /etc/hosts
mount -t tmpfs none /dev/shm
mount -t sysfs none /sys
ip link set lo up
echo ready
read -r
"""


class _TransportOnHost(httpx.HTTPTransport):
    """Connects from a thread that has entered a host's network. The socket then stays there."""

    def __init__(self, network: Path):
        super().__init__(limits=httpx.Limits(max_connections=None))
        self._network = network

    def _send_from_host(self, request: httpx.Request) -> httpx.Response:
        with self._network.open("rb") as network:
            assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
        return super().handle_request(request)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._send_from_host, request).result()


class Host:
    def __init__(self, name: str, names_file: Path):
        self.name = name
        spaces = ["--net", "--uts", "--ipc", "--mount"]
        own_pids = [] if name == "front" else ["--pid", "--kill-child", "--mount-proc"]
        self._holder = subprocess.Popen(
            ["unshare", *spaces, *own_pids, "bash", "-c", HOLDER, "holder", name, names_file],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        assert self._holder.stdout
        if (line := self._holder.stdout.readline()) != "ready\n":
            self.close()
            pytest.skip(f"cannot make hosts from namespaces, which needs root: {line.strip()}")
        self.pid = self._holder.pid
        self._network = Path(f"/proc/{self.pid}/ns/net").readlink()
        # The words that run a command on this host. On `front`, the command keeps their process id.
        self.enter = ["nsenter", f"--target={self.pid}", *spaces, "--wd=/"]
        if own_pids:
            self.enter.append(f"--pid=/proc/{self.pid}/ns/pid_for_children")
        self.count_as_its_own()

    def count_as_its_own(self) -> None:
        """Leaves what runs now, such as a daemon, out of `processes`."""
        self._own_processes = set(self.all_processes())

    def address(self, link: str = "eth0") -> str:
        return address_of(self.name, link)

    def run(self, *command: object, **options: Any) -> subprocess.CompletedProcess[str]:
        return run(*self.enter, *command, **options)

    def http_transport(self) -> httpx.HTTPTransport:
        """For a client on this host. It cannot look up the hosts' names."""
        return _TransportOnHost(Path(f"/proc/{self.pid}/ns/net"))

    def ip(self, *commands: str) -> None:
        self.run("ip", "-batch", "-", stdin="\n".join(commands))

    def sent_bytes(self, link: str = "eth0") -> int:
        for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines():
            name, _, counters = line.partition(":")
            if name.strip() == link:
                return int(counters.split()[8])
        raise KeyError(link)

    def all_processes(self) -> dict[int, str]:
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (folder / "ns/net").readlink() == self._network:
                    found[int(folder.name)] = (folder / "exe").readlink().name
        return found

    def processes(self) -> dict[int, str]:
        """The name of each process that was started here, by the id that the test can signal."""
        found = self.all_processes()
        return {pid: name for pid, name in found.items() if pid not in self._own_processes}

    def close(self) -> None:
        self._holder.communicate(timeout=60)


def address_of(name: str, link: str) -> str:
    return f"{LINKS[link]}.{NAMES.index(name) + 1}"


class Hosts:
    """`front` is also the switch: its links are bridges, with a cable to each node."""

    def __init__(self, folder: Path, front: Host, *nodes: Host):
        self.folder, self.front, self.nodes = folder, front, nodes
        self.all = (front, *nodes)
        for link in LINKS:
            front.ip(f"link add name {link} type bridge")
            for node in nodes:
                port = f"{node.name}-{link}"
                front.ip(
                    f"link add name {port} type veth peer name {link} netns {node.pid}",
                    f"link set {port} master {link} up",
                )
            for host in self.all:
                host.ip(f"address add {host.address(link)}/24 dev {link}", f"link set {link} up")

        # It stands in for ssh, which also brings no variables along.
        agent = folder / "agent"
        cases = "".join(
            f'{node.name}) exec {shlex.join(node.enter)} sh -c "$*" ;;\n' for node in nodes
        )
        agent.write_text(
            "#!/bin/sh\n"
            "unset $(env | grep -oE '^(SHOAL|OMPI|UCX|NCCL)_[A-Za-z0-9_]*')\n"
            f"host=$1\nshift\ncase $host in\n{cases}esac\n"
            'echo "ssh: Could not resolve hostname $host" >&2\nexit 255\n'
        )
        agent.chmod(0o755)
        # For mpirun on `front`.
        self.env = {"OMPI_MCA_plm_rsh_agent": str(agent), "OMPI_MCA_plm_rsh_no_tree_spawn": "1"}

    def hostfile(self, slots: int) -> Path:
        """Of the two nodes, with this many ranks on each."""
        path = self.folder / f"hosts-{slots}"
        path.write_text("".join(f"{node.name} slots={slots}\n" for node in self.nodes))
        return path

    @contextlib.contextmanager
    def cut(self, node: Host, link: str) -> Iterator[None]:
        """The switch drops the node's packets on this link, which still looks up to the node."""
        self.front.ip(f"link set {node.name}-{link} nomaster")
        try:
            yield
        finally:
            self.front.ip(f"link set {node.name}-{link} master {link}")
            for host in self.all:
                host.ip(f"neighbour flush dev {link}")

    @contextlib.contextmanager
    def apart(self, link: str) -> Iterator[None]:
        """On this link the nodes reach `front`, but not each other."""
        isolate = [f"link set {node.name}-{link} type bridge_slave isolated" for node in self.nodes]
        self.front.ip(*(f"{command} on" for command in isolate))
        try:
            yield
        finally:
            self.front.ip(*(f"{command} off" for command in isolate))
            for node in self.nodes:
                node.ip(f"neighbour flush dev {link}")

    @contextlib.contextmanager
    def limited(self, bytes_per_second: float) -> Iterator[None]:
        """Each node sends at most this fast on each link. TCP's headers count. The bucket holds
        one frame: a larger one would let a short message cross at once."""
        bucket = f"tbf rate {8 * bytes_per_second:.0f}bit burst 1600 limit 64mb".split()
        ends = [(node, link) for node in self.nodes for link in LINKS]
        for node, link in ends:
            node.run("tc", "qdisc", "add", "dev", link, "root", *bucket)
        try:
            yield
        finally:
            for node, link in ends:
                node.run("tc", "qdisc", "del", "dev", link, "root")

    def processes(self) -> list[str]:
        """What runs on the nodes."""
        return sorted(name for node in self.nodes for name in node.processes().values())


@contextlib.contextmanager
def make_hosts() -> Iterator[Hosts]:
    """Skips the test if this process may not make namespaces."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-hosts-")))
        names_file = folder / "names"
        lines = [f"{address_of(name, 'eth0')} {name}\n" for name in NAMES]
        names_file.write_text("".join(["127.0.0.1 localhost\n", *lines]))
        made = [stack.enter_context(contextlib.closing(Host(name, names_file))) for name in NAMES]
        yield Hosts(folder, *made)

"""Starts `shoal serve`, and checks that it leaves nothing behind."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import httpx

from harness.hosts import Hosts
from harness.programs import environment, program, run, wait_until

# Every descendant inherits this variable, so even an orphan can be told from others' processes.
TAG_VARIABLE = "TEST_CLUSTER_TAG"


def tagged_processes(tag: Path) -> dict[int, str]:
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"{TAG_VARIABLE}={tag}".encode() in (folder / "environ").read_bytes().split(b"\0"):
                found[int(folder.name)] = (folder / "exe").readlink().name
    return found


class Cluster:
    """One `shoal serve`. `http`, `url`, `rpc` and `api_key` are set once it is ready."""

    http: httpx.Client
    url: str
    rpc: str
    api_key: str

    def __init__(
        self, folder: Path, arguments: list[str], env: Mapping[str, str] | None, hosts: Hosts | None
    ):
        self.run_dir = folder / "run"
        self._log = folder / "log"
        # Later flags win, so a test can overrule these.
        defaults = ["--run-dir", str(self.run_dir), "--http", "127.0.0.1:0", "--device", "cpu"]
        self.enter = hosts.front.enter if hosts else []
        if hosts:
            env = {**hosts.env, **(env or {})}
        self._transport = hosts.front.http_transport() if hosts else None
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*self.enter, program("shoal"), "serve", *defaults, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment({"TMPDIR": str(folder), **(env or {}), TAG_VARIABLE: str(folder)}),
                start_new_session=True,
            )

    def log(self) -> str:
        """All that the cluster has written so far, less one harmless line of mpirun's: it sets its
        ssh's process group from both sides of the fork, and warns if the child was quicker."""
        lost_race = r"(?m)^.*plm:rsh: Warning: setpgid.* failed in parent .*\n"
        return re.sub(lost_race, "", self._log.read_text(errors="replace"))

    def processes(self) -> dict[int, str]:
        """The name of each live process of this cluster, by id."""
        return tagged_processes(self.run_dir.parent)

    def wait_ready(self, timeout: float = 300) -> None:
        def is_ready() -> bool:
            assert self.process.poll() is None, f"the cluster did not start:\n{self.log()}"
            return "\nServing " in self.log()

        wait_until(is_ready, "the cluster to start", timeout)
        found = json.loads((self.run_dir / "cluster.json").read_text())
        self.url, self.rpc, self.api_key = found["http"], found["rpc"], found["api_key"]
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.api_key}"},
            timeout=300,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
            verify=False,  # there is no TLS, and loading the certificates is slow
            transport=self._transport,
        )

    def post(self, route: str, **body: Any) -> Any:
        """The JSON answer to a request that must succeed."""
        response = self.http.post(route, json=body)
        assert response.status_code == 200, f"{response.status_code}: {response.text}"
        return response.json()

    def shoal(self, command: str, *words: object, **options: Any) -> subprocess.CompletedProcess:
        """Runs a client subcommand against this cluster."""
        words = (command, "--run-dir", self.run_dir, *words)
        return run(*self.enter, program("shoal"), *words, **options)

    def status(self) -> Any:
        return json.loads(self.shoal("status", "--json").stdout)

    def stop(self, timeout: float = 90) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        return self.process.wait(timeout)

    def kill(self) -> None:
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def launch(
    *arguments: object, env: Mapping[str, str] | None = None, hosts: Hosts | None = None
) -> Iterator[Cluster]:
    """Runs `shoal serve ARGUMENTS`, without waiting for it. On leaving, a cluster that still runs
    must stop cleanly, and no process may be left."""
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
        cluster = Cluster(Path(folder), [str(word) for word in arguments], env, hosts)
        try:
            yield cluster
            if cluster.process.returncode is None:
                status = cluster.stop()
                assert status == 0, f"shoal serve exited with {status}"
            if hosts:
                # The cluster that it has joined may still have ranks there.
                left = cluster.processes if "--join" in arguments else hosts.processes
                wait_until(lambda: not left(), "the nodes' processes to end", 10)
            assert cluster.processes() == {}, f"left behind: {cluster.processes()}"
        except BaseException:
            print(cluster.log(), file=sys.stderr)
            raise
        finally:
            cluster.kill()


@contextlib.contextmanager
def serve(
    *arguments: object,
    env: Mapping[str, str] | None = None,
    hosts: Hosts | None = None,
    timeout: float = 300,
) -> Iterator[Cluster]:
    """A cluster that can answer: `with serve(model, "--ranks", 2) as cluster`. It listens on a free
    port, and computes on the CPU unless given `--device cuda`. With `hosts`, it and its clients
    run on `hosts.front`, and `"--", "--hostfile", hosts.hostfile(2)` puts ranks on the nodes."""
    with launch(*arguments, env=env, hosts=hosts) as cluster:
        cluster.wait_ready(timeout)
        with cluster.http:
            yield cluster


def failed_start(
    *arguments: object, env: Mapping[str, str] | None = None, hosts: Hosts | None = None
) -> str:
    """The one message with which `shoal serve ARGUMENTS` must refuse to start."""
    # mpirun would sleep for a second or two over ranks that have already gone.
    env = {"OMPI_MCA_odls_base_sigkill_timeout": "0", **(env or {})}
    with launch(*arguments, env=env, hosts=hosts) as cluster:
        assert cluster.process.wait(120) > 0
        lines = cluster.log().splitlines()
        assert [line for line in lines if "error: " in line] == lines[-1:]
        assert not any(line.startswith("-----") or "mpirun detected" in line for line in lines)
        assert not (cluster.run_dir / "cluster.json").exists()
        return lines[-1]

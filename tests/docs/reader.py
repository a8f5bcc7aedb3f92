"""Types a page's commands into bash, one after another, in a home folder that holds a checkout."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE
from stand_ins import provide

from harness import BUILD_DIR, ROOT, run, wait_until
from harness.cluster import TAG_VARIABLE, tagged_processes
from harness.programs import environment
from harness.slurm import Slurm

LONGEST_COMMAND = 3600  # seconds
SERVER = re.compile(r"shoal serve |shoal-coordinator |shoal-worker ")
CLIENT = re.compile(
    r"shoal (chat|env|bench|video|verify record|keys share)|shoal batch (?!.*--(serve|model))"
    r"|--join|curl |\./ask"
)
# These take the run directory, or Slurm's nodes, so the cluster before them ends first.
TAKES_OVER = re.compile(r"shoal serve (?!.*--join)|shoal-coordinator |--slurm|^s(batch|run) ")


@dataclass
class Running:
    command: str
    process: subprocess.Popen[bytes]
    log: Path

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def must_succeed(self, timeout: float = LONGEST_COMMAND) -> None:
        status = self.process.wait(timeout)
        assert status == 0, f"`{self.command}` exited with {status}:\n{self.output()[-4000:]}"


class Reader:
    """Variables and functions last from one command to the next, and the working folder does not.
    A server stays up, as in a terminal of its own; a client that finds none gets one of MODEL."""

    def __init__(self, home: Path, variables: Mapping[str, str], slurm: Slurm | None):
        self.home, self.slurm, self.trained = home, slurm, False
        self._found = home / ".local/state/shoal/run/cluster.json"
        self._background: list[Running] = []
        self._has_job, self._count = False, 0
        folders = [home / "build/bin", home / "build/tests/bin", Path(sys.executable).parent]
        kept = {name: value for name, value in environment().items() if "XDG_" not in name}
        self._env = kept | (slurm.env | slurm.hosts.env if slurm else {"SHOAL_HTTP": "127.0.0.1:0"})
        self._env |= {
            "HOME": str(home),
            "PATH": ":".join([*map(str, folders), self._env["PATH"]]),
            "HF_HUB_CACHE": HF_HUB_CACHE,
            "CURL_HOME": str(home),
            "CUDA_VISIBLE_DEVICES": "",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "PYTEST_ADDOPTS": "--collect-only",  # the suite runs those tests itself
            TAG_VARIABLE: str(home),
            **variables,
        }
        (home / ".curlrc").write_text("fail\nsilent\nshow-error\n")
        (home / ".shell").touch()

    def _start(self, command: str, script: str) -> Running:
        self._count += 1
        log = self.home / f".output-{self._count}"
        folder = self.home / ("tests" if command.startswith("python -m ") else "")
        script = f"source ~/.shell; cd {shlex.quote(str(folder))}; set -aeo pipefail\n{script}"
        enter = self.slurm.hosts.front.enter if self.slurm else []
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*enter, "bash", "-c", script],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=self._env,
                start_new_session=True,
            )
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(b"Hello\n")
        return Running(command, process, log)

    def _run(self, command: str) -> None:
        self._start(command, f"{command}\n(declare -px; declare -f) >~/.shell").must_succeed()

    def _await_cluster(self, server: Running | None) -> None:
        def is_ready() -> bool:
            assert not server or server.process.poll() is None, server and server.output()
            joins = server and "--join" in server.command
            return "\nServing " in server.output() if server and joins else self._found.exists()

        wait_until(is_ready, "the cluster", 600)
        makes_video = server and "minimax" in server.command.lower()
        self._run("shoal status" if makes_video else "shoal generate --max-tokens 2 Hello")

    def type(self, command: str) -> None:
        if TAKES_OVER.search(command):
            self.stop_servers()
        elif CLIENT.search(command) and not self._found.exists():
            self.type("shoal serve MODEL")
        provide(command, self.home, self.trained)
        if SERVER.search(command) or command.endswith("&"):
            started = self._start(command, f"exec env {command.removesuffix('&')}")
            self._background.append(started)
            self._env.setdefault("FIRST_SERVER", str(started.process.pid))
            if not command.endswith("&"):
                self._await_cluster(started)
        else:
            self._run(command)
            if re.match(r"sbatch .* serve ", command):
                self._has_job = True
                self._await_cluster(None)

    def servers_output(self) -> str:
        return "".join(server.output() for server in self._background)

    def stop_servers(self) -> None:
        while self._background:
            last = self._background.pop()
            if SERVER.search(last.command):
                leaves = last.command.startswith("mpirun")
                last.process.send_signal(signal.SIGUSR1 if leaves else signal.SIGTERM)
            last.must_succeed(600)
        if self.slurm and self._has_job:
            self.slurm.run("scancel", "--me")
            self.slurm.wait_idle()
            self._has_job = False


def check_out(home: Path, built: bool) -> None:
    """A copy, since commands write into it."""
    listing = run("git", "-C", ROOT, "ls-files", "-z", "-co", "--exclude-standard").stdout
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, home / name)
    run("git", "init", home)
    (home / ".venv").symlink_to(sys.prefix)
    (home.parent / "shared").symlink_to(ROOT.parent / "shared")
    if built:
        (home / "build").symlink_to(BUILD_DIR)


@contextlib.contextmanager
def reading(home: Path, variables: Mapping[str, str], slurm: Slurm | None) -> Iterator[Reader]:
    reader = Reader(home, variables, slurm)
    try:
        yield reader
        reader.stop_servers()
    finally:
        for pid in tagged_processes(home):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

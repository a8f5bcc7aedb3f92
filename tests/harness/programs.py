"""Finds and runs the built programs."""

import functools
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("SHOAL_BUILD_DIR", ROOT / "build")).resolve()
LONG = pytest.mark.skipif(not os.environ.get("SHOAL_TEST_LONG"), reason="needs SHOAL_TEST_LONG=1")


@functools.cache
def has_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    return listing.stdout.startswith("GPU ")


def program(name: str) -> Path:
    for folder in "bin", "tests/bin":
        if (path := BUILD_DIR / folder / name).exists():
            return path
    raise FileNotFoundError(f"{BUILD_DIR} has no {name}; run tests/run, or set SHOAL_BUILD_DIR")


def need_installable_build() -> None:
    """Skips the test on a packed build, and on one with sanitizers."""
    cache = BUILD_DIR / "CMakeCache.txt"
    if not cache.exists() or "SHOAL_SANITIZE:STRING=" not in cache.read_text().splitlines():
        pytest.skip("needs the whole build folder, without sanitizers")


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """This process's variables, less the developer's own settings and Slurm job."""
    theirs = ("SHOAL_", "SLURM_", "SBATCH_", "PMIX_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    return kept | {"SHOAL_SETTINGS_FILE": os.devnull} | dict(extra or {})


def run(
    *command: object,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    check: bool = True,
    timeout: float = 300,
) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(
        [str(word) for word in command],
        input=stdin,
        env=environment(env),
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
    )
    if check and result.returncode != 0:
        raise AssertionError(f"{result.args} exited with {result.returncode}:\n{result.stderr}")
    return result


def mpirun(*arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
    """With a scratch folder of its own: mpiruns race to make and to remove a common one."""
    with tempfile.TemporaryDirectory(prefix="mpi-") as scratch:
        flags = "--allow-run-as-root", "--oversubscribe", "--mca", "orte_tmpdir_base", scratch
        return run("mpirun", *flags, *arguments, **options)


def shoal(*arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs the `shoal` command; the options are those of `run`."""
    return run(program("shoal"), *arguments, **options)


def wait_until(
    condition: Callable[[], object], what: str, timeout: float = 30, pause: float = 0.02
) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(pause)

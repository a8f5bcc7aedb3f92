"""`shoal bench` and `shoal profile`, side by side."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.cluster import Cluster
from harness.programs import wait_until


def bench(cluster: Cluster, *flags: object) -> Any:
    return json.loads(cluster.shoal("bench", "--json", *flags, timeout=3600).stdout)


@dataclass
class Profile:
    table: str = ""
    ranks: list[Any] = field(default_factory=list)


@contextlib.contextmanager
def profiling(cluster: Cluster, *flags: object, teams: int = 1) -> Iterator[Profile]:
    """Profiles the work that the block sends. The result is filled in when the block ends."""
    profile = Profile()

    def orders() -> int:
        return cluster.log().count("profiling up to")

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        saved, wanted = Path(folder) / "profile.json", orders() + teams
        command = pool.submit(cluster.shoal, "profile", "--save", saved, *flags, timeout=3600)
        wait_until(lambda: orders() >= wanted or command.done(), "the leaders to take the order")
        yield profile
        profile.table = command.result().stdout
        profile.ranks = json.loads(saved.read_text())["ranks"]

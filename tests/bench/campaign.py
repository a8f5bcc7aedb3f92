"""What the sections share: the options, the cluster that is running, and the figures so far."""

import argparse
import contextlib
import json
import time
from pathlib import Path
from typing import Any

from bench import models
from harness import Cluster, serve


class LackingError(Exception):
    """What a section needs and this host has not got."""


class Campaign:
    def __init__(self, options: argparse.Namespace, scratch: Path):
        self.options, self.scratch = options, scratch
        self.out: Path = options.out
        self.small: bool = options.rehearse
        self.figures: list[dict[str, Any]] = []
        self.results: dict[str, Any] = {}  # what one section leaves for a later one
        self.section = ""
        self._running = contextlib.ExitStack()
        self._clusters: dict[str, Cluster] = {}

    def tokens(self, count: int) -> int:
        """A prompt's length, which a rehearsal cuts."""
        return min(count // 128, 512) if self.small else count

    def model(self, name: str, family: str, changes: dict[str, Any]) -> Path:
        if self.small:
            changes = changes | models.SMALL[family]
        folder = self.scratch / name
        return folder if folder.exists() else models.write_model(folder, family, changes)

    def cluster(self, model: Path, *flags: object) -> Cluster:
        """The GPU holds one at a time. Sections that ask for the same model share it."""
        if model.name not in self._clusters:
            self.stop_cluster()
            began = time.monotonic()
            device = ["--device", "cpu" if self.small else "cuda", "--random-weights"]
            cluster = self._running.enter_context(
                serve(model, *device, *flags, *self.options.flags)
            )
            self._running.callback(lambda: self.keep(f"{model.name}.log", cluster.log()))
            self._clusters[model.name] = cluster
            print(f"# {model.name} started in {time.monotonic() - began:.1f} s", flush=True)
        return self._clusters[model.name]

    def stop_cluster(self) -> None:
        self._clusters.clear()
        self._running.close()

    def keep(self, name: str, content: Any) -> None:
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        (self.out / name).write_text(text)

    def note(self, figure: str, measured: str, target: str = "") -> None:
        """Written at once, so that a run that is cut short keeps what it has."""
        self.figures.append(
            {"section": self.section, "figure": figure, "measured": measured, "target": target}
        )
        rows = [f"| {f['figure']} | {f['measured']} | {f['target']} |" for f in self.figures]
        print(rows[-1], flush=True)
        self.keep("figures.json", self.figures)
        self.keep("figures.md", "\n".join(["| | measured | target |", "|---|---|---|", *rows, ""]))

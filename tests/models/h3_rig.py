"""Runs MiniMax-H3's jobs with no coordinator, through h3_job.c."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from harness import mpirun, program

UNBOUND = "--bind-to", "none"


@dataclass
class Task:
    """`inputs` has int32 `tokens`, and may have float32 `condition` (the denoiser then runs alone),
    `latents` (audio rows, then video rows) and `keyframes`, and bool `image_tokens`."""

    model: Path
    inputs: Mapping[str, np.ndarray]
    width: int
    height: int
    frames: int
    passes: int
    seed: int = 0
    flow_shift: float = 0
    audio_flow_shift: float = 0
    first_frame: bool = False
    last_frame: bool = False
    exact: bool = True
    flags: list[object] = field(default_factory=list)  # the worker's


def read_streams(folder: Path, name: str, task: Task, ranks: int) -> np.ndarray:
    """[passes][rows x width], from each rank's rows."""
    shares = []
    for rank in range(ranks):
        values = np.fromfile(folder / f"{name}.{rank}.streams", "<u4" if task.exact else "<u2")
        values = values if task.exact else values.astype("<u4") << 16
        shares.append(values.view("<f4").reshape(task.passes, -1))
    return np.concatenate(shares, axis=1)


def read_results(folder: Path, name: str, task: Task, ranks: int) -> dict[str, np.ndarray]:
    results = {"streams": read_streams(folder, name, task, ranks)}
    for part in "noise", "velocities", "final":
        copies = {(folder / f"{name}.{rank}.{part}").read_bytes() for rank in range(ranks)}
        if len(copies) > 1:
            raise AssertionError(f"the ranks disagree on the {part} of {name}")
        results[part] = np.frombuffer(copies.pop(), np.float32)
    results["velocities"] = results["velocities"].reshape(task.passes, -1)
    if "condition" not in task.inputs:
        frames = np.fromfile(folder / f"{name}.0.frames", np.uint8)
        results["frames"] = frames.reshape(task.frames, task.height, task.width, 3)
        results["sound"] = np.fromfile(folder / f"{name}.0.sound", np.float32).reshape(-1, 2)
    return results


def run_jobs(
    folder: Path,
    tasks: Mapping[str, Task],
    ranks: int = 1,
    device: str = "cpu",
    transport: str = "mpi",
) -> dict[str, dict[str, np.ndarray]]:
    """By task: the seed's `noise`, each pass's `velocities` and `streams` after the last block, the
    `final` latents, and from a whole model `frames` and `sound`. `folder` is new or empty."""
    folder.mkdir(exist_ok=True)
    described = {}
    for name, task in tasks.items():
        flags = ["--model", task.model, "--precision", "exact" if task.exact else "native"]
        plain = {key: value for key, value in vars(task).items() if key not in ("model", "inputs")}
        described[name] = plain | {"flags": [str(word) for word in (*flags, *task.flags)]}
        for part, values in task.inputs.items():
            values.tofile(folder / f"{name}.{part}")
    (folder / "tasks.json").write_text(json.dumps(described))
    mpirun(*UNBOUND, "-np", ranks, program("h3_job"), folder, device, transport, timeout=900)
    return {name: read_results(folder, name, task, ranks) for name, task in tasks.items()}

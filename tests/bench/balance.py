"""Counts the rows that each rank's experts compute, with and without --balance-experts.

cd tests && python -m bench.balance [--layouts 8x1 4x4] [--rows 2048]

A small model with 256 experts runs on real CPU ranks. Its picks are those of the synthetic routers,
and the saved usage is what a start on other sequences of the same routers has counted.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from bench import models
from bench.routers import ROUTERS
from harness import Cluster, serve, wait_until
from harness.measuring import profiling

EXPERTS, PICKS, WIDTH, HIDDEN, STEPS = 256, 6, 32, 32, 3
# The model's layers, two of each. A step's rows are each of another sequence, or all of one.
KINDS = [(router, rows) for rows in ("many sequences", "one prompt") for router in ("mild", "hard")]
EACH = 2


def write_model(folder: Path, layers: int, experts: int) -> Path:
    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": HIDDEN, "head_dim": 16}
    counts = {"num_hidden_layers": layers, "num_experts": experts, "num_experts_per_tok": PICKS}
    return models.write_model(folder, "qwen3_moe", models.QWEN3_SMALL | sizes | counts)


def write_picks(path: Path, picks: list[NDArray] | NDArray) -> Path:
    save_file({f"layers.{i}.expert_ids": layer.copy() for i, layer in enumerate(picks)}, path)
    return path


def draw_picks(popularity: NDArray, rows: int, seed: int) -> list[NDArray]:
    draw, layers = np.random.default_rng(seed), []
    for index, g in enumerate(popularity):
        router, kind = KINDS[index // EACH]
        sequences = rows if kind == "many sequences" else 1
        picks = ROUTERS[router].picks(np.tile(g, (sequences, 1)), rows // sequences, PICKS, draw)
        layers.append(picks.reshape(rows, PICKS))
    return layers


def rows_by_rank(cluster: Cluster, tokens: int, teams: int, trace: Path) -> NDArray:
    """[steps, layers, ranks]: a prompt's picks that each rank computed, by its profile."""
    with profiling(cluster, "--trace", trace, teams=teams):
        cluster.post("/v1/completions", prompt=[i % 499 for i in range(tokens)], max_tokens=1)
    found: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for event in json.loads(trace.read_text())["traceEvents"]:
        if event["name"] == "experts" and "flops" in event.get("args", {}):
            rows = event["args"]["flops"] // (6 * WIDTH * HIDDEN)
            found[event["pid"]][event["args"]["step"]].append(rows)
    counts = np.array([list(steps.values()) for steps in found.values()]).transpose(1, 2, 0)
    assert (counts.sum(axis=(0, 2)) == tokens * PICKS).all(), "a pick was lost, or computed twice"
    return counts


def busiest_over_mean(counts: NDArray) -> float:
    """Every layer of every step waits for its own busiest rank."""
    return float(counts.max(axis=-1).sum() / counts.mean(axis=-1).sum())


def compare(scratch: Path, layout: str, rows: int) -> None:
    dp, tp = map(int, layout.split("x"))
    tokens, usage = STEPS * rows, scratch / f"usage-{layout}.json"
    common = [scratch / "model", "--random-weights", "--dp", dp, "--tp", tp, "--whole-experts"]
    common += ["--threads", 1, "--max-rows", rows, "--cache-tokens", 2 * tokens]

    with serve(*common, "--impose-picks", scratch / "past", "--expert-usage", usage) as cluster:
        cluster.post("/v1/completions", prompt=[1] * tokens, max_tokens=1)

        def are_counted() -> bool:
            layers = cluster.http.get("/status/experts").json()["total"]
            return bool(layers) and sum(layers[0]) == tokens * PICKS

        wait_until(are_counted, "the counts")
    saved = usage.read_text()
    for copies in None, 0, 1, 2, 8, 16:
        usage.write_text(saved)
        flags: list[object] = ["--impose-picks", scratch / "present", "--expert-usage", usage]
        flags += [] if copies is None else ["--balance-experts", "--expert-copies", copies]
        with serve(*common, *flags) as cluster:
            counts = rows_by_rank(cluster, tokens, dp, scratch / "trace")
        kinds = np.split(counts, len(KINDS), axis=1)
        figures = " | ".join(f"{busiest_over_mean(kind):.2f}" for kind in kinds)
        placement = "by id" if copies is None else f"balanced, {copies} more a rank"
        print(f"| dp {dp} × tp {tp} | {placement} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.balance", description=__doc__)
    parser.add_argument("--layouts", nargs="+", default=["8x1", "4x4"], metavar="DPxTP")
    parser.add_argument("--rows", type=int, default=2048, help="in a step")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, layers = Path(name), EACH * len(KINDS)
        write_model(scratch / "model", layers, EXPERTS)
        popularity = np.random.default_rng(0).standard_normal((layers, EXPERTS), "f4")
        for seed, period in enumerate(["past", "present"], 1):
            write_picks(scratch / period, draw_picks(popularity, STEPS * options.rows, seed))
        print("The busiest rank's rows over the mean (target: 1.15)")
        print("| layout | experts | " + " | ".join(", ".join(kind) for kind in KINDS) + " |")
        for layout in options.layouts:
            compare(scratch, layout, options.rows)


if __name__ == "__main__":
    main()

"""Two CPU ranks on two hosts made of namespaces, over a rate-limited link. It needs root.

cd tests && python -m bench.links [stages] [halves] [plan] [--rounds 3]

Weights are random. Each figure stands beside what `shoal plan` predicts from this host's measured
rates and the link's. Other work can only slow a round, so the best counts.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from bench import models
from harness import serve
from harness.hosts import make_hosts
from harness.measuring import bench, plan

MODEL = {
    "vocab_size": 4096,
    "hidden_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 1024,
}
COMMON = ["--random-weights", "--threads", 1, "--cache-tokens", "8K", "--no-prefix-cache"]
COMMON += ["--step-budget", 0]
PROMPT, STREAMS = 512, 16
PAYLOAD = 1448 / 1514  # of a full Ethernet frame


def lengths(tokens: int, answer: int, streams: int) -> list[object]:
    return ["--input-tokens", tokens, "--output-tokens", answer, "--concurrency", streams]


class Rig:
    def __init__(self, scratch: Path, rounds: int):
        self.model = models.write_model(scratch / "model", "qwen3_moe", MODEL)
        self.hardware, self.rounds = scratch / "host.json", rounds
        # A core is a host here.
        trials = [plan(self.model, *COMMON, "--hardware", "cpu")["hardware"] for _ in range(rounds)]
        best = {key: max(host[key] for host in trials) for key in trials[0] if key != "like"}
        for key in "operation_seconds", "row_seconds":
            best[key] = min(host[key] for host in trials)
        # It is a difference of two times, so other work can also lower it.
        best["staging_seconds"] = statistics.median(host["staging_seconds"] for host in trials)
        self.hardware.write_text(json.dumps(best | {"like": "cpu", "ranks_per_host": 1}))

    def predict(self, flags: list[object], rate: float, load: list[object]) -> Any:
        link = ["--hardware", self.hardware, "--hardware-set", f"network_rate={PAYLOAD * rate}"]
        return plan(self.model, *COMMON, *flags, *link, *load)["layouts"][0]

    def row(
        self, flags: list[object], rate: float, cluster_flags: list[object], **where: Any
    ) -> None:
        """A prompt's first token, and a token of one stream and of many."""
        cases = [
            (lengths(PROMPT, 1, 1), "first_token_ms", "prefill", "first_token_ms"),
            (lengths(16, 16, 1), "gap_ms", "one_sequence", "step_ms"),
            (lengths(4, 16, STREAMS), "gap_ms", "batch", "step_ms"),
        ]
        cells = []
        with serve(self.model, *COMMON, *flags, *cluster_flags, **where) as cluster:
            for load, timed, part, predicted in cases:
                requests = ["--requests", load[-1]]
                ms = min(bench(cluster, *load, *requests)[timed]["p50"] for _ in range(self.rounds))
                cells.append(f"{ms:,.1f} / {self.predict(flags, rate, load)[part][predicted]:,.1f}")
        link = f"{8e-6 * rate:,.0f} Mbit/s" if where else "none"
        print(f"| `{' '.join(map(str, flags))}` | {link} | {' | '.join(cells)} |", flush=True)

    def across(self, rate: float, *layouts: list[object]) -> None:
        with make_hosts() as hosts, hosts.limited(rate):
            for flags in layouts:
                placed: list[object] = [
                    "--interface",
                    "eth0",
                    "--",
                    "--hostfile",
                    hosts.hostfile(1),
                ]
                self.row(flags, rate, placed, hosts=hosts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.links", description=__doc__)
    parser.add_argument("sections", nargs="*", default=["plan", "stages", "halves"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mbits", type=float, default=100, help="the link's rate")
    options = parser.parse_args()
    rate = options.mbits * 1e6 / 8
    with tempfile.TemporaryDirectory() as scratch:
        rig = Rig(Path(scratch), options.rounds)
        print("ms, measured / predicted")
        print(f"| layout | link | prompt of {PROMPT} | 1 stream | {STREAMS} streams |")
        if "plan" in options.sections:
            rig.row(["--ranks", 1], rate, [])
        if "stages" in options.sections:
            rig.across(rate, ["--tp", 2, "--transport", "mpi"], ["--tp", 2], ["--pp", 2])
        if "halves" in options.sections:
            rig.across(rate, ["--dp", 2], ["--dp", 2, "--overlap-rows", 64])


if __name__ == "__main__":
    main()

"""How soon a cluster answers, and how fast its ranks load beside plainly reading the same files.

The ranks are on the GPU if there is one.
"""

import json
import mmap
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import huggingface_hub

from bench import models
from bench.campaign import Campaign
from harness import SMOLLM2, has_gpu, launch, wait_until

PIECE_BYTES = 1 << 20
LOG_RESOLUTION = 0.001  # seconds
SMOLLM2_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


@dataclass
class Start:
    """Seconds from the command."""

    ranks_met: float
    load_began: float
    load_ended: float
    ready: float
    first_token: float

    def phases(self) -> str:
        return (
            f"ranks on their devices at {self.ranks_met:.2f} s, loading from "
            f"{self.load_began:.2f} to {self.load_ended:.2f}, ready at {self.ready:.2f}"
        )


def shards(model: Path) -> list[Path]:
    return sorted(model.glob("*.safetensors"))


def evict(model: Path) -> None:
    for path in shards(model):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def on_gpu(campaign: Campaign) -> bool:
    return has_gpu() and not campaign.small


def time_start(campaign: Campaign, model: Path, ranks: int, *more: str) -> Start:
    flags = ["--device", "cuda" if on_gpu(campaign) else "cpu", *more, *campaign.options.flags]
    logging = ["--log-format", "json", "--log-level", "debug"]
    began = time.time()
    with launch(model, "--ranks", ranks, *logging, *flags) as cluster:
        found = cluster.run_dir / "cluster.json"
        wait_until(lambda: found.exists() or cluster.process.poll(), "the cluster", 600, 0.005)
        ready = time.time() - began
        cluster.shoal("generate", "--max-tokens", 1, "Why do fish swim in shoals?")
        first_token = time.time() - began
        cluster_log = cluster.log()
    campaign.keep(f"{model.name}-{ranks}.log", cluster_log)
    met, loads = [], []
    for line in map(json.loads, re.findall(r"(?m)^\{.*", cluster_log)):
        when = datetime.fromisoformat(line["time"]).timestamp() - began
        if line["message"].startswith("runs on "):
            met.append(when)
        elif loaded := re.match(r"weights: \S+ .B in (\S+) s", line["message"]):
            loads.append((when - float(loaded[1]), when))
    assert len(loads) == ranks
    firsts, lasts = zip(*loads, strict=True)
    return Start(max(met), min(firsts), max(lasts), ready, first_token)


def time_reading(model: Path, threads: int, keep: bool) -> float:
    """Each thread reads its own run of each file: into one small buffer, as `cat` does, or to
    `keep` it, into fresh memory."""

    def read_share(share: int) -> mmap.mmap:
        runs = []
        for path in shards(model):
            pieces = range(0, path.stat().st_size, PIECE_BYTES)
            count = len(pieces)
            runs.append((path, pieces[count * share // threads : count * (share + 1) // threads]))
        room = sum(len(run) for _, run in runs) if keep else 0
        memory = mmap.mmap(-1, (room + 1) * PIECE_BYTES, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        rest = memoryview(memory)
        for path, run in runs:
            with path.open("rb", buffering=0) as file:
                for offset in run:
                    os.preadv(file.fileno(), [rest[:PIECE_BYTES]], offset)
                    rest = rest[PIECE_BYTES if keep else 0 :]
        return memory

    began = time.monotonic()
    with ThreadPoolExecutor(threads) as pool:
        _held_until_timed = list(pool.map(read_share, range(threads)))
        return time.monotonic() - began


def bytes_from_disk() -> int:
    """By this process, and by the descendants that have ended."""
    return int(re.findall(r"(?m)^read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])


def compare_loading(
    campaign: Campaign, model: Path, label: str, ranks: int, cold: bool
) -> list[Start]:
    """The rounds alternate, and the best of each counts. Reading takes the better of one thread
    and of one for each core."""
    size, starts = sum(path.stat().st_size for path in shards(model)), []
    reading: dict[bool, list[float]] = {False: [], True: []}
    from_disk = []
    for _ in range(campaign.options.rounds):
        for keep, times in reading.items():
            for threads in 1, len(os.sched_getaffinity(0)):
                if cold:
                    evict(model)
                times.append(time_reading(model, threads, keep))
        if cold:
            evict(model)
        before = bytes_from_disk()
        starts.append(time_start(campaign, model, ranks))
        from_disk.append(bytes_from_disk() - before)
    loading = max(min(start.load_ended - start.load_began for start in starts), LOG_RESOLUTION)
    dropped, kept = min(reading[False]), min(reading[True])
    campaign.note(
        f"{label}, {size / 1e9:.2f} GB, tp {ranks}, {'evicted' if cold else 'cached'}: loading",
        f"{size / loading / 1e9:.2f} GB/s: {dropped / loading:.0%} of reading "
        f"({size / dropped / 1e9:.2f}), {kept / loading:.0%} of reading into fresh memory "
        f"({size / kept / 1e9:.2f}); the disk gave {min(from_disk) / size:.2f} × the files",
        "≥ 80% of reading",
    )
    return starts


def smollm2(campaign: Campaign) -> tuple[Path, str]:
    """A copy, whose pages nobody else holds; or, where it was never fetched, its shape."""
    folder = campaign.scratch / "smollm2"
    cached = huggingface_hub.try_to_load_from_cache(SMOLLM2, "model.safetensors")
    if isinstance(cached, str) and not campaign.small:
        return shutil.copytree(Path(cached).parent, folder), "SmolLM2-135M"
    models.write_model(folder, "llama", {} if campaign.small else SMOLLM2_SHAPE, weights=True)
    return folder, "SmolLM2-135M's shape, random weights and a small tokenizer"


def start(campaign: Campaign) -> None:
    """From `shoal serve` to the first token, for SmolLM2 on two ranks."""
    campaign.stop_cluster()
    model, label = smollm2(campaign)
    for cold in True, False:
        starts = compare_loading(campaign, model, label, 2, cold)
        starts.sort(key=lambda each: each.first_token)
        best, slowest = starts[0], starts[-1]
        campaign.note(
            f"{label}, 2 ranks, {'evicted' if cold else 'cached'}: start to first token",
            f"{best.first_token:.2f} s ({best.phases()}); slowest {slowest.first_token:.2f} s",
            "< 2 s",
        )
    if on_gpu(campaign):
        # On a shared GPU, each of NCCL's collectives spins away a time slice.
        for name, *how in ("2 ranks over MPI", 2, "--transport", "mpi"), ("1 rank", 1):
            starts = [time_start(campaign, model, *how) for _ in range(campaign.options.rounds)]
            best = min(starts, key=lambda each: each.first_token)
            measured = f"{best.first_token:.2f} s ({best.phases()})"
            campaign.note(f"{label}, {name}, cached: start to first token", measured, "< 2 s")


def load(campaign: Campaign) -> None:
    """Loading V4 with 4 layers and 16 experts, on one rank and on two, beside reading its files."""
    campaign.stop_cluster()
    changes = models.V4_SMALL if campaign.small else {}
    model = models.write_model(campaign.scratch / "v4-files", "deepseek_v4", changes, weights=True)
    for ranks in 1, 2:
        for cold in True, False:
            compare_loading(campaign, model, "V4, 4 layers, random weights", ranks, cold)

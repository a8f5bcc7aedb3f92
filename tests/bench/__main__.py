"""Makes the figures of docs/performance.md. Sections that this host cannot run are named.

cd tests && python -m bench [SECTION...] [--out DIR] [--serve="FLAGS"]
"""

import argparse
import shlex
import sys
import tempfile
import time
import traceback
from pathlib import Path

from bench import (
    commands,
    drafts,
    flash_next,
    handover,
    kernels,
    packed,
    planning,
    sampling,
    served,
    start,
    tiers,
    video,
)
from bench.campaign import Campaign, LackingError
from harness import has_gpu

# In the order in which they run, on one GPU of 80 GB. The first seven share one cluster.
ON_A_GPU = {
    "decode": served.decode,
    "prefill": served.prefill,
    "batch": served.batch,
    "streams": served.streams,
    "long": served.long,
    "million": served.million,
    "plan": planning.beside_measured,
    "rank": served.rank_of_eight,
    "busiest": served.busiest_of_eight,
    "rounds": drafts.rounds,
    "drafters": drafts.drafters,
    "sampling": sampling.sampling,
    "prompts": sampling.prompts,
    "handover": handover.handover,
    "tiers": tiers.tiers,
    "link": tiers.link_alone,
    "first": tiers.first_start,
    "streamed": tiers.streamed,
    "qwen": served.qwen,
    "flash-next": flash_next.resident,
    "hybrid": flash_next.hybrid,
    "flash-ops": flash_next.operations,
    "transformers": served.transformers,
    "video": video.block,
    "formats": video.formats,
    "clip": video.whole_job,
    "dense": video.dense,
    "kernels": kernels.kernels,
    "packed": packed.packed,
    "dispatch": kernels.dispatch,
    "peer": kernels.peer_mix,
}
SECTIONS = ON_A_GPU | {
    "start": start.start,
    "load": start.load,
    "lane": commands.lane,
    "exchanges": commands.exchanges,
    "cpu-packed": commands.module("bench.packed"),
    "lookup": commands.module("bench.lookup", "--serve=--threads 1"),
    "llama.cpp": commands.llama_cpp,
    "links": commands.links,
    "balance": commands.module("bench.balance"),
    "coordinator": commands.module("bench.coordinator", "relay", "first", "teams"),
    "tokenizer": commands.module("bench.tokenizer"),
    "masks": commands.masks,
    "accuracy": commands.accuracy,
    "h3-accuracy": commands.accuracy_of_h3,
    "lm-eval": commands.lm_eval,
    "checks": commands.checks,
}


def parse() -> argparse.Namespace:
    listing = "\n".join(f"  {name:14}{section.__doc__}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog=f"sections (by default all but batch):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION")
    parser.add_argument("--out", type=Path, default=Path("../build/figures"), metavar="DIR")
    parser.add_argument("--experts", type=int, default=96, help="of the whole-width V4 model")
    parser.add_argument("--layers", type=int, default=43, help="likewise")
    parser.add_argument("--rounds", type=int, default=5, help="of the sections start and load")
    parser.add_argument("--traces", action="store_true", help="keep each profile's trace")
    parser.add_argument("--rehearse", action="store_true", help="small models on the CPU")
    parser.add_argument(
        "--serve", dest="flags", type=shlex.split, default=[], help="more flags for shoal serve"
    )
    options = parser.parse_args()
    for name in set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {name}")
    return options


def main() -> int:
    options = parse()
    options.out = options.out.resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    wanted, failed = options.sections or set(SECTIONS) - {"batch"}, []
    with tempfile.TemporaryDirectory() as scratch:
        campaign = Campaign(options, Path(scratch))
        try:
            for name in [name for name in SECTIONS if name in wanted]:
                campaign.section, began = name, time.monotonic()
                (options.out / f"{name}.txt").unlink(missing_ok=True)
                try:
                    if name in ON_A_GPU and not (options.rehearse or has_gpu()):
                        raise LackingError("a GPU")
                    SECTIONS[name](campaign)
                except LackingError as lacking:
                    campaign.note(name, f"not run: it needs {lacking}")
                except Exception:  # the other sections may still be sound
                    traceback.print_exc()
                    failed.append(name)
                    campaign.stop_cluster()
                print(f"# {name} took {time.monotonic() - began:.1f} s", flush=True)
        finally:
            campaign.stop_cluster()
    if failed:
        print(f"failed: {' '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

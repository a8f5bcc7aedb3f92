"""Figures of single kernels: in a graph, on random weights that rotate beyond L2."""

import re
from typing import NamedTuple

from bench.campaign import Campaign
from harness import program, run

# Each 33 MB matrix's case, and its shape. cuBLASLt does wo_a's eight groups as one product.
MATRICES = {
    "wq_b": ("linear/v4_query_up", "32768x1024"),
    "wo_a": ("linear/v4_groups", "8192x4096"),
    "wo_b": ("linear/v4_output", "4096x8192"),
}
ROWS = 1, 8, 16
PREFILL_ROWS = 4096
LAYOUTS = "dp2tp8", "dp8tp1", "dp16tp1"
EXPERTS_DECODE = "experts/v4_all_here/1"
EXPERTS_PREFILL = {192: "experts/v4_48_experts/1536", 512: "experts/v4_48_experts/4096"}
ATTENTION = "sparse_attention/packed/r4/h64/k512/prefill-2K@6K"
OTHERS = [
    "paged_attention/bf16/32:4x128/prefill-4K",
    "full_attention/8bit/1x37810/7x128",
    # The last size of the wide form, and the first of cuBLASLt.
    *(f"linear/v4_{name}/{rows}" for name in ("query_up", "output") for rows in (1020, 1024)),
]


class Timing(NamedTuple):
    us: float
    floor_us: float
    tflops: float

    def of_bandwidth(self) -> str:
        return f"{self.us:.1f} µs, {self.floor_us / self.us:.0%} of the bandwidth"


def parse_timings(lines: str) -> dict[str, Timing]:
    pattern = r"^(\S+) +(\S+) us +floor +(\S+) us .* GB/s(?: +(\S+) TFLOP/s)?"
    return {
        name: Timing(float(us), float(floor), float(tflops or 0))
        for name, us, floor, tflops in re.findall(pattern, lines, re.MULTILINE)
    }


def time_cases(campaign: Campaign, names: list[str]) -> dict[str, Timing]:
    lines = run(program("kernel_cases"), "--time", *names).stdout
    campaign.keep(f"{campaign.section}.txt", lines)
    campaign.note("kernels", lines.splitlines()[0])
    return parse_timings(lines)


def kernels(campaign: Campaign) -> None:
    """MXFP4 experts, FP8 products beside cuBLASLt, and sparse attention in prefill."""
    campaign.stop_cluster()
    products = [(name, rows, *MATRICES[name]) for name in MATRICES for rows in ROWS]
    products.append(("wo_b", PREFILL_ROWS, *MATRICES["wo_b"]))
    cases = [f"{case}/{rows}" for _, rows, case, _ in products]
    timed = time_cases(
        campaign, [*cases, EXPERTS_DECODE, *EXPERTS_PREFILL.values(), ATTENTION, *OTHERS]
    )
    for case in OTHERS:
        campaign.note(case, f"{timed[case].us:.1f} µs, {timed[case].tflops:.0f} TFLOP/s")
    campaign.note("MXFP4 experts, decode", timed[EXPERTS_DECODE].of_bandwidth(), "≥ 85%")
    for rows, case in EXPERTS_PREFILL.items():
        target = "≥ 750 TFLOP/s" if rows == 512 else ""
        campaign.note(
            f"MXFP4 experts, {rows} rows each", f"{timed[case].tflops:.0f} TFLOP/s", target
        )
    measured = f"{timed[ATTENTION].tflops:.0f} TFLOP/s"
    campaign.note("sparse attention in prefill", measured, "≥ 500 TFLOP/s")

    shapes = [f"{shape}x{rows}" for _, rows, _, shape in products]
    peer = run(program("time_cublaslt"), *shapes).stdout.splitlines()
    for (name, rows, _, _), case, line in zip(products, cases, peer, strict=True):
        whole, blocks = map(float, line.split()[1:])
        baseline = f"cuBLASLt {blocks:.1f} µs with block scales, {whole:.1f} with one"
        ours, target = timed[case].of_bandwidth(), "≥ 88%, and ahead of cuBLASLt"
        if rows == PREFILL_ROWS:
            ours, target = f"{timed[case].us:.1f} µs, {timed[case].tflops:.0f} TFLOP/s", ""
        campaign.note(f"FP8 {name}, rows: {rows}", f"{ours}; {baseline}", target)


def dispatch(campaign: Campaign) -> None:
    """The kernels that send 32 tokens to other teams' experts and back, without the link."""
    campaign.stop_cluster()
    timed = time_cases(campaign, ["/v4/32/dp"])
    for layout in LAYOUTS:
        part, whole = (
            timed[f"dispatch/{k}/v4/32/{layout}"] for k in ("pack_combine", "round_trip")
        )
        measured = f"{part.us:.1f} µs; with unpacking {whole.us:.1f}, floor {whole.floor_us:.1f}"
        campaign.note(f"packing and combining, {layout}", measured, "≤ 10 µs")


def peer_mix(campaign: Campaign) -> None:
    """What a fused all-reduce adds to the stream mix, among streams of one GPU with no link."""
    campaign.stop_cluster()
    for line in run(program("time_peer_mix")).stdout.splitlines()[1:]:
        ranks, rows, width, alone, fused, apart = line.split()
        measured = f"{fused} µs on top of {alone}; as a kernel of its own {apart}"
        campaign.note(f"fused all-reduce, {ranks} ranks, {rows} × {width}", measured, "≤ 3 µs")

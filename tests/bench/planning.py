"""What `shoal plan` predicts, beside what the same flags then give."""

from bench import served
from bench.campaign import Campaign
from harness import run
from harness.measuring import bench, plan


def gpu_bytes_in_use() -> int:
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, run("nvidia-smi", *query).stdout.split())) << 20


def gpu_preset() -> str:
    name = run("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").stdout
    return "h200" if "H200" in name else "h100"


def beside_measured(campaign: Campaign) -> None:
    """The plan's memory, step and prefill for one rank, against the cluster's."""
    cluster, tokens = served.whole_v4(campaign), campaign.tokens(8 * served.K)
    load = ["--input-tokens", tokens, "--output-tokens", 96, "--concurrency", 1]
    hardware = ["--hardware", "cpu" if campaign.small else gpu_preset(), "--ranks", 1]
    model, *flags = served.whole_v4_words(campaign)
    (predicted,) = plan(model, *flags, *campaign.options.flags, *hardware, *load)["layouts"]
    timed = bench(cluster, *load, "--requests", 2, "--seed", 77)
    for figure, planned, measured in (
        ("a token", predicted["one_sequence"]["step_ms"], served.token_ms(timed)),
        ("first token", predicted["prefill"]["first_token_ms"], timed["first_token_ms"]["p50"]),
    ):
        both = f"{planned:.2f} ms predicted, {measured:.2f} measured: {planned / measured - 1:+.1%}"
        campaign.note(f"shoal plan, {figure}", both, "within 15%")
    if not campaign.small:
        planned, used = predicted["memory"][0]["bytes"], gpu_bytes_in_use()
        both = f"{planned / 2**30:.2f} GiB; the GPU has {used / 2**30:.2f} in use, CUDA's own too"
        campaign.note("shoal plan, memory", f"{both}: {planned / used - 1:+.1%}", "within 3%")

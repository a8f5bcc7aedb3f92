"""Small mixtures of experts, and what one rank makes of them, to hold other layouts against."""

import functools
import json
import random

import numpy as np
from recorded import BF16, QUANTISED, assert_exact, recording
from safetensors.numpy import save_file

from reference.cases import SMALL_QWEN3_MOE, SMALL_V4, Synthetic

# Both split 8 ways. Two or four ranks can cut an expert's width, and three cannot. No layout deals
# the experts out evenly, and at 16 ranks some have none.
MODELS = {
    "v4": Synthetic(
        "deepseek_v4",
        11,
        0,
        SMALL_V4
        | {
            "num_hidden_layers": 2,
            "compress_ratios": [4, 128],
            "num_attention_heads": 8,
            "o_groups": 8,
            "moe_intermediate_size": 1024,
            "n_routed_experts": 13,
            "num_experts_per_tok": 3,
        },
    ),
    "qwen": Synthetic(
        "qwen3_moe",
        12,
        0,
        SMALL_QWEN3_MOE
        | {
            "hidden_size": 128,
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "num_key_value_heads": 8,
            "moe_intermediate_size": 256,
            "num_experts": 11,
        },
    ),
}
# For a GPU's tuned kernels. Its weights are made as it loads.
REAL_WIDTHS = Synthetic(
    "deepseek_v4",
    13,
    0,
    {
        "num_hidden_layers": 2,
        "compress_ratios": [4, 128],
        "n_routed_experts": 13,
        "num_experts_per_tok": 3,
    },
)
NATIVE = {"v4": QUANTISED, "real": QUANTISED, "qwen": BF16}
ROUTED_LAYERS = {"v4": [0, 1], "real": [0, 1], "qwen": [0, 2]}
EXPERTS = {"v4": 13, "real": 13, "qwen": 11}
PICKS, POSITIONS = 3, 64

# Small enough that prompts come in chunks, and that one team decodes while another reads a prompt.
LIMITS = ["--max-rows", 16, "--max-sequences", 8, "--cache-tokens", "2K", "--no-prefix-cache"]

_draw = random.Random(3)
REQUESTS = [
    (_draw.choices(range(300), k=prompt), answer)
    for prompt, answer in [(21, 4), (1, 7), (38, 2), (5, 6), (2, 8), (17, 3), (3, 5)]
]


def arithmetic(precision):
    """Rounding would change a model's own picks."""
    return {"precision": precision, "routing": "own" if precision == "exact" else "random"}


class Subjects:
    """Makes each checkpoint, table of picks and one-rank result once."""

    def __init__(self, folder, device):
        self._folder, self._device = folder, device
        self._checkpoint = functools.cache(self._write_checkpoint)
        self._picks = functools.cache(self._write_picks)
        self._one_rank = functools.cache(self._run_one_rank)

    def _write_checkpoint(self, name):
        """Gives the words that serve it."""
        if name == "real":
            return [REAL_WIDTHS.write(self._folder / name, "--no-weights"), "--random-weights"]
        return [MODELS[name].write(self._folder / name)]

    def _write_picks(self, name, routing):
        draw = np.random.default_rng(0)
        tables = {}
        for layer in ROUTED_LAYERS[name]:
            table = np.stack([draw.permutation(EXPERTS[name])[:PICKS] for _ in range(POSITIONS)])
            if routing == "one expert":
                table[:] = EXPERTS[name] - 1 if layer else 0
            tables[f"layers.{layer}.expert_ids"] = table.astype(np.int32)
        path = self._folder / f"{name} {routing}.safetensors"
        save_file(tables, path)
        return path

    def cluster(self, name, *flags, precision="exact", routing="own", **options):
        """`routing` is the model's "own", "random" by position, or all to "one expert"."""
        imposed = [] if routing == "own" else ["--impose-picks", self._picks(name, routing)]
        common = ["--device", self._device, "--precision", precision, "--threads", 1, *LIMITS]
        return recording(*self._checkpoint(name), *common, *imposed, *flags, **options)

    def _run_one_rank(self, name, precision, routing):
        # In float32 the CPU gives what a GPU does, and it starts sooner.
        flags = ["--device", "cpu"] if precision == "exact" else []
        with self.cluster(name, *flags, precision=precision, routing=routing) as recorder:
            return [recorder.complete(*request) for request in REQUESTS]

    def assert_as_one_rank(self, name, answers, precision="exact", routing="own"):
        """`answers` are to the first few of REQUESTS."""
        wanted = self._one_rank(name, precision, routing)[: len(answers)]
        assert_alike(name, answers, wanted, precision)


def write_usage(path, picks):
    """Gives the flags that place experts by these counts."""
    usage = {"format": "shoal expert usage", "version": 1, "picks": np.asarray(picks).tolist()}
    path.write_text(json.dumps(usage))
    return ["--expert-usage", path, "--balance-experts"]


def skewed(layers, experts):
    return np.random.default_rng(0).zipf(1.5, (layers, experts)).clip(max=10**6)


def run_in_halves(subjects, name, precision, flags):
    """Checks prompts, and many short answers at once. Gives whether those were graphs, and the
    log."""
    how = arithmetic(precision)
    room = ["--max-rows", 40, "--max-sequences", 24, "--cache-tokens", "8K"]
    with subjects.cluster(name, *flags, "--overlap-rows", 16, *room, **how) as recorder:
        subjects.assert_as_one_rank(name, recorder.complete_together(REQUESTS), **how)
        alone, many = recorder.complete([5], 8), recorder.complete_together([([5], 8)] * 60)
        steps, log = recorder.steps(), recorder.cluster.log()
    assert_alike(name, many, [alone] * len(many), precision)
    assert "run in two halves" in log
    decoding = [step for step in steps if step["sequences"] >= 16]
    assert decoding
    return any(step["graph"] for step in decoding), log


def assert_alike(name, answers, wanted, precision):
    if precision == "exact":
        assert [answer.ids for answer in answers] == [answer.ids for answer in wanted]
    got_rows, wanted_rows = [], []
    for ours, theirs in zip(answers, wanted, strict=True):
        # Rounding may change a generated token, and the rows from there on.
        shared = np.cumprod(np.equal(ours.ids, theirs.ids))[:-1].astype(bool)
        got_rows.append(ours.by_position()[shared])
        wanted_rows.append(theirs.by_position()[shared])
    check = assert_exact if precision == "exact" else NATIVE[name].check
    check(np.concatenate(got_rows), np.concatenate(wanted_rows))


def assert_teams_kept_step(steps, teams):
    """All ran the same steps, give or take those being written. Some served only other teams, and
    in some, several had rows."""
    by_team = [[step for step in steps if step["team"] == team] for team in range(teams)]
    assert max(map(len, by_team)) - min(map(len, by_team)) <= 2
    together = list(zip(*by_team, strict=False))
    busy = [sum(step["sequences"] > 0 for step in each) for each in together]
    assert min(busy) == 1
    assert max(busy) > 1
    return together


def ranks_of(cluster):
    return [rank["pid"] for rank in cluster.status()["groups"][0]["ranks"]]

"""Qwen3.8-Flash-Next's tiny checkpoint against transformers, in each way that a prompt can be run,
and the ways that its checkpoints are stored. test_drafts.py and test_drafters.py have its MTP."""

import csv
import gzip
import json
import random
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from recorded import assert_exact, recording
from safetensors import deserialize
from safetensors.numpy import load_file
from test_check import INDEX, write_sparse

from harness import LONG, failed_start, shoal
from harness.tensors import write_safetensors
from reference.cases import EXPECTED, SYNTHETIC

CASE = SYNTHETIC["qwen4"]
WANTED = load_file(EXPECTED / "qwen4.safetensors")
PROMPT = WANTED["ids"].tolist()
PAGE = 64
TABLE = "model.language_model.layers.2.ple.ple_embedding"
GPU = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return CASE.write(tmp_path_factory.mktemp("qwen4"))


def exact(model, *flags):
    return recording(model, "--precision", "exact", "--cache-tokens", "4K", *flags)


def check(answer):
    """Every row of the prompt that was run, also one that was run again."""
    known = answer.positions < len(PROMPT)
    at, logits = answer.positions[known], answer.logits[known]
    assert_exact(logits[:, WANTED["columns"]], WANTED["logits"][at])
    assert_exact(np.logaddexp.reduce(logits.astype(np.float64), 1), WANTED["logsumexp"][at], "sums")


def test_the_prompt_has_boundaries_and_drops_blocks():
    assert [PROMPT[position] for position in CASE.planted] == list(CASE.planted.values())
    picks = WANTED["layers.1.index_picks"]
    assert picks.shape[1] < len(PROMPT) // 4 / 8
    assert len(np.unique(picks[-1] // 8)) > 2, "the last row picks only neighbours"


@pytest.mark.parametrize(
    ("device", "dp", "tp"),
    [
        ("cpu", 1, 1),
        ("cpu", 1, 2),
        ("cpu", 1, 4),
        pytest.param("cpu", 2, 1, marks=LONG),
        pytest.param("cpu", 2, 2, marks=LONG),
        *(pytest.param("cuda", dp, tp, marks=GPU) for dp, tp in [(1, 1), (1, 2), (1, 4), (2, 2)]),
    ],
)
def test_whole_in_a_crowd_and_from_a_cached_prefix(folder, device, dp, tp):
    layout = ["--device", device, "--dp", dp, "--tp", tp, "--max-sequences", 8]
    with exact(folder, *layout, "--max-rows", 256) as recorder:
        # Its snapshot is tapped in the middle of the run.
        whole = recorder.complete(PROMPT)
        check(whole)
        assert max(step["rows"] for step in recorder.steps()) == len(PROMPT)
        draw = random.Random(1)
        others = [(draw.choices(range(300), k=draw.randint(1, 60)), 12) for _ in range(6)]
        crowded = recorder.complete_together([*others[:3], (PROMPT[:150], 1), *others[3:]])[3]
        check(crowded)
        for length, cached in (len(PROMPT), 3 * PAGE), (2 * PAGE + 1, 2 * PAGE):
            again = recorder.complete(PROMPT[:length])
            assert again.cached_tokens == cached or dp > 1
            check(again)
            if device == "cpu" and dp == 1:
                assert np.array_equal(again.logits, whole.by_position()[again.positions])


@pytest.mark.parametrize(
    ("device", "ranks", "rows"),
    [
        ("cpu", 1, 1),
        ("cpu", 2, 7),
        ("cpu", 4, 9),
        *(pytest.param("cpu", 1, rows, marks=LONG) for rows in (3, 8, 11, 13, 64, 65)),
        *(pytest.param("cuda", *case, marks=GPU) for case in [(1, 1), (2, 7), (4, 9), (1, 65)]),
    ],
)
def test_in_chunks(folder, device, ranks, rows):
    with exact(folder, "--device", device, "--ranks", ranks, "--max-rows", rows) as recorder:
        check(recorder.complete(PROMPT))
        assert max(step["rows"] for step in recorder.steps()) == rows
        again = recorder.complete(PROMPT)
        assert again.cached_tokens == 3 * PAGE
        check(again)


def test_with_random_weights_and_experts_in_tiers(folder):
    record = 3 * 64 * 32 * 2
    tiers = ["--expert-cache", 20 * record, "--expert-host-memory", 50 * record]
    with exact(folder, *tiers, "--random-weights", "--weights-seed", CASE.seed) as recorder:
        check(recorder.complete(PROMPT))
        assert ", 0 anchored" in recorder.cluster.log()


def test_snapshots_come_back_from_the_host(folder):
    flags = ["--cache-tokens", 5 * PAGE, "--snapshots", 2, "--host-cache", "64M"]
    with recording(folder, "--precision", "exact", *flags) as recorder:
        recorder.complete(PROMPT)
        for token in 1, 2, 3:
            recorder.complete([token] * 300)
        again = recorder.complete(PROMPT)
    assert again.cached_tokens == 3 * PAGE
    check(again)


def read_tensors(folder):
    """As write_safetensors takes them."""
    bits = {"BF16": "<u2", "I64": "<i8"}
    return {
        name: (
            each["dtype"],
            np.frombuffer(each["data"], bits[each["dtype"]]).reshape(each["shape"]),
        )
        for shard in folder.glob("*.safetensors")
        for name, each in deserialize(shard.read_bytes())
    }


def rewrite(folder, target, tensors, config=None):
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    write_safetensors(target / "model.safetensors", tensors)
    if config:
        (target / "config.json").write_text(json.dumps(config))
    return target


def take_table(tensors):
    shards = [tensors.pop(f"{TABLE}.ngram_embedding.shard_{i}.weight") for i in range(16)]
    return np.concatenate([values for _, values in shards])


def test_as_transformers_saves_it(folder, tmp_path):
    """The text model alone, with a tensor for each expert's matrix; and the table in one piece."""
    tensors = read_tensors(folder)
    tensors[f"{TABLE}.ngram_embedding.weight"] = ("BF16", take_table(tensors))
    for name in [name for name in tensors if ".experts." in name]:
        _, stacked = tensors.pop(name)
        stem, kind = name.rsplit(".", 1)
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for number, matrices in enumerate(stacked):
            for part, values in zip(parts, np.split(matrices, len(parts)), strict=True):
                tensors[f"{stem}.{number}.{part}.weight"] = ("BF16", values)
    tensors = {name.replace("language_model.", ""): tensor for name, tensor in tensors.items()}
    config = json.loads((folder / "config.json").read_text())["text_config"]
    with exact(rewrite(folder, tmp_path / "saved", tensors, config)) as recorder:
        check(recorder.complete(PROMPT))


def test_a_table_of_fp8_is_its_codes_times_its_scale(folder, tmp_path):
    tensors = read_tensors(folder)
    codes = (take_table(tensors) & 0xBF).astype(np.uint8)
    exponents, fractions = (codes >> 3 & 15).astype(int), (codes & 7) / 8
    sizes = np.where(exponents, (1 + fractions) * 2.0 ** (exponents - 7), fractions / 64)
    values = (np.where(codes & 128, -sizes, sizes) * 1.75).astype("<f4")
    packed = {
        f"{TABLE}.ngram_embedding.shard_{i}.weight": ("F8_E4M3", part)
        for i, part in enumerate(np.split(codes, 16))
    }
    packed[f"{TABLE}.ngram_embedding.weight_scale"] = ("BF16", np.array([0x3FE0], "<u2"))
    widened = {f"{TABLE}.ngram_embedding.weight": ("F32", values)}
    logits = []
    for name, table in ("packed", packed), ("widened", widened):
        with exact(rewrite(folder, tmp_path / name, tensors | table)) as recorder:
            logits.append(recorder.complete(PROMPT[:40]).logits)
    assert np.array_equal(*logits)
    assert np.abs(logits[0][:, WANTED["columns"]] - WANTED["logits"][:40]).max() > 0.1


@LONG
def test_a_table_larger_than_the_memory_stays_on_the_disk(tmp_path):
    """Its file is a hole, so it equals a small table of zeros."""
    wide = replace(CASE, changes={"text_config.ple_embed_dim": 4096}).write(tmp_path / "wide")
    tensors = read_tensors(wide)
    name, zeros = f"{TABLE}.ngram_embedding.weight", np.zeros_like(take_table(tensors))
    with exact(rewrite(wide, tmp_path / "small", tensors | {name: ("BF16", zeros)})) as recorder:
        wanted = recorder.complete(PROMPT[:20]).logits
        assert "GB, in memory" in recorder.cluster.log()

    rows = 1 << 30
    config = json.loads((wide / "config.json").read_text())
    config["text_config"] |= {
        "ngram_vocab_size_base": rows // 4 - 1000,
        "make_ngram_vocab_size_divisible_by": 1 << 20,
    }
    tensors[f"{TABLE}.ngram_heads_vocab_sizes"] = ("I64", np.full(4, rows - 2000))
    large = rewrite(wide, tmp_path / "large", tensors, config)
    write_sparse(large / "table.safetensors", {name: ("BF16", [rows, zeros.shape[1]])})
    files = dict.fromkeys(tensors, "rest.safetensors") | {name: "table.safetensors"}
    (large / "model.safetensors").rename(large / "rest.safetensors")
    (large / INDEX).write_text(json.dumps({"weight_map": files}))
    with exact(large) as recorder:
        assert np.array_equal(recorder.complete(PROMPT[:20]).logits, wanted)
        assert "2199.02 GB, too large for the free memory" in recorder.cluster.log()
    (large / "table.safetensors").unlink()


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [([0, 1, 1, 1], "0, outside 1 to 512"), ([9, 9, 9, 213], "213, outside 1 to 212")],
)
def test_a_head_outside_the_table_is_refused(folder, tmp_path, sizes, cause):
    heads = {
        f"{TABLE}.ngram_heads_vocab_sizes": ("I64", np.array(sizes, "<i8")),
        f"{TABLE}.ngram_heads_offsets": ("I64", np.array([0, 100, 200, 300], "<i8")),
    }
    log = failed_start(rewrite(folder, tmp_path / "spoilt", read_tensors(folder) | heads))
    assert re.search(rf"ngram_heads_vocab_sizes in \S+ holds {cause}", log)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("hc_count=2", "hc_count is 2, and Shoal needs 4"),
        ("indexer_compress_ratio=8", "indexer_compress_ratio is 8, and Shoal needs 4"),
        ("linear_key_head_dim=256", "linear_key_head_dim is 256, and Shoal needs an integer from"),
        ("ple_layer_ids=[0]", "ple_layer_ids must list layers, counted from 1"),
        ("eos_token_id=[300]", "eos_token_id is outside the vocabulary"),
        ('layer_types=["linear_attention"]', "layer_types must list 4 layers"),
        ("rope_parameters.partial_rotary_factor=0.75", "turns more elements than indexer_head_dim"),
        ("ngram_vocab_size_base=1000000000", "gives a table of more than 1073741824 rows"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(folder, tmp_path, change, cause):
    result = shoal("synth", folder, tmp_path, f"--set=text_config.{change}", check=False)
    assert result.returncode
    assert cause in result.stderr


@pytest.mark.parametrize("layout", [["--tp", 1], ["--tp", 8], ["--tp", 3, "--pp", 2]], ids=str)
def test_the_release_maps_onto_its_ranks(qwen4_data, tmp_path, layout):
    with gzip.open(qwen4_data / "tensors.tsv.gz", "rt") as listing:
        tensors = {
            row["name"]: (row["dtype"], [int(size) for size in row["shape"].split(",")])
            for row in csv.DictReader(listing, delimiter="\t")
        }
    vision = {"model.visual.pos_embed.weight": ("BF16", [2304, 1152])}
    write_sparse(tmp_path / "model.safetensors", tensors | vision)
    shutil.copyfile(qwen4_data / "config.json", tmp_path / "config.json")
    report = shoal("check", tmp_path, *layout).stdout
    print(report)
    assert "Qwen3.8-Flash-Next: 48 layers, 512 experts" in report
    assert "served      1325 tensors, 359.10 GB" in report
    assert "every byte of every served tensor" in report

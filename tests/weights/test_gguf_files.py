"""GGUF files as people have them: in parts, in folders, behind links, and damaged."""

import csv
import gzip
import json
import math
import os
import shutil
import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import quant_shape_to_byte_shape

from harness import gguf_qwen4, serve, shared_data, shoal
from harness.gguf_files import convert, decoder_settings, new_writer
from harness.tiny import tokens_of
from reference.cases import SYNTHETIC


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return SYNTHETIC["qwen3_yarn"].write(tmp_path_factory.mktemp("source"))


@pytest.fixture
def parts(source, tmp_path):
    return convert(source, tmp_path / "model" / "m.gguf", pre="gpt-2", parts=3)


def facts(model):
    return json.loads(shoal("check", model, "--json").stdout)


def refusal(model):
    result = shoal("check", model, check=False)
    assert result.returncode > 0
    return result.stderr


def test_any_part_or_the_folder_names_the_model(source, parts):
    folder = parts[0].parent
    for other in "mmproj-F16.gguf", "imatrix_x.gguf", "._m.gguf", "config.json":
        (folder / other).write_text("not the model's")
    found = [facts(model) for model in [*parts, folder]]
    assert all(item == found[0] for item in found)
    assert found[0]["checkpoint"]["files"] == 3
    assert found[0]["parameters"] == facts(source)["parameters"]
    assert found[0]["has_tokenizer"]


def test_safetensors_win_in_a_folder(source, tmp_path):
    shutil.copytree(source, tmp_path / "both")
    (tmp_path / "both" / "m.gguf").write_text("unread")
    assert facts(tmp_path / "both") == facts(source)


def test_a_folder_of_several_lists_them(source, parts):
    convert(source, parts[0].parent / "M-Q8_0.GGUF")
    message = refusal(parts[0].parent)
    assert "holds 2 GGUF models; name one of the files: " in message
    assert "M-Q8_0.GGUF" in message
    assert parts[0].name in message
    assert not facts(parts[0].parent / "M-Q8_0.GGUF")["has_tokenizer"]


def test_links_into_a_cache_are_served(source, parts, tmp_path):
    for number, part in enumerate(parts):
        part.symlink_to(part.rename(tmp_path / f"blob{number}"))
    with serve(parts[1]) as cluster, serve(source) as original:
        assert tokens_of(cluster) == tokens_of(original)
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        assert cluster.post("/tokenize", **chat) == original.post("/tokenize", **chat)


def test_a_file_of_the_hub_is_fetched_with_its_parts(parts, tmp_path):
    client = tmp_path / "hf"
    client.write_text(
        f"""#!/bin/sh
        echo "$*" >> {tmp_path}/calls
        mkdir -p "$HF_HUB_CACHE"/models--some--model && cd "$HF_HUB_CACHE"/models--some--model
        mkdir -p refs snapshots/abc/Q8 && printf abc > refs/main
        cp {parts[0].parent}/* snapshots/abc/Q8
        """
    )
    client.chmod(0o755)
    hub = {"HF_HUB_CACHE": str(tmp_path / "cache"), "PATH": f"{tmp_path}:/usr/bin:/bin"}

    def calls_after_a_check():
        assert "in 3 files" in shoal("check", f"some/model/Q8/{parts[0].name}", env=hub).stdout
        return (tmp_path / "calls").read_text().splitlines()

    for _ in range(2):
        assert calls_after_a_check() == ["download some/model --include Q8/m-*-of-00003.gguf"]
    next((tmp_path / "cache").rglob(parts[2].name)).unlink()
    assert len(calls_after_a_check()) == 2
    absent = shoal("check", "some/model/x.gguf", env=hub, check=False).stderr
    assert "some/model/x.gguf is not a file here, nor whole in the hub's some/model" in absent


def test_qwen4_at_its_real_size(tmp_path):
    """The release's tensors, as a sparse file. Its experts are Q4_K where their rows allow."""
    data = shared_data("qwen3.8-flash-next")
    config = json.loads((data / "config.json").read_text())["text_config"]
    with gzip.open(data / "tensors.tsv.gz", "rt") as listing:
        rows = list(csv.DictReader(listing, delimiter="\t"))
    shapes = {"per_layer_token_embd.weight": [128 * 2500012, 160]}
    for row in rows:
        name = gguf_qwen4.rename(row["name"])
        shape = [int(size) for size in row["shape"].split(",") if size != "1"]
        if "gate_up" in name:
            shapes |= {name.replace("gate_up", part): [512, 640, 2560] for part in ("gate", "up")}
        elif "qk_proj" in name:
            shapes |= {name.replace("qk", "q"): [512, 2560], name.replace("qk", "k"): [128, 2560]}
        elif "ple_embedding" not in row["name"]:
            shapes[name] = shape
    sizes = np.array([20000003] * 16)
    hashes = {
        "layer_multipliers": sizes[:3],
        "ngram_heads_vocab_sizes": sizes,
        "ngram_heads_offsets": sizes,
    }
    settings = decoder_settings(config) | gguf_qwen4.settings(config, hashes)
    writer = new_writer(
        tmp_path / "m.gguf", "qwen4exp", {f"qwen4exp.{k}": v for k, v in settings.items()}
    )
    total = 0
    for name, shape in shapes.items():
        kind = Type.IQ4_NL if shape[-1] % 256 else Type.Q4_K
        kind = Type.F32 if len(shape) == 1 or "conv1d" in name else kind
        size = math.prod(quant_shape_to_byte_shape(shape, kind))
        if not name.startswith("mtp."):
            writer.add_tensor_info(name, shape, np.dtype("f4"), size, raw_dtype=kind)
            total += size + -size % 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header = (tmp_path / "m.gguf").stat().st_size
    os.truncate(tmp_path / "m.gguf", header + -header % 32 + total)
    found = json.loads(shoal("check", tmp_path / "m.gguf", "--tp", 2, "--json").stdout)
    assert found["model"] == "Qwen3.8-Flash-Next: 48 layers, 512 experts"
    assert found["served"]["tensors"] == found["checkpoint"]["tensors"]
    assert round(found["parameters"] / 1e9) == 177
    # Of the blocks, only the mixers' and routers' 0.70e9 weights are decoded, on each rank.
    decoded = 2 * 0.70e9 * (2 - 4.5 / 8)
    assert sum(rank["bytes"] for rank in found["ranks"]) - decoded == pytest.approx(71.5e9, abs=4e8)


def edit(path, old, new):
    content = path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def count_of(key, value):
    return key + struct.pack("<II", 4, value)


DAMAGE = {
    "00002-of-00003.gguf is missing; the download is incomplete": lambda p: p[1].unlink(),
    "00003-of-00003.gguf is truncated: it has": lambda p: cut(p[2], -64),
    "is truncated: its 2000 bytes end in the header": lambda p: cut(p[0], 2000),
    "is truncated: its 0 bytes": lambda p: cut(p[1], 0),
    "00002-of-00003.gguf holds part 3 of 3": lambda p: shutil.copy(p[2], p[1]),
    "is a git-lfs pointer": lambda p: p[0].write_text("version https://git-lfs.github.com/spec/v1"),
    "is not a GGUF file": lambda p: p[0].write_text("<!DOCTYPE html>"),
    "is GGUF version 4": lambda p: edit(p[0], b"GGUF\3", b"GGUF\4"),
    "is big-endian": lambda p: edit(p[0], b"GGUF\3\0\0\0", b"GGUF\0\0\0\3"),
    'the architecture "qwen2" is not supported': lambda p: edit(p[0], b"qwen3", b"qwen2"),
    'the pre-tokenizer "gpt-9" is not supported': lambda p: edit(p[0], b"gpt-2", b"gpt-9"),
    'the tokenizer "bert" is not supported': lambda p: edit(p[0], b"gpt2", b"bert"),
    "lacks tensor model.layers.3.": lambda p: edit(
        p[0], count_of(b"block_count", 3), count_of(b"block_count", 4)
    ),
    "a key comes twice": lambda p: edit(p[0], b"ggml.tokens", b"ggml.merges"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(parts, cause):
    DAMAGE[cause](parts)
    assert cause in refusal(parts[0])


def test_a_renamed_part_is_noticed(parts):
    assert "holds part 1 of 3; the parts" in refusal(parts[0].rename(parts[0].with_name("x.gguf")))


def test_synth_takes_its_config(source, tmp_path):
    (model,) = convert(source, tmp_path / "m.gguf", lambda name, values: Type.F16)
    shoal("synth", model, tmp_path / "random")
    assert facts(tmp_path / "random")["parameters"] == facts(source)["parameters"]

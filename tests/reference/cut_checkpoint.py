"""Cuts SmolLM2 to its first layers and tokens, for a host to which little can be copied.

cd tests && python -m reference.cut_checkpoint FOLDER [--megabytes 36]

A byte-level BPE numbers its tokens in the order of their merges, so the first tokens and the merges
that make them are a tokenizer of their own, and real text can still be sent.
"""

import argparse
import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from harness import SMOLLM2, hub_model

EMBEDDING = "model.embed_tokens.weight"
LEAST_TOKENS = 4096


def cut_tokenizer(source: Path, target: Path, tokens: int) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    model = tokenizer["model"]
    model["vocab"] = {text: number for text, number in model["vocab"].items() if number < tokens}
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    model["merges"] = [[a, b] for a, b in pairs if {a, b, a + b} <= model["vocab"].keys()]
    (target / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copyfile(source / "tokenizer_config.json", target / "tokenizer_config.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--megabytes", type=float, default=36)
    arguments = parser.parse_args()
    source = hub_model(SMOLLM2)
    config = json.loads((source / "config.json").read_text())
    tensors = load_file(source / "model.safetensors")

    room = int(arguments.megabytes * 1e6) - 300_000  # less the tokenizer
    token_bytes = tensors[EMBEDDING][0].nbytes
    layer_bytes = sum(t.nbytes for name, t in tensors.items() if name.startswith("model.layers.0."))
    layers = min((room - LEAST_TOKENS * token_bytes) // layer_bytes, config["num_hidden_layers"])
    if layers < 1:
        parser.error("not even one layer fits")
    tokens = min((room - layers * layer_bytes) // token_bytes, config["vocab_size"])

    tensors[EMBEDDING] = tensors[EMBEDDING][:tokens].clone()
    for name in list(tensors):
        if name.startswith("model.layers.") and int(name.split(".")[2]) >= layers:
            del tensors[name]
    arguments.folder.mkdir(parents=True)
    save_file(tensors, arguments.folder / "model.safetensors", {"format": "pt"})
    config |= {"num_hidden_layers": layers, "vocab_size": tokens}
    (arguments.folder / "config.json").write_text(json.dumps(config, indent=2))
    cut_tokenizer(source, arguments.folder, tokens)
    print(f"{arguments.folder}: {layers} layers, {tokens} tokens")


if __name__ == "__main__":
    main()

"""Runs driver.c, and makes checkpoints for it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from harness import BUILD_DIR, run

Json = dict[str, Any]


def converse(folder: Path, requests: Iterable[Json] = ()) -> list[Json]:
    """The driver's word on loading the folder, then a reply to each request."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    output = run(BUILD_DIR / "tests" / "bin" / "text-driver", folder, stdin=lines).stdout
    return [json.loads(line) for line in output.split("\n")[:-1]]


def ask(folder: Path, requests: list[Json]) -> list[Json]:
    loaded, *replies = converse(folder, requests)
    assert "error" not in loaded, loaded
    assert len(replies) == len(requests)
    return replies


def ask_one(folder: Path, **request: Any) -> Json:
    return ask(folder, [request])[0]


def library_tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def byte_tokenizer() -> Tokenizer:
    """One token for each byte, and no merges."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def write_checkpoint(
    folder: Path, tokenizer: Tokenizer, template: object = None, **config: object
) -> Path:
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def chat_checkpoint(
    folder: Path, markers: list[str], template: object = None, **config: object
) -> Path:
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(markers)
    return write_checkpoint(folder, tokenizer, template, **config)


def granite_files() -> Path:
    """The folder of Granite 3.1's tokenizer and template, without its weights."""
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    for file in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        try:
            path = try_to_load_from_cache(name, file) or hf_hub_download(name, file)
        except OSError as error:
            pytest.skip(f"cannot fetch {name}: {error}")
    return Path(str(path)).parent
